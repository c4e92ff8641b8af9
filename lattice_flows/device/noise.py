"""Random numbers, cheaper than those of `jax.random` on a CPU, where its normal noise is a fifth of a proposal."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

PairMaker = Callable[[Array, Array, DTypeLike], tuple[Array, Array]]
"""Gives the two numbers at each place of a stream, from its key and the places."""
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def threefry(key: Array, counter: Array) -> tuple[Array, Array]:
    """Threefry-2x32 with 20 rounds (Salmon et al., SC11) of the counters (2³² − 1, n), unrolled into one loop body.

    JAX's own splitting counts from (0, 0), so it never meets these.
    """
    keys = (key[0], key[1], key[0] ^ key[1] ^ jnp.uint32(0x1BD11BDA))
    a, b = keys[0] - 1, counter + keys[1]
    for group in range(5):
        for shift in _ROTATIONS[group % 2]:
            a = a + b
            b = a ^ (b << shift | b >> 32 - shift)
        a, b = a + keys[(group + 1) % 3], b + keys[(group + 2) % 3] + (group + 1)
    return a, b


def drawn(pair: PairMaker, key: PRNGKeyArray, shape: tuple[int, ...], dtype: DTypeLike, *, skip: int = 0) -> Array:
    """Draw from the key's stream, `skip` places in. Each place gives a number in each half of the first axis."""
    half = ((shape[0] + 1) // 2, *shape[1:])
    counters = jnp.arange(skip, skip + math.prod(half), dtype=jnp.uint32).reshape(half)
    return jnp.concatenate(pair(jax.random.key_data(key), counters, dtype))[: shape[0]]


def normal_pair(raw_key: Array, counter: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    """Return standard normal numbers, by the Box–Muller method; the tails reach 6.6 σ."""
    a, b = threefry(raw_key, counter)
    radius = jnp.sqrt(-2 * jnp.log(_unit(a, dtype)))
    angle = b.astype(jnp.int32).astype(dtype) * (math.pi * 2.0**-32)  # within ±π/2
    mirrored = jnp.where(a & 1 == 1, -radius, radius)  # the bit that the radius left gives the circle's other half
    return radius * _sine(angle), mirrored * _sine(math.pi / 2 - abs(angle))


def uniform_pair(raw_key: Array, counter: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    """Return numbers in (0, 1]. Small ones are resolved to 5·10⁻¹⁰, so that rare events get their right rate."""
    a, b = threefry(raw_key, counter)
    return _unit(a, dtype), _unit(b, dtype)


def _unit(bits: Array, dtype: DTypeLike) -> Array:
    return ((bits >> 1).astype(jnp.int32).astype(dtype) + 0.5) * 2.0**-31


def _sine(angle: Array) -> Array:
    """The Taylor series, right to 1e-9 within ±π/2; XLA's sine does not vectorize on a CPU."""
    total = jnp.zeros_like(angle)
    for k in reversed(range(7)):
        total = total * (angle * angle) + (-1) ** k / math.factorial(2 * k + 1)
    return total * angle
