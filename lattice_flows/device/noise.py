"""Random numbers, cheaper than those of `jax.random` on a CPU, where its normal noise is a fifth of a proposal."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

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


def normal(key: PRNGKeyArray, shape: tuple[int, ...], dtype: DTypeLike, *, skip: int = 0) -> Array:
    """Draw from the key's stream, `skip` numbers in, by the Box–Muller method; the tails reach 6.6 σ."""
    a, b = _bits(key, shape, skip)
    radius = jnp.sqrt(-2 * jnp.log(_unit(a, dtype)))
    return radius * _sine(b.astype(jnp.int32).astype(dtype) * (math.pi * 2.0**-32))


def uniform(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    """Draw float32 numbers above 0. Small ones are resolved to 5·10⁻¹⁰, so that rare events get their right rate."""
    return _unit(_bits(key, shape, 0)[0], jnp.float32)


def _bits(key: PRNGKeyArray, shape: tuple[int, ...], skip: int) -> tuple[Array, Array]:
    counter = jnp.arange(skip, skip + math.prod(shape), dtype=jnp.uint32).reshape(shape)
    return threefry(jax.random.key_data(key), counter)


def _unit(bits: Array, dtype: DTypeLike) -> Array:
    return ((bits >> 1).astype(jnp.int32).astype(dtype) + 0.5) * 2.0**-31


def _sine(angle: Array) -> Array:
    """The Taylor series, right to 1e-9 within ±π/2; XLA's sine does not vectorize on a CPU."""
    total = jnp.zeros_like(angle)
    for k in reversed(range(7)):
        total = total * (angle * angle) + (-1) ** k / math.factorial(2 * k + 1)
    return total * angle
