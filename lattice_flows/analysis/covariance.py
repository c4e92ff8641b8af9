"""The covariance of any estimates, and their conversion for gvar and pyerrors.

The correlation of two estimates is that of their fluctuations among independent blocks of draws. Their errors stay
those that they came with.
"""

import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from lattice_flows.analysis.blocks import BySource, Fluctuations, Starts, common_starts, regrouped
from lattice_flows.analysis.curves import Curve
from lattice_flows.analysis.estimate import Estimate

type Estimates = Estimate | Curve | Mapping[str, Estimates] | Sequence[Estimates]


class Factors(NamedTuple):
    """The covariance is Σ FᵀF over the sources' matrices F, plus the squares of `alone` on its diagonal."""

    mean: np.ndarray
    of_sources: dict[str, np.ndarray]  # (block, estimate)
    starts: dict[str, Starts]  # of their blocks
    alone: np.ndarray  # the errors of estimates that carry no fluctuations, and NaN for those that are unknown

    @classmethod
    def of(cls, estimates: Estimates) -> Factors:
        leaves = list(_leaves(estimates))
        mean, error = (np.concatenate([np.ravel(getattr(leaf, n)) for leaf in leaves]) for n in ("mean", "error"))
        ends = np.cumsum([np.size(leaf.mean) for leaf in leaves])
        by_source: dict[str, list[tuple[slice, Fluctuations]]] = defaultdict(list)
        for leaf, end in zip(leaves, ends, strict=True):
            for source, found in leaf.fluctuations.items():
                by_source[source].append((slice(end - np.size(leaf.mean), end), found))

        starts = {source: common_starts(*(f.starts for _, f in parts)) for source, parts in by_source.items()}
        matrices = {source: _side_by_side(parts, starts[source], len(mean)) for source, parts in by_source.items()}
        norm = np.sqrt(sum(((matrix**2).sum(0) for matrix in matrices.values()), np.zeros(len(mean))))
        is_carried = (norm > 0) & np.isfinite(error)
        scale = np.where(is_carried, error, 0) / np.where(is_carried, norm, 1)
        return cls(mean, {source: m * scale for source, m in matrices.items()}, starts, np.where(is_carried, 0, error))

    @property
    def covariance(self) -> np.ndarray:
        total = sum((matrix.T @ matrix for matrix in self.of_sources.values()), np.diag(self.alone**2))
        return np.where(np.isnan(self.alone + self.alone[:, None]), np.nan, total)


def weighted_sum(terms: Sequence[tuple[Any, Estimate | Curve]]) -> BySource:
    """Return the fluctuations of a sum of estimates, each with its factor, and of curves, each with as many factors."""
    estimates, weights = [estimate for _, estimate in terms], np.concatenate([np.ravel(w) for w, _ in terms])
    factors = Factors.of(estimates)
    return {name: Fluctuations(factors.starts[name], m @ weights) for name, m in factors.of_sources.items()}


def linear(mean: float, terms: Sequence[tuple[float, Estimate]]) -> Estimate:
    """Return an estimate that deviates from the truth as this sum of others does."""
    weights = np.array([weight for weight, _ in terms])
    variance = weights @ covariance([estimate for _, estimate in terms]) @ weights
    return Estimate(float(mean), float(np.sqrt(variance)), fluctuations=weighted_sum(terms))


def _side_by_side(parts: list[tuple[slice, Fluctuations]], starts: Starts, count: int) -> np.ndarray:
    matrix = np.zeros((len(starts), count))
    for columns, found in parts:
        matrix[:, columns] = regrouped(found.deviations, found.starts, starts).reshape(len(starts), -1)
    return np.nan_to_num(matrix - matrix.mean(0) * (len(starts) > 1))


def _leaves(estimates: Estimates) -> Iterator[Estimate | Curve]:
    if isinstance(estimates, Estimate | Curve):
        yield estimates
    elif isinstance(estimates, Mapping | list | tuple) and estimates:
        for entry in estimates.values() if isinstance(estimates, Mapping) else estimates:
            yield from _leaves(entry)
    else:
        raise TypeError(f"give estimates or curves, alone or in a list or a mapping, not {estimates!r:.60}")


def covariance(estimates: Estimates) -> np.ndarray:
    """Return the covariance matrix of estimates and curves, given alone or in lists and mappings.

    It has a row for each number, in the order given, and NaN for one that is unknown. The squares of the errors stand
    on its diagonal. Estimates from ensembles with different seeds are independent.
    """
    return Factors.of(estimates).covariance


def to_gvar(estimates: Estimates) -> Any:
    """Return correlated `gvar` variables, as `lsqfit` takes them: one for an estimate, and an array for a curve.

    Lists and mappings keep their form. Convert all that you will combine in one call. It needs the package gvar.
    """
    import gvar

    factors = Factors.of(estimates)
    values = gvar.gvar(factors.mean, factors.alone)
    for source, matrix in factors.of_sources.items():
        units = _unit_gvars(gvar.gvar, source, len(matrix))
        values = values + [gvar.wsum_gvar(np.ascontiguousarray(column), units) for column in matrix.T]
    return _in_the_form_of(estimates, iter(values))


@cache  # so that even separate calls share them
def _unit_gvars(create: Callable[..., Any], source: str, count: int) -> Any:
    return create(np.zeros(count), np.ones(count))


def to_pyerrors(estimates: Estimates) -> Any:
    """Return correlated `pyerrors.Obs`: one for an estimate, an array for a curve, and None where unknown.

    Their samples are independent blocks of draws, so `gamma_method(S=0)` gives our errors. Lists and mappings keep
    their form. Convert all that you will combine in one call. It needs the package pyerrors.
    """
    import pyerrors

    factors = Factors.of(estimates)

    def part(source: str, column: np.ndarray) -> Any:
        if (count := len(column)) == 1:
            return float(column[0]) * pyerrors.cov_Obs(0.0, 1.0, source)
        return pyerrors.Obs([column * np.sqrt(count * (count - 1))], [f"{source}_{count}_blocks"])

    def converted(k: int) -> Any:
        if np.isnan(factors.alone[k]):
            return None
        parts = [part(source, matrix[:, k]) for source, matrix in factors.of_sources.items() if matrix[:, k].any()]
        parts = parts or [part(f"alone_{uuid.uuid4().hex[:8]}", factors.alone[k : k + 1])]
        value: Any = sum(parts, float(factors.mean[k]))
        value.gamma_method(S=0)
        return value

    return _in_the_form_of(estimates, map(converted, range(len(factors.mean))))


def _in_the_form_of(estimates: Estimates, values: Iterator[Any]) -> Any:
    if isinstance(estimates, Estimate):
        return next(values)
    if isinstance(estimates, Curve):
        return np.fromiter(values, object, estimates.mean.size).reshape(estimates.mean.shape)
    if isinstance(estimates, Mapping):
        return {name: _in_the_form_of(entry, values) for name, entry in estimates.items()}
    return [_in_the_form_of(entry, values) for entry in estimates]
