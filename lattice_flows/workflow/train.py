"""The training stage."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from lattice_flows.flows.build import build_flow, get_arrays
from lattice_flows.flows.transfer import transfer
from lattice_flows.sampling.parallel import device_memory
from lattice_flows.storage import Ensemble
from lattice_flows.storage.files import Record, grouped, load_record, save_record
from lattice_flows.theory import Theory
from lattice_flows.theory.gaussian import FreeField, fit_free_field
from lattice_flows.theory.landscape import explore
from lattice_flows.training.loop import Trainer
from lattice_flows.training.losses import Loss, forward_kl, reverse_kl
from lattice_flows.workflow.auditing import run_audit
from lattice_flows.workflow.defaults import training_steps
from lattice_flows.workflow.devices import provenance
from lattice_flows.workflow.job import Clock, Interrupted, Job
from lattice_flows.workflow.model import Model, describe
from lattice_flows.workflow.settings import Settings

_MAX_SAMPLE_BYTES = 2**29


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
    saved = load_record(checkpoint, "checkpoint") if checkpoint and checkpoint.exists() else None
    clock = Clock(job, saved.attrs["training_seconds"] if saved else 0.0)
    settings = settings.replace(train=settings.train.filled({"batch": _default_batch(theory.volume)}))
    as_it_is = parent is not None and settings.train.steps == 0 and parent.theory == theory
    if parent is not None and as_it_is and parent.audit.is_of(theory.signature):
        return replace(parent, settings=settings, training_seconds=clock.seconds, asked_batch=0)

    free = fit_free_field(theory)
    if saved:
        flow = build_flow(free, seed=settings.seed, arrays=saved.group("weights"), **settings.flow.to_dict())
    elif flow is None:
        flow = _starting_flow(free, settings, parent)
    trainer, asked_batch = None, saved.attrs.get("asked_batch", 0) if saved else 0
    if settings.train.steps != 0:
        job.say("compiling the training step")
        trainer = _trainer(theory, flow, settings, ensemble)
        if trainer.batch != settings.train.batch:
            job.say(f"a batch of {settings.train.batch} does not fit the memory, so it is {trainer.batch}")
            asked_batch = asked_batch or settings.train.batch
            settings = settings.replace(train=settings.train.model_copy(update={"batch": trainer.batch}))
        if saved:
            trainer.restore(saved.group("trainer"))

    def save(audited: dict[str, np.ndarray]) -> None:
        if checkpoint and job.leader:
            attrs = describe(theory, settings) | provenance() | {"training_seconds": clock.seconds}
            attrs["asked_batch"] = asked_batch
            arrays = grouped("weights", get_arrays(flow)) | grouped("trainer", trainer.export() if trainer else {})
            save_record(checkpoint, "checkpoint", Record(attrs, arrays | grouped("audit", audited)))

    if trainer:
        _train(trainer, clock, job, partial(save, {}))
    trained, history, steps = (trainer.model, trainer.history, trainer.steps) if trainer else (flow, {}, 0)
    history = parent.history if parent is not None and as_it_is else history
    job.say("auditing the flow with reference chains")
    begun = saved.group("audit") if saved else {}
    audited = run_audit(theory, trained, explore(theory, free), settings.seed, clock, begun, save)
    resolved = settings.replace(train=settings.train.filled({"steps": steps}))
    return Model(theory, trained, resolved, free, audited, history, clock.seconds, asked_batch)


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


def _default_batch(volume: int) -> int:
    """A small batch learns most from each field; an accelerator needs a large one to be busy."""
    if jax.default_backend() == "cpu":
        return max(32 if volume <= 2048 else 16, 8 * jax.device_count())
    return jax.device_count() * int(np.clip(min(2**20, device_memory() // 2048) // volume, 16, 1024))


def _starting_flow(free: FreeField, settings: Settings, parent: Model | None) -> Any:
    if parent is not None and settings.train.steps == 0:
        return parent.flow
    flow = build_flow(free, seed=settings.seed, **settings.flow.to_dict())
    if parent is not None:
        transfer(parent.flow, flow, scale=free.rms / parent.free.rms)
    return flow


def _trainer(theory: Theory, flow: nnx.Module, settings: Settings, ensemble: Ensemble | None) -> Trainer:
    train = settings.train
    assert train.batch and train.learning_rate
    weights = sum(leaf.size for leaf in jax.tree.leaves(nnx.state(flow, nnx.Param)))
    # An accelerator's larger batch takes no longer than a CPU's.
    cost = min(train.batch, 32) * theory.volume + 2 * weights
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
    stride = -(-4 * source.chains * kept * source.volume // _MAX_SAMPLE_BYTES)
    phi = source.fields(np.s_[:, ::stride]).reshape(-1, *source.shape)
    phi = phi[np.isfinite(phi.reshape(len(phi), -1)[:, 0])]
    return forward_kl(phi, action=theory.action_pytree(), translate=theory.homogeneous)
