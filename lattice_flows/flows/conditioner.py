"""The weights of the site functions of one tier: how they start, and in which units they are learnt.

An optimizer step moves every learnt number by about as much. So the matrices of `site` are learnt in units in which
such a step does about as much to the density. With the learnt numbers on the right, by their names in a file:

    row m of T    = linear + spread · unit · taps₀        `linear` and `spread` are the mean's weights and the width
    rows u of T   =                   unit · taps₁…       at the start; `unit` is small for a far neighbour, which
    O             =          spread · odd                 matters little, and would otherwise only pick up noise
    E             =                   even
    F             = far_start + far · 3/(their number)    `far_start` are the mean's weights, scaled to Σ|F| = 1;
                                                          f is learnt as one more column of T
    A, B, C, D    =          2.5 · (head_odd, head_even, out_odd, out_even)

At the start, taps₀ and the first rows of O and E are zero, and so are C and D but for one entry each. So h is the
identity, and a site is Gaussian with mean `linear` · x and width `spread`. The random entries only need to make the
features differ, at a size near 1 where t bends; their sizes were found by trial.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from lattice_flows.bijections import StackSpec
from lattice_flows.flows.site import HeadWeights, StencilWeights
from lattice_flows.flows.variables import assign, fixed, parameter

_HEAD_GAIN = 2.5  # a head learns from many sites at once, so an optimizer step may move it further
_FAR_GAIN = 3.0  # in units of F's mean entry; not tuned
_LEAST_REACH = 1e-3  # of the nearest neighbour's; no unit may vanish, since weights are divided by it
STENCIL_REACH = 0.6
"""The norm of a stencil's `reach`. The fields have a size near 1, so the features' random part is then about this."""


class Sizes(NamedTuple):
    """The lengths of u, of each of o and e, and of u′; and the head's further outputs of each parity."""

    width: int
    bottleneck: int
    head: int
    further: int = 0


class Start(NamedTuple):
    """The Gaussian that each network begins with, and how strongly each neighbour feeds its features then."""

    linear: np.ndarray  # (network, neighbour)
    spread: np.ndarray  # (network,)
    reach: np.ndarray  # (network, neighbour)
    far: np.ndarray | None = None  # (network, far neighbour): F, whose sum counts above as the last neighbour


class Conditioner(nnx.Module):
    """Several stencil networks, and one head or one for each. Every array begins with the network or the head."""

    def __init__(
        self, start: Start, sizes: Sizes, stack: StackSpec, *, symmetric: bool, heads: int, rng: np.random.Generator
    ) -> None:
        self.stack, self.symmetric = stack, symmetric
        nearest = np.maximum(start.reach.max(1, keepdims=True), _LEAST_REACH)
        unit = np.sqrt(np.maximum(start.reach / nearest, _LEAST_REACH))
        self.linear, self.spread = fixed(start.linear), fixed(start.spread)
        self.far_start = None if start.far is None else fixed(start.far)
        # It is flat so that the optimizer takes it for no matrix.
        self.far = None if start.far is None else parameter(np.zeros(start.far.size))
        self.unit = fixed(np.pad(unit, self._room_for_bias, constant_values=1))

        networks = _starting_networks(start, sizes, rng)
        networks["taps"] = np.pad(networks["taps"] / unit[:, None], ((0, 0), *self._room_for_bias))
        head = _starting_heads(heads, sizes, stack, rng)
        self.networks = nnx.Dict({name: parameter(matrix) for name, matrix in networks.items()})
        self.heads = nnx.Dict({name: parameter(matrix / _HEAD_GAIN) for name, matrix in head.items()})

    @property
    def _room_for_bias(self) -> tuple[tuple[int, int], ...]:
        """The padding that gives an array of (network, neighbour) the bias's column, if T has one."""
        return (0, 0), (0, 0 if self.symmetric else 1)

    @property
    def width(self) -> int:
        return self.networks["taps"].shape[1] - 1

    @property
    def far_neighbours(self) -> int:
        return 0 if self.far_start is None else self.far_start.shape[1]

    @property
    def neighbours(self) -> int:
        """The near and the far ones. In T, the far ones have one column together."""
        return self.linear.shape[1] + max(self.far_neighbours - 1, 0)

    def stored(self) -> dict[str, nnx.Variable]:
        """Return the arrays by their names in a file."""
        networks = {name: self.networks[name] for name in ("even", "odd", "taps") if name in self.networks}
        heads = {name: self.heads[name] for name in ("head_even", "head_odd", "out_even", "out_odd")}
        far = {} if self.far is None or self.far_start is None else {"far": self.far, "far_start": self.far_start}
        return networks | heads | far | {"linear": self.linear, "spread": self.spread, "unit": self.unit}

    def whole_taps(self) -> np.ndarray:
        """Return T beside f F, as (network, row, neighbour), without the bias."""
        taps, far, feed, *_ = jax.device_get(jax.jit(Conditioner.stencil_weights)(self))
        near = taps if self.symmetric else taps[..., :-1]
        return near if far is None else np.concatenate([near, feed * far[..., :-1]], 2)

    def adopt(self, other: Conditioner, network: np.ndarray, taps: np.ndarray) -> None:
        """Take over another's head, and for each network of ours O, E and the spread of the given one of its own.

        `taps` is what `whole_taps` is to give. Its row m becomes the new start.
        """
        ours = {name: np.array(variable[...]) for name, variable in self.stored().items()}
        theirs = {name: np.asarray(variable[...]) for name, variable in other.stored().items()}
        ours |= {name: theirs[name] for name in HeadWeights._fields}
        ours |= {name: theirs[name][network] for name in ("odd", "even", "spread") if name in theirs}
        if "far" in ours:
            taps, ours["far_start"] = _with_one_far_sum(taps, ours["far_start"])
            ours["far"] = np.zeros_like(ours["far"])
        neighbours = taps.shape[2]
        ours["linear"], ours["taps"] = taps[:, 0], np.zeros_like(ours["taps"])
        ours["taps"][:, 1:, :neighbours] = taps[:, 1:] / ours["unit"][:, None, :neighbours]
        if not self.symmetric and not other.symmetric:
            ours["taps"][..., -1] = theirs["taps"][network, :, -1]  # the bias
        assign(self.stored(), ours)

    def stencil_weights(self) -> StencilWeights:
        """Return T, O and E of every network."""
        spread, far = self.spread[...], None
        learnt = self._in_units(slice(None), {name: matrix[...] for name, matrix in self.networks.items()})
        start = jnp.pad(self.linear[...], self._room_for_bias)[:, None]
        taps, feed = self._without_feed(learnt["taps"] + jnp.pad(start, ((0, 0), (0, self.width), (0, 0))))
        if self.far is not None and self.far_start is not None:
            networks, count = self.far_start.shape
            far = self.far_start[...] + _FAR_GAIN / count * self.far[...].reshape(networks, count)
            far = jnp.pad(far, ((0, 0), (0, 1)))[:, None]
        return StencilWeights(taps, far, feed, learnt.get("odd"), learnt.get("even"), spread, jnp.log(spread))

    def changes(self, network: Array, learnt: Mapping[str, Array]) -> dict[str, Array]:
        """Return what further learnt numbers, for these networks, add to their stencil weights."""
        changes = self._in_units(network, learnt)
        changes["taps"], feed = self._without_feed(changes["taps"])
        return changes if feed is None else changes | {"feed": feed}

    def _in_units(self, network: Array | slice, learnt: Mapping[str, Array]) -> dict[str, Array]:
        spread, is_mean = self.spread[...][network, None, None], np.arange(self.width + 1)[:, None] == 0
        units: Any = {"taps": self.unit[...][network, None] * jnp.where(is_mean, spread, 1), "odd": spread, "even": 1}
        return {name: units[name] * numbers for name, numbers in learnt.items()}

    def _without_feed(self, taps: Array) -> tuple[Array, Array | None]:
        """Take the column f out of T."""
        if self.far is None:
            return taps, None
        near, feed, bias = jnp.split(taps, [self.linear.shape[1] - 1, self.linear.shape[1]], axis=2)
        return jnp.concatenate([near, bias], 2), feed

    def head_weights(self) -> HeadWeights:
        """Return A, B, C and D of every head."""
        return HeadWeights(*(_HEAD_GAIN * self.heads[name][...] for name in HeadWeights._fields))


def _with_one_far_sum(taps: np.ndarray, otherwise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return T with the column f, and F, for which f F is nearest to the last columns. Where those are 0, F stays."""
    near, block = np.split(taps, [-otherwise.shape[1]], axis=2)
    _, sizes, directions = np.linalg.svd(block, full_matrices=False)
    far = np.where(sizes[:, :1] > 0, directions[:, 0], otherwise)
    far *= np.where(far.sum(1, keepdims=True) < 0, -1, 1) / np.maximum(abs(far).sum(1, keepdims=True), _LEAST_REACH)
    feed = block @ far[..., None] / np.maximum((far**2).sum(1), _LEAST_REACH**2)[:, None, None]
    return np.concatenate([near, feed], 2), far


def _starting_networks(start: Start, sizes: Sizes, rng: np.random.Generator) -> dict[str, np.ndarray]:
    (networks, neighbours), (width, bottleneck, *_) = start.linear.shape, sizes
    # Each feature is a random mixture of the near neighbours, plus a random multiple of the mean.
    mixture = rng.normal(size=(networks, width, neighbours)) * start.reach[:, None]
    features = mixture + 0.7 * rng.normal(size=(networks, width, 1)) * start.linear[:, None]
    weights = {"taps": np.pad(features, ((0, 0), (1, 0), (0, 0)))}
    if width:
        # The first rows feed the site's mean and width directly, and must not disturb them. The others start small.
        size = 0.1 * (np.arange(bottleneck)[:, None] > 0)
        weights["odd"] = size * rng.normal(size=(networks, bottleneck, width))
        weights["even"] = size * rng.normal(size=(networks, bottleneck, width + 1))
    return weights


def _starting_heads(heads: int, sizes: Sizes, stack: StackSpec, rng: np.random.Generator) -> dict[str, np.ndarray]:
    width, bottleneck, hidden, further = sizes
    n_odd, n_even = (bottleneck, bottleneck) if width else (1, 0)
    head_odd = 0.3 * rng.normal(size=(heads, hidden, n_odd))
    head_odd[..., 0] = np.geomspace(0.4, 2, hidden)  # the features bend at different sizes of the mean
    head_even = 0.5 * rng.normal(size=(heads, hidden, n_even + 1))
    out_odd = np.zeros((heads, stack.n_odd + further + 2, hidden + 1))
    out_odd[:, -1, -1] = 1.5  # centre = 1.5 o₀, near mean/spread, so that h acts around φ = 0 as the potential does
    out_even = np.zeros((heads, stack.n_even + further + 1, hidden + n_even + 1))
    out_even[:, -1, hidden] = 1 if width else 0  # log scale = e₀, so that each network can set its own width
    return {"head_odd": head_odd, "head_even": head_even, "out_odd": out_odd, "out_even": out_even}
