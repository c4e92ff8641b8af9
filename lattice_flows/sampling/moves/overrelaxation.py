"""Overrelaxation: each site in turn is reflected about the mean of its neighbours, with a Metropolis test.

That reflection leaves the links' cost as it is, so it takes a long step and is still accepted often. Unlike a
leapfrog's step, it need not shrink as the lattice grows.
"""

from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from lattice_flows.device.arrays import batch_first, batch_last
from lattice_flows.flows.colouring import colour_ranks
from lattice_flows.kernels.rows import uniform
from lattice_flows.kernels.sweeps import Graph, swept
from lattice_flows.sampling.algorithms import cluster_sweeps
from lattice_flows.sampling.moves.base import Move, Phi, Target, Turn
from lattice_flows.theory.lattice import Offset, Shape, ahead, behind
from lattice_flows.theory.local import LocalAction

_SWEEPS = 3  # more do little for the slow modes, until the clusters have had their turn


class Overrelax(Move):
    """Some sweeps before each cluster update of a large lattice. It needs one component, and the exact local action."""

    name = "overrelax"

    def repeats(self, target: Target) -> int:
        assert target.space is not None and target.barriers is not None
        local, updates = target.barriers.local, cluster_sweeps(target.space.volume)
        is_possible = local.offsets and not local.fitted and not target.space.is_vector
        return updates if is_possible and updates > 1 else 0

    def step(self, key: PRNGKeyArray, phi: Phi, state: None, target: Target, turn: Turn) -> tuple[Phi, None, None]:
        assert target.barriers is not None
        local, shape = target.barriers.local, phi.shape[1:]
        graph, constants = _graph(shape, local.offsets), _constants(local, shape).astype(phi.dtype)

        def sweep(f: Array, key: PRNGKeyArray) -> tuple[Array, None]:
            luck = uniform(target.backend, key, f.shape, jnp.float32)
            return swept(target.backend, _relaxed, graph, constants, f, luck), None

        f, _ = jax.lax.scan(sweep, batch_last(phi).reshape(-1, len(phi)), jax.random.split(key, _SWEEPS))
        return batch_first(f.reshape(*shape, -1)), None, None


def _relaxed(old: Array, near: Float[Array, " link"], constants: Float[Array, " k"], luck: Array) -> Array:
    """Given its neighbours, a site has the action U(φ) + Σ w (φ − neighbour)²."""
    weights, coefficients = constants[: len(near)], constants[len(near) :]
    # An antiperiodic link has a negative weight. Any centre would be exact, as long as it ignores the site itself.
    centre = (weights * near).sum() * (1 / abs(weights).sum())
    new = 2 * centre - old
    # The action's change over the field's, by Horner's rule. A difference of two actions would cancel in float32.
    potential, slope = coefficients[-1], jnp.zeros_like(old)
    for coefficient in coefficients[-2::-1]:
        potential, slope = potential * old + coefficient, slope * new + potential
    slope += 2 * (weights * (centre - near)).sum()
    return jnp.where(luck < jnp.exp((old - new) * slope), new, old)


def _constants(local: LocalAction, shape: Shape) -> Float[Array, "#site k"]:
    """Return the weights of the links ahead of a site and behind it, and U's coefficients: once, or for each site."""
    backwards = map(behind, local.link_weights, local.offsets, strict=True)
    columns = [*local.link_weights, *backwards, *local.coefficients]
    sites = (*shape, 1) if any(column.size > 1 for column in columns) else columns[0].shape
    return jnp.stack([jnp.broadcast_to(column, sites).ravel() for column in columns], 1)


@lru_cache(maxsize=1)
def _graph(shape: Shape, offsets: tuple[Offset, ...]) -> Graph:
    sites = np.arange(np.prod(shape)).reshape(shape)
    neighbours = np.stack([step(sites, offset).ravel() for step in (ahead, behind) for offset in offsets], 1)
    longest = np.square(offsets).sum(1).max()
    return Graph(neighbours, colour_ranks(np.array(shape), longest + 1, staggered=False))
