"""Runs of several theories, each in a folder of its own, that share one configuration."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path

from lattice_flows.analysis.result import Analysis
from lattice_flows.analysis.summary import analyze
from lattice_flows.config.own_code import OwnCode
from lattice_flows.config.reading import ConfigSource, read_values
from lattice_flows.config.settings import Settings
from lattice_flows.theory import Theory
from lattice_flows.workflow.folder import Folder
from lattice_flows.workflow.job import Job
from lattice_flows.workflow.run import Run
from lattice_flows.workflow.scan_table import point_folder


class RunSet:
    """`values` is the configuration, whose theory each point replaces."""

    def __init__(self, config: ConfigSource, overrides: Iterable[str], folder: Path, own: OwnCode) -> None:
        self.values, self.folder, self.own = read_values(config, overrides), folder.expanduser(), own
        self.settings = Settings.of_stored(self.values)

    def folder_of(self, theory: Theory) -> Path:
        return point_folder(self.folder, theory)

    def run_of(self, theory: Theory, start_from: Theory | None = None) -> Run:
        """Check a point's run, and return it. It may start from another point's model."""
        folder, train = self.folder_of(theory), dict(self.values.get("train", {}))
        if Folder.at(folder).config:
            train.pop("start_from", None)  # the folder knows which it was
        elif start_from:
            train["start_from"] = str(self.folder_of(start_from).absolute())
        # With one seed for all, neighbouring points would share their noise, and a fit would take it for signal.
        seed = int.from_bytes(hashlib.sha256(f"{self.settings.seed} {folder.name}".encode()).digest()[:6])
        return Run(self.values | {"theory": theory, "seed": seed, "train": train}, (), folder, own=self.own)

    def analysis(self, run: Run, job: Job, start: Callable[[], int]) -> Analysis:
        """Do what is left of a run."""
        job.say(run.folder.name)
        return (run.execute(job, start) if run.tasks.any_left else None) or analyze(run.folder)
