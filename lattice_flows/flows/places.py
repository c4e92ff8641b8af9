"""Networks for a lattice whose sites are not all alike.

The plan is that of a periodic lattice, and its networks stay shared. Sites that share one, and whose stencils cross the
boundaries in the same way, make up a *place*. A place's weights are its network's, with two changes:

- Each neighbour's taps are multiplied by its factor: −1 across an antiperiodic boundary, and 0 beyond a wall.
- If translations are broken, the place adds weights of its own. With `by_site`, every site is a place.

So an antiperiodic flow is a periodic one that has been twisted, and has no more weights.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from lattice_flows.flows.conditioner import Conditioner
from lattice_flows.flows.plan import Tier
from lattice_flows.flows.site import StencilWeights
from lattice_flows.flows.stencils import ABSENT
from lattice_flows.flows.variables import fixed, parameter
from lattice_flows.theory.lattice import coordinates, shortest
from lattice_flows.theory.space import Space

_OWN_GAIN = 0.5  # a place learns from few sites, so an optimizer step moves it less far than a shared network


class PlaceTable(NamedTuple):
    of_site: np.ndarray  # (site,)
    network: np.ndarray  # (place,)
    factors: np.ndarray  # (place, neighbour)

    @classmethod
    def of(cls, tier: Tier, space: Space, *, by_site: bool) -> PlaceTable:
        """Stored models depend on the order of the places."""
        points = coordinates(space.shape).astype(np.int32)
        here, planned = points[tier.sites][:, None], tier.offsets[tier.network].astype(np.int32)
        found = shortest(points[tier.stencil] - here, space.shape)
        # On a short side, two offsets can lead to one site. Geometries that were merged know only their near offsets.
        ends = here + np.where(((planned - found) % space.shape == 0).all(-1, keepdims=True), planned, found)
        factors = np.where(tier.stencil == ABSENT, 1, space.factor(np.moveaxis(ends, -1, 0))).astype(np.int8)
        kinds = tier.sites[:, None] if by_site else np.column_stack([tier.network.astype(np.int16), factors])
        _, examples, of_site = np.unique(kinds, axis=0, return_index=True, return_inverse=True)
        return cls(of_site, tier.network[examples], factors[examples])


class Places(nnx.Module):
    """With `signed`, the networks see the peak's sign before their stencil."""

    def __init__(self, table: PlaceTable, shared: Conditioner, *, signed: bool, has_own: bool) -> None:
        factors = np.pad(table.factors.astype(float), ((0, 0), (int(signed), 0)), constant_values=1)
        near, far = np.split(factors, [factors.shape[1] - shared.far_neighbours], axis=1)
        ends_in_bias = (0, 0), (0, 0 if shared.symmetric else 1)
        self.network = fixed(table.network)
        self.near = fixed(np.pad(near, ends_in_bias, constant_values=1))
        self.far = fixed(np.pad(far, ((0, 0), (0, 1))))
        shapes = {name: (len(near), *matrix.shape[1:]) for name, matrix in shared.networks.items() if has_own}
        self.own = nnx.Dict({name: parameter(np.zeros(shape)) for name, shape in shapes.items()})

    def stored(self) -> dict[str, nnx.Variable]:
        return {f"own_{name}": self.own[name] for name in sorted(self.own)}

    def adopt(self, other: Places) -> None:
        """Take over another's own weights, if its places are the same."""
        ours, theirs = ({name: own.shape for name, own in one.own.items()} for one in (self, other))
        if ours == theirs and np.array_equal(self.near[...], other.near[...]):
            for name, own in self.own.items():
                own[...] = other.own[name][...]

    def stencil_weights(self, shared: Conditioner) -> StencilWeights:
        """Return those of every place."""
        network = self.network[...]
        weights = jax.tree.map(lambda of_networks: of_networks[network], shared.stencil_weights())
        far = None if weights.far is None else weights.far * self.far[...][:, None]
        weights = weights._replace(taps=weights.taps * self.near[...][:, None], far=far)
        if not self.own:
            return weights
        changes = shared.changes(network, {name: _OWN_GAIN * own[...] for name, own in self.own.items()})
        return weights._replace(**{name: jnp.add(getattr(weights, name), change) for name, change in changes.items()})
