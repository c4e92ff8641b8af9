"""Finite-size scaling from the table of a scan: Binder crossings and susceptibility peaks."""

import csv
import io
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lattice_flows.analysis import display
from lattice_flows.analysis.crossings import Points, crossing, locate, peak
from lattice_flows.analysis.estimate import Estimate, strict, with_error
from lattice_flows.storage.atomic import atomic
from lattice_flows.theory.phi4 import COUPLINGS, FURTHER_TERMS, SETTINGS, formula_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TABLE = "scan.csv"


class Feature(NamedTuple):
    """Where curves cross or one peaks: the lattices, the couplings held fixed, and the place and height."""

    shapes: tuple[str, ...]
    fixed: dict[str, Any]
    coupling: Estimate
    value: Estimate


@dataclass(frozen=True, repr=False)
class Scan:
    """One row for each finished point: `shape`, the couplings, each observable with its `_error`, and diagnostics."""

    rows: list[dict[str, Any]]

    def __post_init__(self) -> None:
        """Rows may differ in their observables, and a further term of the action that a row does not name is 0."""
        columns = {
            column: "" if is_label(column) else 0.0 if column in FURTHER_TERMS else math.nan
            for row in self.rows
            for column in row
        }
        object.__setattr__(self, "rows", [columns | row for row in self.rows])

    def __getitem__(self, column: str) -> np.ndarray:
        return np.array([row[column] for row in self.rows])

    @property
    def couplings(self) -> list[str]:
        """The couplings that vary, those with the most values first."""
        counts = {name: len(set(self[name])) for name in self._coupling_columns}
        return sorted((name for name in counts if counts[name] > 1), key=lambda name: -counts[name])

    @property
    def _coupling_columns(self) -> list[str]:
        """A custom action states its own."""
        first = self.rows[0] if self.rows else {}
        return [
            name
            for name in first
            if name in COUPLINGS or (f", {name} = " in first.get("action", "") and not is_label(name))
        ]

    @property
    def _labels(self) -> list[str]:
        """The columns of text that vary, such as the boundary."""
        return [name for name in (self.rows[0] if self.rows else ()) if is_label(name) and len(set(self[name])) > 1]

    def crossings(self, observable: str = "binder", along: str | None = None) -> list[Feature]:
        """Return where the curves of consecutive lattice sizes cross."""
        return [
            Feature((a.shape, b.shape), fixed, *locate([a, b], crossing))
            for fixed, curves in self._curves(observable, along)
            for a, b in itertools.pairwise(curves)
        ]

    def peaks(self, observable: str = "chi_abs", along: str | None = None) -> list[Feature]:
        """Return where the curve of each lattice size has its maximum."""
        return [
            Feature((curve.shape,), fixed, *locate([curve], peak, least_degree=2))
            for fixed, curves in self._curves(observable, along)
            for curve in curves
        ]

    def plot(self, observable: str = "binder", ax: Axes | None = None, *, along: str | None = None) -> Axes:
        """Draw an observable against a coupling, one line for each lattice."""
        from lattice_flows.analysis.plots import axes

        groups = list(self._curves(observable, along))
        ax = axes(ax, xlabel=along or self.couplings[0], ylabel=observable)
        for fixed, curves in groups:
            for c in curves:
                ax.errorbar(c.x, c.y, c.error, fmt="o-", markersize=3, linewidth=1, label=_label((c.shape,), fixed))
        ax.locator_params(axis="x", nbins=5)
        ax.legend()
        return ax

    def _curves(self, observable: str, along: str | None) -> Iterator[tuple[dict[str, float], list[Points]]]:
        """Group the trusted points by the other couplings, then by lattice."""
        along = along or next(iter(self.couplings), None)
        if along not in self.couplings:
            raise ValueError(f"the scan does not vary {along or 'a coupling'}")
        if f"{observable}_error" not in self.rows[0]:
            names = [column.removesuffix("_error") for column in self.rows[0] if column.endswith("_error")]
            raise ValueError(f"the scan has no observable {observable!r}; choose from {', '.join(names)}")
        others, groups = [name for name in (*self._labels, *self.couplings) if name != along], {}  # type: ignore[var-annotated]
        for row in sorted(self.rows, key=lambda row: (row["volume"], row[along])):
            if row["trusted"] and row[f"{observable}_error"] > 0:
                points = groups.setdefault(tuple(row[name] for name in others), {}).setdefault(row["shape"], [])
                points.append([row[along], row[observable], row[f"{observable}_error"]])
        for values, by_shape in groups.items():
            yield dict(zip(others, values, strict=True)), [Points(s, *np.array(p).T) for s, p in by_shape.items()]

    def _features(self) -> dict[str, list[Feature]]:
        return {"binder_crossings": self.crossings(), "chi_abs_peaks": self.peaks()} if self.couplings else {}

    def to_dict(self) -> dict[str, Any]:
        """Return what `scan --json` prints."""
        return strict({"points": self.rows} | {k: [f._asdict() for f in v] for k, v in self._features().items()})

    def _tables(self) -> Iterator[display.Rows]:
        shown = ["abs_magnetization", "chi_abs", "binder", *["xi"] * any(math.isfinite(row["xi"]) for row in self.rows)]
        keys = ["shape", *self._labels, *self.couplings]
        yield [[*keys, *shown, "ess", "trusted"]] + [
            [row[name] for name in keys]
            + [with_error(row[name], row[f"{name}_error"]) for name in shown]
            + [f"{row['ess']:.1%}" if math.isfinite(row["ess"]) else "", "yes" if row["trusted"] else "NO"]
            for row in self.rows
        ]
        for title, features in self._features().items():
            cells = [[_label(f.shapes, f.fixed), f.coupling, f.value, f.coupling.reason or ""] for f in features]
            if cells:
                yield [(title, self.couplings[0], "value", ""), *cells]

    def __repr__(self) -> str:
        values = [(name, row[name]) for row in self.rows for name in row if name in COUPLINGS or is_label(name)]
        keys = {name.removesuffix("_values") for name, value in values if value or name not in FURTHER_TERMS}
        is_ours = all(row.get("action", "S = ").startswith("S = ") for row in self.rows)
        heading = [formula_of(keys) if is_ours else self.rows[0]["action"].partition(", ")[0]] if self.rows else []
        return "\n\n".join([*heading, *map(display.text_table, self._tables())])

    def _repr_html_(self) -> str:
        return "".join(map(display.html_table, self._tables()))

    def to_csv(self) -> str:
        text = io.StringIO()
        writer = csv.DictWriter(text, list(self.rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(strict(self.rows))
        return text.getvalue()

    def save(self, path: Path) -> None:
        """Write the table as CSV."""
        with atomic(path) as stream:
            stream.write(self.to_csv().encode())


def load_scan(source: str | Path) -> Scan:
    """Read the table of a scan, given as the file or its folder."""
    path = Path(source).expanduser()
    path = path / TABLE if path.is_dir() else path
    with path.open(encoding="utf-8-sig", newline="") as stream:
        rows = list(csv.DictReader(stream, restval=""))
    if not rows or not {"shape", "volume", "trusted"} <= set(rows[0]) or any(None in row for row in rows):
        raise ValueError(f"{path} is not the table of a scan")

    def parsed(column: str, text: str) -> Any:
        if column in ("shape", "action", "problems") or is_label(column):
            return text
        if column == "trusted":
            return text.lower() == "true"
        return int(text) if text.isdigit() else float(text or "nan")

    return Scan([{column: parsed(column, text) for column, text in row.items()} for row in rows])


def is_label(column: str) -> bool:
    """Whether a column holds one of `Theory.labels`."""
    return column in SETTINGS or column.endswith("_values")


def _label(shapes: tuple[str, ...], fixed: dict[str, Any]) -> str:
    texts = (f"{name} = {value if isinstance(value, str) else format(value, 'g')}" for name, value in fixed.items())
    return ", ".join([" and ".join(shapes), *(text for text in texts if not text.endswith(" = "))])
