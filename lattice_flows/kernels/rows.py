"""Arrays of (row, batch) that XLA makes slowly on a CPU: random numbers, and rows in another order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

from lattice_flows.device import noise
from lattice_flows.device.arrays import read_rows
from lattice_flows.kernels.backend import Backend, Blank, beats_xla
from lattice_flows.kernels.numbers import Number, convert
from lattice_flows.kernels.program import Kernel, Memory, Numbers
from lattice_flows.kernels.unrolling import apply


def _drawn(
    pair: noise.PairMaker,
    backend: Backend | None,
    key: PRNGKeyArray,
    shape: Sequence[int],
    dtype: DTypeLike,
    skip: int = 0,
) -> Array:
    """Return random numbers in an array that ends in the batch."""
    rows, batch = math.prod(shape[:-1]), shape[-1]
    if not beats_xla(backend) or dtype != np.float32:
        return noise.drawn(pair, key, (rows, batch), dtype, skip=skip).reshape(shape)
    half = (rows + 1) // 2
    shared = {"key": jax.random.key_data(key), "sizes": np.array([half, batch, skip], np.int32)}
    (z,) = backend.launch(_Noise(pair), [1], shared=shared, changed={"z": Blank((2 * half, batch), dtype)})
    return z[:rows].reshape(shape)


normal, uniform = partial(_drawn, noise.normal_pair), partial(_drawn, noise.uniform_pair)


@dataclass(frozen=True)
class _Noise:
    pair: noise.PairMaker

    def __call__(self, kernel: Kernel, *, key: Memory, sizes: Memory, z: Memory) -> None:
        half, batch, skip = sizes[0], sizes[1], sizes[2]
        pair = partial(self.pair, dtype=np.float32)  # type: ignore[call-arg]

        def one_pair(row: Number, _: Numbers) -> None:
            counter = convert(skip + row * batch + kernel.field, np.uint32)
            z[row], z[half + row] = apply(kernel, pair, (key[0], key[1]), counter)

        kernel.loop(half, one_pair)


def scaled_rows(backend: Backend | None, x: Array, rows: Array, scale: Array) -> Array:
    """Return scale · x[rows]."""
    if not beats_xla(backend):
        return scale * read_rows(x, rows)
    return _scaled_rows(backend, x, rows, scale)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _scaled_rows(backend: Backend, x: Array, rows: Array, scale: Array) -> Array:
    shared = {"count": np.array([len(rows)], np.int32), "rows": rows, "scale": scale[None]}
    y = Blank((len(rows), *x.shape[1:]), x.dtype)
    return backend.launch(_copy, [1], shared=shared, read={"x": x}, changed={"y": y})[0]


@_scaled_rows.defjvp
def _scaled_rows_jvp(_: Backend, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return jax.jvp(partial(scaled_rows, None), primals, tangents)


def _copy(kernel: Kernel, *, count: Memory, rows: Memory, scale: Memory, x: Memory, y: Memory) -> None:
    def one_row(row: Number, _: Numbers) -> None:
        y[row] = x[rows[row]] * scale[0]

    kernel.loop(count[0], one_row)
