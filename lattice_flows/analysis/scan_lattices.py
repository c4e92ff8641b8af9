"""One lattice of a scan: its trusted points along a coupling, from its ensembles or else from its rows."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from lattice_flows.analysis import crossings, features
from lattice_flows.analysis.crossings import Points
from lattice_flows.analysis.estimate import Estimate
from lattice_flows.analysis.features import Found
from lattice_flows.analysis.multihistogram import ChangedAction, Reweighted, reweight_together
from lattice_flows.analysis.quantities import Quantity, formula_of, title_of
from lattice_flows.analysis.scan_rows import Row
from lattice_flows.analysis.source import Source

_NOT_CLEAR = (Estimate.unknown(crossings.NOT_CLEAR),) * 2


class ScanLattice:
    """`sources` has the ensembles of the rows, or is empty."""

    def __init__(self, rows: Sequence[Row], sources: Sequence[Source], along: str) -> None:
        self.shape, self._rows, self._sources, self._along = rows[0]["shape"], rows, sources, along

    @cached_property
    def reweighted(self) -> Reweighted | None:
        """None if the ensembles are missing, or if they did not measure the action's slope in this coupling."""
        try:
            return reweight_together(self._sources, self._along)
        except ChangedAction:
            raise
        except ValueError:
            return None

    def required(self) -> Reweighted:
        """Return the same, or raise why there is none."""
        if not self._sources:
            raise ValueError(f"this needs the ensembles of {self.shape}; load the scan from the folder that holds them")
        return self.reweighted or reweight_together(self._sources, self._along)

    def points(self, quantity: Quantity) -> Points:
        """Return each ensemble's own value. Rows hold no correlations, so they give only functions of one column."""
        if f"{quantity}_error" in self._rows[0] or not self.reweighted:
            x, y, error = np.array([[row[self._along], *_of_row(row, quantity)] for row in self._rows]).T
        else:
            x = np.array([part.coupling for part in self.reweighted.parts])
            (y, error) = self.reweighted.of_each(quantity)
        return Points(self.shape, *(values[error > 0] for values in (x, y, error)))

    def continuous(self, quantity: Quantity) -> Reweighted | None:
        """Return the reweighted ensembles if they give this quantity. Some of a table's, such as log Z, they do not."""
        if self.reweighted and f"{quantity}_error" in self._rows[0]:
            with suppress(ValueError):
                self.reweighted.stretches[0].values(formula_of(quantity), self.reweighted.stretches[0].low)
                return self.reweighted
            return None
        return self.reweighted

    def peak(self, quantity: Quantity) -> Found:
        lattice = self.continuous(quantity)
        if lattice and ((found := features.peak(lattice, formula_of(quantity))) or len(lattice.stretches) == 1):
            return found or _NOT_CLEAR
        return crossings.locate([self.points(quantity)], crossings.peak, least_degree=2)

    def crossing(self, other: ScanLattice, quantity: Quantity) -> Found:
        """Where the reweighted curves have gaps, polynomials through the points may still find it."""
        a, b = self.continuous(quantity), other.continuous(quantity)
        if (
            a
            and b
            and ((found := features.crossing(a, b, formula_of(quantity))) or len(a.stretches + b.stretches) == 2)
        ):
            return found or _NOT_CLEAR
        return crossings.locate([self.points(quantity), other.points(quantity)], crossings.crossing)


def _of_row(row: Row, quantity: Quantity) -> tuple[float, float]:
    formula, errors = formula_of(quantity), {name: row[f"{name}_error"] for name in row if f"{name}_error" in row}
    values = {
        name: value for name, value in row.items() if isinstance(value, int | float) and not name.endswith("_error")
    }
    values["L"] = max(map(int, row["shape"].split("x")))
    with np.errstate(all="ignore"):
        mean = formula(values)
        changes = [formula(values | {name: values[name] + error}) - mean for name, error in errors.items()]
    changes = [abs(change) for change in changes if abs(change) > 0]
    if len(changes) > 1:
        name = title_of(quantity) or "this function"
        raise ValueError(
            f"{name} joins several observables, so it needs ensembles that can be reweighted in this coupling"
        )
    return mean, changes[0] if changes else math.nan
