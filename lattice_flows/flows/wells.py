"""The site function for a potential with two deep wells, as towards the Ising limit.

A bijection of Gaussian noise would have to leap across the barrier, at a place that moves with the neighbours. So here
the well is a choice of its own, and the bijection only shapes it:

    s = ±1,  with the log-odds ℓ for +1
    x = z + s μ                            its density is a mixture of two Gaussians
    y = shift + scale · h(x + offset)

All these numbers come from the networks and the head of `site`. No path leads from ℓ to y, so such a flow learns by the
score function. The noise has two rows: z, and one that decides s.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from lattice_flows.bijections import Affine, Stack, StackSpec
from lattice_flows.flows.site import PerSite, Seen, SiteWeights, head_outputs, log_normal

_DISTANCE = 4.0  # μ at the start, when the wells lie at ±1 and so are a quarter wide
_GENTLE = 0.3  # a narrow well feels a change of the numbers that place it all the more


class _Wells(NamedTuple):
    log_odds: PerSite
    distance: PerSite
    bijection: Stack

    def log_density(self, x: PerSite) -> PerSite:
        """Return the mixture's, less log √2π."""
        half = self.log_odds / 2
        both = jnp.logaddexp(log_normal(x - self.distance) + half, log_normal(x + self.distance) - half)
        return both - jnp.logaddexp(half, -half)


def draw(stack: StackSpec, weights: SiteWeights, seen: Seen, noise: Float[Array, "2 site"]) -> tuple[PerSite, PerSite]:
    """Return the value that standard normal noise gives each site, and its log-density, less log √2π."""
    wells, (z, luck) = _wells(stack, weights, seen), jnp.unstack(noise)
    # The rarer well's chance is compared, since a small number is resolved more finely than one near 1.
    is_rarer = jax.lax.erfc(luck * math.sqrt(0.5)) / 2 < jax.nn.sigmoid(-abs(wells.log_odds))
    x = z + jnp.where((wells.log_odds < 0) == is_rarer, wells.distance, -wells.distance)
    y, log_slope = wells.bijection.forward(x)
    return y, wells.log_density(x) - log_slope


def invert(stack: StackSpec, weights: SiteWeights, seen: Seen, y: PerSite) -> tuple[PerSite, PerSite]:
    """Return the x behind each site's value, and the same log-density."""
    wells = _wells(stack, weights, seen)
    x, log_slope = wells.bijection.inverse(y)
    return x, wells.log_density(x) + log_slope


def _wells(stack: StackSpec, weights: SiteWeights, seen: Seen) -> _Wells:
    _, (*raw_odd, offset, shift, field), (*raw_even, distance, log_scale) = head_outputs(weights, seen)
    placed = Affine(_GENTLE * log_scale - math.log(_DISTANCE), _GENTLE * shift)
    layers = Affine(0.0, _GENTLE * offset), *stack.build(raw_even, raw_odd).layers, placed
    return _Wells(2 * field, _DISTANCE + distance, Stack(layers))
