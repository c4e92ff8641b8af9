"""What is left to do in a folder. Finding out changes nothing on disk and needs no JAX, so errors come at once."""

from pathlib import Path
from typing import Literal, NamedTuple

from lattice_flows.analysis.source import Source
from lattice_flows.config import defaults
from lattice_flows.config.defaults import Parent
from lattice_flows.config.presets import model_path
from lattice_flows.config.settings import Settings
from lattice_flows.storage import Ensemble, load_ensemble
from lattice_flows.storage.attributes import ModelAttributes
from lattice_flows.storage.files import Reader
from lattice_flows.storage.layout import FIELDS
from lattice_flows.storage.pieces import MODEL
from lattice_flows.theory import Theory
from lattice_flows.workflow.folder import Folder
from lattice_flows.workflow.resources import check_resources

Stage = Literal["run", "train", "sample"]


class Tasks(NamedTuple):
    settings: Settings  # with the defaults and the folder's own choices filled in
    needs_model: bool
    trains: bool
    samples: bool
    training_fields: Ensemble | None  # to learn from by forward KL

    @property
    def any_left(self) -> bool:
        return self.trains or self.samples


def tasks_in(folder: Folder, theory: Theory, given: Settings, stage: Stage) -> Tasks:
    """Return what a command has to do, or raise if it cannot."""
    settings = folder.reconciled(theory, defaults.resolve(theory, given, _parent(folder, given)))
    wanted = settings.sample.draws
    samples = stage != "train" and (folder.draws < wanted or not folder.is_joined)
    needs_model = stage == "train" or settings.sample.needs_flow
    trains = needs_model and not folder.has_model and (samples or stage == "train")
    if trains and stage == "sample" and settings.train.steps != 0:
        raise FileNotFoundError(f"{folder.path} holds no {MODEL}; run `train` first, or use `run`")
    fields = training_ensemble(theory, given.train.ensemble) if trains and given.train.ensemble else None
    if trains or samples:
        check_resources(theory, settings, folder.path, new_draws=wanted - folder.draws if samples else 0)
    if folder.draws >= wanted:  # asking for fewer draws drops none, so the record must not say fewer
        kept = max(min(folder.config["sample"]["draws"], folder.draws), wanted)
        settings = settings.replace(sample=settings.sample.replace(draws=kept))
    return Tasks(settings, needs_model, trains, samples, fields)


def _parent(folder: Folder, given: Settings) -> Parent | None:
    if not given.train.start_from:
        return None
    # Once training has begun, the model that it started from is no longer needed, and may be gone.
    if folder.training and folder.config["train"].get("start_from"):
        return Parent.of_stored(folder.config)
    return _parent_in_file(given.train.start_from)


def _parent_in_file(name: str | Path) -> Parent:
    try:
        with Reader(model_path(name), ModelAttributes) as reader:
            return Parent.of_stored(reader.attrs.config)
    except (ValueError, FileNotFoundError) as error:
        raise type(error)(f"train.start_from: {error}") from error


def training_ensemble(theory: Theory, source: Source) -> Ensemble:
    """Open the ensemble that `train.ensemble` names, which must have fields of this lattice."""
    ensemble = load_ensemble(source)
    if ensemble.shape != theory.shape or FIELDS not in ensemble.shapes:
        raise ValueError(f"train.ensemble: {ensemble.name} holds no fields of the lattice {list(theory.shape)}")
    return ensemble
