"""A trained flow with all that is known about it."""

import hashlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lattice_flows.analysis.audit import Audit
from lattice_flows.analysis.weights import Weights
from lattice_flows.flows import Flow
from lattice_flows.flows.build import build_flow, get_arrays
from lattice_flows.storage.files import Record, grouped, load_record, save_record
from lattice_flows.storage.layout import AUDIT
from lattice_flows.theory import CustomAction, Phi4, Theory
from lattice_flows.theory.gaussian import FreeField
from lattice_flows.theory.lattice import shape_text
from lattice_flows.workflow.config import model_path
from lattice_flows.workflow.devices import provenance
from lattice_flows.workflow.settings import Settings, validated


@dataclass(frozen=True, repr=False)
class Model:
    """A flow for a theory. `flow` has `sample` and `log_prob`; `history` has the training curves."""

    theory: Theory
    flow: Any
    settings: Settings
    free: FreeField
    audit: Audit
    history: dict[str, np.ndarray] = field(default_factory=dict)
    training_seconds: float = 0.0
    asked_batch: int = 0  # the batch that training was to use, if it had to take a smaller one

    @property
    def ess(self) -> float:
        """The ESS of the audit's proposals, a few thousand at most; an ensemble's analysis gives a better value."""
        return Weights.of([self.audit.arrays["log_weight"]]).ess

    @property
    def fingerprint(self) -> str:
        """A digest of the weights."""
        arrays = get_arrays(self.flow) if isinstance(self.flow, Flow) else {}
        return hashlib.sha256(b"".join(arrays[name].tobytes() for name in sorted(arrays))).hexdigest()[:16]

    def curves(self) -> dict[str, np.ndarray]:
        """Return the training history and the zero-mode map, by their paths in a file."""
        arrays = grouped("training", self.history)
        if getattr(self.flow, "zero_mode", None) is not None:
            arrays |= grouped("zero_mode", self.flow.zero_mode.curve())
        return grouped("diagnostics", arrays)

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write a model file, which `load_model` and `train.start_from` read."""
        if self.settings.flow.architecture is None:
            raise ValueError("a flow of your own class cannot be stored, since loading a file never runs code from it")
        attrs = describe(self.theory, self.settings) | provenance()
        attrs |= {"free_field": asdict(self.free), "training_seconds": self.training_seconds}
        arrays = grouped("weights", get_arrays(self.flow)) | grouped(AUDIT, self.audit.arrays) | self.curves()
        record = Record(attrs | {"asked_batch": self.asked_batch}, arrays)
        save_record(Path(path), "model", record, overwrite=overwrite)

    def __repr__(self) -> str:
        kind = f"{type(self.flow).__name__} on {shape_text(self.theory.shape)}"
        return f"<Model, {kind} with ESS {self.ess:.1%}: {self.theory.formula}>"


def describe(theory: Theory, settings: Settings) -> dict[str, Any]:
    """Return the attributes that say what a file is of."""
    config = {"seed": settings.seed, "theory": theory.to_dict()} | settings.to_dict()
    symmetries = {name: getattr(theory, name) for name in ("symmetric", "homogeneous", "isotropic")}
    return {"theory": theory.to_dict(), "action": theory.formula, "config": config} | symmetries


def load_model(source: str | Path, *, theory: Theory | None = None) -> Model:
    """Read a model from a file, a run's folder or a preset's name. One of a `CustomAction` needs that `theory`."""
    path = model_path(source)
    record = load_record(path, "model")
    stored = record.attrs["theory"]
    if theory is None and "name" in stored:
        raise ValueError(f"{path} is for the custom action {stored['name']!r}; pass that as `theory`")
    if theory is not None and theory.to_dict() != stored:
        raise ValueError(f"{path} is for {stored}, not {theory.to_dict()}")
    return _from_record(record, theory or Phi4(**stored))


def load_parent(source: str | Path, theory: Theory) -> Model:
    """Read a model to start from, for this theory. The function of a custom action is not needed for that."""
    record = load_record(model_path(source), "model")
    stored = record.attrs["theory"]
    if stored == theory.to_dict():
        return _from_record(record, theory)
    if "name" in stored:
        return _from_record(record, CustomAction(stored["shape"], _not_stored, stored["name"]))
    return _from_record(record, Phi4(**stored))


def _not_stored(_: Any) -> Any:
    raise ValueError("a file does not hold the function of its custom action")


def _from_record(record: Record, theory: Theory) -> Model:
    stored, config = record.attrs["theory"], record.attrs["config"]
    settings = validated(Settings, {name: value for name, value in config.items() if name != "theory"})
    free = FreeField(**record.attrs["free_field"] | {"shape": tuple(stored["shape"])})
    flow = build_flow(free, seed=settings.seed, arrays=record.group("weights"), **settings.flow.to_dict())
    audit, history = Audit(record.group(AUDIT)), record.group("diagnostics/training")
    seconds, asked_batch = record.attrs["training_seconds"], record.attrs.get("asked_batch", 0)
    return Model(theory, flow, settings, free, audit, history, seconds, asked_batch)
