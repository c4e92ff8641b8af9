"""An action as a sum of local terms, each on one link or on one site:

    S = Σ_x Σ_links weight (φ(x + offset) − φ(x))²  +  Σ_x Σ_n c_n φ(x)ⁿ

Whatever needs more of an action than its value reads it from these: the cluster moves, reweighting, the sum over the
field's two signs, and the check that a run is stationary.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from lattice_flows.device.arrays import batch_last, site_sum
from lattice_flows.theory.lattice import Offset, Shape, behind, longest_axes, momenta


class Terms(NamedTuple):
    """It is a pytree, so the couplings are data to compiled code, and one compilation serves a whole scan."""

    links: Mapping[Offset, float] = {}  # the weight of each offset
    potential: Mapping[int, float] = {}  # c_n for each power n

    def action(self, phi: Float[Any, "batch *lattice"]) -> Float[Any, " batch"]:
        """Return S of NumPy or JAX fields."""
        f = batch_last(phi)
        gradient = sum(weight * (behind(f, offset) - f) ** 2 for offset, weight in self.links.items())
        return site_sum(gradient + self.site_potential(f))

    def site_potential(self, f: Any) -> Any:
        """Return Σ c_n φⁿ at every site, by Horner's rule."""
        highest = max(self.potential)
        total = self.potential[highest] * f
        for power in reversed(range(1, highest)):
            total = (total + self.potential[power] if power in self.potential else total) * f
        return total

    def plus(self, other: Terms, times: float = 1.0) -> Terms:
        """Return these terms plus a multiple of others."""

        def added(ours: Mapping[Any, float], theirs: Mapping[Any, float]) -> dict[Any, float]:
            return {key: ours.get(key, 0.0) + times * theirs.get(key, 0.0) for key in {**ours, **theirs}}

        return Terms(added(self.links, other.links), added(self.potential, other.potential))

    def virial(self) -> Terms:
        """Return Σ φ ∂S/∂φ, in which each term counts as often as it holds φ."""
        links = {offset: 2 * weight for offset, weight in self.links.items()}
        return Terms(links, {power: power * value for power, value in self.potential.items()})

    def odd(self) -> dict[int, float]:
        """Return the part of the potential that changes sign with the field."""
        return {power: value for power, value in self.potential.items() if power % 2 and value}

    def links_on(self, shape: Shape) -> dict[Offset, float]:
        """Return the links that join two different sites. One that winds around a short side does not."""
        return {offset: weight for offset, weight in self.links.items() if np.mod(offset, shape).any()}

    def link_cost(self, shape: Shape) -> np.ndarray:
        """Return what the links cost for a wave with unit φ², at every lattice momentum."""
        p = momenta(shape)
        costs = (4 * weight * np.sin(p @ offset / 2) ** 2 for offset, weight in self.links.items())
        return sum(costs, np.zeros(len(p))).reshape(shape)

    def bounds_the_field(self, shape: Shape) -> bool:
        """Whether exp(−S) has a finite integral."""
        highest = max((power for power, value in self.potential.items() if value), default=0)
        if highest > 2:
            return highest % 2 == 0 and self.potential[highest] > 0
        return self.potential.get(2, 0.0) + self.link_cost(shape).min() > 0

    def is_isotropic(self, shape: Shape) -> bool:
        """Whether the links treat the longest axes alike. Only short sides need be tried, as no link is long."""
        first, *others = longest_axes(shape)
        side = 2 * max((abs(step) for offset in self.links for step in offset), default=0) + 1
        cost = self.link_cost((side,) * len(shape))
        return all(np.allclose(cost, cost.swapaxes(first, other)) for other in others)
