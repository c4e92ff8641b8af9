"""The reference moves, which need no flow: HMC, followed by moves across the barriers at which HMC turns back."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from lattice_flows.sampling.moves.base import InTurn, Move, Phi, Target, Turn, gain, passes, select
from lattice_flows.sampling.moves.hmc import HybridMonteCarlo
from lattice_flows.sampling.moves.overrelaxation import Overrelax
from lattice_flows.sampling.moves.reflections import ReflectClusters, ReflectSites


class Jump(Move):
    """Offer to carry the whole field to another well."""

    name = "jump"

    def repeats(self, target: Target) -> int:
        return int(target.barriers is not None and target.barriers.wells is not None)

    def step(self, key: PRNGKeyArray, phi: Phi, state: None, target: Target, turn: Turn) -> tuple[Phi, None, Any]:
        assert target.barriers is not None and target.barriers.wells is not None
        wells, (goal_key, accept_key) = target.barriers.wells, jax.random.split(key)
        wells_on = jax.random.randint(goal_key, (len(phi),), 1, len(wells.means))
        moved, log_det = wells.carry(phi.astype(float), wells_on)
        moved = moved.astype(phi.dtype)
        accepted = passes(accept_key, gain(target, phi, moved) + log_det)
        return select(accepted, moved, phi), None, None


class Slide(Move):
    """Offer to translate the field along its antiperiodic axes. No other move carries a stiff interface far."""

    name = "slide"

    def repeats(self, target: Target) -> int:
        return int(target.space is not None and len(target.space.twisted_axes) > 0)

    def step(self, key: PRNGKeyArray, phi: Phi, state: None, target: Target, turn: Turn) -> tuple[Phi, None, Any]:
        assert target.space is not None
        moved, (distance_key, accept_key) = phi, jax.random.split(key)
        for axis in target.space.twisted_axes:
            period = jnp.concatenate([moved, -moved], 1 + axis)  # the field repeats after twice the side
            distance = jax.random.randint(
                jax.random.fold_in(distance_key, axis), (len(phi),), 0, period.shape[1 + axis]
            )
            moved = jnp.split(jax.vmap(partial(jnp.roll, axis=axis))(period, distance), 2, 1 + axis)[0]
        return select(passes(accept_key, gain(target, phi, moved)), moved, phi), None, None


class FlipSign(Move):
    """A heat bath between φ and −φ."""

    name = "sign"

    def step(self, key: PRNGKeyArray, phi: Phi, state: None, target: Target, turn: Turn) -> tuple[Phi, None, Any]:
        flips = gain(target, phi, -phi) > jax.random.logistic(key, (len(phi),), float)
        return select(flips, -phi, phi), None, None


BARRIER_MOVES: tuple[Move, ...] = (ReflectSites(), ReflectClusters(), Jump(), Slide(), FlipSign())
REFERENCE_MOVES: tuple[Move, ...] = (HybridMonteCarlo(), InTurn(Overrelax(), *BARRIER_MOVES))
