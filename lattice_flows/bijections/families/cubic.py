"""The cubic conjugation."""

import math
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from lattice_flows.bijections.base import Family, pytree
from lattice_flows.bijections.numerics import bounded_exp, cube_root


@pytree
@dataclass(frozen=True, eq=False)
class CubicConjugation(Family):
    """y = gamma + g⁻¹(g(x − gamma) + delta), with g(u) = a u + b u³ and a, b > 0.

    The centre moves by about delta/a, and y → x in the tails. The inverse is the same map with −delta.
    Raw parameters: even (b), odd (gamma; delta). Only ratios to `a` matter, so `from_raw` sets a = 1.
    """

    gamma: ArrayLike
    delta: ArrayLike
    a: ArrayLike
    b: ArrayLike

    n_even = 1
    n_odd = 2
    slope_bits = 42  # the slope is within a factor 1 + 3 D^(2/3) of 1, with D = |delta| √(b/a³) up to 10¹⁸
    bounds: ClassVar = {"a": (0, math.inf), "b": (0, math.inf)}

    @staticmethod
    def _constrain(even: list[Array], odd: list[Array], width: float) -> tuple[ArrayLike, ...]:
        b = bounded_exp(even[0]) ** 2 / (3 * width**2)  # at zero, g′ doubles at a distance `width` from the centre
        return odd[0], odd[1], 1.0, b

    def transform(self, x: Array, *, inverse: bool) -> tuple[Array, Array]:
        gamma, delta, a, b = self._parameters_like(x)
        y, slope, _ = _conjugate(x, gamma, -delta if inverse else delta, a, b)
        return y, slope


def _offset(x: Array, gamma: Array, a: Array, b: Array) -> Array:
    """Return u = x − gamma, clipped where its cube would overflow; the map is the identity long before."""
    limit = float(jnp.finfo(x.dtype).max) ** (1 / 3) / 4 * jax.lax.stop_gradient(jnp.sqrt(a / b))
    return jnp.clip(x - gamma, -limit, limit)


@jax.custom_jvp
@jax.jit
def _conjugate(x: Array, gamma: Array, delta: Array, a: Array, b: Array) -> tuple[Array, Array, Array]:
    """Return y, dy/dx = g′(u)/g′(v) and y − x, where g(v) = g(u) + delta.

    In units of √(a/b) the equation is v³ + v = t. Cardano's root is v = A − 1/(3A), with A³ = t/2 + √(t²/4 + 1/27).
    """
    scale = jnp.sqrt(b / a)
    u, push = _offset(x, gamma, a, b) * scale, delta / a
    t = u * (1 + u * u) + push * scale
    half = jnp.abs(t) / 2
    radical = jnp.minimum(jnp.sqrt(half * half + 1 / 27), half + 1)  # the bound takes over when t² overflows
    square = cube_root(half + radical) ** 2
    v = t / (square + 1 / 3 + 1 / (9 * square))  # A − 1/(3A) would cancel near t = 0
    step = push / (1 + (u * u + u * v + v * v))  # v − u would cancel in the tails
    return x + step, (1 + 3 * u * u) / (1 + 3 * (u + step * scale) ** 2), step


@_conjugate.defjvp
@jax.jit
def _conjugate_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[tuple, tuple]:
    # Implicit derivatives of g(v) = g(u) + delta. Every difference between a function of v and the same function
    # of u has its factor v − u taken out, and large terms meet as ratios, so the tails keep their relative accuracy.
    x, gamma, _, a, b = primals
    dx, dgamma, ddelta, da, db = tangents
    y, slope, step = _conjugate(*primals)
    u, du = _offset(x, gamma, a, b), dx - dgamma
    v = u + step
    over_u, over_v = 1 / (a + 3 * b * u * u), 1 / (a + 3 * b * v * v)  # 1/g′
    cubes = (u * u + u * v + v * v) * over_v  # (v³ − u³)/(v − u)/g′(v)
    squares = 3 * step * ((u + v) * over_v)  # 3 (v² − u²)/g′(v), which is (1 − slope)/b

    dv = over_v * ddelta - (step * over_v) * da - (step * cubes) * db  # at fixed u
    bend = (3 * b * u * v * over_u) * (2 * a * over_v + 3 * b * cubes) - (a * over_u) * (a * over_v)
    dlog_slope = (
        (6 * b * step * over_v * bend) * du + (squares * over_u) * (b * da - a * db) - (6 * b * v * over_v) * dv
    )
    return (y, slope, step), (slope * dx + (b * squares) * dgamma + dv, slope * dlog_slope, dv - (b * squares) * du)


FAMILY = CubicConjugation
