"""The training stage: start a flow, train it, and audit it."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from lattice_flows.config.defaults import training_steps
from lattice_flows.config.settings import Settings
from lattice_flows.device.sizes import training_batch
from lattice_flows.flows.base import trained_variables
from lattice_flows.flows.build import build_flow
from lattice_flows.flows.transfer import transfer
from lattice_flows.records import by_path
from lattice_flows.sampling.audit import AuditCheckpoint, run_audit
from lattice_flows.sampling.recording import Instruments
from lattice_flows.storage import Ensemble, files
from lattice_flows.storage.attributes import CheckpointAttributes
from lattice_flows.storage.layout import AUDIT_SO_FAR, TRAINER
from lattice_flows.theory import Theory
from lattice_flows.theory.gaussian import FreeField, fit_free_field
from lattice_flows.theory.landscape import explore
from lattice_flows.theory.observables import Observables
from lattice_flows.training.loop import Trainer
from lattice_flows.training.losses import Loss, forward_kl, reverse_kl
from lattice_flows.workflow.auditing import pausing
from lattice_flows.workflow.job import Clock, Interrupted, Job
from lattice_flows.workflow.model import Model, described, fingerprint_of, flow_arrays, stored_flow

_MAX_SAMPLE_BYTES = 2**29  # of stored fields to learn from, since every device holds them all
_CPU_BATCH = 32  # an accelerator's larger batch takes no longer than this one on a CPU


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
    settings = settings.replace(train=settings.train.filled({"batch": training_batch(theory.volume)}))
    unchanged = parent if parent is not None and settings.train.steps == 0 else None
    if unchanged and unchanged.theory == theory and unchanged.audit.is_of(theory.signature()):
        return replace(unchanged, settings=settings, training_seconds=clock.seconds, asked_batch=0)

    free = fit_free_field(theory)
    if checkpoint and saved:
        flow = stored_flow(checkpoint, saved, free)
    elif flow is None:
        flow = unchanged.flow if unchanged else _starting_flow(free, settings, parent)

    trainer, asked_batch = None, saved.attrs.asked_batch if saved else 0
    if settings.train.steps != 0:
        job.say("compiling the training step")
        trainer = _trainer(theory, flow, settings, ensemble)
        if trainer.batch != settings.train.batch:
            job.say(f"a batch of {settings.train.batch} does not fit the memory, so it is {trainer.batch}")
            asked_batch = asked_batch or settings.train.batch or 0
            settings = settings.replace(train=settings.train.replace(batch=trainer.batch))
        if saved:
            trainer.restore(saved.group(TRAINER))

    def save(audit_so_far: AuditCheckpoint) -> None:
        if checkpoint and job.leader:
            common = described(theory, settings, clock.seconds)
            attrs = CheckpointAttributes(**common, plan=flow.plan, asked_batch=asked_batch)
            progress = by_path({TRAINER: trainer and trainer.export(), AUDIT_SO_FAR: audit_so_far})
            files.save(checkpoint, files.Content(attrs, flow_arrays(flow) | progress))

    trained, history = flow, unchanged.history if unchanged and unchanged.theory == theory else {}
    if trainer:
        _train(trainer, clock, job, partial(save, {}))
        trained, history = trainer.model, trainer.history

    job.say("auditing the flow with reference chains")
    instruments = Instruments.of(theory, Observables(theory).measured, {})
    begun = saved.group(AUDIT_SO_FAR) if saved else {}
    audit = run_audit(theory, trained, instruments, explore(theory, free), settings.seed, begun, pausing(clock, save))
    return Model(
        theory=theory,
        flow=trained,
        settings=settings.replace(train=settings.train.filled({"steps": trainer.steps if trainer else 0})),
        free=free,
        audit=audit,
        fingerprint=unchanged.fingerprint if unchanged else fingerprint_of(trained),
        history=history,
        training_seconds=clock.seconds,
        asked_batch=asked_batch,
    )


def _starting_flow(free: FreeField, settings: Settings, parent: Model | None) -> Any:
    flow = build_flow(free, seed=settings.seed, **settings.flow.to_dict())
    if parent is not None:
        transfer(parent.flow, flow, scale=free.rms / parent.free.rms)
    return flow


def _trainer(theory: Theory, flow: nnx.Module, settings: Settings, ensemble: Ensemble | None) -> Trainer:
    train = settings.train
    assert train.batch and train.learning_rate
    weights = sum(variable.size for variable in trained_variables(flow).values())
    cost = min(train.batch, _CPU_BATCH) * theory.volume + 2 * weights  # the optimizer spends two sites' work on each
    return Trainer(
        flow,
        _loss(theory, ensemble),
        steps=train.steps or partial(training_steps, cost=cost),
        batch=train.batch,
        learning_rate=train.learning_rate,
        seed=settings.seed,
        first="zero_mode",
        first_steps=train.zero_mode_steps or 0,
    )


def _loss(theory: Theory, source: Ensemble | None) -> Loss:
    if source is None:
        return reverse_kl(theory.action_pytree())
    kept = source.fields(np.s_[:0]).shape[1]
    stride = math.ceil(4 * source.chains * kept * source.volume / _MAX_SAMPLE_BYTES)
    phi = source.fields(np.s_[:, ::stride]).reshape(-1, *theory.field_shape)
    phi = phi[np.isfinite(phi.reshape(len(phi), -1)[:, 0])]  # a merged file pads its shorter chains
    return forward_kl(phi, action=theory.action_pytree(), translate=bool(theory.symmetry.homogeneous))


def _train(trainer: Trainer, clock: Clock, job: Job, save: Callable[[], None]) -> None:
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
