"""Couplings: a number, or a value for each site."""

import hashlib
import math
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from lattice_flows.theory.lattice import Shape

CouplingValue = float | np.ndarray


def checked_number(key: str, value: Any) -> float:
    if isinstance(value, str | Path) or np.ndim(value) or not math.isfinite(value):
        shown = "an array" if np.ndim(value) else value
        raise ValueError(f"theory.{key} is {shown}; give a finite number")
    return float(value)


def checked_coupling(key: str, value: Any, shape: Shape) -> CouplingValue:
    """Return a number, or a read-only array of the lattice's shape, which may be given as a .npy file."""
    if isinstance(value, str | Path):
        return _checked_array(f"theory.{key}: {value}", _loaded(key, Path(value).expanduser()), shape)
    if isinstance(value, Real) or getattr(value, "shape", None) == ():
        return checked_number(key, value)
    return _checked_array(f"theory.{key}", value, shape)


def _loaded(key: str, path: Path) -> np.ndarray:
    if not path.is_file():
        raise FileNotFoundError(f"theory.{key}: there is no file {path}")
    try:
        with path.open("rb") as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)
    except ValueError as error:
        raise ValueError(f"theory.{key}: {path} holds no numbers as numpy.save writes them ({error})") from None


def _checked_array(name: str, value: Any, shape: Shape) -> CouplingValue:
    try:
        values = np.asarray(value)
    except ValueError:
        raise ValueError(f"{name} has rows of different lengths, but theory.shape is {list(shape)}") from None
    if values.dtype.kind not in "biuf":
        raise ValueError(f"{name} holds {values.dtype.name}; give real numbers")
    if values.shape != shape:
        raise ValueError(f"{name} has the shape {list(values.shape)}, but theory.shape is {list(shape)}")
    if len(faults := np.argwhere(~np.isfinite(values))):
        raise ValueError(f"{name} is {values[*faults[0]]} at the site {faults[0].tolist()}; give finite numbers")
    if (values == values.flat[0]).all():
        return float(values.flat[0])
    values = np.array(values, float, order="C")
    values.flags.writeable = False
    return values


def digest_of(values: np.ndarray) -> str:
    """Return a short name for an array, alike on every machine."""
    return hashlib.sha256(values.astype("<f8").tobytes()).hexdigest()[:10]


def plain(value: CouplingValue) -> Any:
    """Return a coupling as a file stores it."""
    return value.tolist() if isinstance(value, np.ndarray) else value


def as_text(value: CouplingValue) -> str:
    return f"the site values {digest_of(value)}" if isinstance(value, np.ndarray) else repr(value)
