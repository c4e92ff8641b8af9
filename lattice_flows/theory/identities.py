"""Exact identities that test whether fields belong to an action.

Integrating by parts gives ⟨v · ∂S/∂φ⟩ = ⟨div v⟩ for any smooth v(φ). The observable `schwinger_dyson` is the case v =
φ. A flow that is used without a Metropolis test can pass that one exactly, since training tunes its scale. So imported
fields must pass these three as well.
"""

import jax
from jax import Array
from jaxtyping import Float

from lattice_flows.theory.base import Action
from lattice_flows.theory.space import Space


def identities(action: Action, space: Space, phi: Float[Array, "batch *field"]) -> dict[str, Float[Array, " batch"]]:
    """Return (v · ∂S/∂φ − div v)/V of each field, whose mean must be 0."""
    force, axes = jax.grad(lambda f: action(f).sum())(phi), tuple(range(1, 1 + len(space.shape)))

    def mean(density: Array) -> Array:
        return density.reshape(len(phi), -1).sum(1) / space.volume

    found = {
        "cubic": mean(phi**3 * force - 3 * phi**2),  # v = φ³ tests the shape of the potential
        "uniform": mean(phi.mean(axes, keepdims=True) * force - 1 / space.volume),  # v = M tests the slowest mode
    }
    for axis, side in enumerate(space.shape):  # v = φ(x + μ) tests each direction's links
        if side > 1:
            found[f"link{axis}"] = mean(jax.numpy.roll(phi, 1, axis + 1) * force)
    return found
