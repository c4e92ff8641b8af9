"""A grid of runs over couplings and lattice sizes."""

import hashlib
import itertools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from lattice_flows.analysis.scaling import TABLE, Scan
from lattice_flows.storage.files import Reader
from lattice_flows.storage.layout import ENSEMBLE
from lattice_flows.theory import Phi4
from lattice_flows.theory.lattice import shape_text
from lattice_flows.workflow.config import ConfigSource, parse, read_values
from lattice_flows.workflow.folder import MODEL, stored_config
from lattice_flows.workflow.job import Job
from lattice_flows.workflow.run import Run

_MAX_POINTS = 10_000
_DIAGNOSTICS = ("draws", "ess", "acceptance", "effective_samples", "training_seconds", "sampling_seconds")


def scan(
    config: ConfigSource, *overrides: str, out: str | Path, time_limit: float | None = None, progress: bool = True
) -> Scan:
    """Do what `lattice-flows scan` does: a run for every combination of the lists in [theory]."""
    return Grid(config, overrides, Path(out)).execute(Job(progress, time_limit))


class Grid:
    """Creating a grid checks every point. With `tasks`, this job takes only its share of the points."""

    def __init__(
        self, config: ConfigSource, overrides: Iterable[str], folder: Path, task: int = 0, tasks: int = 1
    ) -> None:
        if not 0 <= task < tasks:
            raise ValueError(f"--task is {task}, but counts from 0 and must be less than --tasks, which is {tasks}")
        self._values, self._folder = read_values(config, overrides), folder.expanduser()
        theories = [parse(self._values | {"theory": point})[0] for point in _points(self._values.get("theory"))]
        self._seed = parse(self._values | {"theory": theories[0].to_dict()})[1].seed
        self._theories = list(dict.fromkeys(sorted(theories, key=lambda theory: theory.volume)))
        self._share = [self._theories[k] for k in np.array_split(np.arange(len(self._theories)), tasks)[task]]
        for theory in self._share:
            self._run(theory)

    def execute(self, job: Job, start: Callable[[], int] = lambda: 0) -> Scan:
        """Run what is left to do, and write the table after every point."""
        for number, theory in enumerate(self._share, 1):
            run = self._run(theory)
            if not run.finished:
                job.say(f"point {number} of {len(self._share)}: {run.folder.name}")
                run.execute(job, start)
                self._table()
        return self._table()

    def _point(self, theory: Phi4) -> Path:
        couplings = [f"{name}={value!r}" for name, value in theory.to_dict().items() if name != "shape"]
        return self._folder / "_".join([shape_text(theory.shape), *couplings])

    def _run(self, theory: Phi4) -> Run:
        folder, train = self._point(theory), dict(self._values.get("train", {}))
        # With one seed for all, neighbouring points would share their noise, and a fit would take it for signal.
        seed = int.from_bytes(hashlib.sha256(f"{self._seed} {folder.name}".encode()).digest()[:6])
        stored = stored_config(folder)
        train["start_from"] = (
            stored["train"].get("start_from") if stored else self._nearest(theory) or train.get("start_from")
        )
        return Run(self._values | {"theory": theory.to_dict(), "seed": seed, "train": train}, (), folder)

    def _nearest(self, theory: Phi4) -> str | None:
        """Return the finished model that is nearest in size, and then in its couplings."""

        def distance(other: Phi4) -> tuple[float, float]:
            return abs(np.log(other.volume / theory.volume)), float(
                np.linalg.norm(np.subtract(other.coefficients, theory.coefficients))
            )

        fixed = self._values.get("train", {}).get("steps") == 0
        suitable = (t for t in self._theories if len(t.shape) == len(theory.shape) and not fixed)
        trained = [t for t in suitable if (self._point(t) / MODEL).exists()]
        return str((self._point(min(trained, key=distance)) / MODEL).absolute()) if trained else None

    def _table(self) -> Scan:
        def finished() -> list[Phi4]:
            return [theory for theory in self._theories if (self._point(theory) / ENSEMBLE).exists()]

        done = finished()
        table = Scan([_row(theory, self._point(theory) / ENSEMBLE) for theory in done])
        if done:
            table.save(self._folder / TABLE)
        return table if done == finished() else self._table()  # another task has finished a point meanwhile


def _points(theory: Any) -> list[Any]:
    """Return every combination of the keys that are lists; `shape` is one if it lists shapes."""
    if not isinstance(theory, dict):
        return [theory or {}]
    axes = {}
    for key, value in theory.items():
        listed = isinstance(value, list | tuple | np.ndarray)
        axes[key] = list(value) if listed and (key != "shape" or any(np.ndim(v) for v in value)) else [value]
        if not axes[key]:
            raise ValueError(f"theory.{key} is an empty list; give the values to scan")
    if (count := np.prod([len(values) for values in axes.values()], dtype=float)) > _MAX_POINTS:
        raise ValueError(f"the scan has {count:,.0f} points, above the limit of {_MAX_POINTS:,}")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _row(theory: Phi4, path: Path) -> dict[str, Any]:
    with Reader(path, "ensemble") as reader:
        analysis = reader.attrs["analysis"]
    numbers: dict[str, float | None] = {}
    for name, estimate in analysis["observables"].items():
        numbers |= {name: estimate["mean"], f"{name}_error": estimate["error"]}
    diagnostics = analysis["diagnostics"]
    numbers |= {name: diagnostics[name] for name in _DIAGNOSTICS}
    return {
        **{"shape": shape_text(theory.shape), "volume": theory.volume, **theory.couplings, "h": theory.h},
        **{name: np.nan if value is None else value for name, value in numbers.items()},
        **{
            "trusted": diagnostics["trusted"],
            "problems": " | ".join(diagnostics["problems"]),
            "action": theory.formula,
        },
    }
