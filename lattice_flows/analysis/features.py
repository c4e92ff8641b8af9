"""Where reweighted curves cross or peak.

Both are the zero of some function G(x): a difference, or a slope. If G is off by δ, its zero is off by −δ/G′.
"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import scipy

from lattice_flows.analysis.covariance import linear
from lattice_flows.analysis.estimate import Estimate
from lattice_flows.analysis.multihistogram import Reweighted, Stretch
from lattice_flows.analysis.table import Formula

Found = tuple[Estimate, Estimate]
"""A feature's coupling and value."""
_GRID = 101  # couplings between which a zero is sought
_CLEAR = 4  # errors by which G′ must differ from zero, for the zero's error to be Gaussian


def _zeros(function: Callable[[float], float], low: float, high: float) -> Iterator[float]:
    grid = np.linspace(low, high, _GRID if low < high else 0)
    for (a, at_a), (b, at_b) in itertools.pairwise((x, function(x)) for x in grid):
        if at_a * at_b < 0:
            yield scipy.optimize.brentq(function, a, b, xtol=1e-9 * (b - a))


def _is_clear(slope: Estimate) -> bool:
    return abs(slope.mean) > _CLEAR * slope.error


def crossing(one: Reweighted, other: Reweighted, formula: Formula) -> Found | None:
    """Return where two lattices' curves cross, if they clearly do so just once."""
    pairs = itertools.product(one.stretches, other.stretches)
    found = [feature for a, b in pairs for feature in _crossings(a, b, formula)]
    return found[0] if len(found) == 1 else None


def _crossings(a: Stretch, b: Stretch, formula: Formula) -> Iterator[Found]:
    def difference(x: float) -> float:
        return float(a.values(formula, x)[0] - b.values(formula, x)[0])

    for x in _zeros(difference, max(a.low, b.low), min(a.high, b.high)):
        value_a, value_b, slope_a, slope_b = (s.estimate(formula, x, order) for order in (0, 1) for s in (a, b))
        if _is_clear(slope := linear(slope_a.mean - slope_b.mean, [(1, slope_a), (-1, slope_b)])):
            place = linear(x, [(-1 / slope.mean, value_a), (1 / slope.mean, value_b)])
            yield place, linear(value_a.mean, [(1, value_a), (slope_a.mean, place)])


def peak(lattice: Reweighted, formula: Formula) -> Found | None:
    """Return where a curve is highest, if that is a clear peak inside its range."""
    ends = [stretch.values(formula, x)[0] for stretch in lattice.stretches for x in (stretch.low, stretch.high)]
    flat = [
        (stretch.values(formula, x)[0], x, stretch)
        for stretch in lattice.stretches
        for x in _zeros(lambda x, s=stretch: s.values(formula, x, 1)[0], stretch.low, stretch.high)  # type: ignore[misc]
    ]
    if not flat or (highest := max(flat, key=lambda found: found[0]))[0] <= max(ends):
        return None
    _, x, stretch = highest
    value, slope, curvature = (stretch.estimate(formula, x, order) for order in range(3))
    return (linear(x, [(-1 / curvature.mean, slope)]), value) if _is_clear(curvature) else None
