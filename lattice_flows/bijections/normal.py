"""The normal distribution function in logarithms, with values and derivatives that hold far into the tail."""

import math

import jax
import jax.numpy as jnp
from jax import Array

LOG_SQRT_2PI, _FAR = 0.5 * math.log(2 * math.pi), 8.0


@jax.custom_jvp
def log_cdf(u: Array) -> Array:
    """log Φ(u)."""
    return _log_cdf_and_hazard(u)[0]


@jax.custom_jvp
def log_hazard(u: Array) -> Array:
    """log(φ(u)/Φ(u)), which the difference of the two logarithms would lose far to the left."""
    return _log_cdf_and_hazard(u)[1]


log_cdf.defjvps(lambda du, _, u: du * jnp.exp(log_hazard(u)))
log_hazard.defjvps(lambda du, value, u: -du * jnp.where(u < -_FAR, _excess(u), u + jnp.exp(value)))


def _excess(u: Array) -> Array:
    """φ(u)/Φ(u) + u far to the left, by Laplace's continued fraction."""
    size, tail = jnp.maximum(-u, _FAR), 0.0
    for k in range(16 if u.dtype == jnp.float64 else 6, 0, -1):
        tail = k / (size + tail)  # type: ignore[assignment]
    return jnp.asarray(tail)


def _log_cdf_and_hazard(u: Array) -> tuple[Array, Array]:
    log_density, beyond = -0.5 * u * u - LOG_SQRT_2PI, 0.5 * jax.lax.erfc(abs(u) * math.sqrt(0.5))
    far = u < -_FAR
    logarithm = jnp.where(u > 0, jnp.log1p(-beyond), jnp.log(jnp.where(far, _excess(u) - u, beyond)))
    return jnp.where(far, log_density - logarithm, logarithm), jnp.where(far, logarithm, log_density - logarithm)


@jax.custom_jvp
def quantile(log_p: Array) -> Array:
    """Solve log Φ(u) = log_p, for p ≤ ½: Hastings' approximation (Abramowitz and Stegun 26.2.22), then Newton."""
    t = jnp.sqrt(-2 * log_p)
    u = (2.30753 + 0.27061 * t) / (1 + t * (0.99229 + 0.04481 * t)) - t
    for _ in range(4 if log_p.dtype == jnp.float64 else 2):
        value, log_slope = _log_cdf_and_hazard(u)
        u -= (value - log_p) * jnp.exp(-log_slope)
    return u


quantile.defjvps(lambda dlog_p, u, _: dlog_p * jnp.exp(-log_hazard(u)))
