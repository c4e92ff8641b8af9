"""Radial layers: y = c + (x − c) f(r)/r, with r = ‖s ⊙ (x − c)‖ and f(r) = h(r) − h(0) for a stack h.

The log-determinant is log f′(r) + (dim − 1) log(f(r)/r), also where h depends on the direction.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from lattice_flows.bijections import Stack, StackSpec
from lattice_flows.flows.site import dense
from lattice_flows.flows.variables import parameter
from lattice_flows.flows.vector.base import (
    Families,
    Layer,
    Network,
    Seed,
    Split,
    Vectors,
    build,
    starting_raw,
    total,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Radial(Layer):
    """A radial layer with a learnt centre and scales, alike in all directions. The centre starts at `centre`."""

    def __init__(self, dim: int, stack: Families, *, centre: ArrayLike = 0.0, seed: Seed = 0) -> None:
        self.dim, self.stack = dim, StackSpec(stack)
        self.centre, self.log_scale = parameter(np.broadcast_to(np.asarray(centre), dim)), parameter(np.zeros(dim))
        self._start(np.random.default_rng(seed))

    def _start(self, rng: np.random.Generator) -> None:
        self.raw = parameter(starting_raw(self.stack, 1, rng))

    def _raw(self, direction: Vectors) -> Array:
        return self.raw[...]

    def radius(self, r: ArrayLike, direction: Vectors) -> Array:
        """Return f(r) along unit vectors, given as (dim, batch)."""
        h = build(self.stack, self._raw(direction))
        return h.forward(r)[0] - h.forward(0.0)[0]

    def transform(self, x: Vectors, *, inverse: bool) -> tuple[Vectors, Array]:
        centre, log_scale = self.centre[...][:, None], self.log_scale[...][:, None]
        return _move(x, centre, log_scale, lambda direction: build(self.stack, self._raw(direction)), inverse)

    def plot(self, ax: Axes | None = None, *, reach: float = 3.0) -> Axes:
        """In two dimensions, draw f(r, φ) up to r = `reach`."""
        import matplotlib.pyplot as plt

        if self.dim != 2:
            raise ValueError(f"f(r, φ) can be drawn in two dimensions, not in {self.dim}")
        ax = ax or plt.subplots(layout="constrained")[1]
        angle, r = np.linspace(-np.pi, np.pi, 181), np.linspace(0, reach, 200)
        f = np.broadcast_to(self.radius(r[:, None], jnp.array([np.cos(angle), np.sin(angle)])), (len(r), len(angle)))
        ax.figure.colorbar(ax.contourf(angle, r, f, 24), ax=ax, label="f(r, φ)")
        ax.set(xlabel="φ", ylabel="r")
        return ax


class FourierRadial(Radial):
    """A radial layer in two dimensions, each of whose raw parameters is a Fourier series in the angle."""

    def __init__(self, stack: Families, *, modes: int, centre: ArrayLike = 0.0, seed: Seed = 0) -> None:
        self.modes = modes
        super().__init__(2, stack, centre=centre, seed=seed)

    def _start(self, rng: np.random.Generator) -> None:
        self.raw = parameter(starting_raw(self.stack, 2 * self.modes + 1, rng))

    def _raw(self, direction: Vectors) -> Array:
        cos, sin = direction
        waves = [jnp.ones_like(cos), jnp.zeros_like(cos)]
        for _ in range(self.modes):
            waves += [waves[-2] * cos - waves[-1] * sin, waves[-2] * sin + waves[-1] * cos]
        return dense(self.raw[...], jnp.stack(waves[2:])) if self.modes else self.raw[...]


class NetworkRadial(Radial):
    """A radial layer whose raw parameters a network makes from the direction."""

    def __init__(
        self, dim: int, stack: Families, *, hidden: Sequence[int] = (32, 32), centre: ArrayLike = 0.0, seed: Seed = 0
    ) -> None:
        self.hidden = tuple(np.ravel(hidden).tolist())
        super().__init__(dim, stack, centre=centre, seed=seed)

    def _start(self, rng: np.random.Generator) -> None:
        self.network = Network(self.dim, self.hidden, starting_raw(self.stack, 1, rng)[:, 0], rng)

    def _raw(self, direction: Vectors) -> Array:
        return self.network(direction)


class RadialCoupling(Layer):
    """A radial map of the components where `mask` is True, with a centre, scales and stack made from the rest."""

    def __init__(
        self, mask: Sequence[bool], stack: Families, *, hidden: Sequence[int] = (32, 32), seed: Seed = 0
    ) -> None:
        self.dim, self.stack, self.split, rng = len(mask), StackSpec(stack), Split(mask), np.random.default_rng(seed)
        start = np.append(np.zeros(2 * self.split.active), starting_raw(self.stack, 1, rng))
        self.network = Network(self.split.frozen, hidden, start, rng)

    def transform(self, x: Vectors, *, inverse: bool) -> tuple[Vectors, Array]:
        active, frozen = self.split.apart(x)
        centre, log_scale, raw = jnp.split(self.network(frozen), [len(active), 2 * len(active)])
        moved, log_det = _move(active, centre, 2 * jnp.tanh(log_scale / 2), lambda _: build(self.stack, raw), inverse)
        return self.split.together(moved, frozen), log_det


def _move(
    x: Vectors, centre: Array, log_scale: Array, stack: Callable[[Vectors], Stack], inverse: bool
) -> tuple[Vectors, Array]:
    offset = x - centre
    scaled = offset * jnp.exp(log_scale)
    square, info = total(scaled * scaled), jnp.finfo(x.dtype)
    off_centre = square > info.eps**4
    length = jnp.sqrt(jnp.where(off_centre, square, 1))
    r, h = jnp.where(off_centre, length, 0), stack(jnp.where(off_centre, scaled / length, 0))
    origin, first = h.transform(jnp.zeros(1, x.dtype), inverse=False)
    start, end, first = (origin, 0, -first) if inverse else (0, origin, first)
    value, log_slope = h.transform(start + r, inverse=inverse)

    @jax.checkpoint
    def mean_slope() -> Array:
        middle = h.transform(start + r / 2, inverse=inverse)[1]
        return jnp.broadcast_to(jnp.exp(first) + 4 * jnp.exp(middle) + jnp.exp(log_slope), r.shape) / 6

    # Near the centre the difference quotient cancels, so there f(r)/r is the mean slope, by Simpson's rule.
    near = r < info.eps**0.3
    ratio = jnp.where(near, jax.lax.cond(near.any(), mean_slope, lambda: r), (value - end) / jnp.where(near, 1, r))
    return centre + offset * ratio, log_slope + (len(x) - 1) * jnp.log(ratio)
