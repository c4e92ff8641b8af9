"""The sampling stage: find where the run stands, get an audit, choose the algorithm, draw, and join the draws."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from lattice_flows.analysis.choice import choose_algorithm
from lattice_flows.analysis.result import Analysis
from lattice_flows.config.settings import SampleSettings, Settings
from lattice_flows.device.mesh import wait_for_all
from lattice_flows.device.remembering import remembered
from lattice_flows.device.sizes import busy_chains, sampling_batch
from lattice_flows.device.streams import stream
from lattice_flows.device.user_code import holds_user_code
from lattice_flows.flows.base import Flow
from lattice_flows.kernels.choice import name_on_this_device
from lattice_flows.records import below, by_path, whole_name
from lattice_flows.sampling.algorithms import DRAWS, HMC, Algorithm, default_chains
from lattice_flows.sampling.audit import check_consistency, run_audit
from lattice_flows.sampling.recording import Instruments, OwnObservables
from lattice_flows.sampling.results import Audit
from lattice_flows.sampling.sampler import Block, Sampler
from lattice_flows.storage.attributes import CheckpointAttributes, EnsembleAttributes
from lattice_flows.storage.files import Content, Reader
from lattice_flows.storage.joining import Piece, join, series_lengths
from lattice_flows.storage.layout import AUDIT, AXES, OBSERVABLES, STATE
from lattice_flows.storage.pieces import AUDIT_CHECKPOINT, ENSEMBLE, pieces
from lattice_flows.theory import Theory
from lattice_flows.theory.landscape import Landscape, explore
from lattice_flows.theory.observables import Observables
from lattice_flows.workflow.auditing import AuditFile, pausing
from lattice_flows.workflow.finish import write_ensemble
from lattice_flows.workflow.job import Clock, Interrupted, Job
from lattice_flows.workflow.model import Model, described, fingerprint_of
from lattice_flows.workflow.resources import check_resources
from lattice_flows.workflow.segments import Segments


class _Earlier(NamedTuple):
    """The end of the draws that the folder holds already."""

    path: Path
    attrs: EnsembleAttributes
    state: dict[str, np.ndarray]
    audit: Audit
    observables: set[str]

    @classmethod
    def of(cls, path: Path) -> _Earlier:
        with Reader(path, EnsembleAttributes) as last:
            names = set(map(whole_name, below(OBSERVABLES, last.shapes).keys() - AXES))
            return cls(path, last.attrs, last.group(STATE), Audit.from_paths(last.group(AUDIT)), names)


class _Lengths(NamedTuple):
    """Each chain makes the draws first ≤ n < stop. Those below 0 thermalize it."""

    chains: int
    thermalization: int
    first: int
    stop: int


class Sampling:
    """Begins, resumes or extends the ensemble of a folder."""

    def __init__(
        self, folder: Path, theory: Theory, model: Model | None, job: Job, own_observables: OwnObservables
    ) -> None:
        self._folder, self._theory, self._model, self._job = folder, theory, model, job
        self._own = own_observables
        self._flow: Any = model.flow if model else None
        self._fingerprint = model.fingerprint if model else ""
        self._training_seconds = model.training_seconds if model else 0.0
        self._definitions, self._signature = Observables(theory), theory.signature()
        self._earlier = _Earlier.of(found[-1]) if (found := pieces(folder)) else None
        measured = self._definitions.measured
        if self._earlier:
            if job.leader:
                series_lengths(found)  # a piece that is incomplete must show now, and not after the sampling
            self._check_extensible(self._earlier)
            measured = [entry for entry in measured if entry.name in self._earlier.observables]
        self._instruments = Instruments.of(theory, measured, own_observables)

    def run(self, settings: Settings, record: Callable[[Settings], None] = lambda _: None) -> Analysis | None:
        """Return the analysis to the leader. `record` is given the settings once all are known."""
        audit = self._audit_that_holds() or self._new_audit(settings)
        sampler, settings, lengths = self._prepared(settings, audit)
        attrs, curves = self._attributes(settings), self._model.curves() if self._model else {}
        wait_for_all()  # every process has read the folder before the leader changes it
        record(settings)

        clock = Clock(self._job, self._earlier.attrs.sampling_seconds if self._earlier else 0.0)

        def beside_draws(last: Block) -> Content[EnsembleAttributes]:
            so_far = replace(attrs, next_draw=last.stop, sampling_seconds=clock.seconds)
            return Content(so_far, by_path({STATE: sampler.export(last.state), AUDIT: audit}))

        segments = Segments(self._folder, lengths.chains, beside_draws, leader=self._job.leader)
        parts = self._draw(sampler, lengths, segments, clock)
        if not self._job.leader:
            return None
        fill = partial(join, parts=parts, beside=by_path(audit, AUDIT) | curves, fresh=segments.fresh)
        attrs = replace(attrs, next_draw=lengths.stop)
        analysis = write_ensemble(self._folder / ENSEMBLE, attrs, fill, seconds=lambda: clock.seconds)
        segments.remove_all()
        return analysis

    def _prepared(self, settings: Settings, audit: Audit) -> tuple[Sampler, Settings, _Lengths]:
        """Choose what is still open, see that it fits, and compile. Return the settings as they will be used."""
        algorithm = settings.sample.chosen or self._chosen_algorithm(audit, settings.sample)
        settings = settings.replace(sample=self._filled(settings.sample, algorithm))
        lengths = self._lengths(settings.sample)
        new_draws = (lengths.stop - max(lengths.first, 0)) * lengths.chains
        check_resources(self._theory, settings, self._folder, new_draws=new_draws)
        sampler = self._compiled(algorithm, settings, lengths)
        return sampler, settings.replace(sample=settings.sample.replace(batch=sampler.batch)), lengths

    def _check_extensible(self, earlier: _Earlier) -> None:
        if earlier.attrs.model != self._fingerprint:
            raise ValueError(f"{earlier.path} was drawn with another model than the folder now holds; use a new folder")
        own = earlier.observables - {entry.name for entry in self._definitions.measured}
        if differing := own ^ self._own.keys():
            name = differing.pop()
            fix = "give it with --observable, or " if name in own else ""
            raise ValueError(
                f"{earlier.path} has {'your own' if name in own else 'no'} observable {name!r}; {fix}use a new folder"
            )

    @cached_property
    def _landscape(self) -> Landscape:
        """A model's free field is that of the action as it was then, which a user may have changed since."""
        is_current = self._model is not None and self._model.audit.is_of(self._signature)
        return explore(self._theory, self._model.free if self._model and is_current else None)

    def _audit_that_holds(self) -> Audit | None:
        """Return the audit that the run began with, or the model's, if it is of this action and these observables."""
        for audit in (source.audit for source in (self._earlier, self._model) if source):
            if audit.is_of(self._signature) and self._instruments.names <= set(map(whole_name, audit.observables)):
                return audit
        return None

    def _new_audit(self, settings: Settings) -> Audit:
        attrs = CheckpointAttributes(**described(self._theory, settings, 0.0), model=self._fingerprint)
        file = AuditFile(self._folder / AUDIT_CHECKPOINT, attrs, leader=self._job.leader)
        self._job.say("auditing with reference chains")
        pause, saved = pausing(Clock(self._job), file.save), file.saved()
        return run_audit(self._theory, self._flow, self._instruments, self._landscape, settings.seed, saved, pause)

    def _chosen_algorithm(self, audit: Audit, sample: SampleSettings) -> Algorithm:
        draws = max(sample.draws, DRAWS)  # a short trial is often extended
        return choose_algorithm(audit, self._definitions, draws) if self._model else HMC

    def _filled(self, sample: SampleSettings, algorithm: Algorithm) -> SampleSettings:
        """Fill the keys that depend on the algorithm and on the devices."""
        chosen = {
            "chains": default_chains(sample.draws, busy_chains()),
            "batch": sampling_batch(self._theory.size),
            "thermalization": algorithm.thermalization(self._model.ess if self._model else 0.0),
        }
        return sample.replace(algorithm=algorithm.name).filled(chosen)

    def _lengths(self, sample: SampleSettings) -> _Lengths:
        assert sample.chains and sample.thermalization is not None
        thermalization = max(sample.thermalization, 1)  # the first draw gives a chain its start
        first = self._earlier.attrs.next_draw if self._earlier else -thermalization
        return _Lengths(sample.chains, thermalization, first, max(math.ceil(sample.draws / sample.chains), first))

    def _compiled(self, algorithm: Algorithm, settings: Settings, lengths: _Lengths) -> Sampler:
        sample = settings.sample
        assert sample.batch and sample.thin
        self._job.say(f"compiling the sampler ({algorithm.name})")
        if algorithm.uses_flow:
            self._check_flow()
        return Sampler(
            self._theory,
            algorithm,
            self._instruments,
            flow=self._flow,
            landscape=self._landscape if algorithm.uses_reference_moves else None,
            key=stream(settings.seed, "sampling"),
            chains=lengths.chains,
            batch=sample.batch,
            thermalization=lengths.thermalization,
            thin=sample.thin if sample.fields else 0,
        )

    def _check_flow(self) -> None:
        """A lone process need not check our own flow again on the same device. Several must all do the same."""
        check = partial(check_consistency, self._theory, self._flow, self._instruments)
        if not isinstance(self._flow, Flow) or holds_user_code(self._flow) or jax.process_count() > 1:
            check()
        else:
            name = name_on_this_device("consistent", fingerprint_of(self._flow), self._flow.plan_digest)
            remembered(name, lambda: check() or b"")

    def _attributes(self, settings: Settings) -> EnsembleAttributes:
        assert settings.sample.thin
        return EnsembleAttributes(
            **described(self._theory, settings, self._training_seconds, self._own),
            algorithm=settings.sample.algorithm,
            model=self._fingerprint,
            seeds=[settings.seed],
            thin=settings.sample.thin,
            plain_hmc_draws=self._earlier.attrs.plain_hmc_draws if self._earlier else 0,
        )

    def _draw(self, sampler: Sampler, lengths: _Lengths, segments: Segments, clock: Clock) -> list[Piece]:
        """Make the draws, saving as the clock says, and return all pieces of the run."""
        if self._job.leader:
            segments.remove_others()
        state = sampler.restore(self._earlier.state) if self._earlier else sampler.start()
        with self._job.meter("sampling") as show:
            try:
                for block in sampler.blocks(state, lengths.first, lengths.stop, gathered=False):
                    segments.add(block)
                    done = max(block.stop, 0) * lengths.chains
                    show(done, lengths.stop * lengths.chains, "" if done else "thermalizing")
                    due, stopped = clock.poll(full=segments.full)
                    if due and (stopped or block.stop < lengths.stop):
                        segments.save()
                    if stopped:
                        raise Interrupted(f"stopped after {done:,} draws")
            except KeyboardInterrupt:
                segments.save()
                raise
            finally:
                segments.wait()
        return segments.parts()
