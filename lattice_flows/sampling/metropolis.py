"""Independent Metropolis: accept a fresh proposal with probability min(1, w′/w), where w = exp(−S)/q."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from lattice_flows.sampling.state import Chains, Target, select
from lattice_flows.theory.lattice import batch_first, batch_last


class MetropolisInfo(NamedTuple):
    """A run of draws. All arrays begin with (draw, chain)."""

    values: dict[str, Array]  # of the chain after each draw
    phi: Array  # of the chain, after every `stride`-th draw
    accepted: Array
    log_weight: Array  # of each draw's proposal
    proposed: dict[str, Array]


def accept(
    key: PRNGKeyArray, current: Float[Array, " chain"], proposed: Float[Array, "draw chain"]
) -> Int[Array, "draw chain"]:
    """Given log-weights, return the proposal on which each chain stands after each draw, or −1 if on none yet."""
    bars = proposed + jax.random.exponential(key, proposed.shape, proposed.dtype)

    def step(carry: tuple[Array, Array], inputs: tuple[Array, Array, Array]) -> tuple[tuple[Array, Array], Array]:
        (weight, source), (index, candidate, bar) = carry, inputs
        moves = bar > weight
        source = jnp.where(moves, index, source)
        return (jnp.where(moves, candidate, weight), source), source

    start = current, jnp.full(current.shape, -1, jnp.int32)
    return jax.lax.scan(step, start, (jnp.arange(len(proposed), dtype=jnp.int32), proposed, bars))[1]


def metropolis_step(
    key: PRNGKeyArray, state: Chains, target: Target, model: Any, active: Bool[Array, " draw"], stride: int = 1
) -> tuple[Chains, MetropolisInfo]:
    """Make one draw for each entry of `active`, from one batch of proposals. An inactive draw moves no chain."""
    draws, chains = len(active), len(state.phi)
    propose_key, accept_key = jax.random.split(key)
    phi, log_q = model.sample(propose_key, draws * chains)
    fresh = target.chains(phi.astype(state.phi.dtype), log_q)
    proposed, log_weight = jax.tree.map(lambda a: a.reshape(draws, chains, *a.shape[1:]), fresh[1:])
    source = accept(accept_key, state.log_weight, jnp.where(active[:, None], log_weight, -jnp.inf))

    def held(new: Array, old: Array, source: Array) -> Array:
        index = (jnp.maximum(source, 0) * chains + jnp.arange(chains, dtype=jnp.int32)).ravel()
        # Fields lie batch-last in memory; picking from that order spares transposing those that are not kept.
        taken = batch_first(batch_last(new).at[..., index].get(mode="promise_in_bounds"))
        return jax.vmap(select, (0, 0, None))(source >= 0, taken.reshape(len(source), *old.shape), old)

    values, weights = jax.tree.map(lambda new, old: held(new, old, source), fresh[1:], state[1:])
    fields = held(fresh.phi, state.phi, jnp.concatenate([source[::stride], source[-1:]]) if stride > 1 else source)
    accepted = source == jnp.arange(draws)[:, None]
    state = jax.tree.map(lambda a: a[-1], Chains(fields, values, weights))
    return state, MetropolisInfo(values, fields[: draws // stride], accepted, log_weight, proposed)
