"""The training stage: start a flow, train it, and audit it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from lattice_flows.config.lengths import adapting_steps, training_steps
from lattice_flows.config.settings import Settings
from lattice_flows.device.sizes import CPU_TRAINING_BATCH, training_batch
from lattice_flows.flows.base import trained_variables
from lattice_flows.flows.build import build_flow
from lattice_flows.flows.transfer import transfer
from lattice_flows.records import by_path
from lattice_flows.sampling.algorithms import DRAWS
from lattice_flows.sampling.audit import AuditCheckpoint, run_audit
from lattice_flows.sampling.recording import Instruments
from lattice_flows.storage import Ensemble, files
from lattice_flows.storage.attributes import CheckpointAttributes
from lattice_flows.storage.layout import AUDIT_SO_FAR, TRAINER
from lattice_flows.theory import StoredAction, Theory
from lattice_flows.theory.gaussian import FreeField, fit_free_field
from lattice_flows.theory.landscape import explore
from lattice_flows.theory.observables import Observables
from lattice_flows.theory.phases import phase_positions
from lattice_flows.training.loop import Trainer
from lattice_flows.training.losses import Loss, forward_kl, reverse_kl
from lattice_flows.workflow.auditing import pausing
from lattice_flows.workflow.job import Clock, Interrupted, Job
from lattice_flows.workflow.model import Model, described, fingerprint_of, flow_arrays, stored_flow
from lattice_flows.workflow.phases import with_fitted_shares

_MAX_SAMPLE_BYTES = 2**29  # of stored fields to learn from, since every device holds them all


def train_model(
    theory: Theory,
    settings: Settings,
    job: Job,
    *,
    parent: Model | None = None,
    flow: Any = None,
    ensemble: Ensemble | None = None,
    checkpoint: Path | None = None,
) -> Model:
    """Train a new flow, one that starts from `parent`, or the caller's own `flow`; resume from `checkpoint`.

    With an `ensemble`, the flow learns from its fields and not from the action.
    """
    saved = files.load(checkpoint, CheckpointAttributes) if checkpoint and checkpoint.exists() else None
    clock = Clock(job, saved.attrs.training_seconds if saved else 0.0)
    settings = settings.replace(train=settings.train.filled({"batch": training_batch(theory.size)}))
    as_it_is = parent if settings.train.steps == 0 else None
    if as_it_is and as_it_is.theory == theory and as_it_is.audit.is_of(theory.signature()):
        return replace(as_it_is, settings=settings, training_seconds=clock.seconds, asked_batch=0)

    free = fit_free_field(theory)
    if checkpoint and saved:
        flow = stored_flow(checkpoint, saved, free)
    elif flow is None:
        flow = as_it_is.flow if as_it_is else starting_flow(free, settings, parent, _phase_starts(theory, settings))

    training = _Training(theory, flow, settings, job, clock, checkpoint, saved)
    if settings.train.steps != 0:
        training.train(ensemble, parent)
    model = training.audited(free)
    if as_it_is:
        history = as_it_is.history if as_it_is.theory == theory else {}
        return replace(model, fingerprint=as_it_is.fingerprint, history=history)
    return model


@dataclass
class _Training:
    """Training and then the audit, which save into one checkpoint."""

    theory: Theory
    start: Any  # the flow before training
    settings: Settings
    job: Job
    clock: Clock
    checkpoint: Path | None
    saved: files.Content[CheckpointAttributes] | None

    def __post_init__(self) -> None:
        self._trainer: Trainer | None = None
        self._asked_batch = self.saved.attrs.asked_batch if self.saved else 0

    def train(self, ensemble: Ensemble | None, parent: Model | None) -> None:
        self.job.say("compiling the training step")
        self._trainer, train = _trainer(self.theory, self.start, self.settings, ensemble), self.settings.train
        if train.batch and self._trainer.batch != train.batch:
            self.job.say(f"a batch of {train.batch} does not fit the memory, so it is {self._trainer.batch}")
            self._asked_batch = self._asked_batch or train.batch
            self.settings = self.settings.replace(train=train.replace(batch=self._trainer.batch))
        if self.saved:
            self._trainer.restore(self.saved.group(TRAINER))
        elif parent and train.steps is None and parent.theory != self.theory:
            keys = {"volume": self.theory.volume, "draws": max(self.settings.sample.draws, DRAWS)}
            is_new_lattice = parent.theory.shape != self.theory.shape
            self._trainer.choose_steps(partial(adapting_steps, is_new_lattice=is_new_lattice, **keys))
        _take_steps(self._trainer, self.clock, self.job, partial(self._save, {}))

    def audited(self, free: FreeField) -> Model:
        theory, trainer = self.theory, self._trainer
        flow, steps, history = (trainer.model, trainer.steps, trainer.history) if trainer else (self.start, 0, {})
        flow = with_fitted_shares(flow, theory, self.settings.seed) if trainer else flow
        self.job.say("auditing the flow with reference chains")
        instruments = Instruments.of(theory, Observables(theory).measured, {})
        begun, pause = self.saved.group(AUDIT_SO_FAR) if self.saved else {}, pausing(self.clock, self._save)
        return Model(
            theory=theory,
            flow=flow,
            settings=self.settings.replace(train=self.settings.train.filled({"steps": steps})),
            free=free,
            audit=run_audit(theory, flow, instruments, explore(theory, free), self.settings.seed, begun, pause),
            fingerprint=fingerprint_of(flow),
            history=history,
            training_seconds=self.clock.seconds,
            asked_batch=self._asked_batch,
        )

    def _save(self, audit_so_far: AuditCheckpoint) -> None:
        if self.checkpoint and self.job.leader:
            common = described(self.theory, self.settings, self.clock.seconds)
            attrs = CheckpointAttributes(**common, plan=self.start.plan_digest, asked_batch=self._asked_batch)
            progress = by_path({TRAINER: self._trainer and self._trainer.export(), AUDIT_SO_FAR: audit_so_far})
            files.save(self.checkpoint, files.Content(attrs, flow_arrays(self.start) | progress))


def starting_flow(free: FreeField, settings: Settings, parent: Model | None, phases: Sequence[FreeField] = ()) -> Any:
    flow = build_flow(free, seed=settings.seed, phase_starts=phases, **settings.flow.to_dict())
    if parent is not None:
        parent_phases = _phase_starts(parent.theory, parent.settings)
        transfer(parent.flow, flow, scale=(phases or [free])[0].rms / (parent_phases or [parent.free])[0].rms)
    return flow


def _phase_starts(theory: Theory, settings: Settings) -> list[FreeField]:
    """Return a free field for each of several phases. A custom action's are its lowest wells."""
    count = settings.flow.phases or 1
    if count == 1 or isinstance(theory, StoredAction):
        return []
    fits = [fit_free_field(theory, x) for x in phase_positions(theory.terms)] if theory.terms else explore(theory).fits
    distinct = [fit for fit in fits if fit.mean >= -fit.rms / 2] or fits  # the sign gives the mirror images
    return sorted((distinct * count)[:count], key=lambda fit: -fit.rms)


def _trainer(theory: Theory, flow: nnx.Module, settings: Settings, ensemble: Ensemble | None) -> Trainer:
    train = settings.train
    assert train.batch and train.learning_rate
    weights = sum(variable.size for variable in trained_variables(flow).values())
    optimizer_cost = 2 * weights  # in sites drawn
    cost = min(train.batch, CPU_TRAINING_BATCH) * theory.size + optimizer_cost
    return Trainer(
        flow,
        _loss(theory, ensemble),
        steps=train.steps or partial(training_steps, cost=cost),
        batch=train.batch,
        learning_rate=train.learning_rate,
        seed=settings.seed,
        first=["zero_mode"],
        first_steps=train.zero_mode_steps or 0,
    )


def _loss(theory: Theory, source: Ensemble | None) -> Loss:
    if source is None:
        return reverse_kl(theory.action_pytree())
    kept = source.kept_shape[1]
    stride = math.ceil(4 * source.chains * kept * theory.size / _MAX_SAMPLE_BYTES)
    phi = source.fields(np.s_[:, ::stride])
    phi = phi[source.are_kept(phi)]
    symmetry, space = theory.symmetry, theory.space
    # A roll takes the components round too, which only O(N) allows.
    may_roll = symmetry.homogeneous and space.is_periodic and (not space.is_vector or (theory.terms and symmetry.even))
    return forward_kl(phi, action=theory.action_pytree(), translate=bool(may_roll))


def _take_steps(trainer: Trainer, clock: Clock, job: Job, save: Callable[[], None]) -> None:
    with job.meter("training") as show:
        try:
            while not trainer.done:
                trainer.advance()
                show(trainer.step, trainer.total, f"ESS {trainer.recent('ess'):.1%}  loss {trainer.recent('loss'):.3f}")
                due, stop = clock.poll()
                if due or trainer.done:
                    save()
                if stop:
                    raise Interrupted(f"stopped at training step {trainer.step:,}")
        except KeyboardInterrupt:
            save()
            raise
