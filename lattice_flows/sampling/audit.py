"""The audit: reference chains that know nothing of the flow, excursions from them, and the flow's weights of both.

The weights of a flow's own proposals cannot reveal what it misses. Those of the reference chains' fields can, and
the excursions reach what is too rare for those chains too. `analysis.reference` reads the result.

Between the phases of a first-order transition, no move but the flow's may be able to cross. So where a theory has wells
that differ, the chains are offered its proposals once they have settled. They stay in a well that the flow misses.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PRNGKeyArray

from lattice_flows.device.arrays import batch_last
from lattice_flows.device.compiling import on_chains
from lattice_flows.device.streams import stream
from lattice_flows.device.trees import Packed
from lattice_flows.flows.base import accelerated
from lattice_flows.records import below, by_path
from lattice_flows.sampling.algorithms import HMC, MIXED, AuditSize
from lattice_flows.sampling.excursions import Scout
from lattice_flows.sampling.moves.base import Phi, Target
from lattice_flows.sampling.moves.hmc import HybridMonteCarlo
from lattice_flows.sampling.moves.proposals import log_weight_of_given, log_weight_of_proposed
from lattice_flows.sampling.recording import Instruments, Measurement
from lattice_flows.sampling.results import Audit, Excursions
from lattice_flows.sampling.sampler import Block, Sampler
from lattice_flows.theory import Theory
from lattice_flows.theory.landscape import Landscape
from lattice_flows.theory.measurements import slice_sums
from lattice_flows.theory.space import Space

AuditCheckpoint = Mapping[str, np.ndarray]
"""The arrays from which an audit can go on; empty for a new one."""
Pause = Callable[[Callable[[], AuditCheckpoint]], None]
"""Called now and then with a function that returns a checkpoint."""

_EXCURSION_STRIDE = 16  # draws between the fields that excursions start from, as one costs many trajectories
_COMMON = 0.05  # a sector with a larger share shows in the reference chains, and needs no excursions
_MAX_MISMATCH = 0.02  # in log q; a weight is then right to 2%, and rounding stays far below that


class _Weighed(NamedTuple):
    """Some given fields, and as many fresh proposals."""

    measurement: Measurement  # of the given ones
    target_log_weight: Array  # of the given ones
    log_weight: Array  # of the proposals
    mismatch: Array  # their log_prob less the log q that they came with


def run_audit(
    theory: Theory,
    flow: Any,
    instruments: Instruments,
    landscape: Landscape,
    seed: int,
    saved: AuditCheckpoint,
    pause: Pause,
) -> Audit:
    """Audit a flow, or with None only the theory, going on from what was `saved`."""
    size, key = AuditSize.of(theory.size), stream(seed, "audit")
    lengths = {"chains": size.chains, "thermalization": size.thermalization, "batch": 1, "thin": 1}
    algorithm = HMC if flow is None or landscape.barriers.wells is None else MIXED
    sampler = Sampler(theory, algorithm, instruments, flow=flow, landscape=landscape, key=key, **lengths)
    weigh = partial(on_chains, _weigh, _problem(theory, flow, instruments), key)
    state = sampler.restore(below("state", saved)) if saved else sampler.start()
    so_far, scout = below("found", saved), None

    def checkpoint(block: Block) -> AuditCheckpoint:
        return by_path({"state": sampler.export(block.state), "found": so_far, "next_draw": np.array(block.stop)})

    for block in sampler.blocks(state, int(saved.get("next_draw", -size.thermalization)), size.draws):
        for number, phi in enumerate(block.draws.phi.swapaxes(0, 1), block.first):
            excursions = {}
            if number % _EXCURSION_STRIDE == 0:
                tuning = sampler.on_host(block.state.moves[HybridMonteCarlo.name])
                scout = scout or Scout(theory, landscape.barriers, tuning, key)
                for kind, (moved, log_share) in scout.excursions(phi, number).items():
                    far = weigh(number, moved.astype(np.float32))
                    observables, power = far.measurement
                    excursions[kind] = Excursions(observables, far.target_log_weight, log_share, power)
            own = weigh(number, phi)
            observables, moments = own.measurement.observables, _slice_moments(phi, theory.space)
            _append(so_far, Audit(own.log_weight, own.target_log_weight, observables, excursions, moments))
        pause(partial(checkpoint, block))

    found = Audit.from_paths(so_far)
    return found._replace(
        excursions={kind: _averaged(one) for kind, one in found.excursions.items() if _is_rare(one)},
        slice_moments=so_far["slice_moments"].mean(1),
        start=landscape.starts(size.chains),
        signature=theory.signature()[None],
    )


def check_consistency(theory: Theory, flow: Any, instruments: Instruments) -> None:
    """Raise unless `sample` and `log_prob` give the same density on the devices in use."""
    blank = np.zeros((AuditSize.of(theory.size).chains, *theory.field_shape), np.float32)  # as the audit compiled it
    mismatch = on_chains(_weigh, _problem(theory, flow, instruments), stream(0, "audit"), 0, blank).mismatch
    typical = np.median(np.where(np.isnan(mismatch), np.inf, abs(mismatch)))
    if typical > _MAX_MISMATCH:
        raise FloatingPointError(
            f"the flow's sample and log_prob differ by {typical:.2g} in log q on {jax.local_devices()[0].device_kind}, "
            "so its draws would be wrong; train anew, or set sample.algorithm=hmc"
        )


def _problem(theory: Theory, flow: Any, instruments: Instruments) -> Packed:
    return Packed.of((Target(theory.action_pytree(), None, accelerated(flow), instruments.backend), instruments))


def _weigh(objects: tuple[Target, Instruments], key: PRNGKeyArray, given: Phi) -> _Weighed:
    target, instruments = objects
    if target.flow is None:
        nothing = jnp.full(len(given), jnp.nan)
        return _Weighed(instruments.read(given), nothing, nothing, nothing)
    proposed, log_q = target.flow.sample(key, len(given))
    both = jnp.concatenate([proposed.astype(given.dtype), given])  # so that the inverse is compiled once
    log_prob_of_proposed, log_prob_of_given = target.flow.log_prob(both).reshape(2, -1)
    return _Weighed(
        instruments.read(given),
        log_weight_of_given(target, given, log_prob_of_given),
        log_weight_of_proposed(target, proposed, log_q),
        log_prob_of_proposed - log_q,
    )


def _append(series: dict[str, np.ndarray], one_draw: Audit) -> None:
    """Add one draw of every chain to arrays that begin with (chain, draw)."""
    for path, values in by_path(one_draw).items():
        series[path] = np.concatenate([series[path], values[:, None]], 1) if path in series else values[:, None]


def _slice_moments(phi: np.ndarray, space: Space) -> np.ndarray:
    """Return the second and fourth moments of the mean over a slice, whose ratio shows whether it has two peaks."""
    sums = slice_sums(space.apart(batch_last(phi))[0], space.time_axes[0]).astype(float)
    means = sums * sums.shape[1] / space.volume
    return np.stack([(means**2).mean(1), (means**4).mean(1)], 1)


def _is_rare(excursions: Excursions) -> bool:
    with np.errstate(over="ignore"):
        return bool(0 < np.exp(excursions.log_share).mean() < _COMMON)


def _averaged(excursions: Excursions) -> Excursions:
    """Only the sector's mean of the slices' power is ever needed."""
    share = np.exp(excursions.log_share)
    mean_power = np.tensordot(share / share.sum(), np.nan_to_num(excursions.slice_power))
    return excursions._replace(slice_power=mean_power[None])
