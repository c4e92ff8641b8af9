"""JAX's primitives that only move entries, for NumPy arrays of anything. Each returns a list of arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np


def _broadcast(x: np.ndarray, *, shape: tuple[int, ...], broadcast_dimensions: Any, **_: Any) -> list[np.ndarray]:
    new_axes = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return [np.broadcast_to(np.expand_dims(x.transpose(np.argsort(broadcast_dimensions)), new_axes), shape)]


def _reshape(x: np.ndarray, *, new_sizes: tuple[int, ...], dimensions: Any, **_: Any) -> list[np.ndarray]:
    return [(x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)]


def _slice(x: np.ndarray, *, start_indices: Any, limit_indices: Any, strides: Any) -> list[np.ndarray]:
    parts: Any = (*map(slice, start_indices, limit_indices, strides or [1] * x.ndim, strict=True), ...)
    return [x[parts]]


def _pad(x: np.ndarray, filling: np.ndarray, *, padding_config: Any) -> list[np.ndarray]:
    """Each axis has room before, after and between its entries. Negative room cuts entries off."""
    for axis, (before, after, between) in enumerate(padding_config):
        old = np.moveaxis(x, axis, 0)
        places = before + np.arange(len(old)) * (1 + between)
        length = before + len(old) + max(len(old) - 1, 0) * between + after
        new, inside = np.full((length, *old.shape[1:]), filling[()], x.dtype), (places >= 0) & (places < length)
        new[places[inside]] = old[inside]
        x = np.moveaxis(new, 0, axis)
    return [x]


REARRANGEMENTS: dict[str, Callable[..., list[np.ndarray]]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "slice": _slice,
    "pad": _pad,
    "squeeze": lambda x, *, dimensions: [x.squeeze(dimensions)],
    "transpose": lambda x, *, permutation: [x.transpose(permutation)],
    "rev": lambda x, *, dimensions: [np.flip(x, dimensions)],
    "concatenate": lambda *xs, dimension: [np.concatenate(xs, dimension)],
    "stack": lambda *xs, axis: [np.stack(xs, axis)],
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "unstack": lambda x, *, axis: [part.squeeze(axis) for part in np.split(x, x.shape[axis], axis)],
}
