"""Time series of several quantities, read once, from which any function of their means gets an error.

To first order, a function F of the means of the columns a_k changes by the mean of one series,

    δ = Σ_k (∂F/∂⟨a_k⟩) (a_k − ⟨a_k⟩),

and so the error of that series' mean, by the Γ-method, is the error of F.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from lattice_flows.analysis.blocks import Blocks, BySource, power_of_two
from lattice_flows.analysis.curves import Curve
from lattice_flows.analysis.estimate import Estimate
from lattice_flows.analysis.gamma import autocorrelation, to_estimate
from lattice_flows.analysis.rare import Sector
from lattice_flows.theory.observables import Columns

Formula = Callable[[Mapping[str, float]], float]
WEIGHT = "weight"
_MAX_POINTS = 2**21  # in a column, which then takes 16 MB
_USUAL_COLUMNS = 16
_MIN_DRAWS = 8  # fewer cannot show how they are correlated


def bin_size(shape: tuple[int, ...], columns: int = 1) -> int:
    """Return how many draws are summed into one point, so that memory stays bounded."""
    excess = shape[0] * shape[1] * max(columns / _USUAL_COLUMNS, 1) / _MAX_POINTS
    return 1 if excess <= 1 else power_of_two(4 * excess)  # once they are binned, fewer points are quicker


class Result(NamedTuple):
    """An estimate, with what went into its error."""

    estimate: Estimate
    rho: np.ndarray = np.empty(0)  # the autocorrelation function, whose lags are the table's `size` draws each
    gradient: np.ndarray = np.empty(0)  # of the formula, in the table's columns
    variance: float = np.nan  # of one draw
    scatter: float = np.nan  # the error that the draws themselves show


class Table:
    """Built from consecutive slabs of named (chain, draw) columns, each but the last a multiple of `size` draws.

    A chain has ended where the first column is not finite. Any other column that is not finite before that has no
    mean, and `nonfinite` counts its faults. If there is a column named "weight", all means are weighted by it.
    No error is smaller than the `rare` sectors allow. Given `blocks`, estimates carry their fluctuations among those,
    and the columns may be of every `thin`-th draw.
    """

    def __init__(
        self,
        slabs: Iterable[Columns],
        size: int = 1,
        rare: Sequence[Sector] = (),
        blocks: Blocks | None = None,
        thin: int | np.ndarray = 1,
    ) -> None:
        self.size, self.blocks, self._rare, self._thin, counts = size, blocks, rare, thin, []
        points: list[np.ndarray] = []
        products: Any = 0.0
        faults: Any = 0
        for columns in slabs:
            self.names = list(columns)
            values = np.stack(list(columns.values()), dtype=float)
            finite = np.isfinite(values)
            present = finite[0]
            is_whole = finite.all()
            faults = faults + (np.zeros(len(values), int) if is_whole else (present & ~finite).sum((1, 2)))
            if not points:
                # Sums are taken about a typical value, so that a large mean costs no digits.
                first = values.reshape(len(values), -1)[:, present.argmax()]
                self._origin = np.where([name == WEIGHT for name in self.names] | ~np.isfinite(first), 0, first)
            values -= self._origin[:, None, None]
            if not is_whole:
                values[~(finite & present)] = 0
            if WEIGHT in columns:
                weight = values[self.names.index(WEIGHT)].copy()
                values *= weight
                values[self.names.index(WEIGHT)] = weight
            flat = values.reshape(len(values), -1)
            products = products + flat @ flat.T
            points.append(_binned(values, size))
            counts.append(_binned(present.astype(float), size))
        self.nonfinite = {name: int(n) for name, n in zip(self.names, faults, strict=True) if n}
        count = np.concatenate(counts, -1)
        self._used = used = count.any(1)
        self._points, self._count = np.concatenate(points, -1), count[used]
        self._points = self._points if used.all() else self._points[:, used]
        self.draws, self._lengths = float(count.sum()), (self._count > 0).sum(1)
        self._means = self._points.sum((1, 2)) / max(self.draws, 1)
        self._covariance = products / max(self.draws, 1) - np.outer(self._means, self._means)

    def series(self, name: str) -> Float[np.ndarray, "chain point"]:
        """Return one unweighted column as bin means, NaN where a chain has ended."""
        k = self.names.index(name)
        with np.errstate(invalid="ignore"):
            return self._points[k] / self._count + self._origin[k]

    def estimate(self, formula: Formula | str) -> Estimate:
        """Return a column's mean, or a function of the means, with its error."""
        return self.analyze(formula).estimate

    def estimates(self, formula: Callable[[Mapping[str, Any]], Any]) -> Estimate | Curve:
        """Return a function of the means, which may give one number or an array."""
        with np.errstate(all="ignore"):
            shape = np.shape(formula(self._named(self._means)))
        if not shape:
            return self.estimate(formula)

        def entry(index: tuple[int, ...]) -> Estimate:
            return self.estimate(lambda means: np.asarray(formula(means))[index])

        return Curve.of(list(map(entry, np.ndindex(shape))), shape)

    def analyze(self, formula: Formula | str) -> Result:
        """Return the estimate with what went into its error."""
        function = (lambda means: means[formula]) if isinstance(formula, str) else formula
        if self.draws < _MIN_DRAWS:
            return Result(Estimate.unknown(f"there are fewer than {_MIN_DRAWS} draws; raise sample.draws"))

        def value(means: np.ndarray) -> float:
            with np.errstate(all="ignore"):
                return float(function(self._named(means)))

        def slope(step: np.ndarray) -> float:
            return (value(self._means + step) - value(self._means - step)) / (2 * step.sum()) if step.any() else 0

        naive_errors = np.sqrt(np.maximum(np.diag(self._covariance), 0) / self.draws)
        steps = np.diag(naive_errors / 10)  # F must be linear well beyond that
        is_used = [not isinstance(formula, str) or name in (formula, WEIGHT) for name in self.names]
        gradient = np.array([slope(step) if used else 0.0 for step, used in zip(steps, is_used, strict=True)])
        mean, variance = value(self._means), float(gradient @ self._covariance @ gradient)
        if not np.isfinite([mean, variance]).all():
            faults = [f"{name} is not finite on {count:,} of the draws" for name, count in self.nonfinite.items()]
            reason = "its formula has no finite value at the measured means"
            return Result(Estimate.unknown(", and ".join(faults) if self._uses_nonfinite(function) else reason))
        if variance <= 0:
            return Result(Estimate.unknown("it never changed along the chains"))
        delta = self._count * -(gradient @ self._means)
        for k in np.flatnonzero(gradient):
            delta += gradient[k] * self._points[k]
        delta *= self._lengths.sum() / self.draws
        found = autocorrelation(delta, self._lengths)
        estimate = to_estimate(mean, found, variance, self.draws, float(self._lengths.sum()))
        result = Result(estimate, found.rho, gradient, variance, estimate.error)
        error = max(estimate.error, self.least_error(result, self._rare, self.draws))
        return result._replace(estimate=replace(estimate, error=error, fluctuations=self._fluctuations(delta)))

    def _fluctuations(self, delta: np.ndarray) -> BySource:
        if self.blocks is None:
            return {}
        if len(delta) < len(self.blocks.lengths):  # in a merged file, some chains may lack these columns
            present, delta = delta, np.zeros((len(self.blocks.lengths), delta.shape[1]))
            delta[np.flatnonzero(self._used)] = present
        return self.blocks.fluctuations(delta, self.size * self._thin)

    def deviations(self, result: Result, columns: Columns) -> np.ndarray:
        """Return how far other fields lie from an estimate, to first order, given the same columns of them."""
        weight, total = columns.get(WEIGHT, 1.0), np.zeros(np.shape(columns[self.names[0]]))
        with np.errstate(all="ignore"):
            for k in np.flatnonzero(result.gradient):
                value = 1.0 if self.names[k] == WEIGHT else columns.get(self.names[k], np.nan) - self._origin[k]
                total += result.gradient[k] * (weight * value - self._means[k])
        return total

    def least_error(self, result: Result, rare: Sequence[Sector], draws: float) -> float:
        """Return the least error that these sectors allow an estimate from so many draws."""
        return float(np.linalg.norm([s.error(self.deviations(result, s.columns), draws) for s in rare]))

    def _named(self, means: np.ndarray) -> _Means:
        weighted = WEIGHT in self.names
        weight = means[self.names.index(WEIGHT)] if weighted else 1.0
        named = dict(zip(self.names, means / weight + self._origin, strict=True))
        return _Means(named | ({WEIGHT: weight} if weighted else {}) | dict.fromkeys(self.nonfinite, np.nan))

    def _uses_nonfinite(self, function: Formula) -> bool:
        means = self._named(self._means)
        with np.errstate(all="ignore"):
            function(means)
        return bool(means.asked & self.nonfinite.keys())


def mean_of(series: Float[np.ndarray, "chain draw"]) -> Estimate:
    """Return the mean of one series with its error. NaN may pad the end of a chain."""
    return Table([{"series": series}]).estimate("series")


def unknown_observable(name: str, known: Iterable[str]) -> KeyError:
    return KeyError(f"there is no observable {name!r}; choose from {', '.join(known)}")


class _Means(Mapping[str, float]):
    """Means by name. It notes which were asked for."""

    def __init__(self, means: Mapping[str, float]) -> None:
        self._means, self.asked = means, set[str]()

    def __getitem__(self, name: str) -> float:
        self.asked.add(name)
        return self._means[name]

    def __contains__(self, name: object) -> bool:
        return name in self._means

    def __iter__(self) -> Iterator[str]:
        return iter(self._means)

    def __len__(self) -> int:
        return len(self._means)


def _binned(values: np.ndarray, size: int) -> np.ndarray:
    """Sum each `size` draws. A matrix product does that several times faster than NumPy's own sums."""
    if size == 1:
        return values
    if missing := -values.shape[-1] % size:
        values = np.concatenate([values, np.zeros((*values.shape[:-1], missing))], -1)
    return (values.reshape(-1, size) @ np.ones(size)).reshape(*values.shape[:-1], -1)
