"""Elementary functions in float32, from the arithmetic that every back end has. Each is right to a few roundings."""

import math
from collections.abc import Callable, Sequence
from functools import cache, reduce

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import bitcast_convert_type as bitcast

_FRACTION_BITS, _BIAS = 23, 127  # a float32 is 1.fraction · 2^(exponent − bias)
_ROUNDER = 1.5 * 2**_FRACTION_BITS  # adding this rounds to a whole number, and leaves that in the lowest bits
_LOG2_HIGH = 355 / 512  # so few bits of log 2 that its whole multiples are exact
_LOG2_LOW = math.log(2) - _LOG2_HIGH


def _polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """The lowest power comes first."""
    return reduce(lambda total, c: total * x + c, coefficients[-2::-1], jnp.float32(coefficients[-1]))


def _expm1_series(x: Array, terms: int) -> Array:
    return x * _polynomial([1 / math.factorial(k + 1) for k in range(terms)], x)


def exp(x: Array) -> Array:
    """2ⁿ exp(r), with |r| ≤ ½ log 2. The power is applied in two halves, so that it overflows when the result does."""
    x = jnp.where(x > 89, 89, x)
    x = jnp.where(x < -104, -104, x)
    shifted = x * (1 / math.log(2)) + _ROUNDER
    n, whole = shifted - _ROUNDER, bitcast(shifted, jnp.int32) - np.float32(_ROUNDER).view(np.int32)
    half, rest = (bitcast(power + _BIAS << _FRACTION_BITS, jnp.float32) for power in (whole >> 1, whole + 1 >> 1))
    return (1 + _expm1_series(x - n * _LOG2_HIGH - n * _LOG2_LOW, 7)) * half * rest


def log(x: Array) -> Array:
    """n log 2 + 2 artanh((m − 1)/(m + 1)), where x = 2ⁿ m and √½ ≤ m < √2."""
    bits = bitcast(x, jnp.int32)
    power = bits - np.float32(math.sqrt(0.5)).view(np.int32) >> _FRACTION_BITS
    m, n = bitcast(bits - (power << _FRACTION_BITS), jnp.float32), power.astype(jnp.float32)
    s = (m - 1) / (m + 1)
    value = n * _LOG2_HIGH + (n * _LOG2_LOW + s * _polynomial([2, 2 / 3, 2 / 5, 2 / 7, 2 / 9], s * s))
    value = jnp.where(x < jnp.inf, value, x)
    return jnp.where(x < np.finfo(np.float32).tiny, jnp.where(x < 0, np.float32(np.nan), -np.float32(np.inf)), value)


def log1p(x: Array) -> Array:
    rounded = 1 + x
    lost = (x - (rounded - 1)) / rounded
    return log(rounded) + jnp.where(abs(lost) < 1, lost, 0)


def expm1(x: Array) -> Array:
    return jnp.where(abs(x) < 0.5, _expm1_series(x, 8), exp(x) - 1)


def sinh(x: Array) -> Array:
    grown = expm1(abs(x))
    return jnp.sign(x) * 0.5 * (grown + jnp.where(grown < 2**24, grown / (grown + 1), 1))


def cosh(x: Array) -> Array:
    grown = exp(abs(x))
    return 0.5 * (grown + 1 / grown)


def tanh(x: Array) -> Array:
    fallen = expm1(-2 * abs(x))
    return jnp.sign(x) * -fallen / (fallen + 2)


def asinh(x: Array) -> Array:
    size = abs(x)
    is_large = size > 2**24  # x² could overflow, and log 2x is right
    logarithm = log1p(jnp.where(is_large, size, size + size * size / (1 + jnp.sqrt(1 + size * size))))
    return jnp.sign(x) * (logarithm + jnp.where(is_large, np.float32(math.log(2)), 0))


def erfc(x: Array) -> Array:
    """exp(−x²) t P(t), with t = 1/(1 + |x|/2)."""
    t = 1 / (1 + 0.5 * abs(x))
    tail = exp(-x * x) * t * _polynomial(_erfc_coefficients(), 2 * t - 1)
    return jnp.where(x < 0, 2 - tail, tail)


@cache
def _erfc_coefficients() -> list[float]:
    """Interpolate P in powers of 2t − 1, up to x = 10, where erfc has left the range of float32."""

    def exact(shifted: np.ndarray) -> np.ndarray:
        return np.array([math.erfc(2 / t - 2) * math.exp((2 / t - 2) ** 2) / t for t in (shifted + 1) / 2])

    return (
        np.polynomial.Chebyshev.interpolate(exact, 11, [-2 / 3, 1]).convert(kind=np.polynomial.Polynomial).coef.tolist()
    )


def logistic(x: Array) -> Array:
    return 1 / (1 + exp(-x))


FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    function.__name__: function for function in (exp, log, log1p, expm1, sinh, cosh, tanh, asinh, erfc, logistic)
}
"""By the names of JAX's primitives."""
