"""Many draws of one algorithm as a single compiled call, with the chains split over the devices."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import PRNGKeyArray

from lattice_flows.sampling.barriers import cross_barriers
from lattice_flows.sampling.hmc import Tuning, adapt, hmc_step
from lattice_flows.sampling.metropolis import metropolis_step
from lattice_flows.sampling.parallel import AXIS, SHARED, SPLIT, Packed, device_key, live_chains
from lattice_flows.sampling.state import Chains, Target, select
from lattice_flows.theory.measurements import mode_power

SPECTRUM_STRIDE = 16
"""Draws between Fourier transforms of the whole field."""

Series = dict[str, Array]
"""Arrays that begin with (draw, chain), by their path in an ensemble file."""
_PROPOSED = ("magnetization", "phi2", "phi4", "action_density", "structure_factor")


class Layout(NamedTuple):
    """What fixes the compiled program."""

    algorithm: str
    mesh: Mesh
    chains: int  # that count; any further ones only fill the last devices
    draws: int  # of each chain, from one batch of proposals; a power of two
    batches: int  # in a call
    stride: int  # draws between the fields that a call returns; it divides `draws` and SPECTRUM_STRIDE


class State(NamedTuple):
    """All that a run carries from one draw to the next. Every array begins with the chain."""

    chains: Chains
    tuning: Tuning | None
    sums: dict[str, Array]


@partial(jax.jit, static_argnums=0)
def run_block(layout: Layout, problem: Packed, raw_key: Array, state: State, span: Array) -> tuple[State, Series]:
    """Make the draws first ≤ n < stop, where span = (first, stop, thermalization); draw 0 follows the warm-up.

    The series begin at the start of the batch that holds `first`. A batch's random numbers depend on its
    position alone, and draws outside the span change nothing, so any cut of a run into calls gives the same run.
    """
    specs: dict[str, Any] = {
        "in_specs": (SHARED, SHARED, SPLIT, SHARED),
        "out_specs": (SPLIT, PartitionSpec(None, AXIS)),
    }
    return jax.shard_map(partial(_block, layout), mesh=layout.mesh, check_vma=False, **specs)(
        problem, raw_key, state, span
    )


def _block(layout: Layout, problem: Packed, raw_key: Array, state: State, span: Array) -> tuple[State, Series]:
    (target, model), (first, stop, thermalization) = problem.unpack(), span
    base = first // layout.draws

    @jax.jit  # so that it is traced once, for its shapes and for the loop
    def batch(state: State, index: Array) -> tuple[State, Series]:
        numbers = index * layout.draws + jnp.arange(layout.draws)
        active = (first <= numbers) & (numbers < stop)
        # With the layout in the key, a run that moves to other hardware cannot meet a stream that it has used.
        key = device_key(raw_key, layout.mesh.size, layout.draws, index)
        if layout.algorithm == "flow":
            chains, series = _flow_draws(key, state.chains, target, model, active, layout.stride)
            tuning = None
        else:
            live = live_chains(len(state.chains.phi), layout.chains)
            chains, tuning, series = _hmc_draw(key, state, target, model, _tuning_rate(index, thermalization), live)
        sums = _accumulate(state.sums, series, numbers, active & (numbers >= 0))
        return State(chains, tuning, sums), {k: v for k, v in series.items() if k != "observables/slice_power"}

    def body(k: Array, carry: tuple[State, Series]) -> tuple[State, Series]:
        state, series = batch(carry[0], base + k)
        return state, {name: carry[1][name].at[k].set(value) for name, value in series.items()}

    empty = {k: jnp.zeros((layout.batches, *v.shape), v.dtype) for k, v in batch.eval_shape(state, base)[1].items()}
    state, series = jax.lax.fori_loop(0, -(-stop // layout.draws) - base, body, (state, empty))
    return state, {name: value.reshape(-1, *value.shape[2:]) for name, value in series.items()}


def _flow_draws(
    key: PRNGKeyArray, chains: Chains, target: Target, model: Any, active: Array, stride: int
) -> tuple[Chains, Series]:
    chains, info = metropolis_step(key, chains, target, model, active, stride)
    return chains, {
        **{f"observables/{name}": value for name, value in info.values.items()},
        **{f"proposals/{name}": info.proposed[name].astype(jnp.float32) for name in _PROPOSED},
        "diagnostics/log_weight": info.log_weight,
        "diagnostics/accepted": info.accepted,
        "fields/phi": info.phi,
    }


def _hmc_draw(
    key: PRNGKeyArray, state: State, target: Target, model: Any, rate: Array, live: Array
) -> tuple[Chains, Tuning, Series]:
    """One trajectory and the moves across barriers, followed by one flow proposal if there is a flow."""
    assert state.tuning is not None and target.terrain is not None
    hmc_key, barrier_key, flow_key = jax.random.split(key, 3)
    phi, info = hmc_step(hmc_key, state.chains.phi, target.action, state.tuning.step, state.tuning.leapfrogs(live))
    chains = target.chains(cross_barriers(barrier_key, phi, target.action, target.terrain))
    tuning = adapt(state.tuning, chains, info, rate)
    extra = {"diagnostics/hmc_accepted": info.accepted}
    if model is None:
        extra |= {f"observables/{name}": value for name, value in chains.values.items()}
        extra |= {"diagnostics/accepted": info.accepted, "fields/phi": chains.phi}
        extra["diagnostics/log_weight"] = jnp.full_like(chains.log_weight, jnp.nan)
        series: Series = {}
    else:
        # Where q vanishes or cannot be evaluated, no proposal could return, so none may leave.
        log_weight = chains.log_weight - model.log_prob(chains.phi)
        chains = chains._replace(log_weight=jnp.where(jnp.isfinite(log_weight), log_weight, jnp.inf))
        extra["diagnostics/target_log_weight"] = chains.log_weight
        chains, series = _flow_draws(flow_key, chains, target, model, jnp.ones(1, bool), 1)
    return chains, tuning, series | {name: value[None] for name, value in extra.items()}


def _tuning_rate(number: Array, thermalization: Array) -> Array:
    """Adapt in the first three quarters of the warm-up, ever more gently."""
    return jnp.where(4 * number < -thermalization, 4 / (16 + number + thermalization).astype(float), 0)


def _accumulate(sums: dict[str, Array], series: Series, numbers: Array, counted: Array) -> dict[str, Array]:
    """Add to the correlators one draw at a time, so that rounding does not depend on where a run was cut."""

    def add_slices(total: Array, inputs: tuple[Array, Array]) -> tuple[Array, None]:
        return select(inputs[1], total + inputs[0], total), None

    def add_modes(total: Array, inputs: tuple[Array, Array]) -> tuple[Array, None]:
        return jax.lax.cond(inputs[1], lambda: total + mode_power(inputs[0]), lambda: total), None

    gap, phi = math.gcd(len(numbers), SPECTRUM_STRIDE), series["fields/phi"]
    due = (counted & (numbers % SPECTRUM_STRIDE == 0))[::gap]
    return {
        "slice_power": jax.lax.scan(add_slices, sums["slice_power"], (series["observables/slice_power"], counted))[0],
        "mode_power": jax.lax.scan(add_modes, sums["mode_power"], (phi[:: len(phi) // len(due)], due))[0],
        "mode_count": sums["mode_count"] + due.sum(),
    }
