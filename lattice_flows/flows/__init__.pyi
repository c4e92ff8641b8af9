from . import vector as vector
from .base import Flow as Flow
from .check import check_layer as check_layer
from .checkerboard import Checkerboard as Checkerboard
from .multiscale import Multiscale as Multiscale
from .variables import get_arrays as get_arrays
from .variables import set_arrays as set_arrays
from .zero_mode import ZeroMode as ZeroMode
