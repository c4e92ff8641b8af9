"""The attributes of each kind of file. One that is None is not stored."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from lattice_flows.records import ByName
from lattice_flows.theory import Phi4, StoredAction, Symmetry, Theory

FORMAT_VERSION = 2
_FILE_NAMES = ("start_from", "ensemble", "file")
"""The keys, in a configuration or in a merged file's sources, that name another file."""


@dataclass(frozen=True, kw_only=True)
class Attributes(ByName):
    """What every file says: its theory, and what made it."""

    kind: ClassVar[str]

    theory: dict[str, Any]
    action: str
    symmetric: bool
    homogeneous: bool | None = None
    isotropic: bool | None = None
    config: dict[str, Any]
    versions: dict[str, str]
    devices: dict[str, Any]
    training_seconds: float
    format_version: int = FORMAT_VERSION  # that the file had when it was read

    def stored_theory(self) -> Theory:
        if "name" not in self.theory:
            return Phi4(**self.theory)
        symmetry = Symmetry(self.symmetric, self.homogeneous, self.isotropic)
        return StoredAction(self.theory["shape"], self.theory["name"], symmetry)


@dataclass(frozen=True, kw_only=True)
class ModelAttributes(Attributes):
    kind = "model"

    model: str  # its fingerprint
    plan: str  # the digest of the plan that its weights were trained with
    free_field: dict[str, Any]
    asked_batch: int = 0  # the batch that training was to use, if it had to take a smaller one


@dataclass(frozen=True, kw_only=True)
class CheckpointAttributes(Attributes):
    """That of a training has a `plan`, and that of an audit before sampling has the fingerprint of its `model`."""

    kind = "checkpoint"

    plan: str | None = None
    model: str | None = None
    asked_batch: int = 0


@dataclass(frozen=True, kw_only=True)
class EnsembleAttributes(Attributes):
    kind = "ensemble"

    algorithm: str  # in a merged file, those of its sources joined by "+"
    model: str  # its fingerprint, or "" for none
    seeds: list[int]
    thin: int
    next_draw: int = 0
    sampling_seconds: float = 0.0
    plain_hmc_draws: int = 0  # of each chain, which format 1 made without the moves across barriers
    sources: list[dict[str, Any]] | None = None  # of a merged file
    # A segment has none of these.
    created: str | None = None
    analysis: dict[str, Any] | None = None
    lag_draws: int | None = None


def without_folders(value: Any) -> Any:
    """Cut the paths in a configuration down to their last part: files get published, and folders are private."""
    if isinstance(value, dict):
        return {k: Path(v).name if k in _FILE_NAMES and v else without_folders(v) for k, v in value.items()}
    return [without_folders(entry) for entry in value] if isinstance(value, list) else value
