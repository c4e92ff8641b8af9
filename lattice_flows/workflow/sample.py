"""The sampling stage."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from lattice_flows.analysis.audit import Audit
from lattice_flows.analysis.cross_checks import choose_algorithm
from lattice_flows.analysis.observables import Quantities
from lattice_flows.analysis.summary import Analysis
from lattice_flows.sampling.audit import check_consistency
from lattice_flows.sampling.parallel import anywhere, stream
from lattice_flows.sampling.sampler import Block, Sampler, default_batch, default_chains
from lattice_flows.sampling.state import Observables
from lattice_flows.storage.files import Reader, Record, below, grouped, write_arrays
from lattice_flows.storage.layout import AUDIT, ENSEMBLE, join, pieces
from lattice_flows.theory import Theory
from lattice_flows.theory.landscape import explore
from lattice_flows.theory.names import MEASURED
from lattice_flows.workflow import defaults
from lattice_flows.workflow.auditing import audit_for_sampling
from lattice_flows.workflow.devices import provenance
from lattice_flows.workflow.finish import write_ensemble
from lattice_flows.workflow.job import Clock, Interrupted, Job
from lattice_flows.workflow.model import Model, describe
from lattice_flows.workflow.segments import Segments
from lattice_flows.workflow.settings import SampleSettings, Settings


def _resolved(theory: Theory, model: Model | None, audit: Audit, sample: SampleSettings) -> SampleSettings:
    """Fill the keys that depend on the audit and on the devices."""
    if sample.algorithm == "auto":
        draws = max(sample.draws, SampleSettings().draws)  # a short trial is often extended
        algorithm = choose_algorithm(audit, Quantities.of(theory), draws) if model else "hmc"
        sample = sample.model_copy(update={"algorithm": algorithm})
    chosen = {
        "chains": default_chains(sample.draws),
        "batch": default_batch(theory.volume),
        "thermalization": defaults.thermalization(sample.algorithm, model.ess if model else 0.0),
    }
    return sample.filled(chosen)


def sample_into(
    folder: Path,
    theory: Theory,
    model: Model | None,
    settings: Settings,
    job: Job,
    observables: Observables | None = None,
    record: Callable[[Settings], None] = lambda _: None,
) -> Analysis | None:
    """Begin, resume or extend the folder's ensemble. The leader gets its analysis.

    `record` is given the settings once all are known.
    """
    fingerprint, parts = model.fingerprint if model else "", pieces(folder)
    resumed = _resume_point(parts[-1], fingerprint) if parts else None
    # The free field of a model is that of the action as it was then.
    landscape = cache(lambda: explore(theory, model.free if model and model.audit.is_of(theory.signature) else None))
    audit = audit_for_sampling(folder, theory, model, landscape, settings, job, observables)
    sample = _resolved(theory, model, audit, settings.sample)
    assert sample.chains and sample.batch and sample.thin and sample.thermalization is not None
    thermalization = max(sample.thermalization, 1)  # the first draw gives a chain its start
    first, seconds, saved, plain_draws = resumed or (-thermalization, 0.0, None, 0)
    stop = max(-(-sample.draws // sample.chains), first)
    new_draws = (stop - max(first, 0)) * sample.chains
    defaults.check_resources(theory, settings.replace(sample=sample), folder, new_draws=new_draws)

    job.say(f"compiling the sampler ({sample.algorithm})")
    if model and sample.algorithm != "hmc":
        check_consistency(theory, model.flow)
    sampler = Sampler(
        theory,
        model and model.flow,
        algorithm=sample.algorithm,
        landscape=None if sample.algorithm == "flow" else landscape(),
        key=stream(settings.seed, "sampling"),
        chains=sample.chains,
        batch=sample.batch,
        thermalization=thermalization,
        thin=sample.thin if sample.fields else 0,
        observables=observables,
    )
    settings = settings.replace(sample=sample.model_copy(update={"batch": sampler.batch}))
    attrs = describe(theory, settings) | provenance()
    attrs |= {"algorithm": sample.algorithm, "thin": sample.thin, "seeds": [settings.seed], "model": fingerprint}
    attrs |= {"training_seconds": model.training_seconds if model else 0.0, "plain_hmc_draws": plain_draws}
    curves, state, clock = model.curves() if model else {}, sampler.restore(saved), Clock(job, seconds)

    def beside_draws(last: Block) -> Record:
        progress = {"next_draw": last.stop, "sampling_seconds": clock.seconds}
        return Record(attrs | progress, grouped("state", sampler.export(last.state)) | grouped(AUDIT, audit.arrays))

    segments = Segments(folder, beside_draws, leader=job.leader)
    anywhere(False)  # every process has read the folder before the leader changes it
    record(settings)
    if job.leader:
        segments.remove_others()
    with job.meter("sampling") as show:
        try:
            for block in sampler.blocks(state, first, stop):
                segments.add(block)
                show(max(block.stop, 0) * sample.chains, stop * sample.chains, "thermalizing" * (block.stop <= 0))
                due, stopped = clock.poll(full=segments.full)
                if due and (stopped or block.stop < stop):
                    segments.save()
                if stopped:
                    raise Interrupted(f"stopped after {max(block.stop, 0) * sample.chains:,} draws")
        except KeyboardInterrupt:
            segments.save()
            raise
    all_draws = segments.parts()
    if not job.leader:
        return None

    def fill(file: Any) -> dict[str, Any]:
        join(file, all_draws)
        write_arrays(file, grouped(AUDIT, audit.arrays) | curves)
        return attrs | {"next_draw": stop}

    analysis = write_ensemble(folder / ENSEMBLE, fill, seconds=lambda: clock.seconds)
    segments.remove_all()
    return analysis


def _resume_point(path: Path, fingerprint: str) -> tuple[int, float, dict[str, np.ndarray], int]:
    """Return the next draw, the seconds spent, the chains' state, and the draws that format 1 made with plain HMC."""
    with Reader(path, "ensemble") as last:
        if last.attrs["model"] != fingerprint:
            raise ValueError(f"{path} was drawn with another model than the folder now holds; use a new folder")
        if own := below("observables", last.shapes).keys() - {*MEASURED, "chain", "draw"}:
            raise ValueError(
                f"{path} has your own observable {own.pop()!r}, so it cannot be extended; use a new folder"
            )
        first, alone = last.attrs["next_draw"], last.attrs["algorithm"] == "flow"
        plain_draws = last.attrs.get("plain_hmc_draws", 0 if alone else max(first, 0))
        return first, last.attrs["sampling_seconds"], last.group("state"), plain_draws
