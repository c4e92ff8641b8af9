"""A whole run in a folder: train, sample and analyze, or whatever of that is still to do."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from lattice_flows.analysis.result import Analysis
from lattice_flows.analysis.summary import analyze
from lattice_flows.config.own_code import NO_OWN_CODE, Function, OwnCode, with_couplings
from lattice_flows.config.reading import ConfigSource, parse, read_values
from lattice_flows.config.settings import Settings
from lattice_flows.storage.layout import check_couplings, check_name, reserved_names
from lattice_flows.storage.pieces import CHECKPOINT, MODEL
from lattice_flows.theory import CustomAction
from lattice_flows.workflow.config_file import write_config
from lattice_flows.workflow.folder import Folder, remove_checkpoint
from lattice_flows.workflow.job import Job
from lattice_flows.workflow.lock import locked
from lattice_flows.workflow.own_functions import check_unchanged, signatures
from lattice_flows.workflow.tasks import Stage, tasks_in

if TYPE_CHECKING:
    from lattice_flows.workflow.model import Model


def run(
    config: ConfigSource,
    *overrides: str,
    out: str | Path,
    action: Function | None = None,
    observables: Mapping[str, Function] | None = None,
    time_limit: float | None = None,
    progress: bool = True,
) -> Analysis:
    """Do what `lattice-flows run` does, and return the analysis.

    `config` is a TOML file, a preset's name, a mapping or a theory. `action` and `observables` are functions of your
    own, of one field and of couplings. After `time_limit` seconds the run saves its work and raises `Interrupted`.
    """
    own = OwnCode(action, observables or {})
    analysis = Run(config, overrides, Path(out), own=own).execute(Job(progress, time_limit))
    assert analysis is not None
    return analysis


class Run:
    """Creating a run checks all that it can, and changes nothing on disk. JAX is imported only if there is work."""

    def __init__(
        self,
        config: ConfigSource,
        overrides: Iterable[str],
        folder: Path,
        stage: Stage = "run",
        own: OwnCode = NO_OWN_CODE,
    ) -> None:
        self.theory, self._given = parse(read_values(config, overrides), own.action)
        self.folder, self._stage = folder.expanduser(), stage
        self._observables = {name: with_couplings(name, f, self.theory.values) for name, f in own.observables.items()}
        self._seen = Folder.at(self.folder)
        if self._observables or isinstance(self.theory, CustomAction):
            self._check_own_functions()
        self.tasks = tasks_in(self._seen, self.theory, self._given, stage)

    def _check_own_functions(self) -> None:
        now = signatures(self.theory, self._observables)
        check_couplings(self.theory)
        for name in self._observables:
            check_name(name, reserved_names(self.theory))
        for attrs in filter(None, (self._seen.training, self._seen.sampling)):
            if attrs.theory == self.theory.to_dict():
                check_unchanged(attrs.signatures, now, self.folder)
        if self._seen.sampling and (new := self._observables.keys() - (self._seen.sampling.signatures or {})):
            raise ValueError(f"{self.folder} has draws without the observable {new.pop()!r}; use a new folder")

    def execute(self, job: Job, start: Callable[[], int] = lambda: 0, *, together: bool = False) -> Analysis | None:
        """Do the work. `start` starts JAX and returns the process's rank; `together` says that there are others."""
        with ExitStack() as held:
            if together:
                job.leader = start() == 0
                self._hold_together(held, job)
            elif self.tasks.any_left:
                held.enter_context(locked(self.folder))
                self._look_again()
                start()
            if not self.tasks.any_left:
                job.say(f"{self.folder} holds all that was asked for already")
                return analyze(self.folder) if job.leader and self._stage != "train" else None
            return self._work(job)

    def _look_again(self) -> None:
        """Another job may have worked in the folder until this one took it."""
        if (now := Folder.at(self.folder)) != self._seen:
            self._seen, self.tasks = now, tasks_in(now, self.theory, self._given, self._stage)

    def _hold_together(self, held: ExitStack, job: Job) -> None:
        """The leader takes the folder, and the others learn whether it could."""
        from lattice_flows.device.mesh import anywhere, wait_for_all

        try:
            if job.leader:
                held.enter_context(locked(self.folder))
        except OSError:
            anywhere(True)
            raise
        if anywhere(False)[0]:
            raise OSError(f"rank 0 cannot take the folder {self.folder}")
        self._look_again()
        wait_for_all()  # every process has read the folder before the leader changes it

    def _work(self, job: Job) -> Analysis | None:
        from lattice_flows.workflow.model import load_model
        from lattice_flows.workflow.sample import Sampling

        model, settings = None, self.tasks.settings
        if self.tasks.trains:
            model = self._train(job)
            settings = model.settings
        elif self.tasks.needs_model:
            model = load_model(self.folder / MODEL, theory=self.theory)
        if model and job.leader:
            remove_checkpoint(self.folder)
        if not self.tasks.samples:
            return None
        return Sampling(self.folder, self.theory, model, job, self._observables).run(
            settings, record=partial(self._record, job)
        )

    def _train(self, job: Job) -> Model:
        from lattice_flows.workflow.model import load_parent
        from lattice_flows.workflow.train import train_model

        settings, checkpoint = self.tasks.settings, self.folder / CHECKPOINT
        self._record(job, settings)
        start_from = None if checkpoint.exists() else settings.train.parent
        parent = load_parent(start_from, self.theory) if start_from else None
        fields = self.tasks.training_fields
        model = train_model(self.theory, settings, job, parent=parent, ensemble=fields, checkpoint=checkpoint)
        if job.leader:
            model.save(self.folder / MODEL)
        self._record(job, model.settings)
        job.say(f"the flow has ESS {model.ess:.1%}")
        return model

    def _record(self, job: Job, settings: Settings) -> None:
        if job.leader:
            write_config(self.folder, self.theory, settings)
