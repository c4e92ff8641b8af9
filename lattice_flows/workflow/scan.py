"""A grid of runs over couplings and lattice sizes."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lattice_flows.analysis.scaling import Scan
from lattice_flows.config.own_code import NO_OWN_CODE, Function, OwnCode, with_couplings
from lattice_flows.config.reading import ConfigSource, SiteArray, parse
from lattice_flows.config.starts import with_shipped_start
from lattice_flows.device.start import forget_compiled_code
from lattice_flows.storage.pieces import MODEL
from lattice_flows.theory import Theory
from lattice_flows.theory.kinetic import Link
from lattice_flows.workflow.job import Job
from lattice_flows.workflow.own_functions import check_unchanged, signatures
from lattice_flows.workflow.run import Run
from lattice_flows.workflow.run_set import RunSet
from lattice_flows.workflow.scan_table import check_convention, finished_before, point_folder, update_table

_MAX_POINTS = 10_000  # more are a slip, such as a list where a shape was meant


def scan(
    config: ConfigSource,
    *overrides: str,
    out: str | Path,
    action: Function | None = None,
    observables: Mapping[str, Function] | None = None,
    time_limit: float | None = None,
    progress: bool = True,
) -> Scan:
    """Do what `lattice-flows scan` does: a run for every combination of the lists in [theory]."""
    return Grid(config, overrides, Path(out), own=OwnCode(action, observables or {})).execute(Job(progress, time_limit))


class Grid:
    """Creating a grid checks every point. With `tasks`, this job takes only its share of the points."""

    def __init__(
        self,
        config: ConfigSource,
        overrides: Iterable[str],
        folder: Path,
        task: int = 0,
        tasks: int = 1,
        own: OwnCode = NO_OWN_CODE,
    ) -> None:
        if not 0 <= task < tasks:
            raise ValueError(f"--task is {task}, but counts from 0 and must be less than --tasks, which is {tasks}")
        self._points = points = RunSet(config, overrides, folder, own)
        self._values, self._folder = points.values, points.folder
        theories = [parse(self._values | {"theory": p}, own.action)[0] for p in _points(self._values.get("theory"))]
        self._theories = list(dict.fromkeys(sorted(theories, key=lambda theory: theory.volume)))
        self._share = [self._theories[k] for k in np.array_split(np.arange(len(self._theories)), tasks)[task]]
        for theory in self._share:
            self._run(theory)
        check_convention(self._folder, self._theories[0])
        if own.action or own.observables:
            self._check_earlier_points()

    def _check_earlier_points(self) -> None:
        """The table keeps the rows of earlier scans, so the user's functions must still be what they were there."""
        own, like = self._points.own, self._theories[0]
        for attrs in finished_before(self._folder, like):
            theory = parse(self._values | {"theory": attrs.theory}, own.action)[0]
            if theory not in self._share:  # whose runs have checked this
                observables = {name: with_couplings(name, f, theory.values) for name, f in own.observables.items()}
                check_unchanged(attrs.signatures, signatures(theory, observables), point_folder(self._folder, theory))

    def execute(self, job: Job, start: Callable[[], int] = lambda: 0) -> Scan:
        """Run what is left to do, and write the table after every point."""
        last: Theory | None = None
        for number, theory in enumerate(self._share, 1):
            run = self._run(theory)
            if run.tasks.any_left:
                job.say(f"point {number} of {len(self._share)}: {run.folder.name}")
                if last and (last.space != theory.space or theory.terms is None):  # nothing of it can be reused
                    forget_compiled_code()
                run.execute(job, start)
                last = theory
                update_table(self._folder, self._theories)
        return update_table(self._folder, self._theories)

    def _run(self, theory: Theory) -> Run:
        nearest, settings = self._nearest(theory), self._points.settings
        # A shipped model may be trained on a lattice that the scan has yet to reach.
        is_shipped = not settings.train.start_from and with_shipped_start(theory, settings).train.start_from
        return self._points.run_of(
            theory, None if nearest and nearest.shape != theory.shape and is_shipped else nearest
        )

    def _nearest(self, theory: Theory) -> Theory | None:
        """Return the point with a finished model that is nearest in size, and then in the terms of its action."""

        def distance(other: Theory) -> tuple[float, ...]:
            if other.terms and theory.terms:
                links, potential, _ = other.terms._replace(varying={}).plus(theory.terms, times=-1)
                changes = [*links.values(), *potential.values()]
            else:
                changes = [value - other.couplings.get(key, 0) for key, value in theory.couplings.items()]
            return abs(math.log(other.volume / theory.volume)), other.labels != theory.labels, math.hypot(*changes)

        if self._values.get("train", {}).get("steps") == 0:  # every point uses the given model as it is
            return None
        suitable = (other for other in self._theories if len(other.shape) == len(theory.shape))
        suitable = (other for other in suitable if other.space.components == theory.space.components)
        trained = [other for other in suitable if (point_folder(self._folder, other) / MODEL).exists()]
        return min(trained, key=distance, default=None)


def _lists_values(key: str, value: Any) -> bool:
    """Keys whose one value is a list are scanned as a list of lists. A coupling's nested list is site values."""
    if not isinstance(value, list | tuple | np.ndarray):
        return False
    if key in ("shape", "boundary", "kinetic"):
        return any(isinstance(entry, list | tuple | np.ndarray) and not isinstance(entry, Link) for entry in value)
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and not isinstance(value, SiteArray)
    return not any(isinstance(entry, list) for entry in value)


def _points(theory: Any) -> list[Any]:
    """Return every combination of the keys that list several values."""
    if not isinstance(theory, dict):
        return [theory or {}]
    axes = {}
    for key, value in theory.items():
        axes[key] = list(value) if _lists_values(key, value) else [value]
        if not axes[key]:
            raise ValueError(f"theory.{key} is an empty list; give the values to scan")
    if (count := np.prod([len(values) for values in axes.values()], dtype=float)) > _MAX_POINTS:
        raise ValueError(f"the scan has {count:,.0f} points, above the limit of {_MAX_POINTS:,}")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
