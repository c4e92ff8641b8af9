"""What a run's folder holds, and whether a configuration agrees with that."""

import textwrap
from pathlib import Path
from typing import Any, NamedTuple

from lattice_flows.config.settings import Settings, flatten
from lattice_flows.sampling.algorithms import IMPORTED
from lattice_flows.storage.attributes import (
    CheckpointAttributes,
    EnsembleAttributes,
    ModelAttributes,
    without_folders,
)
from lattice_flows.storage.files import Reader, attributes_if_ours
from lattice_flows.storage.pieces import CHECKPOINT, ENSEMBLE, MODEL, pieces
from lattice_flows.theory import Theory
from lattice_flows.workflow.config_file import recorded_files

_FOUND_BY_RUNNING = ("train.steps", "train.batch", "sample.algorithm", "sample.chains", "sample.thermalization")
"""Keys whose defaults come from the machine or from how training went. Left open, they keep the stored value."""
_TUNED = ("depth", "wells", "zero_mode", "width", "neighbours", "far", "separation", "networks")
"""Keys of [flow] whose defaults a release may improve, or which come from the model that it started from."""
_FREE = ("sample.draws", "sample.batch")
"""Keys that may change from one job to the next."""


class Folder(NamedTuple):
    """A folder as it was when it was looked at."""

    path: Path
    training: ModelAttributes | CheckpointAttributes | None  # of its model, or else of its checkpoint
    sampling: EnsembleAttributes | None  # of its last piece
    has_model: bool
    is_joined: bool  # whether all its draws are in one file

    @classmethod
    def at(cls, path: Path) -> Folder:
        if path.exists() and not path.is_dir():
            raise NotADirectoryError(f"{path} is a file; give a folder for the run")
        found, sampling = pieces(path), None
        if found:
            with Reader(found[-1], EnsembleAttributes) as last:
                sampling = last.attrs
            if sampling.sources or sampling.algorithm == IMPORTED.name:
                kind = "a merged" if sampling.sources else "an imported"
                raise ValueError(f"{found[-1]} is {kind} ensemble, which cannot be extended; use a new folder")
        training = _training(path, must_be_ours=sampling is None)
        return cls(path, training, sampling, has_model=(path / MODEL).exists(), is_joined=found == [path / ENSEMBLE])

    @property
    def config(self) -> dict[str, Any]:
        """The sections of the configuration that its files have fixed so far."""
        if self.sampling:
            return self.sampling.config
        return {key: value for key, value in self.training.config.items() if key != "sample"} if self.training else {}

    @property
    def draws(self) -> int:
        """Those that it holds, over all chains."""
        return max(self.sampling.next_draw, 0) * self.config["sample"]["chains"] if self.sampling else 0

    def with_its_choices(self, given: Settings) -> Settings:
        """Fill the open keys that were chosen when the run began, and would perhaps be chosen otherwise today."""
        stored = Settings.of_stored(self.config)
        flow = given.flow.filled({key: getattr(stored.flow, key) for key in _TUNED})
        start_from = stored.train.start_from and recorded_files(self.path).get("start_from", stored.train.start_from)
        chosen = {"start_from": start_from, "steps": stored.train.steps, "learning_rate": stored.train.learning_rate}
        return given.replace(flow=flow, train=given.train.filled(chosen))

    def reconciled(self, theory: Theory, settings: Settings) -> Settings:
        """Return the settings with the folder's choices filled in, or refuse them, naming the keys that differ."""
        wanted, stored = settings.with_theory(theory), self.config
        began_without_flow = self.sampling is not None and not self.sampling.model
        if settings.sample.chosen is None and not began_without_flow:  # "auto" may have chosen any other
            del wanted["sample"]["algorithm"]
        if self.training and settings.train.batch == self.training.asked_batch:
            del wanted["train"]["batch"]
        if differing := self._differences(wanted):
            raise ValueError(
                f"{self.path} holds a run with another configuration ({'; '.join(differing)}); use a new folder"
            )
        sections = {name: stored.get(name, {}) | wanted[name] for name in ("flow", "train", "sample")}
        return Settings.of_stored({"seed": settings.seed, **sections})

    def _differences(self, wanted: dict[str, Any]) -> list[str]:
        if not self.config:
            return []
        here = flatten(without_folders({name: wanted[name] for name in self.config}))
        there = flatten(without_folders(self.config))
        # Files keep only the last part of a path, so config.toml tells two models of one name apart.
        for key, recorded in recorded_files(self.path).items():
            given = wanted["train"].get(key)
            if given and Path(given).exists() and Path(recorded).exists():
                here[f"train.{key}"] = given
                there[f"train.{key}"] = given if Path(given).samefile(recorded) else recorded
        left_open = [key for key in _FOUND_BY_RUNNING if key not in here]
        return [
            f"{key} is {_brief(there.get(key, 'unset'))} there and {_brief(here.get(key, 'unset'))} here"
            for key in {**there, **here}
            if there.get(key) != here.get(key) and key not in (*_FREE, *left_open)
        ]


def _brief(value: Any) -> str:
    """Site values would fill the screen."""
    return textwrap.shorten(str(value), 160)


def _training(folder: Path, *, must_be_ours: bool) -> Any:
    """Draws that are all there need neither file, so beside draws, a fault of theirs is reported only on use."""
    for name, kind in ((MODEL, ModelAttributes), (CHECKPOINT, CheckpointAttributes)):
        if (folder / name).exists():
            if not must_be_ours:
                return attributes_if_ours(folder / name, kind)
            with Reader(folder / name, kind) as reader:
                return reader.attrs
    return None


def remove_checkpoint(folder: Path) -> None:
    """Delete the checkpoint that led to the folder's model, and no other file of that name."""
    saved = attributes_if_ours(folder / CHECKPOINT, CheckpointAttributes)
    model = saved and attributes_if_ours(folder / MODEL, ModelAttributes)
    if saved and model and all(saved.config[key] == model.config[key] for key in ("theory", "seed", "flow")):
        (folder / CHECKPOINT).unlink()
