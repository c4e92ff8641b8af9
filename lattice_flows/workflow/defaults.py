"""The settings that suit a lattice, and the checks that need no device."""

import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lattice_flows.sampling.limits import memory_limit
from lattice_flows.theory import Phi4, Theory
from lattice_flows.workflow.settings import Settings

_FIELD_BYTES_PER_DRAW = 128
_SERIES_BYTES_PER_DRAW = 96
_LAYER_SIZES = ("architecture", "bijection", "depth", "width", "layers")
_STATE_BYTES = 12  # for each site of each chain: the field, and the sums of its Fourier modes
_WORKING_BYTES = {"flow": 24, "moves": 120}  # the same, while it is updated
_AUDIT_CHAINS = 16
DRAWS_PER_STATE = 4
"""A segment is final once its draws take this many times the room of the chains' state."""


def resolve(theory: Theory, settings: Settings, parent: Mapping[str, Any] | None) -> Settings:
    """Fill every key that follows from the theory, and from the configuration of the model to start from."""
    flow, train = settings.flow, settings.train
    if parent is not None:
        flow = flow.filled(_inherited(theory, settings, parent))
    architecture = flow.architecture or "multiscale"
    if set(flow.bijection or ["rational"]) <= {"spline", "mixture"}:  # one of these bends in several places already
        flow = flow.filled({"depth": 1})
    flow = flow.filled(_flow_defaults(theory, architecture) | {"architecture": architecture})
    if flow.symmetric and not theory.symmetric and train.steps != 0:
        raise ValueError("flow.symmetric is true, but the action is not even in the field; leave that key out")
    if train.zero_mode_steps and not flow.zero_mode:
        raise ValueError("train.zero_mode_steps is set, but flow.zero_mode is false; change one of them")
    if train.ensemble and train.steps is None:
        train = train.filled({"steps": 2000})
    first = 200 if architecture == "checkerboard" and flow.zero_mode and parent is None and train.steps != 0 else 0
    rate = 0.004 if parent is not None or architecture == "checkerboard" else 0.008
    thin = 2 ** max(math.ceil(math.log2(4 * theory.volume / _FIELD_BYTES_PER_DRAW)), 0)
    return settings.replace(
        flow=flow,
        train=train.filled({"learning_rate": rate, "zero_mode_steps": first}),
        sample=settings.sample.filled({"thin": thin}),
    )


def _flow_defaults(theory: Theory, architecture: str) -> dict[str, Any]:
    common = {"bijection": ["rational"], "symmetric": theory.symmetric, "zero_mode": True, "layers": 12}
    dimensions = max(sum(side > 1 for side in theory.shape), 1)
    if architecture == "checkerboard":
        sizes = {"depth": 2, "width": [16], "neighbours": [(6, 16, 38, 40)[dimensions - 1]], "separation": [1]}
        return common | sizes | {"zero_mode_position": "latent"}
    neighbours, separation = {1: ([4], [1]), 2: ([32, 48], [8, 4]), 3: ([64], [4]), 4: ([128], [4])}[dimensions]
    sizes = {
        "depth": 3 + _has_barrier(theory),
        "width": [8, 24, 32],
        "neighbours": neighbours,
        "separation": separation,
    }
    return common | sizes | {"zero_mode_position": "field"}


def _has_barrier(theory: Theory) -> bool:
    """Whether a site's potential has two clear wells even between neighbours that cancel, as at strong coupling."""
    if not isinstance(theory, Phi4):
        return False
    c = theory.coefficients
    return c.quadratic + 2 * len(theory.shape) * c.kinetic < -math.sqrt(c.quartic)


def _inherited(theory: Theory, settings: Settings, parent: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flow's keys that come from the model to start from, or say why that model does not suit."""
    shape, flow, name = tuple(parent["theory"]["shape"]), dict(parent["flow"]), settings.train.start_from
    as_it_is = settings.train.steps == 0
    if len(shape) != len(theory.shape) or (as_it_is and shape != theory.shape):
        fix = "leave train.steps out to adapt it" if len(shape) == len(theory.shape) else "the dimensions must agree"
        raise ValueError(f"train.start_from: {name} is for the lattice {list(shape)}, not {list(theory.shape)}; {fix}")
    for key in flow if as_it_is else _LAYER_SIZES:
        if getattr(settings.flow, key) not in (None, flow[key]):
            raise ValueError(
                f"flow.{key} is {getattr(settings.flow, key)}, but train.start_from: {name} has {flow[key]}; "
                "leave that key out"
            )
    if not as_it_is and not theory.symmetric:
        flow["symmetric"] = False
    return flow


def training_steps(variance: float, *, cost: float) -> int:
    """Choose the length of training from var(log w) after the pilot; `cost` is one step's work, in sites drawn."""
    affordable = min(1.2e9 / cost, 12_000)
    return 100 * round(max(min(4000 * variance, affordable), 1000) / 100)


def thermalization(algorithm: str, ess: float) -> int:
    """Draws to discard from each chain: for a flow alone, dozens of mean waiting times."""
    return int(min(max(24 / max(ess, 1e-3), 32), 2000)) if algorithm == "flow" else 400


def check_resources(theory: Theory, settings: Settings, folder: Path, *, new_draws: int) -> None:
    """Refuse at once a job that cannot fit the memory or the free disk."""
    sample, volume = settings.sample, theory.volume
    chains = sample.chains or 32
    state = _STATE_BYTES * chains * volume
    planning = 0 if sample.algorithm == "hmc" else 80 * max(settings.flow.neighbours or [0])
    own = chains * _WORKING_BYTES["moves" if sample.algorithm in ("hmc", "mixed") else "flow"]
    working = max(own, _AUDIT_CHAINS * _WORKING_BYTES["moves"])
    # Draws wait in memory until they outweigh a state, and are copied once as they are saved.
    waiting = min(2 * DRAWS_PER_STATE * state, 2 * max(new_draws, 0) * _bytes_per_draw(theory, settings))
    memory, total = volume * (working + planning) + 2 * state + waiting, memory_limit()
    if memory > total:
        raise MemoryError(
            f"{chains} chains on {volume:,} sites need {memory / 1e9:.3g} GB of memory, and this job may use "
            f"{total / 1e9:.3g} GB; lower sample.chains or theory.shape"
        )
    if new_draws <= 0:
        return
    # The segments with their states, the file that joins them, and three more states: that file's, the last
    # segment's, and that of the one which replaces it.
    draws = new_draws * (1 + 1 / DRAWS_PER_STATE) + sample.draws
    need = draws * _bytes_per_draw(theory, settings) + 3 * state
    free = shutil.disk_usage(next(path for path in (folder, *folder.absolute().parents) if path.exists())).free
    if need > free:
        raise OSError(
            f"sample.draws = {sample.draws:,} needs {need / 1e9:.3g} GB in {folder}, where {free / 1e9:.3g} GB are "
            "free; lower it or sample.chains, raise sample.thin, or set sample.fields=false"
        )


def _bytes_per_draw(theory: Theory, settings: Settings) -> float:
    return _SERIES_BYTES_PER_DRAW + settings.sample.fields * 4 * theory.volume / (settings.sample.thin or 1)
