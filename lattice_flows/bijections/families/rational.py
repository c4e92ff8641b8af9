"""The cubic rational bijection."""

import math
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from lattice_flows.bijections.base import Family, pytree
from lattice_flows.bijections.numerics import bounded_exp, cube_root, squash


@pytree
@dataclass(frozen=True, eq=False)
class CubicRational(Family):
    """y = x + lam u / (1 + u²/sigma²), with u = x − gamma, sigma > 0 and −1 < lam < 8.

    The slope is 1 + lam at the centre, and y → x in the tails.
    Raw parameters: even (sigma; lam, kept between −0.99 and 7.41), odd (gamma).
    """

    gamma: ArrayLike
    sigma: ArrayLike
    lam: ArrayLike

    n_even = 2
    n_odd = 1
    slope_bits = 24  # the slope is below 9, and a positive float32 of the form 1 − t is at least 2⁻²⁴
    bounds: ClassVar = {"sigma": (0, math.inf), "lam": (-1, 8)}

    @staticmethod
    def _constrain(even: list[Array], odd: list[Array], width: float) -> tuple[ArrayLike, ...]:
        s = squash(even[1], 2.8)
        excess = s * (1.4 + 0.5 * s)  # √(1 + lam) − 1, rising from −0.9 to 1.9
        return odd[0], width * bounded_exp(even[0]), excess * (2 + excess)

    def transform(self, x: Array, *, inverse: bool) -> tuple[Array, Array]:
        return (_inverse if inverse else _forward)(x, *self._parameters_like(x))


@jax.jit
def _forward(x: Array, gamma: Array, sigma: Array, lam: Array) -> tuple[Array, Array]:
    step, slope = _step(x - gamma, sigma, lam)
    return x + step, slope


@jax.jit
def _inverse(y: Array, gamma: Array, sigma: Array, lam: Array) -> tuple[Array, Array]:
    step, slope = _step(_preimage(y - gamma, sigma, lam), sigma, lam)
    return y - step, 1 / slope


@jax.custom_jvp
def _step(u: Array, sigma: Array, lam: Array) -> tuple[Array, Array]:
    """Return y − x = lam u r and dy/dx = 1 + lam r (2r − 1), with r = sigma²/(sigma² + u²)."""
    r = sigma**2 / (sigma**2 + u * u)
    # With the square completed, rounding cannot push the bracket out of [−1/8, 1], so the slope stays positive.
    return lam * (u * r), 1 + lam * (2 * (r - 0.25) ** 2 - 0.125)


@_step.defjvp
def _step_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[tuple, tuple]:
    # Autodiff would square the denominator, which underflows in the tails and flips the sign of ∂y/∂gamma.
    u, sigma, lam = primals
    du, dsigma, dlam = tangents
    reciprocal = 1 / (sigma**2 + u * u)
    r, k = sigma**2 * reciprocal, u * reciprocal
    dlog_r = (2 * k * u / sigma) * dsigma - (2 * k) * du
    dstep = (lam * r) * du + (u * r) * (dlam + lam * dlog_r)
    dslope = (r * (2 * r - 1)) * dlam + (lam * r * (4 * r - 1)) * dlog_r
    return _step(u, sigma, lam), (dstep, dslope)


@jax.custom_jvp
def _preimage(v: Array, sigma: Array, lam: Array) -> Array:
    """Solve u + step(u) = v by Cardano's formula.

    With t = u/sigma, s = v/sigma and m = 1 + lam, the equation is t³ − s t² + m t − s = 0. Its real root is
    t = (s + A + B)/3, where A B = s² − 3m and A³ + B³ = 2 s h, with h = s² + 9 − 9 lam/2.
    """
    s = jnp.minimum(jnp.abs(v / sigma), 1e8)  # beyond this t/s rounds to 1, and s⁴ would overflow
    m = 1 + lam
    n = jnp.sqrt(m)
    h = s * s + (9 - 4.5 * lam)
    # As a sum of two positive terms, the discriminant does not cancel at either end of lam's range.
    discriminant = 27 * (s * s - m * n) ** 2 + 6.75 * ((8 - lam) / (3 + n)) ** 3 * (1 + n) * s * s
    product = s * s - 3 * m
    a = cube_root(s * jnp.abs(h) + jnp.sqrt(discriminant))
    b = product / a
    return v * ((1 + 2 * h / (a * a - product + b * b)) / 3)  # A + B itself would cancel near the centre


@_preimage.defjvp
def _preimage_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    u = _preimage(*primals)
    (_, slope), (dstep, _) = jax.jvp(lambda sigma, lam: _step(u, sigma, lam), primals[1:], tangents[1:])
    return u, (tangents[0] - dstep) / slope


FAMILY = CubicRational
