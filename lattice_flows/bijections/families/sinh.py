"""The sinh conjugation."""

import math
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from lattice_flows.bijections.base import Family, pytree
from lattice_flows.bijections.numerics import bounded_exp, squash

_MAX_EXPONENT = 4.0


@pytree
@dataclass(frozen=True, eq=False)
class SinhConjugation(Family):
    """y = gamma + sigma arcsinh(e^mu (e^nu sinh u + delta)), with u = (x − gamma)/sigma and sigma > 0.

    In the tails y → x ± sigma (mu + nu). The inverse is the same map with (delta, mu, nu) → (−delta, −nu, −mu).
    Raw parameters: even (sigma; mu and nu, kept within ±4), odd (gamma; delta).
    """

    gamma: ArrayLike
    sigma: ArrayLike
    delta: ArrayLike
    mu: ArrayLike
    nu: ArrayLike

    n_even = 3
    n_odd = 2
    bounds: ClassVar = {"sigma": (0, math.inf)}

    @staticmethod
    def _constrain(even: list[Array], odd: list[Array], width: float) -> tuple[ArrayLike, ...]:
        # Only mu + nu acts near the identity, so each has slope ½.
        mu, nu = (_MAX_EXPONENT * squash(raw, 2 * _MAX_EXPONENT) for raw in even[1:])
        return odd[0], width * bounded_exp(even[0]), odd[1], mu, nu

    def transform(self, x: Array, *, inverse: bool) -> tuple[Array, Array]:
        gamma, sigma, delta, mu, nu = self._parameters_like(x)
        if inverse:
            delta, mu, nu = -delta, -nu, -mu
        y, log_slope, _, _ = _conjugate(x, gamma, sigma, delta, mu, nu)
        return y, log_slope


def _offset(x: Array, gamma: Array, sigma: Array, mu: Array, nu: Array) -> Array:
    """Return u = (x − gamma)/sigma, clipped before e^mu e^nu sinh u would overflow; y − x is constant long before."""
    limit = math.log(jnp.finfo(x.dtype).max) - 4 - jax.lax.stop_gradient(jnp.maximum(jnp.maximum(mu, 0) + nu, 0))
    return jnp.clip((x - gamma) / sigma, -limit, limit)


@jax.custom_jvp
@jax.jit
def _conjugate(
    x: Array, gamma: Array, sigma: Array, delta: Array, mu: Array, nu: Array
) -> tuple[Array, Array, Array, Array]:
    """Return y, log dy/dx = log(e^(mu + nu) cosh u/cosh v), w and `far`, where sinh v = e^mu (e^nu sinh u + delta).

    `far` marks where u and v lie in the same tail. There w = v − u, computed without cancellation from
    sinh(v − u) = (sinh²v − sinh²u)/(cosh u cosh v (tanh u + tanh v)). Elsewhere w = v.
    """
    u = _offset(x, gamma, sigma, mu, nu)
    outer, inner = jnp.exp(mu), jnp.exp(nu)
    gain, push = outer * inner, outer * delta
    sinh_u = jnp.sign(u) * jnp.sinh(jnp.abs(u))  # XLA's sinh is odd only up to rounding
    sinh_v = outer * (inner * sinh_u + delta)  # where the terms cancel, the rounding of mu + nu would show
    cosh_u, cosh_v = jnp.hypot(1, sinh_u), jnp.hypot(1, sinh_v)
    tanh_u, tanh_v = sinh_u / cosh_u, sinh_v / cosh_v
    far = tanh_u * tanh_v > 0.25
    sinh_step = (jnp.expm1(mu + nu) * tanh_u + push / cosh_u) * ((sinh_u + sinh_v) / cosh_v) / (tanh_u + tanh_v)
    w = jnp.arcsinh(jnp.where(far, sinh_step, sinh_v))
    return jnp.where(far, x, gamma) + sigma * w, jnp.log(gain * cosh_u / cosh_v), w, far


@_conjugate.defjvp
@jax.jit
def _conjugate_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[tuple, tuple]:
    # Implicit derivatives of the equation for sinh v, written in tanh and sech so that nothing large is subtracted.
    x, gamma, sigma, delta, mu, nu = primals
    dx, dgamma, dsigma, ddelta, dmu, dnu = tangents
    y, log_slope, w, far = _conjugate(*primals)
    u = _offset(x, gamma, sigma, mu, nu)
    v = jnp.where(far, u + w, w)
    slope, excess = jnp.exp(log_slope), jnp.expm1(mu + nu)
    tanh_u, tanh_v, sech_u, sech_v = jnp.tanh(u), jnp.tanh(v), 1 / jnp.cosh(u), 1 / jnp.cosh(v)
    v_delta, v_nu = jnp.exp(mu) * sech_v, slope * tanh_u
    push = delta * v_delta
    deficit = (push * (tanh_v + v_nu) - (excess * sech_v) * ((2 + excess) * sech_v)) / (1 + slope)  # 1 − slope
    tanh_step = jnp.sinh(jnp.where(far, w, 0)) * sech_u * sech_v  # tanh v − tanh u
    bend = jnp.where(far, tanh_v * deficit - tanh_step, tanh_u - slope * tanh_v)  # ∂ log_slope/∂u
    w_u = jnp.where(far, -deficit, slope)

    du = (dx - dgamma - u * dsigma) / sigma
    dv = v_delta * ddelta + tanh_v * dmu + v_nu * dnu  # at fixed u
    dy = slope * dx + deficit * dgamma + (w - u * w_u) * dsigma + sigma * dv
    dlog_slope = bend * du - (tanh_v * v_delta) * ddelta + sech_v**2 * dmu + (sech_v**2 + tanh_v * push) * dnu
    return (y, log_slope, w, far), (dy, dlog_slope, w_u * du + dv, np.zeros(far.shape, jax.dtypes.float0))


FAMILY = SinhConjugation
