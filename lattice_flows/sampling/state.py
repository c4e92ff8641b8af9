"""The state of a set of chains, and what a kernel needs to know of its target."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from lattice_flows.theory import Theory
from lattice_flows.theory.landscape import Terrain
from lattice_flows.theory.measurements import Action, measure
from lattice_flows.theory.user_code import wrapped

Observables = Mapping[str, Callable[[Any], Any]]


class Chains(NamedTuple):
    """Fields with their measurements, and their log-weight −S − log q under the flow, which HMC leaves stale."""

    phi: Float[Array, "chain *lattice"]
    values: dict[str, Array]
    log_weight: Float[Array, " chain"]


class Target(NamedTuple):
    """An action, and any further observables, each a function of one field. HMC's companions need the terrain."""

    action: Action
    observables: dict[str, Callable[[Array], Array]]
    terrain: Terrain | None = None

    @classmethod
    def of(cls, theory: Theory, observables: Observables | None, terrain: Terrain | None = None) -> Target:
        return cls(theory.action_pytree(), {name: wrapped(f) for name, f in (observables or {}).items()}, terrain)

    def chains(self, phi: Float[Array, "chain *lattice"], log_q: Array | float = 0.0) -> Chains:
        """Measure the fields. A weight that is not finite becomes −inf, which no chain accepts."""
        values = measure(self.action, phi)
        for name, function in self.observables.items():
            values[name] = jax.vmap(function)(phi.astype(float)).astype(float)
            if values[name].ndim != 1:
                raise ValueError(f"the observable {name!r} must return one number for a field")
        log_weight = -values["action_density"] * phi[0].size - log_q
        return Chains(phi, values, jnp.where(jnp.isfinite(log_weight), log_weight, -jnp.inf))


def select(choice: Bool[Array, " #chain"], new: Any, old: Any) -> Any:
    """Take each chain's entries from `new` where it is chosen, and from `old` elsewhere."""
    return jax.tree.map(lambda a, b: jnp.where(jnp.reshape(choice, (-1,) + (1,) * (a.ndim - 1)), a, b), new, old)
