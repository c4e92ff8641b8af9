"""The audit as a stage of a run: after training, or before sampling where the model brings none that holds."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lattice_flows.analysis.audit import Audit
from lattice_flows.sampling.audit import Arrays, audit
from lattice_flows.sampling.state import Observables
from lattice_flows.storage.files import Reader, Record, is_ours, load_record, save_record
from lattice_flows.storage.layout import SEGMENTS, pieces
from lattice_flows.theory import Theory
from lattice_flows.theory.landscape import Landscape
from lattice_flows.workflow.folder import AUDIT_CHECKPOINT
from lattice_flows.workflow.job import Clock, Interrupted, Job
from lattice_flows.workflow.model import Model, describe
from lattice_flows.workflow.settings import Settings


def run_audit(
    theory: Theory,
    flow: Any,
    landscape: Landscape,
    seed: int,
    clock: Clock,
    saved: Mapping[str, Any],
    save: Callable[[Arrays], None],
    observables: Observables | None = None,
) -> Audit:
    """Go on from what was `saved`, and call `save` whenever the clock says so."""

    def pause(export: Callable[[], Arrays]) -> None:
        due, stop = clock.poll()
        if due:
            save(export())
        if stop:
            raise Interrupted("stopped during the audit")

    # An audit that format 1 began made other moves, so it starts again.
    saved = {} if "weighed" in saved else saved
    return Audit(audit(theory, flow, landscape, seed, saved, pause, observables))


def audit_for_sampling(
    folder: Path,
    theory: Theory,
    model: Model | None,
    landscape: Callable[[], Landscape],
    settings: Settings,
    job: Job,
    observables: Observables | None,
) -> Audit:
    """Return the audit that the run began with, or the model's, or else make one.

    A model's does not hold if it is of format 1, if the action has changed since, or if it lacks the `observables`.
    """
    known = [model.audit] if model and not observables else []
    for path in pieces(folder)[-1:]:
        with Reader(path, "ensemble") as last:
            known.insert(0, Audit.of(last))
    signature = theory.signature
    if holding := next((found for found in known if found.is_of(signature)), None):
        return holding

    checkpoint, attrs = folder / SEGMENTS / AUDIT_CHECKPOINT, describe(theory, settings)
    purpose = {"theory": attrs["theory"], "seeds": [settings.seed], "model": model.fingerprint if model else ""}
    record = load_record(checkpoint, "checkpoint") if is_ours(checkpoint, "checkpoint") else Record({}, {})
    saved = record.arrays if all(record.attrs.get(key) == value for key, value in purpose.items()) else {}

    def save(arrays: Arrays) -> None:
        if job.leader:
            overwrite = is_ours(checkpoint, "checkpoint")
            save_record(checkpoint, "checkpoint", Record(attrs | purpose, arrays), overwrite=overwrite)

    job.say("auditing with reference chains")
    return run_audit(theory, model and model.flow, landscape(), settings.seed, Clock(job), saved, save, observables)
