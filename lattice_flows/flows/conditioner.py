"""The network of a coupling layer: from the values on a stencil to a scalar bijection of the site at its centre.

Applied at every site of a mask, it is a convolutional network: one periodic convolution over the stencil, then
pointwise layers. Every feature is either odd or even in the field, and so is every parameter of the bijection,
which makes the layer commute with φ → −φ.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float

from lattice_flows.bijections import Affine, Stack, StackSpec
from lattice_flows.flows.variables import fixed, parameter

Weights = dict[str, Array]
_SHARED_GAIN = 2.5  # shared weights learn from many sites at once, so an optimizer step may move them further


class Sizes(NamedTuple):
    """Features after the convolution, in the bottleneck (of each parity), and in the head."""

    width: int
    bottleneck: int
    head: int


class Conditioner(nnx.Module):
    """Several stencil networks, and the heads that turn their few outputs into a bijection.

    A site's conditional density is exp(−V(φ)) times a smooth factor that a few cumulants of its surroundings
    describe. Each stencil geometry has its own network for those; one head, shared by all, learns the shapes.

    `linear` (network, neighbour) and `spread` (network,) give the mean and width at the start of training, and
    `reach` (network, neighbour) how strongly each neighbour feeds the features then.
    """

    def __init__(
        self,
        *,
        linear: np.ndarray,
        spread: np.ndarray,
        reach: np.ndarray,
        sizes: Sizes,
        stack: StackSpec,
        symmetric: bool,
        heads: int,
        rng: np.random.Generator,
    ) -> None:
        self.stack, self.symmetric = stack, symmetric
        self.linear, self.spread = fixed(linear), fixed(spread)
        (networks, neighbours), (width, bottleneck, head) = linear.shape, sizes

        def random(*shape: int) -> np.ndarray:
            return rng.normal(size=shape)

        taps = np.zeros((networks, width + 1, neighbours + (not symmetric)))
        # A far neighbour matters little, so its weights are learnt in small units and pick up little noise.
        unit = np.sqrt(np.maximum(reach / np.maximum(reach.max(1, keepdims=True), 1e-3), 1e-3))
        self.unit = fixed(np.pad(unit, ((0, 0), (0, int(not symmetric))), constant_values=1))
        start = (
            random(networks, width, neighbours) * reach[:, None] + 0.7 * random(networks, width, 1) * linear[:, None]
        )
        taps[:, 1:, :neighbours] = start / unit[:, None]
        own = {"taps": taps}
        n_odd, n_even = (bottleneck, bottleneck) if width else (1, 0)
        if width:
            later = np.arange(bottleneck)[:, None] > 0
            own["odd"] = 0.1 * later * random(networks, bottleneck, width)
            own["even"] = 0.1 * later * random(networks, bottleneck, width + 1)
        shared = {
            "head_odd": 0.3 * random(heads, head, n_odd),
            "head_even": 0.5 * random(heads, head, n_even + 1),
            "out_odd": np.zeros((heads, stack.n_odd + 2, head + 1)),
            "out_even": np.zeros((heads, stack.n_even + 1, head + n_even + 1)),
        }
        shared["head_odd"][..., 0] = np.geomspace(0.4, 2, head)
        shared["out_odd"][:, -1, -1] = 1.5  # the stack's centre starts near φ = 0, where the potential has its own
        shared["out_even"][:, -1, head] = bool(width)
        self.own = nnx.Dict({name: parameter(w) for name, w in own.items()})
        self.shared = nnx.Dict({k: parameter(w / _SHARED_GAIN) for k, w in shared.items()})

    def own_weights(self) -> Weights:
        """Return each stencil network's weights, with the fixed parts folded in, along a leading axis."""
        weights = {name: value[...] for name, value in self.own.items()}
        spread, linear = self.spread[...], self.linear[...]
        # The mean is learnt in units of the width, which may be far smaller than the field.
        taps, padding = weights["taps"] * self.unit[...][:, None], ((0, 0), (0, int(not self.symmetric)))
        mean = taps[:, 0] * spread[:, None] + jnp.pad(linear, padding)
        weights["taps"] = jnp.concatenate([mean[:, None], taps[:, 1:]], axis=1)
        if "odd" in weights:
            weights["odd"] = weights["odd"] * spread[:, None, None]
        return weights | {"log_spread": jnp.log(spread)}

    def head_weights(self) -> Weights:
        """Return each head's weights along a leading axis."""
        return {name: _SHARED_GAIN * value[...] for name, value in self.shared.items()}

    def bijection(self, w: Weights, seen: Float[Array, "neighbour site"]) -> Stack:
        """Return the bijection of each site, given the weights of one network and one head."""
        features = dense(w["taps"], seen)
        odd, even = features[:1], []
        if "odd" in w:
            u = features[1:]
            t = 1 / jnp.sqrt(1 + u * u)
            odd = dense(w["odd"], u * t) + odd * (np.arange(len(w["odd"])) == 0)[:, None]
            even = [dense(w["even"], t - 0.7)]
        u, v = dense(w["head_odd"], odd), dense(w["head_even"], *even)
        t = 1 / jnp.sqrt(1 + u * u + v * v)
        *raw_odd, shift, centre = jnp.unstack(dense(w["out_odd"], u * t, odd[:1]))
        *raw_even, log_scale = jnp.unstack(dense(w["out_even"], t, *even))
        last = Affine(log_scale + w["log_spread"], odd[0] + shift * jnp.exp(w["log_spread"]))
        return Stack((Affine(0.0, centre), *self.stack.build(raw_even, raw_odd).layers, Affine(0.0, -centre), last))


def dense(weights: Array, *blocks: Array) -> Array:
    """Multiply the rows of all blocks by the matrix; a column left over is the bias."""
    *parts, bias = jnp.split(weights, np.cumsum([0, *map(len, blocks)])[1:].tolist(), axis=1)
    # Anything below HIGHEST is TF32 on a GPU, where sampling and log_prob could then round differently.
    terms = [
        part * block if len(block) == 1 else jnp.matmul(part, block, precision=jax.lax.Precision.HIGHEST)
        for part, block in zip(parts, blocks, strict=True)
    ]
    terms += [bias] if bias.size else []
    return sum(terms[1:], terms[0])
