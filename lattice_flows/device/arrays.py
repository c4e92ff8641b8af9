"""The order in which fields lie in memory, and the operations that suit it. It imports no JAX.

Users see fields as (batch, *lattice). We compute on (*lattice, batch): every site is then a row of consecutive
numbers, which vectorizes on any lattice. Under jit, a flow's transposition and the action's cancel.
"""

import sys
from typing import Any

import numpy as np


def batch_last(phi: Any) -> Any:
    """Turn (batch, *lattice) into (*lattice, batch)."""
    return phi.transpose(*range(1, phi.ndim), 0)


def batch_first(phi: Any) -> Any:
    """Turn (*lattice, batch) into (batch, *lattice)."""
    return phi.transpose(phi.ndim - 1, *range(phi.ndim - 1))


def rolled(f: Any, step: int, axis: int) -> Any:
    """Return the entries that lie `step` further along a periodic axis, of a NumPy or JAX array."""
    xp, length = f.__array_namespace__(), f.shape[axis]
    if xp is np or sys.modules["jax"].default_backend() == "cpu":
        return xp.roll(f, -step, axis)
    # A GPU's compiler stores every rolled array, but fuses a gather into the sum that follows.
    index = (slice(None),) * axis + ((xp.arange(length, dtype=np.int32) + step) % length,)
    return f.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False, unique_indices=True)


def site_sum(density: Any) -> Any:
    """Sum (..., batch) down to (batch,) in float64, or in float32 where JAX has 64-bit types turned off."""
    rows = density.reshape(-1, density.shape[-1]).astype(float)
    if isinstance(rows, np.ndarray):
        return rows.sum(0)
    # On a CPU, XLA's own sum is three times slower. On a GPU, a lower precision would mean TF32.
    xp = rows.__array_namespace__()
    return xp.matmul(xp.ones(len(rows)), rows, precision="highest")


def read_rows(x: Any, rows: Any) -> Any:
    """Return x[rows] of a JAX array, for indices that are known to be in range. That spares a check of each."""
    return x.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
