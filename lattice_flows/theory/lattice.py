"""Periodic lattices, and sums over their sites. Everything here takes NumPy and JAX arrays alike."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

Shape = tuple[int, ...]
MAX_DIMENSIONS = 4
MAX_VOLUME = 2**22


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


def longest_axes(shape: Shape) -> list[int]:
    """Return the axes along which correlators are measured."""
    return [axis for axis, side in enumerate(shape) if side == max(shape)]


def momentum_squared(shape: Shape) -> np.ndarray:
    """Return Σ_μ 4 sin²(p_μ/2) at every lattice momentum, in FFT order."""
    return (4 * np.sin(np.pi * coordinates(shape) / shape) ** 2).sum(1).reshape(shape)


def batch_last(phi: Any) -> Any:
    """Turn (batch, *lattice) into (*lattice, batch).

    Flows and samplers compute in this order, which vectorizes on any lattice; under jit their transposition
    and this one cancel.
    """
    return phi.transpose(*range(1, phi.ndim), 0)


def batch_first(phi: Any) -> Any:
    """Turn (*lattice, batch) into (batch, *lattice)."""
    return phi.transpose(phi.ndim - 1, *range(phi.ndim - 1))


def site_sum(density: Any) -> Any:
    """Sum (..., batch) down to (batch,) in float64, or in float32 where JAX has 64-bit types turned off."""
    rows = density.reshape(-1, density.shape[-1]).astype(float)
    if isinstance(rows, np.ndarray):
        return rows.sum(0)
    # On a CPU, XLA's own sum is three times slower. On a GPU, a lower precision would mean TF32.
    xp = rows.__array_namespace__()
    return xp.matmul(xp.ones(len(rows)), rows, precision="highest")
