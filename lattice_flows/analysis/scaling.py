"""Finite-size scaling from the table of a scan: Binder crossings and susceptibility peaks."""

import csv
import io
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy.special import chdtrc

from lattice_flows.analysis import display
from lattice_flows.analysis.estimate import Estimate, strict, with_error
from lattice_flows.storage.atomic import atomic
from lattice_flows.theory.phi4 import COUPLINGS, FURTHER_TERMS, formula_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TABLE = "scan.csv"
_RESAMPLES = 400  # which gives an error to 4%
_GRID = 1001  # points on which a feature of the fits is sought
_MAX_DEGREE = 6  # a higher polynomial would follow the noise
_GOOD_FIT = 0.1  # the least chance of a fit's χ² at which its degree is high enough


class Feature(NamedTuple):
    """Where curves cross or one peaks: the lattices, the couplings held fixed, and the place and height."""

    shapes: tuple[str, ...]
    fixed: dict[str, float]
    coupling: Estimate
    value: Estimate


@dataclass(frozen=True, repr=False)
class Scan:
    """One row for each finished point: `shape`, the couplings, each observable with its `_error`, and diagnostics."""

    rows: list[dict[str, Any]]

    def __getitem__(self, column: str) -> np.ndarray:
        return np.array([row[column] for row in self.rows])

    @property
    def couplings(self) -> list[str]:
        """The couplings that vary, those with the most values first."""
        counts = {name: len(set(self[name])) for name in COUPLINGS if self.rows and name in self.rows[0]}
        return sorted((name for name in counts if counts[name] > 1), key=lambda name: -counts[name])

    def crossings(self, observable: str = "binder", along: str | None = None) -> list[Feature]:
        """Return where the curves of consecutive lattice sizes cross."""
        return [
            Feature((a.shape, b.shape), fixed, *_locate([a, b], _crossing))
            for fixed, curves in self._curves(observable, along)
            for a, b in itertools.pairwise(curves)
        ]

    def peaks(self, observable: str = "chi_abs", along: str | None = None) -> list[Feature]:
        """Return where the curve of each lattice size has its maximum."""
        return [
            Feature((curve.shape,), fixed, *_locate([curve], _peak, least_degree=2))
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

    def _curves(self, observable: str, along: str | None) -> Iterator[tuple[dict[str, float], list[_Points]]]:
        """Group the trusted points by the other couplings, then by lattice."""
        along = along or next(iter(self.couplings), None)
        if along not in self.couplings:
            raise ValueError(f"the scan does not vary {along or 'a coupling'}")
        if f"{observable}_error" not in self.rows[0]:
            names = [column.removesuffix("_error") for column in self.rows[0] if column.endswith("_error")]
            raise ValueError(f"the scan has no observable {observable!r}; choose from {', '.join(names)}")
        others, groups = [name for name in self.couplings if name != along], {}  # type: ignore[var-annotated]
        for row in sorted(self.rows, key=lambda row: (row["volume"], row[along])):
            if row["trusted"] and row[f"{observable}_error"] > 0:
                points = groups.setdefault(tuple(row[name] for name in others), {}).setdefault(row["shape"], [])
                points.append([row[along], row[observable], row[f"{observable}_error"]])
        for values, by_shape in groups.items():
            yield dict(zip(others, values, strict=True)), [_Points(s, *np.array(p).T) for s, p in by_shape.items()]

    def _features(self) -> dict[str, list[Feature]]:
        return {"binder_crossings": self.crossings(), "chi_abs_peaks": self.peaks()} if self.couplings else {}

    def to_dict(self) -> dict[str, Any]:
        """Return what `scan --json` prints."""
        return strict({"points": self.rows} | {k: [f._asdict() for f in v] for k, v in self._features().items()})

    def _tables(self) -> Iterator[display.Rows]:
        shown = ("abs_magnetization", "chi_abs", "binder", "xi")
        yield [["shape", *self.couplings, *shown, "ess", "trusted"]] + [
            [row["shape"], *(row[name] for name in self.couplings)]
            + [with_error(row[name], row[f"{name}_error"]) for name in shown]
            + [f"{row['ess']:.1%}" if math.isfinite(row["ess"]) else "", "yes" if row["trusted"] else "NO"]
            for row in self.rows
        ]
        for title, features in self._features().items():
            cells = [[_label(f.shapes, f.fixed), f.coupling, f.value, f.coupling.reason or ""] for f in features]
            if cells:
                yield [(title, self.couplings[0], "value", ""), *cells]

    def __repr__(self) -> str:
        values = [(name, row[name]) for row in self.rows for name in COUPLINGS if name in row]
        keys = {name for name, value in values if value or name not in FURTHER_TERMS}
        heading = [formula_of(keys)] if keys else []
        return "\n\n".join([*heading, *map(display.text_table, self._tables())])

    def _repr_html_(self) -> str:
        return "".join(map(display.html_table, self._tables()))

    def to_csv(self) -> str:
        text = io.StringIO()
        columns = list({column: None for row in self.rows for column in row})  # some rows may lack some
        writer = csv.DictWriter(text, columns, lineterminator="\n")
        writer.writeheader()
        absent_terms = {name: 0.0 for name in FURTHER_TERMS if name in columns}
        writer.writerows(absent_terms | row for row in strict(self.rows))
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
        if column in ("shape", "action", "problems"):
            return text
        if column == "trusted":
            return text.lower() == "true"
        return int(text) if text.isdigit() else float(text or "nan")

    return Scan([{column: parsed(column, text) for column, text in row.items()} for row in rows])


class _Points(NamedTuple):
    shape: str
    x: np.ndarray
    y: np.ndarray
    error: np.ndarray

    def fit(self, degree: int, y: np.ndarray, grid: np.ndarray) -> np.ndarray:
        """Evaluate on the grid the polynomial fitted to each row of y."""
        at, on = (np.vander((x - self.x.mean()) / np.ptp(self.x), degree + 1) for x in (self.x, grid))
        return (y / self.error) @ np.linalg.pinv(at / self.error[:, None]).T @ on.T

    def misfit(self, degree: int) -> tuple[float, int]:
        """Return χ² and its degrees of freedom."""
        return float((((self.fit(degree, self.y, self.x) - self.y) / self.error) ** 2).sum()), len(self.x) - degree - 1


def _locate(curves: list[_Points], find: Callable, least_degree: int = 1) -> tuple[Estimate, Estimate]:
    """Fit each curve with the lowest polynomial that describes it, and find a feature of the fits.

    The error joins the scatter over resampled data with the change on taking the next degree, or the one before
    where the points allow no higher.
    """
    low, high = max(c.x[0] for c in curves), min(c.x[-1] for c in curves)
    if min(len(c.x) for c in curves) < least_degree + 2 or low >= high:
        return (Estimate.unknown(f"it takes {least_degree + 2} trusted couplings on each lattice, in one range"),) * 2
    grid, rng, fits, other_fits = np.linspace(low, high, _GRID), np.random.default_rng(0), [], []
    for c in curves:
        most = min(len(c.x) - 1, _MAX_DEGREE)
        degree = next((d for d in range(least_degree, most) if chdtrc(*c.misfit(d)[::-1]) > _GOOD_FIT), most)
        chi2, freedom = c.misfit(degree)
        noise = c.error * math.sqrt(max(chi2 / max(freedom, 1), 1)) * rng.normal(size=(_RESAMPLES, len(c.x)))
        fits.append(c.fit(degree, np.vstack([c.y, c.y + noise]), grid))
        other_fits.append(c.fit(degree + 1 if degree < most else degree - 1, c.y[None], grid))
    found, other = find(grid, *fits), find(grid, *other_fits)[:, 0]
    if np.isnan([found[:, 0], other]).any() or np.isnan(found[0]).mean() > 0.1:
        return (Estimate.unknown("there is no single clear one in the range; widen it, or raise sample.draws"),) * 2
    error = np.hypot(np.nanstd(found[:, 1:], axis=1), other - found[:, 0])
    return Estimate(float(found[0, 0]), float(error[0])), Estimate(float(found[1, 0]), float(error[1]))


def _zero(grid: np.ndarray, difference: np.ndarray, height: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Interpolate the place and the height in each row's one chosen interval; NaN if there is not just one."""
    rows, k = np.arange(len(chosen)), chosen.argmax(1)
    with np.errstate(all="ignore"):
        part = difference[rows, k] / (difference[rows, k] - difference[rows, k + 1])
        found = grid[k] + part * (grid[1] - grid[0]), (1 - part) * height[rows, k] + part * height[rows, k + 1]
    return np.where(chosen.sum(1) == 1, found, np.nan)


def _crossing(grid: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return _zero(grid, a - b, a, np.diff(a > b))


def _peak(grid: np.ndarray, y: np.ndarray) -> np.ndarray:
    slope, top = np.gradient(y, axis=1), y == y.max(1, keepdims=True)
    return _zero(grid, slope, y, np.diff(slope > 0) & (top[:, 1:] | top[:, :-1]))


def _label(shapes: tuple[str, ...], fixed: dict[str, float]) -> str:
    return ", ".join([" and ".join(shapes), *(f"{name} = {value:g}" for name, value in fixed.items())])
