"""The site function, the unit of every lattice flow: (weights, stencil values x, noise z) → (value y, log-density).

Given its surroundings, a site's density is exp(−V(y)) times a smooth factor that a few numbers describe. The
*stencil network*, of which each geometry has its own, finds those numbers:

    (m, u) = T x + f (F x′)              m is the site's mean if the field is Gaussian
    t      = 1/√(1 + u²)
    o      = O (u t) + (m, 0, …)         odd in x
    e      = E (t − 0.7) + bias          even in x

x are the near neighbours. Any far ones, x′, matter only through one weighted sum, and so cost little.

u t and t are the sine and the cosine of arctan u: both bounded, one odd and one even. The final tier has no u, and so
o = m and no e. The *head*, which a whole tier shares, turns o and e into a bijection:

    u′ = A o,    v′ = B e + bias,    t′ = 1/√(1 + u′² + v′²)
    (odd parameters of h, shift, centre) = C (u′ t′, o₀)
    (even parameters of h, log scale)    = D (t′, e) + bias

    y = o₀ + spread · (shift + scale · (h(z + centre) − centre))

h is a stack of analytic bijections, which gives the density its shape, and `centre` says where in the noise it acts.
`spread` is the site's width at the start of training; `shift` and `scale` correct the mean and the width.

Since the parities are kept apart, x → −x and z → −z give y → −y exactly, and so q(φ) = q(−φ). A flow that
need not be symmetric has a bias in T too. At all sites of a mask together, this is a convolutional network: one
convolution, then pointwise layers.

With several components, every odd array has one more axis before the sites', and T has a bias for each component.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import rsqrt, stop_gradient
from jaxtyping import Float

from lattice_flows.bijections import Affine, Stack, StackSpec
from lattice_flows.device.linear_algebra import matmul

_TYPICAL_T = 0.7  # t at |u| = 1; taking it off keeps the even features near zero

Seen = Float[Array, "neighbour *component site"]
PerSite = Float[Array, " site"]


class StencilWeights(NamedTuple):
    """A network of width 0 has only m, and no `odd` or `even`. One with no far neighbours has no `far` or `feed`."""

    taps: Array  # T
    far: Array | None  # F, as one row that ends in a bias
    feed: Array | None  # f, as one column
    odd: Array | None  # O
    even: Array | None  # E
    spread: Array
    log_spread: Array


class HeadWeights(NamedTuple):
    head_odd: Array  # A
    head_even: Array  # B
    out_odd: Array  # C
    out_even: Array  # D


class SiteWeights(NamedTuple):
    stencil: StencilWeights
    head: HeadWeights


def draw(stack: StackSpec, weights: SiteWeights, seen: Seen, z: PerSite) -> tuple[PerSite, PerSite]:
    """Return the value that standard normal noise gives each site, and its log-density, less log √2π."""
    y, log_slope = move(stack, weights, seen, z)
    return y, log_normal(z) - log_slope


def invert(stack: StackSpec, weights: SiteWeights, seen: Seen, y: PerSite) -> tuple[PerSite, PerSite]:
    """Return the noise behind each site's value, and the same log-density."""
    z, log_slope = move_back(stack, weights, seen, y)
    return z, log_normal(z) + log_slope


def move(stack: StackSpec, weights: SiteWeights, seen: Seen, z: PerSite) -> tuple[PerSite, PerSite]:
    """Return each site's image and the log of the slope, as a coupling layer needs them."""
    return bijection(stack, weights, seen).forward(z)


def move_back(stack: StackSpec, weights: SiteWeights, seen: Seen, y: PerSite) -> tuple[PerSite, PerSite]:
    return bijection(stack, weights, seen).inverse(y)


def draw_for_path_gradient(stack: StackSpec, weights: SiteWeights, seen: Seen, z: PerSite) -> tuple[PerSite, PerSite]:
    """Return what `draw` does, but with a log-density that depends on the weights only through the values."""
    y, log_slope = move(stack, weights, seen, z)
    # One Newton step from z inverts the map at fixed weights, exactly to first order.
    frozen = bijection(stack, stop_gradient(weights), seen)
    z = z + (y - frozen.forward(z)[0]) * stop_gradient(jnp.exp(-log_slope))
    log_slope = frozen.forward(z)[1]
    return y, log_normal(z) - log_slope


def bijection(stack: StackSpec, weights: SiteWeights, seen: Seen) -> Stack:
    """Return the map z → y of each site."""
    spread, log_spread = weights.stencil.spread, weights.stencil.log_spread
    mean, (*raw_odd, shift, centre), (*raw_even, log_scale) = head_outputs(weights, seen)
    h = stack.build(raw_even, raw_odd)
    placed = Affine(log_scale + log_spread, mean + shift * spread)
    return Stack((Affine(0.0, centre), *h.layers, Affine(0.0, -centre), placed))


def head_outputs(weights: SiteWeights, seen: Seen) -> tuple[PerSite, Sequence[PerSite], Sequence[PerSite]]:
    """Return o₀, and the odd and the even numbers that the head gives."""
    head, (odd, even) = weights.head, _features(weights.stencil, seen)
    u, v = dense(head.head_odd, odd), dense(head.head_even, *even)
    t = rsqrt(1 + _square(u) + v * v)
    return odd[0], jnp.unstack(dense(head.out_odd, _times(u, t), odd[:1])), jnp.unstack(dense(head.out_even, t, *even))


def _features(weights: StencilWeights, seen: Seen) -> tuple[Array, list[Array]]:
    """Return o, and a list that holds e if there is one."""
    if weights.far is None or weights.feed is None:
        convolved = dense(weights.taps, seen)
    else:
        biases = math.prod(seen.shape[1:-1])
        near, far = jnp.split(seen, [len(seen) - (weights.far.shape[1] - biases)])
        convolved = dense(weights.taps, near) + dense(weights.feed, dense(weights.far, far))
    mean, u = convolved[:1], convolved[1:]
    if weights.odd is None or weights.even is None:
        return mean, []
    t = rsqrt(1 + _square(u))
    is_first = _like(mean, np.arange(len(weights.odd))[:, None] == 0)
    return dense(weights.odd, _times(u, t)) + mean * is_first, [dense(weights.even, t - _TYPICAL_T)]


def _square(odd: Array) -> Array:
    return (odd * odd).sum(1) if odd.ndim > 2 else odd * odd


def _times(odd: Array, even: Array) -> Array:
    return odd * (even[:, None] if odd.ndim > 2 else even)


def _like(block: Array, columns: Any) -> Any:
    """Return a matrix of one column, or of one for each component, so that it broadcasts against a block."""
    return columns[..., None] if block.ndim > 2 else columns


def dense(matrix: Array, *blocks: Array) -> Array:
    """Multiply the matrix with the blocks, as if they stood one above the other. What is left over is the bias."""
    ends = np.cumsum([0, *map(len, blocks)])[1:].tolist()
    *parts, bias = jnp.split(matrix, ends, axis=1)
    pairs = zip(parts, blocks, strict=True)
    # A product with one row is elementwise, which XLA fuses with what follows.
    terms = [_like(block, part) * block if len(block) == 1 else _product(part, block) for part, block in pairs]
    terms += [_like(terms[0], bias) if terms else bias] if bias.size else []
    return sum(terms[1:], terms[0])


def _product(matrix: Array, block: Array) -> Array:
    return matmul(matrix, block.reshape(len(block), -1)).reshape(len(matrix), *block.shape[1:])


def log_normal(z: Array) -> Array:
    """Return the standard normal log-density of each entry, less log √2π."""
    return -0.5 * z * z
