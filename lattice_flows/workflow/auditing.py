"""The audit as a stage of a run, which saves and stops as the others do."""

from collections.abc import Callable
from pathlib import Path

from lattice_flows.sampling.audit import AuditCheckpoint, Pause
from lattice_flows.storage import files
from lattice_flows.storage.attributes import CheckpointAttributes
from lattice_flows.workflow.job import Clock, Interrupted


def pausing(clock: Clock, save: Callable[[AuditCheckpoint], None]) -> Pause:
    """Return the function by which an audit saves whenever the clock says so."""

    def pause(checkpoint: Callable[[], AuditCheckpoint]) -> None:
        due, stop = clock.poll()
        if due:
            save(checkpoint())
        if stop:
            raise Interrupted("stopped during the audit")

    return pause


class AuditFile:
    """The checkpoint of an audit that comes before sampling. Only the `leader` writes."""

    def __init__(self, path: Path, attrs: CheckpointAttributes, *, leader: bool) -> None:
        self._path, self._attrs, self._leader = path, attrs, leader

    def saved(self) -> AuditCheckpoint:
        """Return what an audit of the same theory, model and seed has left here, or else nothing."""
        found = files.attributes_if_ours(self._path, CheckpointAttributes)
        if found is None or _purpose(found) != _purpose(self._attrs):
            return {}
        return files.load(self._path, CheckpointAttributes).arrays

    def save(self, arrays: AuditCheckpoint) -> None:
        if self._leader:
            is_ours = files.attributes_if_ours(self._path, CheckpointAttributes) is not None
            files.save(self._path, files.Content(self._attrs, arrays), overwrite=is_ours)


def _purpose(attrs: CheckpointAttributes) -> tuple[object, ...]:
    return attrs.theory, attrs.model, attrs.config["seed"]
