"""Observables as continuous functions of a coupling, from many ensembles together (Ferrenberg and Swendsen, 1989).

Ensemble k has N_k draws at the coupling x_k. Together they are one sample of the density Σ_k N_k exp(−x_k D)/Z_k, where
D is the action's slope in the coupling. So at any coupling x, a draw has the weight

    w = exp(−x D) / Σ_k N_k exp(−x_k D)/Z_k.

The unknown Z_k are those for which Σ w = Z_k at each x_k. Errors come from a jackknife over blocks of draws, in which
the Z_k are found anew.
"""

import hashlib
import itertools
import math
from collections import ChainMap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import scipy

from lattice_flows.analysis.blocks import Fluctuations
from lattice_flows.analysis.curves import Curve
from lattice_flows.analysis.estimate import Estimate
from lattice_flows.analysis.histograms import BLOCKS, COUNT, Histogram, at_coupling
from lattice_flows.analysis.observables import WithDerived
from lattice_flows.analysis.quantities import Quantity, formula_of
from lattice_flows.analysis.source import Source, opened
from lattice_flows.analysis.table import Formula
from lattice_flows.records import whole_name
from lattice_flows.storage.attributes import ACTION, are_alike
from lattice_flows.theory.lattice import shape_text

_LEAST_OVERLAP, _LEAST_SHARED = 0.15, 300  # of two neighbours: the share of their draws, and their effective samples
_STEP = 0.02  # for derivatives, in 1/σ of D
_NEWTON_STEPS, _SOLVED = 50, 1e-10


class ChangedAction(ValueError):
    """Some ensembles have different actions under one name, so no analysis may join them."""


class Stretch:
    """Ensembles of which each overlaps with the next, and the couplings from `low` to `high` that they cover.

    Arrays that begin with the *replica* hold the value from all draws, and then those without each block in turn.
    """

    def __init__(self, parts: Sequence[Histogram], along: str) -> None:
        self._parts, self._along, self._middle = parts, along, parts[len(parts) // 2].coupling
        self._definitions = parts[0].definitions
        self._names = [name for name in parts[0].sums if all(_has_alike(part, parts[0], name) for part in parts)]
        self.blocks = min(BLOCKS, *(len(part.blocks.starts) for part in parts))
        """How many of the jackknife's blocks have draws of every ensemble."""
        self._centres = np.concatenate([part.centres for part in parts]) - parts[0].mean
        self._sums = np.concatenate([np.stack([part.sums[n] for n in self._names], -1) for part in parts], 1)
        self._totals, self._log_density = self._sums.sum(0), self._solved()
        self._source = (
            "reweighted_" + hashlib.sha256(repr([(p.theory, p.blocks.source) for p in parts]).encode()).hexdigest()[:8]
        )
        self.low, self.high = parts[0].reach(-1), parts[-1].reach(1)
        self.step = _STEP / max(part.spread for part in parts)

    def _solved(self) -> np.ndarray:
        """Return the log of the weights' denominator, as (replica, bin), by Newton's method on the log Z_k."""
        x, means = np.array([[p.coupling - self._middle, p.mean - self._parts[0].mean] for p in self._parts]).T
        counts = _replicas(self._sums[..., self._names.index(COUNT)])
        draws = _replicas(np.stack([part.sums[COUNT].sum(1) for part in self._parts], 1))
        log_z = np.tile(-scipy.integrate.cumulative_trapezoid(means, x, initial=0), (len(counts), 1))
        for _ in range(_NEWTON_STEPS):
            terms = (np.log(draws) - log_z)[:, None] - np.outer(self._centres, x)
            share = scipy.special.softmax(terms, -1)  # of each ensemble in each bin
            expected = np.einsum("rb,rbk->rk", counts, share)
            if abs(expected / draws - 1).max() < _SOLVED:
                return scipy.special.logsumexp(terms, -1)
            curvature = expected[..., None] * np.eye(len(x)) - (counts[..., None] * share).mT @ share
            change = np.linalg.solve(curvature[:, 1:, 1:], (expected - draws)[:, 1:, None])[..., 0]
            log_z[:, 1:] += change / np.maximum(abs(change).max(1, keepdims=True), 1)
        raise FloatingPointError(f"the ensembles of {shape_text(self._definitions.theory.shape)} do not fit together")

    def _means(self, x: float, replicas: int) -> np.ndarray:
        """Return those of the columns, for the first few replicas."""
        weights = scipy.special.softmax(-self._log_density[:replicas] - (x - self._middle) * self._centres, 1)
        sums = weights @ self._totals
        sums[1:] -= (weights[1:, None] @ self._sums[: replicas - 1])[:, 0]
        return sums / sums[:, self._names.index(COUNT), None]

    def _value(self, formula: Formula, x: float, means: np.ndarray) -> float:
        theory = self._definitions.theory
        found = at_coupling(dict(zip(self._names, means, strict=True)), x, theory.volume)
        given = {"L": max(theory.shape), "volume": theory.volume, **theory.couplings, self._along: x}
        with np.errstate(all="ignore"):
            return float(formula(WithDerived(ChainMap(found, given), self._definitions)))

    def values(self, formula: Formula, x: float, derivative: int = 0, replicas: int = 1) -> np.ndarray:
        """Return a function of the means, or its first or second derivative in the coupling."""
        if derivative:
            above, below = (self.values(formula, x + side * self.step, derivative - 1, replicas) for side in (1, -1))
            return (above - below) / (2 * self.step)
        return np.array([self._value(formula, x, means) for means in self._means(x, replicas)])

    def estimate(self, formula: Formula, x: float, derivative: int = 0) -> Estimate:
        """Return the same with its error."""
        mean, *others = self.values(formula, x, derivative, BLOCKS + 1)
        changes = (mean - np.array(others)) * (self.blocks - 1) / self.blocks
        if not np.isfinite(changes).all():
            return Estimate.unknown("its formula has no finite value at the measured means")
        error = math.sqrt(changes @ changes * self.blocks / max(self.blocks - 1, 1)) * self._widening(formula, x)
        return Estimate(mean, error, fluctuations={self._source: Fluctuations(np.arange(BLOCKS), changes)})

    def _widening(self, formula: Formula, x: float) -> float:
        """Return the factor by which the rare sectors of the nearest ensemble widen an error."""
        part = min(self._parts, key=lambda part: abs(part.coupling - x))
        if not part.rare:
            return 1.0
        replicas = self._means(x, BLOCKS + 1)
        means, steps = replicas[0], replicas.std(0)
        gradient = np.array(
            [self._value(formula, x, means + step) - self._value(formula, x, means - step) for step in np.diag(steps)]
        )
        gradient /= 2 * np.where(steps > 0, steps, np.inf)

        def deviation(columns: Any) -> Any:
            return sum(
                g * (columns.get(name, np.nan) - m)
                for name, g, m in zip(self._names, gradient, means, strict=True)
                if g
            )

        least = np.linalg.norm([sector.error(deviation(sector.columns), part.counts.sum()) for sector in part.rare])
        scatter = np.linalg.norm((replicas - means) @ gradient)
        return max(float(least / scatter), 1.0) if scatter > 0 else 1.0


def _has_alike(part: Histogram, other: Histogram, name: str) -> bool:
    """Whether both have a column of this name. That of a user's function must be of the same function."""
    ours, theirs = ((one.attrs.signatures or {}).get(whole_name(name), []) for one in (part, other))
    return name in part.sums and are_alike(ours, theirs)


def _have_one_action(one: Histogram, other: Histogram) -> bool:
    """A custom action's signature must differ between them by just what its slope says."""
    if not (slope := (one.attrs.reweighting or {}).get("slopes", {}).get(one.along)):
        return True
    ours, theirs = ((part.attrs.signatures or {})[ACTION] for part in (one, other))
    expected = np.array(ours, float) + (other.coupling - one.coupling) * np.array(slope, float)
    return are_alike(expected.tolist(), theirs)


def _replicas(of_blocks: np.ndarray) -> np.ndarray:
    total = of_blocks.sum(0)
    return np.concatenate([total[None], total - of_blocks])


class Reweighted:
    """The ensembles of one lattice, as functions of the coupling `along`. `ranges` are the couplings that they cover.

    A quantity is a name, a formula such as "xi/L", or a function of a mapping as for `estimate`. Beside the observables
    it can use `specific_heat`, the longest side `L`, `volume` and the couplings.
    """

    def __init__(self, histograms: Iterable[Histogram], along: str) -> None:
        self.along, self.parts = along, sorted(histograms, key=lambda part: part.coupling)
        groups = [self.parts[:1]]
        for one, other in itertools.pairwise(self.parts):
            overlap, samples = one.overlap(other), min(one.effective_samples, other.effective_samples)
            if overlap < _LEAST_OVERLAP or overlap * samples < _LEAST_SHARED:
                groups.append([])
            groups[-1].append(other)
        self.stretches = [Stretch(group, along) for group in groups]
        self.shape = self.parts[0].theory.shape

    @property
    def ranges(self) -> list[tuple[float, float]]:
        return [(stretch.low, stretch.high) for stretch in self.stretches]

    def stretch_at(self, x: float) -> Stretch | None:
        return next((stretch for stretch in self.stretches if stretch.low <= x <= stretch.high), None)

    def at(self, quantity: Quantity, coupling: float) -> Estimate:
        """Return a quantity at one value of the coupling. It is unknown outside the `ranges`."""
        if stretch := self.stretch_at(coupling):
            return stretch.estimate(formula_of(quantity), coupling)
        return Estimate.unknown(f"no ensemble reaches {self.along} = {coupling:g}; sample near it")

    def curve(self, quantity: Quantity, couplings: Sequence[float]) -> Curve:
        """Return a quantity at many couplings. Its errors are a band, since neighbouring values are correlated."""
        return Curve.of([self.at(quantity, x) for x in couplings], (len(couplings),))

    def of_each(self, quantity: Quantity) -> Curve:
        """Return a quantity from each ensemble alone, in the order of their couplings."""
        alone = [Stretch([part], self.along).estimate(formula_of(quantity), part.coupling) for part in self.parts]
        return Curve.of(alone, (len(alone),))

    def __repr__(self) -> str:
        ranges = ", ".join(f"{low:.6g} to {high:.6g}" for low, high in self.ranges)
        return f"<{len(self.parts)} ensembles of {shape_text(self.shape)}, for {self.along} from {ranges}>"


def reweight_together(ensembles: Iterable[Source], along: str) -> Reweighted:
    """Join ensembles that differ only in the coupling `along`, to get any observable as a function of it."""
    parts = [Histogram.of(opened(source), along) for source in ensembles]
    if not parts:
        raise ValueError("give at least one ensemble")
    for one, other in itertools.combinations(parts, 2):
        moved = other.theory.with_values({along: one.coupling})
        if (moved.shape, moved.formula) != (one.theory.shape, one.theory.formula):
            raise ValueError(
                f"the ensembles must differ only in {along}, but are of {one.theory!r} and {other.theory!r}"
            )
        if not _have_one_action(one, other):
            found = f"{one.theory!r} and {other.theory!r}"
            raise ChangedAction(f"the action's function was changed between the ensembles of {found}; leave one out")
        # The jackknife leaves out a block of all ensembles together, so it sees what like runs with one seed share.
        are_in_step = (one.blocks.source, one.blocks.size) == (other.blocks.source, other.blocks.size)
        if set(one.attrs.seeds) & set(other.attrs.seeds) and (one.coupling == other.coupling or not are_in_step):
            raise ValueError(f"two ensembles on {shape_text(moved.shape)} share a seed; give each run its own")
    return Reweighted(parts, along)
