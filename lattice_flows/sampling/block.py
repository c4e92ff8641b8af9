"""Many draws of one algorithm as a single compiled call, with the chains split over the devices.

    a call  =  some sweeps;    a sweep  =  one step of each move in the schedule, and its record

A sweep of the flow alone makes many draws, and any other makes one.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from lattice_flows.device.mesh import SHARED, SPLIT, live_chains
from lattice_flows.device.streams import device_key
from lattice_flows.device.trees import Packed
from lattice_flows.sampling.algorithms import Algorithm
from lattice_flows.sampling.moves.base import Move, Phi, Target, Turn
from lattice_flows.sampling.moves.hmc import HybridMonteCarlo
from lattice_flows.sampling.moves.proposals import FlowAfterOthers, FlowAlone
from lattice_flows.sampling.moves.reference import REFERENCE_MOVES
from lattice_flows.sampling.recording import SPECTRUM_STRIDE, Measurement, Sums, record_proposals, record_trajectory
from lattice_flows.sampling.results import Draws


class Program(NamedTuple):
    """What fixes the compiled code."""

    algorithm: Algorithm
    mesh: Mesh
    chains: int  # that count; any further ones only fill the last devices
    draws: int  # of each chain in a sweep; a power of two
    sweeps: int  # in a call
    stride: int  # draws between the fields that a call returns, or 0 for none; it divides `draws`


class ChainState(NamedTuple):
    """All that a run carries from one draw to the next. Every array begins with the chain."""

    phi: Phi
    moves: dict[str, Any]  # the state of each
    last: Measurement  # of `phi`, for the record alone
    sums: Sums


def schedule(algorithm: Algorithm) -> tuple[Move, ...]:
    """Return the moves of one draw. Their order is fixed, since a choice that looked at the field would bias it."""
    if not algorithm.uses_reference_moves:
        return (FlowAlone(),)
    return (*REFERENCE_MOVES, FlowAfterOthers()) if algorithm.uses_flow else REFERENCE_MOVES


@partial(jax.jit, static_argnums=0)
def run_block(
    program: Program, problem: Packed, raw_key: Array, state: ChainState, span: Array
) -> tuple[ChainState, Draws]:
    """Make the draws first ≤ n < stop, where span = (first, stop, thermalization); draw 0 follows the warm-up.

    `problem` holds the target and the instruments. The series begin at the start of the sweep that holds `first`. A
    sweep's random numbers depend on its position alone, and draws outside the span change nothing, so any cut of a
    run into calls gives the same run.
    """
    on_devices = jax.shard_map(
        partial(_on_one_device, program),
        mesh=program.mesh,
        in_specs=(SHARED, SHARED, SPLIT, SHARED),
        out_specs=SPLIT,
        check_vma=False,
    )
    return on_devices(problem, raw_key, state, span)


def _on_one_device(
    program: Program, problem: Packed, raw_key: Array, state: ChainState, span: Array
) -> tuple[ChainState, Draws]:
    (target, instruments), (first, stop, thermalization) = problem.unpack(), span
    first_sweep, stop_sweep = first // program.draws, -(-stop // program.draws)

    @jax.jit  # so that it is traced once, for its shapes and for the loop
    def sweep(state: ChainState, index: Array) -> tuple[ChainState, Draws]:
        numbers = index * program.draws + jnp.arange(program.draws)
        active = (first <= numbers) & (numbers < stop)
        turn = Turn(active, live_chains(len(state.phi), program.chains), _tuning_rate(index, thermalization))
        # With these sizes in the key, a run that moves to other hardware cannot meet a stream that it has used.
        key = device_key(raw_key, program.mesh.size, program.draws, index)
        phi, moves, infos = _make_moves(schedule(program.algorithm), key, state, target, turn)
        if program.algorithm.uses_reference_moves:
            trajectory, proposals = infos[HybridMonteCarlo.name], infos.get(FlowAfterOthers.name)
            draws, held = record_trajectory(instruments, phi, trajectory, proposals)
        else:
            draws, held = record_proposals(instruments, infos[FlowAlone.name], state.last)

        def fields(stride: int) -> Array:
            if program.algorithm.uses_reference_moves:
                return phi[None]
            return infos[FlowAlone.name].held_fields(stride)

        counted = active & (numbers >= 0)
        sums = state.sums.plus(instruments, held.slice_power, fields(SPECTRUM_STRIDE), numbers, counted)
        draws = draws._replace(phi=fields(program.stride) if program.stride else None)
        return ChainState(phi, moves, jax.tree.map(lambda series: series[-1], held), sums), draws

    def add_sweep(k: Array, carry: tuple[ChainState, Draws]) -> tuple[ChainState, Draws]:
        state, so_far = carry
        state, draws = sweep(state, first_sweep + k)
        return state, jax.tree.map(lambda series, part: series.at[k].set(part), so_far, draws)

    _, like = sweep.eval_shape(state, first_sweep)
    empty = jax.tree.map(lambda part: jnp.zeros((program.sweeps, *part.shape), part.dtype), like)
    state, draws = jax.lax.fori_loop(0, stop_sweep - first_sweep, add_sweep, (state, empty))
    return state, jax.tree.map(lambda series: series.reshape(-1, *series.shape[2:]).swapaxes(0, 1), draws)


def _make_moves(
    moves: tuple[Move, ...], key: PRNGKeyArray, state: ChainState, target: Target, turn: Turn
) -> tuple[Phi, dict[str, Any], dict[str, Any]]:
    """Step all moves, then adapt each on the final fields. Return the fields, and each move's state and record."""
    keys = jax.random.split(key, len(moves)) if len(moves) > 1 else [key]
    phi, states, infos = state.phi, {}, {}
    for move, own_key in zip(moves, keys, strict=True):
        phi, states[move.name], infos[move.name] = move.step(own_key, phi, state.moves[move.name], target, turn)
    adapted = {move.name: move.adapt(states[move.name], phi, infos[move.name], turn.tuning_rate) for move in moves}
    return phi, adapted, infos


def _tuning_rate(number: Array, thermalization: Array) -> Array:
    """Adapt in the first three quarters of the warm-up, ever more gently: from 1/4 on, as 4/n."""
    draws_made = number + thermalization
    return jnp.where(4 * draws_made < 3 * thermalization, 4 / (16 + draws_made).astype(float), 0)
