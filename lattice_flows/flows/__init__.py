"""Normalizing flows, as flax.nnx modules."""

from lattice_flows.flows.base import Flow
from lattice_flows.flows.build import get_arrays, set_arrays
from lattice_flows.flows.check import check_layer
from lattice_flows.flows.checkerboard import Checkerboard
from lattice_flows.flows.multiscale import Multiscale
from lattice_flows.flows.zero_mode import ZeroMode

__all__ = ["Checkerboard", "Flow", "Multiscale", "ZeroMode", "check_layer", "get_arrays", "set_arrays"]
