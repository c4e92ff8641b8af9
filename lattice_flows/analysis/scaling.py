"""A scan: the table of many ensembles, and the finite-size scaling that follows from them."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lattice_flows.analysis import display
from lattice_flows.analysis.critical import CriticalPoint, fit_critical_point
from lattice_flows.analysis.estimate import Estimate, strict, with_error
from lattice_flows.analysis.multihistogram import Reweighted
from lattice_flows.analysis.quantities import Quantity
from lattice_flows.analysis.scan_lattices import ScanLattice
from lattice_flows.analysis.scan_rows import TABLE, Row, as_csv, is_label, read_rows, row_of
from lattice_flows.analysis.source import Source
from lattice_flows.storage import Ensemble, load_ensemble
from lattice_flows.storage.atomic import atomic
from lattice_flows.storage.attributes import EnsembleAttributes
from lattice_flows.storage.files import attributes_if_ours
from lattice_flows.storage.pieces import ENSEMBLE
from lattice_flows.theory.lattice import shape_text
from lattice_flows.theory.phi4 import COUPLINGS, FURTHER_TERMS, formula_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Group = tuple[dict[str, Any], list[ScanLattice]]
"""The values of the couplings that are held fixed, and their lattices from small to large."""


class Feature(NamedTuple):
    """Where curves cross or one peaks: the lattices, the couplings held fixed, and the place and height."""

    shapes: tuple[str, ...]
    fixed: dict[str, Any]
    coupling: Estimate
    value: Estimate


@dataclass(frozen=True, repr=False)
class Scan:
    """One row for each finished point: `shape`, the couplings, each observable with its `_error`, and diagnostics.

    `sources` are the ensembles behind the rows. A *quantity* is an observable's name, a formula such as "xi/L", or a
    function of a mapping. It can also use `specific_heat`, the longest side `L`, `volume` and the couplings. `along` is
    the coupling on the horizontal axis; by default the one with the most values. Only trusted points count.
    """

    rows: list[Row]
    sources: Sequence[Source] = field(default=(), compare=False)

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

    def crossings(self, observable: Quantity = "binder", along: str | None = None) -> list[Feature]:
        """Return where the curves of a quantity cross for consecutive lattice sizes."""
        return [
            Feature((a.shape, b.shape), fixed, *a.crossing(b, observable))
            for fixed, lattices in self._groups(along)
            for a, b in itertools.pairwise(lattices)
        ]

    def peaks(self, observable: Quantity = "chi_abs", along: str | None = None) -> list[Feature]:
        """Return where a quantity has its maximum on each lattice."""
        groups = self._groups(along)
        return [Feature((one.shape,), fixed, *one.peak(observable)) for fixed, lattices in groups for one in lattices]

    def reweighted(self, along: str | None = None, **fixed: Any) -> dict[str, Reweighted]:
        """Return each lattice's ensembles joined, by its `shape`. Any other coupling that varies must be `fixed`."""
        if unknown := fixed.keys() - {*self._coupling_columns, *self._labels}:
            raise ValueError(f"the scan has no coupling {unknown.pop()}; it has {', '.join(self._coupling_columns)}")
        groups = [
            lattices for values, lattices in self._groups(along) if fixed.items() <= (self.rows[0] | values).items()
        ]
        if len(groups) != 1:
            choices = "; ".join(_label((), values) for values, _ in self._groups(along))
            raise ValueError(
                f"fix the scan's other keys, by one of: {choices}" if choices else "there is no such trusted point"
            )
        return {lattice.shape: lattice.required() for lattice in groups[0]}

    def critical_point(self, along: str | None = None, *, omega: float | None = None, **fixed: Any) -> CriticalPoint:
        """Fit the critical coupling, ν and γ/ν. `omega` is the exponent of the leading correction, if you know it."""
        return fit_critical_point(list(self.reweighted(along, **fixed).values()), self._heading, omega)

    def plot(self, observable: Quantity = "binder", ax: Axes | None = None, *, along: str | None = None) -> Axes:
        """Draw a quantity against a coupling for each lattice: the ensembles as points, and the reweighted band."""
        from lattice_flows.analysis.scan_plots import curves

        drawn = [
            (_label((one.shape,), fixed), one.points(observable), one.continuous(observable))
            for fixed, lattices in self._groups(along)
            for one in lattices
        ]
        return curves(drawn, observable, along or self.couplings[0], ax)

    def has(self, quantity: Quantity, along: str | None = None) -> bool:
        """Whether the trusted points give this quantity."""
        try:
            return any(one.points(quantity).x.size for _, lattices in self._groups(along) for one in lattices)
        except ValueError:
            return False

    def fixed_values(self, along: str | None = None) -> list[dict[str, Any]]:
        """Return each combination of the other keys that has trusted points."""
        return [fixed for fixed, _ in self._groups(along)]

    @cached_property
    def _source_of_row(self) -> dict[tuple[str, str], Source]:
        found = {}
        for source in self.sources:
            attrs = (
                source.attrs if isinstance(source, Ensemble) else attributes_if_ours(Path(source), EnsembleAttributes)
            )
            if attrs:
                found[shape_text(attrs.theory["shape"]), attrs.stored_theory().formula] = source
        return found

    @cached_property
    def _lattices(self) -> dict[str, ScanLattice]:
        """Those made so far, by their rows, since each has read its ensembles."""
        return {}

    def _groups(self, along: str | None) -> list[Group]:
        """Group the trusted points by the other couplings, then by lattice."""
        along = along or next(iter(self.couplings), None)
        if along is None or along not in (self._coupling_columns if self.sources else self.couplings):
            raise ValueError(f"the scan does not vary {along or 'a coupling'}")
        others = [name for name in (*self._labels, *self.couplings) if name != along]
        groups: dict[tuple[Any, ...], dict[str, list[Row]]] = {}
        for row in sorted(self.rows, key=lambda row: (row["volume"], row[along])):
            if row["trusted"]:
                groups.setdefault(tuple(row[name] for name in others), {}).setdefault(row["shape"], []).append(row)

        def lattice(rows: list[Row]) -> ScanLattice:
            sources = [self._source_of_row.get((row["shape"], row.get("action", ""))) for row in rows]
            at_hand = [source for source in sources if source] if all(sources) else []
            return self._lattices.setdefault(repr((along, rows)), ScanLattice(rows, at_hand, along))

        return [
            (dict(zip(others, key, strict=True)), list(map(lattice, rows.values()))) for key, rows in groups.items()
        ]

    def _features(self) -> dict[str, list[Feature]]:
        return {"binder_crossings": self.crossings(), "chi_abs_peaks": self.peaks()} if self.couplings else {}

    def to_dict(self) -> dict[str, Any]:
        """Return what `scan --json` prints."""
        return strict({"points": self.rows} | {k: [f._asdict() for f in v] for k, v in self._features().items()})

    def table(self) -> display.Rows:
        """Return the main columns as they are printed."""
        shown = ["abs_magnetization", "chi_abs", "binder", *["xi"] * any(math.isfinite(row["xi"]) for row in self.rows)]
        keys = ["shape", *self._labels, *self.couplings]
        return [[*keys, *shown, "ess", "trusted"]] + [
            [row[name] for name in keys]
            + [with_error(row[name], row[f"{name}_error"]) for name in shown]
            + [f"{row['ess']:.1%}" if math.isfinite(row["ess"]) else "", "yes" if row["trusted"] else "NO"]
            for row in self.rows
        ]

    def _tables(self) -> Iterator[display.Rows]:
        yield self.table()
        for title, features in self._features().items():
            if features:
                yield feature_table(title, self.couplings[0], features)

    @property
    def _heading(self) -> str:
        values = [(name, row[name]) for row in self.rows for name in row if name in COUPLINGS or is_label(name)]
        keys = {name.removesuffix("_values") for name, value in values if value or name not in FURTHER_TERMS}
        is_ours = all(row.get("action", "S = ").startswith("S = ") for row in self.rows)
        return formula_of(keys) if is_ours else self.rows[0]["action"].partition(", ")[0]

    def __repr__(self) -> str:
        return "\n\n".join([self._heading] * bool(self.rows) + list(map(display.text_table, self._tables())))

    def _repr_html_(self) -> str:
        return "".join(map(display.html_table, self._tables()))

    def to_csv(self) -> str:
        return as_csv(self.rows)

    def save(self, path: Path) -> None:
        """Write the table as CSV."""
        with atomic(path) as stream:
            stream.write(self.to_csv().encode())


def load_scan(source: str | Path | Iterable[Source]) -> Scan:
    """Read a scan from its folder or its table, or make one of any finished ensembles, such as imported ones."""
    if not isinstance(source, str | Path):
        ensembles = list(map(load_ensemble, source))
        if unfinished := [ensemble.name for ensemble in ensembles if ensemble.attrs.analysis is None]:
            raise ValueError(f"{unfinished[0]} is a run in progress; let it finish first")
        rows = {(row["shape"], row["action"]): row for row in (row_of(ensemble.attrs) for ensemble in ensembles)}
        if len(rows) < len(ensembles):
            raise ValueError("two of the ensembles are of one theory; merge them first")
        return Scan(sorted(rows.values(), key=lambda row: row["volume"]), ensembles)
    path = Path(source).expanduser()
    path = path / TABLE if path.is_dir() else path
    return Scan(read_rows(path), sorted(path.parent.glob(f"*/{ENSEMBLE}")))


def is_scan(source: Any) -> bool:
    """Whether this is a scan, its folder or its table, and not one ensemble."""
    path = Path(source).expanduser() if isinstance(source, str | Path) else None
    return isinstance(source, Scan) or bool(path and (path.suffix.lower() == ".csv" or (path / TABLE).is_file()))


def feature_table(title: str, along: str, features: Iterable[Feature]) -> display.Rows:
    cells = [[_label(f.shapes, f.fixed), f.coupling, f.value, f.coupling.reason or ""] for f in features]
    return [(title, along, "value", ""), *cells]


def _label(shapes: tuple[str, ...], fixed: dict[str, Any]) -> str:
    texts = (f"{name} = {value if isinstance(value, str) else format(value, 'g')}" for name, value in fixed.items())
    return ", ".join([*[" and ".join(shapes)] * bool(shapes), *(text for text in texts if not text.endswith(" = "))])
