"""Mixture-CDF bijections: y = Φ⁻¹(F(x)) turns draws of the mixture F into standard normal ones."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import log_sigmoid, log_softmax, logsumexp
from jax.typing import ArrayLike

import lattice_flows.bijections.normal as normal
from lattice_flows.bijections.base import Family, pytree
from lattice_flows.bijections.numerics import bounded_exp, squash

_GAINS = (0.7, 1.4, 2.8)  # of the components' raw parameters: equal ones would never learn to differ
_MAX_ITERATIONS = 200


@dataclass(frozen=True, eq=False)
class MixtureCDF(Family):
    """F(x) = Σ_k softmax(logits)_k G((x − means_k)/scales_k), with the components along each field's leading axis.

    It works with log F or log(1 − F), whichever is smaller, so nothing saturates and nothing is clamped.
    Raw parameters, for three components: even (logits within ±4; scales between 0.16 and 2.6), odd (means within ±1.5).
    """

    logits: Sequence[ArrayLike]
    means: Sequence[ArrayLike]
    scales: Sequence[ArrayLike]

    n_even = 2 * len(_GAINS)
    n_odd = len(_GAINS)
    has_width = False
    listed = ("logits", "means", "scales")
    bounds: ClassVar = {"scales": (0, math.inf)}

    def __post_init__(self) -> None:
        super().__post_init__()
        if not len(self.logits) == len(self.means) == len(self.scales) > 0:
            raise ValueError("a mixture takes one logit, one mean and one scale for each component")

    @staticmethod
    @abstractmethod
    def _component(u: Array) -> tuple[Array, Array]:
        """Return log G(u) and log(G′(u)/G(u))."""

    @staticmethod
    @abstractmethod
    def _component_inverse(y: Array) -> Array:
        """Return G⁻¹(Φ(y))."""

    @staticmethod
    def _constrain(even: list[Array], odd: list[Array], width: float) -> tuple:
        return (
            tuple(4 * squash(raw, 4.0) for raw in even[: len(_GAINS)]),
            tuple(1.5 * squash(gain * raw, 1.5) for gain, raw in zip(_GAINS, odd, strict=True)),
            tuple(jnp.sqrt(bounded_exp(gain * raw)) for gain, raw in zip(_GAINS, even[len(_GAINS) :], strict=True)),
        )

    def transform(self, x: Array, *, inverse: bool) -> tuple[Array, Array]:
        logits, means, scales = self._parameters_like(x)
        x, *values = jnp.broadcast_arrays(x, *logits, *means, *scales)
        parameters = jnp.stack(values).reshape(3, -1, *x.shape)
        if not inverse:
            return _forward(type(self), x, parameters)
        x = _preimage(type(self), x, parameters)
        return x, -_forward(type(self), x, parameters)[1]

    def gaussianize(self, x: ArrayLike, *, clamp: float = 1e-6) -> Array:
        """Return Φ⁻¹(clip(F(x), clamp, 1 − clamp)). That bounds outliers in data, but is no bijection."""
        if not 0 < clamp < 0.5:
            raise ValueError(f"clamp is {clamp}; keep it between 0 and 0.5, or use forward, which needs none")
        y = self.forward(x)[0]
        lowest = normal.quantile(jnp.asarray(math.log(clamp))).astype(y.dtype)
        return jnp.clip(y, lowest, -lowest)


@pytree
@dataclass(frozen=True, eq=False)
class GaussianMixtureCDF(MixtureCDF):
    """The mixture-CDF bijection with G = Φ. Its tails are linear."""

    @staticmethod
    def _component(u: Array) -> tuple[Array, Array]:
        return normal.log_cdf(u), normal.log_hazard(u)

    @staticmethod
    def _component_inverse(y: Array) -> Array:
        return y


@pytree
@dataclass(frozen=True, eq=False)
class LogisticMixtureCDF(MixtureCDF):
    """The mixture-CDF bijection with G(u) = 1/(1 + exp(−u)). Its tails grow as √x, so it is never the identity."""

    @staticmethod
    def _component(u: Array) -> tuple[Array, Array]:
        return log_sigmoid(u), log_sigmoid(-u)

    @staticmethod
    def _component_inverse(y: Array) -> Array:
        return normal.log_cdf(y) - normal.log_cdf(-y)


@partial(jax.jit, static_argnums=0)
def _forward(kind: type[MixtureCDF], x: Array, parameters: Array) -> tuple[Array, Array]:
    logits, means, scales = parameters
    log_weights, u = log_softmax(logits, axis=0), (x - means) / scales
    # F − ½, summed so that it is exactly odd, picks the side. On the right, 1 − F(x) is F of the mirrored problem.
    size = jnp.exp(kind._component(-abs(u))[0])
    sign = jnp.where((jnp.exp(log_weights) * jnp.sign(u) * (0.5 - size)).sum(0) > 0, -1, 1).astype(x.dtype)
    log_cdfs, log_hazards = kind._component(sign * u)
    y = normal.quantile(logsumexp(log_weights + log_cdfs, axis=0))
    # As a ratio of hazards, the slope holds no difference of large numbers.
    log_slope = logsumexp(log_softmax(log_weights + log_cdfs, axis=0) + log_hazards - jnp.log(scales), axis=0)
    return sign * y, log_slope - normal.log_hazard(y)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _preimage(kind: type[MixtureCDF], y: Array, parameters: Array) -> Array:
    """Newton's method, held inside a bracket: the root lies between those of the components alone."""
    _, means, scales = parameters
    roots = means + scales * kind._component_inverse(y)
    resolution = 2 * jnp.finfo(y.dtype).eps

    def step(state: tuple) -> tuple:
        count, x, low, high, last, done = state
        value, log_slope = _forward(kind, x, parameters)
        low, high = jnp.where(value < y, x, low), jnp.where(value > y, x, high)
        newton = x - (value - y) * jnp.exp(-log_slope)
        sound = (low <= newton) & (newton <= high) & (abs(newton - x) < last / 2)
        arrived = ~(abs(value - y) > resolution * (1 + abs(y))) | (high - low <= resolution * abs(x)) | (newton == x)
        new = jnp.where(done | arrived, x, jnp.where(sound, newton, (low + high) / 2))
        return count + 1, new, low, high, jnp.where(sound, abs(new - x), jnp.inf), done | arrived

    low, high = roots.min(0), roots.max(0)
    start = 0, (low + high) / 2, low, high, jnp.full_like(y, jnp.inf), jnp.zeros_like(y, bool)
    return jax.lax.while_loop(lambda state: (state[0] < _MAX_ITERATIONS) & ~state[-1].all(), step, start)[1]


@_preimage.defjvp
def _preimage_jvp(
    kind: type[MixtureCDF], primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    x = _preimage(kind, *primals)
    (_, log_slope), (moved, _) = jax.jvp(partial(_forward, kind, x), primals[1:], tangents[1:])
    return x, (tangents[0] - moved) * jnp.exp(-log_slope)


FAMILY = GaussianMixtureCDF
