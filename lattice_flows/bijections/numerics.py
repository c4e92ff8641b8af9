"""Elementary functions that the families share, chosen to vectorize well on a CPU."""

import jax
import jax.numpy as jnp
from jax import Array


def squash(raw: Array, scale: float) -> Array:
    """Return raw/√(scale² + raw²): odd, within ±1, with slope 1/scale at zero."""
    return raw * jax.lax.rsqrt(float(scale) ** 2 + raw * raw)


def bounded_exp(raw: Array) -> Array:
    """Return (1 + 0.6 squash(raw, 2.4))⁴, which follows exp(raw) near zero and stays between 0.025 and 6.6."""
    return (1 + 0.6 * squash(raw, 2.4)) ** 4


def cube_root(x: Array) -> Array:
    """Return the cube root of a positive number; `jnp.cbrt` does not vectorize on a CPU."""
    root = jnp.exp(jnp.log(x) / 3)
    return root + (x / (root * root) - root) / 3  # a Newton step restores the digits that a large logarithm loses
