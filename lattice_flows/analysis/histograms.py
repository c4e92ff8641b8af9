"""One ensemble as a histogram in the action's slope, from which it can be reweighted without its draws.

The action is linear in each coupling x. So between two values of x it changes by their difference times D = ∂S/∂x, and
a draw's weight depends on nothing else. Each bin of D holds the sum of every observable over its draws, for each block.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
from jaxtyping import Float

from lattice_flows.analysis.action_change import ActionChange
from lattice_flows.analysis.blocks import Blocks
from lattice_flows.analysis.observables import read_slabs
from lattice_flows.analysis.rare import Sector
from lattice_flows.analysis.reference import sectors_of_run
from lattice_flows.analysis.sums import blocks_of
from lattice_flows.records import whole_name
from lattice_flows.storage import Ensemble
from lattice_flows.storage.attributes import EnsembleAttributes
from lattice_flows.storage.layout import OBSERVABLES
from lattice_flows.theory import Theory
from lattice_flows.theory.observables import Columns, Observables

BLOCKS = 128
COUNT, SLOPE = "(count)", "(slope)"
_ACTION, _ACTION2, _MIXED, _SLOPE2 = "(action)", "(action2)", "(action slope)", "(slope2)"
_WIDEST_BIN = 1 / 8  # in σ of a peak of D. A width w biases a mean by about w²/24 of its σ, which must stay below 1/√N.
_FINEST = 64  # times narrower than all of D that a peak counts at most, which bounds the memory
_REACH = 0.5  # beyond an ensemble's own coupling, in 1/σ of D; for a Gaussian, the weights' ESS is 78% there
_HALVINGS = 8  # of that, after which it counts as 0
_LEAST_CARRYING = 0.25  # the ESS of the weights' squares, which carry the errors; for a Gaussian it is 37% there
_STEP = 2**-10  # of a coupling; the action is linear in it, so any step gives the slope


@dataclass(frozen=True)
class Histogram:
    """The columns in brackets are of S/V at the coupling 0 and of D/V, from which S follows at any coupling."""

    attrs: EnsembleAttributes
    theory: Theory
    along: str
    definitions: Observables  # at couplings nearby, which may have less symmetry
    blocks: Blocks
    centres: Float[np.ndarray, " bin"]  # the mean of D in each
    sums: dict[str, Float[np.ndarray, "block bin"]]
    effective_samples: float
    rare: list[Sector]

    @classmethod
    def of(cls, ensemble: Ensemble, along: str) -> Histogram:
        blocks, columns_of = blocks_of(ensemble), _ColumnMaker(ensemble, along)
        sums: dict[str, np.ndarray] = {}
        lowest = highest = 0
        for first, columns in _numbered(map(columns_of, read_slabs(ensemble, OBSERVABLES))):
            present = np.isfinite(columns[SLOPE])
            slope = columns[SLOPE][present] * ensemble.volume
            if not sums:
                origin, width = slope.mean(), _narrowest_peak(slope) * min(_WIDEST_BIN, 2 * ensemble.draws**-0.25)
                sums = {name: np.zeros((BLOCKS, 1)) for name in columns}
            bins = np.rint((slope - origin) / width).astype(int)
            more = max(lowest - bins.min(initial=0), 0), max(bins.max(initial=0) - highest, 0)
            if any(more):
                sums = {name: np.pad(of_bins, ((0, 0), more)) for name, of_bins in sums.items()}
                lowest, highest = lowest - more[0], highest + more[1]
            block = blocks.of_draws(first, present.shape[1])[present] * BLOCKS // len(blocks.starts)
            cell = block * (highest - lowest + 1) + bins - lowest
            for name, of_bins in sums.items():
                of_bins += np.bincount(cell, columns[name][present], of_bins.size).reshape(of_bins.shape)

        filled = sums[COUNT].any(0)
        with np.errstate(all="ignore"):
            rare = [sector._replace(columns=columns_of(sector.columns)) for sector in sectors_of_run(ensemble).values()]
        diagnostics = (ensemble.attrs.analysis or {}).get("diagnostics", {})
        return cls(
            ensemble.attrs,
            ensemble.theory,
            along,
            columns_of.change.definitions,
            blocks,
            ensemble.volume * sums[SLOPE].sum(0)[filled] / sums[COUNT].sum(0)[filled],
            {name: of_bins[:, filled] for name, of_bins in sums.items()},
            diagnostics.get("effective_samples") or len(blocks.starts),
            rare,
        )

    @property
    def coupling(self) -> float:
        return self.theory.couplings[self.along]

    @property
    def counts(self) -> np.ndarray:
        return self.sums[COUNT].sum(0)

    @property
    def mean(self) -> float:
        """That of D."""
        return float(np.average(self.centres, weights=self.counts))

    @property
    def spread(self) -> float:
        """The standard deviation of D."""
        return math.sqrt(np.average((self.centres - self.mean) ** 2, weights=self.counts))

    def reach(self, direction: int) -> float:
        """Return the furthest coupling in one direction to which these draws alone can be reweighted."""
        for halvings in range(_HALVINGS):
            step = direction * _REACH / self.spread / 2**halvings
            squares = scipy.special.softmax(-2 * step * self.centres)
            carrying = (self.counts @ squares) ** 2 / (self.counts @ squares**2) / self.counts.sum()
            with suppress(ValueError):  # the weights' fourth moment is infinite unless this theory exists
                self.theory.with_values({self.along: self.coupling + 4 * step})
                if carrying > _LEAST_CARRYING:
                    return self.coupling + step
        return self.coupling

    def overlap(self, other: Histogram) -> float:
        """Return the share that both distributions of D have in common. The ratio of the two is monotonic."""
        places = np.concatenate([self.centres, other.centres])
        below = [
            np.interp(places, one.centres, one.counts.cumsum() / one.counts.sum(), left=0) for one in (self, other)
        ]
        return 1 - float(abs(below[0] - below[1]).max())


def _narrowest_peak(slope: np.ndarray) -> float:
    """Return the σ of a Gaussian that is as dense in its middle tenth as these values are in their densest."""
    return max(np.diff(np.quantile(slope, np.linspace(0, 1, 11))).min() / 0.2513, slope.std() / _FINEST) or 1.0


def _numbered(slabs: Iterator[Columns]) -> Iterator[tuple[int, Columns]]:
    first = 0
    for columns in slabs:
        yield first, columns
        first += columns[SLOPE].shape[1]


class _ColumnMaker:
    """Turns what was measured on some draws into columns that mean the same at every value of the coupling."""

    def __init__(self, ensemble: Ensemble, along: str) -> None:
        if along not in ensemble.theory.couplings:
            raise ValueError(
                f"{ensemble.name} has no coupling {along}; choose from {', '.join(ensemble.theory.couplings)}"
            )
        self._x, self._definitions = ensemble.theory.couplings[along], ensemble.definitions
        self._step = _STEP * max(abs(self._x), 1) * (-1 if along == "kappa" and self._x > 2 * _STEP else 1)
        self.change = ActionChange(ensemble, {along: self._x + self._step})
        taken = (ensemble.attrs.reweighting or {}).get("taken", {})
        self._outdated = {"schwinger_dyson", "positive", *(name for name in taken if along.lower() in taken[name])}

    def __call__(self, measured: Columns) -> Columns:
        slope = self.change.of_action(measured) / self._step
        action = measured["action_density"] - self._x * slope
        # The odds of a field's two signs must not be summed over if they depend on this coupling.
        plain = {**measured, **self._definitions.drawwise(measured)}
        columns = plain if self.change.of_odd_part else self._definitions.signs_averaged(plain)
        kept = {name: values for name, values in columns.items() if whole_name(name) not in self._outdated}
        kept["action_density"] = kept["action_density"] - self._x * slope
        own = {COUNT: np.ones(slope.shape), SLOPE: slope, _ACTION: action}
        return kept | own | {_ACTION2: action**2, _MIXED: action * slope, _SLOPE2: slope**2}


def at_coupling(means: Mapping[str, Any], x: float, volume: int) -> dict[str, Any]:
    """Turn the means of a histogram's columns into those of the observables, with `specific_heat` = var(S)/V."""
    mean, square = means[_ACTION] + x * means[SLOPE], means[_ACTION2] + 2 * x * means[_MIXED] + x * x * means[_SLOPE2]
    observables = {name: value for name, value in means.items() if not name.startswith("(")}
    heat = {"specific_heat": volume * (square - mean**2)}
    return heat | observables | {"action_density": means["action_density"] + x * means[SLOPE]}
