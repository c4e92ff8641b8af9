"""Independent Metropolis: accept a fresh field from the flow with probability min(1, w′/w), where w = exp(−S)/q.

A proposal does not depend on the chain. So those of many draws are made as one batch, and only the tests go in turn.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from lattice_flows.device.arrays import batch_first, batch_last
from lattice_flows.device.sizes import steps_in_a_turn
from lattice_flows.sampling.moves.base import Move, Phi, Target, Turn, select
from lattice_flows.theory.gaussian import FreeField

NO_PROPOSAL = -1


class Proposals(NamedTuple):
    """A batch of proposals, and what became of them."""

    phi: Float[Array, "draw*chain *lattice"]
    log_weight: Float[Array, "draw chain"]
    source: Int[Array, "draw chain"]  # the draw whose proposal each chain holds after each draw, or NO_PROPOSAL
    start: Phi  # what the chains held before
    start_log_weight: Float[Array, " chain"]

    @property
    def accepted(self) -> Bool[Array, "draw chain"]:
        return self.source == jnp.arange(len(self.source))[:, None]

    def held(self, proposed: Array, before: Array, draws: slice = slice(None)) -> Array:
        """Return what the chains hold after these draws, of anything known for each proposal and for each start."""
        source, chains = self.source[draws], len(before)
        index = jnp.maximum(source, 0) * chains + jnp.arange(chains, dtype=jnp.int32)
        # Fields lie batch-last in memory; picking from that order spares transposing those that are not kept.
        taken = batch_first(batch_last(proposed).at[..., index.ravel()].get(mode="promise_in_bounds"))
        return jax.vmap(select, (0, 0, None))(source != NO_PROPOSAL, taken.reshape(len(source), *before.shape), before)

    def held_fields(self, stride: int) -> Float[Array, "draw chain *lattice"]:
        """Return the chains' fields after every `stride`-th draw."""
        return self.held(self.phi, self.start, slice(None, None, stride))

    def held_last(self, proposed: Array, before: Array) -> Array:
        return self.held(proposed, before, slice(-1, None))[0]


class HeldWeight(NamedTuple):
    log_weight: Float[Array, " chain"]


class FlowAlone(Move):
    """The only move of its chains, which can therefore keep their weights from step to step."""

    name = "flow"

    def init(self, free: FreeField | None, chains: int) -> HeldWeight:
        """A chain of no weight accepts the first finite proposal."""
        return HeldWeight(np.full(chains, -np.inf))  # type: ignore[arg-type]

    def step(
        self, key: PRNGKeyArray, phi: Phi, state: HeldWeight, target: Target, turn: Turn
    ) -> tuple[Phi, HeldWeight, Proposals]:
        made = propose(key, phi, state.log_weight, target, turn.active)
        log_weight = made.held_last(made.log_weight.ravel(), state.log_weight)
        return made.held_last(made.phi, phi), HeldWeight(log_weight), made


class FlowAfterOthers(Move):
    """Other moves have changed the fields, so their weights are found again through the flow's inverse.

    It waits while those tune themselves. Each chain so settles where it was started, even if the flow misses that.
    """

    name = "flow"

    def step(self, key: PRNGKeyArray, phi: Phi, state: None, target: Target, turn: Turn) -> tuple[Phi, None, Proposals]:
        made = propose(key, phi, log_weight_of_given(target, phi), target, turn.active & (turn.tuning_rate == 0))
        return made.held_last(made.phi, phi), None, made


def log_weight_of_given(target: Target, phi: Phi, log_q: Any = None) -> Float[Array, " chain"]:
    """Return +inf where q vanishes or cannot be evaluated: no proposal could return there, so none may leave."""
    log_weight = -target.exact_action(phi) - (target.flow.log_prob(phi) if log_q is None else log_q)
    return jnp.where(jnp.isfinite(log_weight), log_weight, jnp.inf)


def log_weight_of_proposed(target: Target, phi: Phi, log_q: Array) -> Float[Array, " chain"]:
    """Return −inf where the weight is not finite, which no chain accepts."""
    log_weight = -target.exact_action(phi) - log_q
    return jnp.where(jnp.isfinite(log_weight), log_weight, -jnp.inf)


def propose(key: PRNGKeyArray, phi: Phi, log_weight: Array, target: Target, active: Bool[Array, " draw"]) -> Proposals:
    """Make one draw for each entry of `active`. An inactive draw moves no chain."""
    propose_key, accept_key = jax.random.split(key)
    proposed, log_q = target.flow.sample(propose_key, len(active) * len(phi))
    proposed = proposed.astype(phi.dtype)
    new_log_weight = log_weight_of_proposed(target, proposed, log_q).reshape(len(active), len(phi))
    source = accept(accept_key, log_weight, jnp.where(active[:, None], new_log_weight, -jnp.inf))
    return Proposals(proposed, new_log_weight, source, phi, log_weight)


def accept(
    key: PRNGKeyArray, current: Float[Array, " chain"], proposed: Float[Array, "draw chain"]
) -> Int[Array, "draw chain"]:
    """Given log-weights, return the draw whose proposal each chain holds after each draw."""
    # With r uniform in (0, 1), a proposal is accepted if w′/r > w, and −log r is exponentially distributed.
    raised = proposed + jax.random.exponential(key, proposed.shape, proposed.dtype)

    def test(held: tuple[Array, Array], draw: tuple[Array, Array, Array]) -> tuple[tuple[Array, Array], Array]:
        (log_weight, source), (number, candidate, raised_candidate) = held, draw
        moves = raised_candidate > log_weight
        source = jnp.where(moves, number, source)
        return (jnp.where(moves, candidate, log_weight), source), source

    start = current, jnp.full(current.shape, NO_PROPOSAL, jnp.int32)
    return jax.lax.scan(
        test, start, (jnp.arange(len(proposed), dtype=jnp.int32), proposed, raised), unroll=steps_in_a_turn()
    )[1]
