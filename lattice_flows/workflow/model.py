"""A trained flow with all that is known about it, and its file."""

import hashlib
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from lattice_flows.analysis.weights import ImportanceWeights
from lattice_flows.config.presets import model_path
from lattice_flows.config.settings import Settings
from lattice_flows.device.start import devices_in_use, versions
from lattice_flows.flows.base import Flow
from lattice_flows.flows.build import build_flow
from lattice_flows.flows.variables import assign
from lattice_flows.records import by_path
from lattice_flows.sampling.recording import OwnObservables
from lattice_flows.sampling.results import Audit
from lattice_flows.storage import files
from lattice_flows.storage.attributes import Attributes, ModelAttributes
from lattice_flows.storage.files import Content
from lattice_flows.storage.layout import AUDIT, CONSTANTS, HISTORY, WEIGHTS, ZERO_MODE_MAP
from lattice_flows.theory import StoredAction, Theory
from lattice_flows.theory.gaussian import FreeField
from lattice_flows.theory.lattice import shape_text
from lattice_flows.workflow.own_functions import for_reweighting, signatures


@dataclass(frozen=True, repr=False, kw_only=True)
class Model:
    """A flow for a theory. `flow` has `sample` and `log_prob`; `history` has the training curves."""

    theory: Theory
    flow: Any
    settings: Settings
    free: FreeField
    audit: Audit
    fingerprint: str  # a digest of the weights as their training left them, by which ensembles know the model
    history: dict[str, np.ndarray] = field(default_factory=dict)
    training_seconds: float = 0.0
    asked_batch: int = 0  # the batch that training was to use, if it had to take a smaller one

    @property
    def ess(self) -> float:
        """The ESS of the audit's proposals, a few thousand at most; an ensemble's analysis gives a better value."""
        return ImportanceWeights.of([self.audit.log_weight]).ess

    def curves(self) -> dict[str, np.ndarray]:
        """Return the training history and the zero-mode map, by their paths in a file."""
        zero_mode = self.flow.zero_mode if isinstance(self.flow, Flow) else None
        return by_path({HISTORY: self.history, ZERO_MODE_MAP: zero_mode and zero_mode.curve()})

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write a model file, which `load_model` and `train.start_from` read."""
        if self.settings.flow.architecture is None:
            raise ValueError("a flow of your own class cannot be stored, since loading a file never runs code from it")
        attrs = ModelAttributes(
            **described(self.theory, self.settings, self.training_seconds),
            model=self.fingerprint,
            plan=self.flow.plan_digest,
            free_field=asdict(self.free),
            asked_batch=self.asked_batch,
        )
        arrays = flow_arrays(self.flow) | by_path(self.audit, AUDIT) | self.curves()
        files.save(Path(path), Content(attrs, arrays), overwrite=overwrite)

    def __repr__(self) -> str:
        kind = f"{type(self.flow).__name__} on {shape_text(self.theory.shape)}"
        return f"<Model, {kind} with ESS {self.ess:.1%}: {self.theory.formula}>"


def described(
    theory: Theory, settings: Settings, training_seconds: float, own: OwnObservables | None = None
) -> Attributes:
    """Return the attributes that every file has."""
    symmetry = theory.symmetry
    return Attributes(
        theory=theory.to_dict(),
        action=theory.formula,
        symmetric=symmetry.even,
        homogeneous=symmetry.homogeneous,
        isotropic=symmetry.isotropic,
        rotational=symmetry.rotational,
        config=settings.with_theory(theory),
        versions=versions(),
        devices=devices_in_use(),
        training_seconds=training_seconds,
        signatures=signatures(theory, own or {}) or None,
        reweighting=for_reweighting(theory, own or {}) or None,
    )


def _variables_in_a_file(flow: Flow) -> dict[str, nnx.Variable]:
    return {f"{WEIGHTS if isinstance(v, nnx.Param) else CONSTANTS}/{name}": v for name, v in flow.stored().items()}


def flow_arrays(flow: Flow) -> dict[str, np.ndarray]:
    """Return a flow's weights and constants, by their paths in a file."""
    return {path: np.asarray(variable[...]) for path, variable in _variables_in_a_file(flow).items()}


def fingerprint_of(flow: Any) -> str:
    """Digest a flow's arrays. A user's own flow is never stored or resumed, so its arrays are left out."""
    arrays = flow_arrays(flow) if isinstance(flow, Flow) else {}
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays.values())).hexdigest()[:16]


def stored_flow(path: Path, content: Content[Any], free: FreeField) -> Flow:
    """Return the flow of a model or a checkpoint. Its plan is made anew, and must be the one that it learnt with."""
    settings = Settings.of_stored(content.attrs.config)
    flow = build_flow(free, seed=settings.seed, **settings.flow.to_dict())
    if flow.plan_digest != content.attrs.plan:
        raise ValueError(f"{path} was trained with another plan of sites than its settings give; train it anew")
    arrays = by_path({group: content.group(group) for group in (WEIGHTS, CONSTANTS)})
    assign(_variables_in_a_file(flow), arrays)
    return flow


def load_model(source: str | Path, *, theory: Theory | None = None) -> Model:
    """Read a model from a file, a run's folder or a preset's name. One of a `CustomAction` needs that `theory`."""
    model, path = load_parent(source, theory), model_path(source)
    if theory is None and isinstance(model.theory, StoredAction):
        raise ValueError(f"{path} is for the custom action {model.theory.name!r}; pass that as `theory`")
    if theory is not None and model.theory is not theory:
        raise ValueError(f"{path} is for {_in_words(model.theory)}, not {_in_words(theory)}")
    return model


def _in_words(theory: Theory) -> str:
    return f"{theory.formula} on {shape_text(theory.shape)}"


def load_parent(source: str | Path, theory: Theory | None) -> Model:
    """Read a model of any theory, to start from. If it is of the given one, it gets that, with its function."""
    path = model_path(source)
    content = files.load(path, ModelAttributes)
    attrs = content.attrs
    free = replace(FreeField(**attrs.free_field), shape=tuple(attrs.theory["shape"]))
    return Model(
        theory=theory if theory and theory.to_dict() == attrs.theory else attrs.stored_theory(),
        flow=stored_flow(path, content, free),
        settings=Settings.of_stored(attrs.config),
        free=free,
        audit=Audit.from_paths(content.group(AUDIT)),
        fingerprint=attrs.model,
        history=content.group(HISTORY),
        training_seconds=attrs.training_seconds,
        asked_batch=attrs.asked_batch,
    )
