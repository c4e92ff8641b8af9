"""The attributes of each kind of file. One that is None is not stored."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from lattice_flows.records import ByName
from lattice_flows.theory import Phi4, StoredAction, Symmetry, Theory
from lattice_flows.theory.custom import OWN_KEYS
from lattice_flows.theory.phi4 import COUPLINGS, SETTINGS

FORMAT_VERSION = 2
PATH_KEYS = ("start_from", "ensemble")
"""The keys of [train] that name another file."""
_FILE_NAMES = (*PATH_KEYS, "file")  # the last is in a merged file's sources

ACTION = "action"
"""The name of the action among the signatures, which no observable can have."""


@dataclass(frozen=True, kw_only=True)
class Attributes(ByName):
    """What every file says: its theory, and what made it."""

    kind: ClassVar[str]

    theory: dict[str, Any]
    action: str
    symmetric: bool  # whether the action is even; the flow has a setting of this name in `config`
    homogeneous: bool | None = None
    isotropic: bool | None = None
    rotational: bool = True
    config: dict[str, Any]
    versions: dict[str, str]
    devices: dict[str, Any]
    training_seconds: float
    signatures: dict[str, list[float | None]] | None = None  # of the user's functions: their values on a few fields
    reweighting: dict[str, Any] | None = None  # what their dependence on the couplings allows
    format: str | None = None  # "lattice_flows" and the kind, once it has been stored
    format_version: int = FORMAT_VERSION  # that the file had when it was read

    def stored_theory(self) -> Theory:
        return theory_of(self.theory, Symmetry(self.symmetric, self.homogeneous, self.isotropic, self.rotational))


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
class WindowAttributes(Attributes):
    kind = "window"

    plan: str
    window: list[float]  # the umbrella's centre and width; the mean and the spread of M, U there, and var(log w)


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

    @property
    def problems(self) -> list[str]:
        """Those of the stored verdict."""
        return self.analysis["diagnostics"]["problems"] if self.analysis else []


def are_alike(one: list[float | None], other: list[float | None]) -> bool:
    """Whether two signatures are of one function, up to the rounding of a sum in float32."""
    return len(one) == len(other) and np.allclose(np.array(one, float), np.array(other, float), 1e-6, 0, equal_nan=True)


def theory_of(values: dict[str, Any], symmetry: Symmetry) -> Theory:
    """Undo `Theory.to_dict`. The symmetry is needed only for a custom action."""
    if "name" in values:
        parameters, components = {k: v for k, v in values.items() if k not in OWN_KEYS}, values.get("components", 1)
        return StoredAction(values["shape"], values["name"], symmetry, parameters=parameters, components=components)
    if unknown := values.keys() - {"shape", *COUPLINGS, *SETTINGS}:
        raise ValueError(f"the file has theory.{unknown.pop()}, which is unknown here; upgrade lattice_flows")
    return Phi4(**values)


def without_folders(value: Any) -> Any:
    """Cut the paths in a configuration down to their last part: files get published, and folders are private."""
    if isinstance(value, dict):
        others = {
            k: Path(v).name if k in _FILE_NAMES and v else without_folders(v) for k, v in value.items() if k != "theory"
        }
        return value | others
    return [without_folders(entry) for entry in value] if isinstance(value, list) else value
