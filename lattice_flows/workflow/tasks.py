"""What is left to do in a folder. Finding out changes nothing on disk and needs no JAX, so errors come at once."""

from pathlib import Path
from typing import Literal, NamedTuple

from lattice_flows.analysis.source import Source
from lattice_flows.config import defaults
from lattice_flows.config.defaults import Parent
from lattice_flows.config.presets import model_path
from lattice_flows.config.settings import Settings
from lattice_flows.config.starts import with_shipped_start
from lattice_flows.sampling.algorithms import HMC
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
    asks_for_flow = stage == "train" or given.flow.to_dict() or given.train.to_dict() or folder.training
    if not asks_for_flow and not given.sample.chosen and defaults.is_too_large_for_a_flow(theory):
        given = given.replace(sample=given.sample.replace(algorithm=HMC.name))
    if folder.config:
        given = folder.with_its_choices(given)
    elif given.sample.needs_flow or stage == "train":
        given = with_shipped_start(theory, given)
    settings = _settings_in(folder, theory, given)
    samples = stage != "train" and (folder.draws < settings.sample.draws or not folder.is_joined)
    needs_model = stage == "train" or settings.sample.needs_flow
    trains = needs_model and not folder.has_model and (samples or stage == "train")
    fields = training_ensemble(theory, given.train.ensemble) if trains and given.train.ensemble else None
    tasks = Tasks(settings, needs_model, trains, samples, fields)
    _check(tasks, folder, theory, stage)
    return tasks


def _settings_in(folder: Folder, theory: Theory, given: Settings) -> Settings:
    settings = folder.reconciled(theory, defaults.resolve(theory, given, _parent(folder, given)))
    if folder.draws < settings.sample.draws:
        return settings
    # Asking for fewer draws drops none, so the record must not say fewer.
    recorded = min(folder.config["sample"]["draws"], folder.draws)
    return settings.replace(sample=settings.sample.replace(draws=max(recorded, settings.sample.draws)))


def _check(tasks: Tasks, folder: Folder, theory: Theory, stage: Stage) -> None:
    if tasks.trains and stage == "sample" and tasks.settings.train.steps != 0:
        raise FileNotFoundError(f"{folder.path} holds no {MODEL}; run `train` first, or use `run`")
    if tasks.any_left:
        new_draws = tasks.settings.sample.draws - folder.draws if tasks.samples else 0
        check_resources(theory, tasks.settings, folder.path, new_draws=new_draws)


def _parent(folder: Folder, given: Settings) -> Parent | None:
    if given.train.parent is None:
        return None
    # Once training has begun, the model that it started from is no longer needed, and may be gone.
    if folder.training and folder.config["train"].get("start_from"):
        return Parent.of_stored(folder.config)
    return _parent_in_file(given.train.parent)


def _parent_in_file(name: str | Path) -> Parent:
    try:
        with Reader(model_path(name), ModelAttributes) as reader:
            return Parent.of_stored(reader.attrs.config)
    except (ValueError, FileNotFoundError) as error:
        raise type(error)(f"train.start_from: {error}") from error


def training_ensemble(theory: Theory, source: Source) -> Ensemble:
    """Open the ensemble that `train.ensemble` names, which must have fields of this lattice."""
    ensemble = load_ensemble(source)
    if ensemble.theory.field_shape != theory.field_shape or FIELDS not in ensemble.shapes:
        raise ValueError(f"train.ensemble: {ensemble.name} holds no fields of the shape {list(theory.field_shape)}")
    return ensemble
