"""The rational-quadratic spline (Durkan et al., arXiv:1906.04032)."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from lattice_flows.bijections.base import Family, is_traced, pytree
from lattice_flows.bijections.numerics import bounded_exp

_HALF, _BOUND = 4, 4.0  # bins on each side of the middle knot, and how far they reach
Knot = tuple[Array, Array, Array]


@pytree
@dataclass(frozen=True, eq=False)
class RationalQuadraticSpline(Family):
    """Passes through the knots (x_k, y_k), with `slopes` at the inner ones, and is the identity outside them.

    Each field lists its values along the leading axis. The outer knots lie on y = x. Raw parameters, for 8 bins
    within ±4: the bins' widths and heights and the knots' slopes, each as an even part for a mirrored pair and an
    odd part for their difference; the middle slope is the last even one.
    """

    x: Sequence[ArrayLike]
    y: Sequence[ArrayLike]
    slopes: Sequence[ArrayLike]

    n_even = 3 * _HALF
    n_odd = 3 * _HALF - 1
    listed = ("x", "y", "slopes")
    bounds: ClassVar = {"slopes": (0, np.inf)}

    def __post_init__(self) -> None:
        super().__post_init__()
        if not len(self.x) == len(self.y) == len(self.slopes) + 2:
            raise ValueError("a spline takes as many y as x, and a slope for each but the first and the last")
        if not is_traced((self.x, self.y)):
            x, y = np.split(np.array(np.broadcast_arrays(*self.x, *self.y)), 2)
            if (np.diff([x, y], axis=1) <= 0).any() or (x[[0, -1]] != y[[0, -1]]).any():
                raise ValueError("a spline's x and y must both rise, from one first knot to one last")

    @staticmethod
    def _constrain(even: list[Array], odd: list[Array], width: float) -> tuple:
        def sides(first: int, count: int) -> list[list[Array]]:
            """Positive numbers for the left and the right side, from the outside in."""
            return [[bounded_exp(even[k] + sign * odd[k]) for k in range(first, first + count)] for sign in (-1, 1)]

        def knots(first: int) -> tuple[ArrayLike, ...]:
            (*left, a), (*right, b) = (itertools.accumulate(sizes) for sizes in sides(first, _HALF))
            bound = _BOUND * width
            unit = bound / (a + b)
            inner = *(2 * unit * s - bound for s in left), unit * (a - b), *(bound - 2 * unit * s for s in right[::-1])
            return -bound, *inner, bound

        left, right = sides(2 * _HALF, _HALF - 1)
        return knots(0), knots(_HALF), (*left, bounded_exp(even[-1]), *right[::-1])

    def transform(self, x: Array, *, inverse: bool) -> tuple[Array, Array]:
        xs, ys, slopes = self._parameters_like(x)
        one = jnp.ones((), x.dtype)
        knots, side = list(zip(xs, ys, (one, *slopes, one), strict=True)), int(inverse)
        # Mirroring the left half onto the right halves the search, and makes the parity exact.
        middle = (len(knots) - 1) // 2
        left = 2 * x < knots[middle][side] + knots[-1 - middle][side]
        pairs = zip(knots[middle:], knots[::-1][middle:], strict=True)
        half = [_either(left, (-u, -v, d), knot) for knot, (u, v, d) in pairs]
        folded, start, end = jnp.where(left, -x, x), half[0], half[1]
        for a, b in itertools.pairwise(half[1:]):
            start, end = _either(folded >= a[side], (a, b), (start, end))
        inside = folded < end[side]
        # Outside, the bin's formula must still be finite, or its gradient would turn the identity's into NaN.
        y, slope = _segment(jnp.where(inside, folded, end[side]), start, end, inverse)
        return jnp.where(inside, jnp.where(left, -y, y), x), jnp.where(inside, jnp.log(slope), 0)


def _either(choice: Array, a: tuple, b: tuple) -> tuple:
    return jax.tree.map(lambda a, b: jnp.where(choice, a, b), a, b)


def _segment(value: Array, start: Knot, end: Knot, inverse: bool) -> tuple[Array, Array]:
    """Within a bin, (y − y₀)/(y₁ − y) = a(sa + d₀b)/b(sb + d₁a), where a = (x − x₀)/(x₁ − x₀) and b = 1 − a."""
    (x0, y0, d0), (x1, y1, d1) = start, end
    width, height = x1 - x0, y1 - y0
    s = height / width
    if inverse:
        below, above = (value - y0) / height, (y1 - value) / height
        # a/b is the positive root of above·s t² + p t − below·s, whose discriminant is a sum of squares.
        p = above * d0 - below * d1
        q = jnp.where(p > 0, p, -p) + jnp.sqrt(p * p + 4 * s * s * above * below)
        a, b = jnp.where(p > 0, 2 * s * below, q), jnp.where(p > 0, q, 2 * s * above)
        a, b = a / (a + b), b / (a + b)
    else:
        a, b = (value - x0) / width, (x1 - value) / width
    low, high = a * (s * a + d0 * b), b * (s * b + d1 * a)
    slope = (s / (low + high)) ** 2 * (d1 * a * a + 2 * s * a * b + d0 * b * b)
    return (x0 + width * a, 1 / slope) if inverse else (y0 + height * low / (low + high), slope)


FAMILY = RationalQuadraticSpline
