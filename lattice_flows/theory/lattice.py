"""Periodic lattices: their sites, links and momenta."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from lattice_flows.device.arrays import rolled

Shape = tuple[int, ...]
Offset = tuple[int, ...]
"""The step from one site to another."""
MAX_DIMENSIONS = 4
MAX_VOLUME = 2**22  # 2048², so that the sites of a batch can be counted in 32 bits


def checked_shape(shape: Sequence[int]) -> Shape:
    """Return the sides as a tuple, or raise a ValueError that says why they describe no lattice."""
    if np.ndim(shape) != 1 or not 1 <= len(shape) <= MAX_DIMENSIONS:
        raise ValueError(f"theory.shape is {shape}; give a list of 1 to {MAX_DIMENSIONS} sides, such as [20, 20]")
    if not all(isinstance(side, Integral) and side >= 1 for side in shape):
        raise ValueError(f"theory.shape is {list(shape)}; every side must be a whole number, at least 1")
    sides = tuple(int(side) for side in shape)
    if math.prod(sides) > MAX_VOLUME:
        raise ValueError(f"theory.shape has {math.prod(sides):,} sites, above the limit of {MAX_VOLUME:,}")
    return sides


def shape_text(shape: Sequence[int]) -> str:
    """Write a lattice's shape as 20x20."""
    return "x".join(map(str, shape))


def coordinates(shape: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return the coordinates of all sites in C order, as (site, axis)."""
    return np.indices(tuple(shape)).reshape(len(shape), -1).T


def site_index(points: np.ndarray, shape: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return the C-order index of points given as (..., axis), wrapped around the lattice."""
    return np.asarray(np.ravel_multi_index(tuple(np.moveaxis(points, -1, 0)), tuple(shape), mode="wrap"))


def shortest(offsets: np.ndarray, shape: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return the shortest periodic image of offsets given as (..., axis)."""
    sides = np.asarray(shape)
    return (offsets + (sides - 1) // 2) % sides - (sides - 1) // 2


def offsets_by_distance(shape: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return the offset to every site, nearest first, as (site, axis)."""
    offsets = shortest(coordinates(shape), shape)
    return offsets[np.lexsort((*offsets.T, (offsets**2).sum(1)))]


def unit_offsets(shape: Shape) -> list[Offset]:
    """Return the step to the next site along each axis. A side of 1 has no next site."""
    steps = np.eye(len(shape), dtype=int).tolist()
    return [tuple(step) for step, side in zip(steps, shape, strict=True) if side > 1]


def ahead(f: Any, offset: Offset) -> Any:
    """Return f(x + offset) at every x, for a NumPy or JAX array that begins with the lattice's axes."""
    for axis, step in enumerate(offset):
        f = rolled(f, step, axis) if step else f
    return f


def behind(f: Any, offset: Offset) -> Any:
    """Return f(x − offset) at every x."""
    return ahead(f, opposite(offset))


def opposite(offset: Offset) -> Offset:
    return tuple(-step for step in offset)


def forwards(offset: Offset) -> Offset:
    """Return that one of an offset and its opposite whose first step is positive."""
    return max(offset, opposite(offset))


def longest_axes(shape: Shape) -> list[int]:
    return [axis for axis, side in enumerate(shape) if side == max(shape)]


def momentum_squared(shape: Shape) -> np.ndarray:
    """Return p̂² = Σ_μ 4 sin²(p_μ/2) at every lattice momentum, in the lattice's shape."""
    return (4 * np.sin(np.pi * coordinates(shape) / shape) ** 2).sum(1).reshape(shape)
