"""The site function for a field of N components. It commutes with every rotation and reflection of those.

The networks of `site` stay as they are, with vectors for all that is odd, and with u·u in the place of u². The stack h
becomes one of the article's radial bijections, each about its own centre γ:

    x → γ + (x − γ) f(r)/r,    r = |x − γ|,    log-determinant log f′(r) + (N − 1) log(f(r)/r)

f is a scalar bijection whose odd parameters are zero, so that f(0) = 0. A last step stretches the result along one
vector n, as a site is stiffer along its neighbours' field than across it:

    y = o₀ + spread · (shift + scale · (1 + κ n nᵀ) (h(z + centre) − centre))
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.lax import rsqrt, stop_gradient
from jaxtyping import Float

from lattice_flows.bijections import Bijection, StackSpec
from lattice_flows.bijections.numerics import bounded_exp
from lattice_flows.flows.site import PerSite, Seen, SiteWeights, head_outputs, log_normal

SiteVectors = Float[Array, "component site"]
_LEAST_SQUARE = 1e-16  # of a radius, so that f(r)/r has a value at the centre


def radial(f: Bijection, x: SiteVectors, *, inverse: bool) -> tuple[SiteVectors, PerSite]:
    """Apply an odd bijection, or its inverse, to the vectors' lengths. Return them and the log-determinant."""
    square = _dot(x, x) + _LEAST_SQUARE
    reciprocal = rsqrt(square)
    length, slope = f.transform(square * reciprocal, inverse=inverse)
    ratio = length * reciprocal
    if f.slope_bits is not None and len(x) <= 4:  # then one logarithm will do, of a product that cannot overflow
        return x * ratio, jnp.log(slope * ratio ** (len(x) - 1))
    return x * ratio, (slope if f.slope_bits is None else jnp.log(slope)) + (len(x) - 1) * jnp.log(ratio)


class _SiteMap(NamedTuple):
    layers: list[tuple[Bijection, SiteVectors]]  # f and γ
    centre: SiteVectors
    axis: SiteVectors  # n, which is shorter than 1
    stretch: PerSite  # κ, which is above −1
    log_scale: PerSite
    shift: SiteVectors

    def forward(self, z: SiteVectors) -> tuple[SiteVectors, PerSite]:
        x, log_det = self._through_layers(z, inverse=False)
        x = x + self.stretch * _dot(self.axis, x) * self.axis
        return self.shift + jnp.exp(self.log_scale) * x, log_det + self._log_volume()

    def inverse(self, y: SiteVectors) -> tuple[SiteVectors, PerSite]:
        x = (y - self.shift) * jnp.exp(-self.log_scale)
        x = x - self.stretch * _dot(self.axis, x) / self._lengthening() * self.axis
        z, log_det = self._through_layers(x, inverse=True)
        return z, log_det - self._log_volume()

    def _through_layers(self, x: SiteVectors, *, inverse: bool) -> tuple[SiteVectors, PerSite]:
        x, total = x + self.centre, jnp.zeros_like(x[0])
        for f, gamma in reversed(self.layers) if inverse else self.layers:
            moved, log_det = radial(f, x - gamma, inverse=inverse)
            x, total = gamma + moved, total + log_det
        return x - self.centre, total

    def _lengthening(self) -> PerSite:
        return 1 + self.stretch * _dot(self.axis, self.axis)

    def _log_volume(self) -> PerSite:
        return len(self.axis) * self.log_scale + jnp.log(self._lengthening())


def draw(stack: StackSpec, weights: SiteWeights, seen: Seen, z: SiteVectors) -> tuple[SiteVectors, PerSite]:
    """Return the value that standard normal noise gives each site, and its log-density, less N log √2π."""
    y, log_det = _site_map(stack, weights, seen).forward(z)
    return y, log_normal(z).sum(0) - log_det


def invert(stack: StackSpec, weights: SiteWeights, seen: Seen, y: SiteVectors) -> tuple[SiteVectors, PerSite]:
    """Return the noise behind each site's value, and the same log-density."""
    z, log_det = _site_map(stack, weights, seen).inverse(y)
    return z, log_normal(z).sum(0) + log_det


def draw_for_path_gradient(
    stack: StackSpec, weights: SiteWeights, seen: Seen, z: SiteVectors
) -> tuple[SiteVectors, PerSite]:
    """Return what `draw` does, but with a log-density that depends on the weights only through the values."""
    y, _ = draw(stack, weights, seen, z)
    return y, invert(stack, stop_gradient(weights), seen, y)[1]


def _site_map(stack: StackSpec, weights: SiteWeights, seen: Seen) -> _SiteMap:
    """A family with several odd parameters uses only one."""
    mean, (*gammas, turn, shift, centre), (*raw_even, stretch, log_scale) = head_outputs(weights, seen)
    layers = zip(stack.build(raw_even, [0.0] * stack.n_odd).layers, gammas, strict=False)
    axis = 2 * mean + turn  # it is then about 1 long where the neighbours agree
    return _SiteMap(
        list(layers),
        centre,
        axis * rsqrt(1 + _dot(axis, axis)),
        bounded_exp(stretch) - 1,
        log_scale + weights.stencil.log_spread,
        mean + shift * weights.stencil.spread,
    )


def _dot(a: SiteVectors, b: SiteVectors) -> PerSite:
    return (a * b).sum(0)
