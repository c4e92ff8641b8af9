"""A whole run in a folder: train, sample and analyze, or whatever of that is still to do."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lattice_flows.analysis.observables import Source
from lattice_flows.analysis.summary import Analysis, analyze
from lattice_flows.storage import Ensemble, load_ensemble
from lattice_flows.storage.files import Reader
from lattice_flows.storage.layout import ENSEMBLE, FIELDS, pieces
from lattice_flows.theory import Theory
from lattice_flows.workflow import defaults
from lattice_flows.workflow.config import ConfigSource, model_path, parse, read_values
from lattice_flows.workflow.folder import (
    CHECKPOINT,
    MODEL,
    locked,
    reconcile,
    remove_checkpoint,
    stored_config,
    write_config,
)
from lattice_flows.workflow.job import Job
from lattice_flows.workflow.settings import Settings

if TYPE_CHECKING:
    from lattice_flows.workflow.model import Model

Stage = Literal["run", "train", "sample"]


def run(
    config: ConfigSource, *overrides: str, out: str | Path, time_limit: float | None = None, progress: bool = True
) -> Analysis:
    """Do what `lattice-flows run` does, and return the analysis.

    `config` is a TOML file, a preset's name or a mapping. After `time_limit` seconds the run saves its work and
    raises `Interrupted`.
    """
    analysis = Run(config, overrides, Path(out)).execute(Job(progress, time_limit))
    assert analysis is not None
    return analysis


class Run:
    """Creating a run checks all that can be checked without JAX, and changes nothing on disk."""

    def __init__(self, config: ConfigSource, overrides: Iterable[str], folder: Path, stage: Stage = "run") -> None:
        self.theory, self._given = parse(read_values(config, overrides))
        self.folder, self.stage = folder.expanduser(), stage
        self._plan()

    def _plan(self) -> None:
        folder, stored, train = self.folder, stored_config(self.folder), self._given.train
        if folder.exists() and not folder.is_dir():
            raise NotADirectoryError(f"{folder} is a file; give a folder for the run")
        begun = (folder / MODEL).exists() or (folder / CHECKPOINT).exists()
        # Once training has begun, the model that it started from is no longer needed, and may be gone.
        parent = train.start_from and (
            stored if begun and stored["train"].get("start_from") else parent_config(train.start_from)
        )
        settings = reconcile(folder, self.theory, defaults.resolve(self.theory, self._given, parent or None), stored)
        self.settings = settings
        self._needs_model = self.stage == "train" or settings.sample.algorithm != "hmc"
        self._trains = self._needs_model and not (folder / MODEL).exists()
        if self._trains and self.stage == "sample" and settings.train.steps != 0:
            raise FileNotFoundError(f"{folder} holds no {MODEL}; run `train` first, or use `run`")
        self._ensemble = training_ensemble(self.theory, train.ensemble) if self._trains and train.ensemble else None

        found, drawn = pieces(folder), 0
        if found:
            with Reader(found[-1], "ensemble") as last:
                drawn = max(last.attrs["next_draw"], 0) * (settings.sample.chains or 0)
        self._samples = self.stage != "train" and (drawn < settings.sample.draws or found != [folder / ENSEMBLE])
        if drawn >= settings.sample.draws:
            kept = max(min(stored["sample"]["draws"], drawn), settings.sample.draws)
            self.settings = settings.replace(sample=settings.sample.model_copy(update={"draws": kept}))
        self.finished = not self._samples and not (self._trains and self.stage == "train")
        if not self.finished:
            defaults.check_resources(
                self.theory, settings, folder, new_draws=self._samples * (settings.sample.draws - drawn)
            )

    def execute(self, job: Job, start: Callable[[], int] = lambda: 0, *, together: bool = False) -> Analysis | None:
        """Do the work. `start` starts JAX and returns the process's rank; `together` says that there are others."""
        with ExitStack() as stack:
            if together:
                self._enter_together(stack, job, start)
            elif not self.finished:
                stack.enter_context(locked(self.folder))
                self._plan()  # another job may have worked here until now
                start()
            if self.finished:
                job.say(f"{self.folder} holds all that was asked for already")
                return analyze(self.folder) if job.leader and self.stage != "train" else None
            model = self._model(job) if self._needs_model else None
            if self.stage == "train":
                return None
            from lattice_flows.workflow.sample import sample_into

            return sample_into(self.folder, self.theory, model, self.settings, job, record=partial(self._record, job))

    def _enter_together(self, stack: ExitStack, job: Job, start: Callable[[], int]) -> None:
        job.leader = start() == 0
        from lattice_flows.sampling.parallel import anywhere

        try:
            if job.leader:
                stack.enter_context(locked(self.folder))
        except OSError:
            anywhere(True)
            raise
        if anywhere(False)[0]:
            raise OSError(f"rank 0 cannot take the folder {self.folder}")
        self._plan()
        anywhere(False)  # every process has read the folder before the leader changes it

    def _model(self, job: Job) -> Model:
        from lattice_flows.workflow.model import load_model, load_parent
        from lattice_flows.workflow.train import train_model

        checkpoint, start_from = self.folder / CHECKPOINT, self.settings.train.start_from
        if self._trains:
            self._record(job, self.settings)
            parent = load_parent(start_from, self.theory) if start_from and not checkpoint.exists() else None
            model = train_model(
                self.theory, self.settings, job, parent=parent, ensemble=self._ensemble, checkpoint=checkpoint
            )
            self.settings = model.settings
            if job.leader:
                model.save(self.folder / MODEL)
            self._record(job, self.settings)
            job.say(f"the flow has ESS {model.ess:.1%}")
        else:
            model = load_model(self.folder / MODEL, theory=self.theory)
        if job.leader:
            remove_checkpoint(self.folder)
        return model

    def _record(self, job: Job, settings: Settings) -> None:
        if job.leader:
            write_config(self.folder, self.theory, settings)


def parent_config(name: str | Path) -> dict[str, Any]:
    """Return the configuration of the model that `train.start_from` names."""
    try:
        with Reader(model_path(name), "model") as reader:
            return reader.attrs["config"]
    except (ValueError, FileNotFoundError) as error:
        raise type(error)(f"train.start_from: {error}") from error


def training_ensemble(theory: Theory, source: Source) -> Ensemble:
    """Open the ensemble that `train.ensemble` names, which must have fields of this lattice."""
    ensemble = load_ensemble(source)
    if ensemble.shape != theory.shape or FIELDS not in ensemble.shapes:
        raise ValueError(f"train.ensemble: {ensemble.name} holds no fields of the lattice {list(theory.shape)}")
    return ensemble
