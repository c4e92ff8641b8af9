"""Time series of several quantities, read once, from which any function of their means gets an error."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from lattice_flows.analysis.estimate import Estimate
from lattice_flows.analysis.gamma import autocorrelation, to_estimate

Columns = Mapping[str, np.ndarray]
Formula = Callable[[Mapping[str, float]], float]
WEIGHT = "weight"
MAX_POINTS = 2**21


def bin_size(shape: tuple[int, ...]) -> int:
    """Return how many draws are summed into one point, so that memory stays bounded."""
    return -(-shape[0] * shape[1] // MAX_POINTS)


class Table:
    """Built from consecutive slabs of named (chain, draw) columns, each but the last a multiple of `size` draws.

    A draw counts where every column is finite; a chain's draws that do not must come last. If there is a column
    named "weight", all means are weighted by it.
    """

    def __init__(self, slabs: Iterable[Columns], size: int = 1) -> None:
        self.size, counts = size, []
        points: list[np.ndarray] = []
        products: Any = 0.0
        for columns in slabs:
            self.names = list(columns)
            values = np.array(list(columns.values()), float)
            present = np.isfinite(values.sum(0))
            if not points:
                # Sums are taken about a typical value, so that a large mean costs no digits.
                first = values.reshape(len(values), -1)[:, present.argmax()]
                self._origin = np.where([name == WEIGHT for name in self.names] | np.isnan(first), 0, first)
            values -= self._origin[:, None, None]
            values[:, ~present] = 0
            if WEIGHT in columns:
                weight = values[self.names.index(WEIGHT)].copy()
                values *= weight
                values[self.names.index(WEIGHT)] = weight
            flat = values.reshape(len(values), -1)
            products = products + flat @ flat.T
            points.append(_binned(values, size))
            counts.append(_binned(present.astype(float), size))
        count = np.concatenate(counts, -1)
        used = count.any(1)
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
        return self.analyze(formula)[0]

    def analyze(self, formula: Formula | str) -> tuple[Estimate, np.ndarray]:
        """Return the estimate and its autocorrelation function, whose lags are `size` draws each."""
        function = (lambda means: means[formula]) if isinstance(formula, str) else formula
        nothing = np.empty(0)
        if self.draws < 8:
            return Estimate.unknown("there are fewer than 8 draws; raise sample.draws"), nothing

        def value(means: np.ndarray) -> float:
            with np.errstate(all="ignore"):
                return float(function(self._named(means)))

        steps = np.sqrt(np.maximum(np.diag(self._covariance), 0) / self.draws) / 10
        gradient = np.array(
            [
                (value(self._means + d) - value(self._means - d)) / (2 * d.sum()) if d.any() else 0
                for d in np.diag(steps)
            ]
        )
        mean, variance = value(self._means), float(gradient @ self._covariance @ gradient)
        if not np.isfinite([mean, variance]).all():
            return Estimate.unknown("its formula has no finite value at the measured means"), nothing
        if variance <= 0:
            return Estimate.unknown("it never changed along the chains"), nothing
        delta = self._count * -(gradient @ self._means)
        for k in np.flatnonzero(gradient):
            delta += gradient[k] * self._points[k]
        delta *= self._lengths.sum() / self.draws
        result = autocorrelation(delta, self._lengths)
        return to_estimate(mean, result, variance, self.draws, float(self._lengths.sum())), result.rho

    def _named(self, means: np.ndarray) -> Mapping[str, float]:
        if WEIGHT not in self.names:
            return _Means(dict(zip(self.names, means + self._origin, strict=True)))
        weight = means[self.names.index(WEIGHT)]
        return _Means(dict(zip(self.names, means / weight + self._origin, strict=True)) | {WEIGHT: weight})


def observable(values: Mapping[str, Any], name: str) -> Any:
    """Return one value, or raise a KeyError that lists the names."""
    if name not in values:
        raise KeyError(f"there is no observable {name!r}; choose from {', '.join(values)}")
    return values[name]


class _Means(Mapping[str, float]):
    def __init__(self, means: dict[str, float]) -> None:
        self._means = means

    def __getitem__(self, name: str) -> float:
        return observable(self._means, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._means)

    def __len__(self) -> int:
        return len(self._means)


def _binned(values: np.ndarray, size: int) -> np.ndarray:
    return values if size == 1 else np.add.reduceat(values, np.arange(0, values.shape[-1], size), axis=-1)


def estimate_series(series: Float[np.ndarray, "*chain draw"]) -> Estimate:
    """Return the mean of any time series, given as (draw,) or (chain, draw), with its error and τ_int."""
    series = np.atleast_2d(np.asarray(series, float))
    present = np.isfinite(series)
    if series.ndim != 2 or np.isinf(series).any() or (present[:, 1:] > present[:, :-1]).any():
        raise ValueError("give finite numbers as (draw,) or (chain, draw); NaN may only pad the end of a chain")
    return Table([{"series": series}]).estimate("series")
