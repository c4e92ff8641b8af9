"""A grid of runs over couplings and lattice sizes."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from lattice_flows.analysis.scaling import TABLE, Scan, load_scan
from lattice_flows.storage import Ensemble
from lattice_flows.storage.atomic import keep_original
from lattice_flows.storage.files import Reader
from lattice_flows.storage.layout import ENSEMBLE
from lattice_flows.theory import Phi4
from lattice_flows.theory.lattice import shape_text
from lattice_flows.theory.names import BUILT_IN
from lattice_flows.theory.phi4 import COUPLINGS
from lattice_flows.workflow.config import ConfigSource, parse, read_values
from lattice_flows.workflow.folder import MODEL, recorded_files, stored_config
from lattice_flows.workflow.job import Job
from lattice_flows.workflow.run import Run

_MAX_POINTS = 10_000
_DIAGNOSTICS = ("draws", "ess", "acceptance", "effective_samples", "training_seconds", "sampling_seconds")
_ESTIMATES = (*BUILT_IN, "log_z", "free_energy_density")
_COLUMNS = {"shape", "volume", *COUPLINGS, "h", *_DIAGNOSTICS, "trusted", "problems", "action"}
_COLUMNS |= {*_ESTIMATES, *(f"{name}_error" for name in _ESTIMATES)}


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
        for row in (self._earlier_rows() or [])[:1]:
            if missing := self._theories[0].couplings.keys() - row.keys():
                raise ValueError(
                    f"{self._folder} holds a scan in a convention without {missing.pop()}; use a new folder"
                )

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
        if stored := stored_config(folder):
            train["start_from"] = recorded_files(folder).get("start_from", stored["train"].get("start_from"))
        else:
            train["start_from"] = self._nearest(theory) or train.get("start_from")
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
        return str(self._point(min(trained, key=distance)).absolute()) if trained else None

    def _table(self) -> Scan:
        """Return the rows of this grid's finished points, and add them to the folder's table."""
        while True:
            rows = [_row(t, path) for t in self._theories if (path := self._point(t) / ENSEMBLE).exists()]
            if not rows:
                return Scan(rows)
            earlier = self._earlier_rows()
            if earlier is None:  # the user's own file, or one that they have edited
                keep_original(self._folder / TABLE)
                earlier = [_row(theory, path) for theory, path in self._points_on_disk()]
            table = Scan(sorted(({_key(row): row for row in earlier + rows}).values(), key=lambda row: row["volume"]))
            table.save(self._folder / TABLE)
            # Another task may have finished a point meanwhile, and this table has then replaced its newer one.
            if len(rows) == sum((self._point(theory) / ENSEMBLE).exists() for theory in self._theories):
                return Scan(rows)

    def _earlier_rows(self) -> list[dict[str, Any]] | None:
        """Return the rows of the folder's table, or None if that file is not as we wrote it."""
        path = self._folder / TABLE
        if not path.exists():
            return []
        try:
            table = load_scan(path)
        except ValueError:
            return None
        ours = set(table.rows[0]) <= _COLUMNS and table.to_csv().encode() == path.read_bytes()
        return table.rows if ours else None

    def _points_on_disk(self) -> Iterator[tuple[Phi4, Path]]:
        """Yield the finished points of any earlier scan of this folder in the same convention."""
        for path in sorted(self._folder.glob(f"*/{ENSEMBLE}")):
            with suppress(ValueError), Ensemble(path) as ensemble:
                theory = ensemble.theory
                if path.parent == self._point(theory) and theory.couplings.keys() == self._theories[0].couplings.keys():
                    yield theory, path


def _key(row: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(row.get(name) for name in ("shape", *COUPLINGS, "h"))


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
