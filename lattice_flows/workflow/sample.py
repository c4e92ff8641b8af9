"""The sampling stage."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lattice_flows.analysis.summary import Analysis
from lattice_flows.analysis.weights import choose_algorithm
from lattice_flows.sampling.audit import check_consistency
from lattice_flows.sampling.parallel import anywhere, stream
from lattice_flows.sampling.sampler import Block, Sampler, default_batch, default_chains
from lattice_flows.storage.files import Reader, Record, grouped, save_record, write_arrays
from lattice_flows.storage.layout import AUDIT, ENSEMBLE, SEGMENTS, join, pieces
from lattice_flows.theory import Theory
from lattice_flows.theory.gaussian import fit_free_field
from lattice_flows.workflow import defaults
from lattice_flows.workflow.devices import provenance
from lattice_flows.workflow.finish import write_ensemble
from lattice_flows.workflow.job import Clock, Interrupted, Job
from lattice_flows.workflow.model import Model, describe
from lattice_flows.workflow.settings import Settings

_SEGMENT_BYTES = 2**26


def resolve_sampling(theory: Theory, model: Model | None, settings: Settings) -> Settings:
    """Fill the keys that depend on the trained flow and on the devices."""
    sample = settings.sample
    if sample.algorithm == "auto":
        sample = sample.model_copy(update={"algorithm": choose_algorithm(*model.audit) if model else "hmc"})
    chosen = {
        "chains": min(default_chains(), max(sample.draws // 64, 1)),
        "batch": default_batch(theory.volume),
        "thermalization": defaults.thermalization(sample.algorithm, model.ess if model else 0.0),
    }
    return settings.replace(sample=sample.filled(chosen))


def sample_into(
    folder: Path,
    theory: Theory,
    model: Model | None,
    settings: Settings,
    job: Job,
    observables: Mapping[str, Callable[[Any], Any]] | None = None,
) -> Analysis | None:
    """Begin, resume or extend the folder's ensemble, with resolved settings. The leader gets its analysis."""
    sample, parts = settings.sample, pieces(folder)
    assert sample.chains and sample.batch and sample.thin and sample.thermalization is not None
    thermalization = max(sample.thermalization, 1)  # the first draw gives a chain its start
    attrs = describe(theory, settings) | provenance()
    attrs |= {"algorithm": sample.algorithm, "thin": sample.thin, "seeds": [settings.seed]}
    attrs |= {"model": model.fingerprint if model else "", "training_seconds": model.training_seconds if model else 0.0}
    first, seconds, saved = _resume_point(parts[-1], attrs["model"]) if parts else (-thermalization, 0.0, None)
    anywhere(False)  # every process has read the folder before the leader changes it

    job.say(f"compiling the sampler ({sample.algorithm})")
    if model and sample.algorithm != "hmc":
        check_consistency(theory, model.flow)
    sampler = Sampler(
        theory,
        model and model.flow,
        algorithm=sample.algorithm,
        free=model.free if model else fit_free_field(theory),
        key=stream(settings.seed, "sampling"),
        chains=sample.chains,
        batch=sample.batch,
        thermalization=thermalization,
        thin=sample.thin if sample.fields else 0,
        observables=observables,
    )
    extras = model.diagnostics() if model else {}
    audit = {name: array for name, array in extras.items() if name.startswith(AUDIT)}
    state, stop, clock = sampler.restore(saved), max(-(-sample.draws // sample.chains), first), Clock(job, seconds)
    waiting: list[Block] = []

    def segment() -> Record:
        series = {name: np.concatenate([block.series[name] for block in waiting], 1) for name in waiting[0].series}
        progress = {"next_draw": waiting[-1].stop, "sampling_seconds": clock.seconds}
        return Record(attrs | progress, series | grouped("state", sampler.export(waiting[-1].state)) | audit)

    def save() -> None:
        record, path = segment(), folder / SEGMENTS / f"{waiting[0].first}_{waiting[-1].stop}.h5"
        if job.leader:
            save_record(path, "ensemble", record)
        parts.append(path)
        waiting.clear()

    if job.leader:
        for stale in set((folder / SEGMENTS).glob("*.h5")) - set(parts):
            stale.unlink()
    with job.meter("sampling") as show:
        try:
            for block in sampler.blocks(state, first, stop):
                waiting[-1:] = [*(earlier._replace(state=None) for earlier in waiting[-1:]), block]  # type: ignore[arg-type]
                show(max(block.stop, 0) * sample.chains, stop * sample.chains, "thermalizing" * (block.stop <= 0))
                size = len(waiting) * sum(array.nbytes for array in block.series.values())
                due, stopped = clock.poll(full=size > _SEGMENT_BYTES)
                if due and (stopped or block.stop < stop):
                    save()
                if stopped:
                    raise Interrupted(f"stopped after {max(block.stop, 0) * sample.chains:,} draws")
        except KeyboardInterrupt:
            if waiting:
                save()
            raise
    tail = [segment()] if waiting else []
    if not job.leader:
        return None

    def fill(file: Any) -> dict[str, Any]:
        join(file, [*parts, *tail])
        write_arrays(file, {name: array for name, array in extras.items() if name not in audit})
        return attrs | {"next_draw": stop}

    analysis = write_ensemble(folder / ENSEMBLE, fill, seconds=lambda: clock.seconds)
    shutil.rmtree(folder / SEGMENTS, ignore_errors=True)
    return analysis


def _resume_point(path: Path, fingerprint: str) -> tuple[int, float, dict[str, np.ndarray]]:
    """Return the next draw, the seconds spent and the chains' state."""
    with Reader(path, "ensemble") as last:
        if last.attrs["model"] != fingerprint:
            raise ValueError(f"{path} was drawn with another model than the folder now holds; use a new folder")
        state = {name.removeprefix("state/"): last.read(name) for name in last.shapes if name.startswith("state/")}
        return last.attrs["next_draw"], last.attrs["sampling_seconds"], state
