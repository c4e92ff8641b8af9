"""Where curves through points with errors cross or peak, from polynomial fits. This serves where no reweighting can."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy

from lattice_flows.analysis.estimate import Estimate

NOT_CLEAR = "there is no single clear one in the range; widen it, or raise sample.draws"
_RESAMPLES = 400  # which gives an error to 4%
_GRID = 1001  # points on which a feature of the fits is sought
_MAX_DEGREE = 6  # a higher polynomial would follow the noise
_GOOD_FIT = 0.1  # the least chance of a fit's χ² at which its degree is high enough
_MAX_LOST = 0.1  # the share of resampled fits that may lack the feature; the rest would understate its error


class Points(NamedTuple):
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


def locate(curves: list[Points], find: Callable, least_degree: int = 1) -> tuple[Estimate, Estimate]:
    """Fit each curve with the lowest polynomial that describes it, and find a feature of the fits.

    The error joins the scatter over resampled data with the change on taking the next degree, or the one before
    where the points allow no higher.
    """
    low, high = max(c.x.min(initial=np.inf) for c in curves), min(c.x.max(initial=-np.inf) for c in curves)
    if min(len(c.x) for c in curves) < least_degree + 2 or low >= high:
        return (Estimate.unknown(f"it takes {least_degree + 2} trusted couplings on each lattice, in one range"),) * 2
    grid, rng, fits, other_fits = np.linspace(low, high, _GRID), np.random.default_rng(0), [], []
    for c in curves:
        most = min(len(c.x) - 1, _MAX_DEGREE)
        fitting = (d for d in range(least_degree, most) if scipy.special.chdtrc(*c.misfit(d)[::-1]) > _GOOD_FIT)
        degree = next(fitting, most)
        chi2, freedom = c.misfit(degree)
        noise = c.error * math.sqrt(max(chi2 / max(freedom, 1), 1)) * rng.normal(size=(_RESAMPLES, len(c.x)))
        fits.append(c.fit(degree, np.vstack([c.y, c.y + noise]), grid))
        other_fits.append(c.fit(degree + 1 if degree < most else degree - 1, c.y[None], grid))
    found, other = find(grid, *fits), find(grid, *other_fits)[:, 0]
    if np.isnan([found[:, 0], other]).any() or np.isnan(found[0]).mean() > _MAX_LOST:
        return (Estimate.unknown(NOT_CLEAR),) * 2
    error = np.hypot(np.nanstd(found[:, 1:], axis=1), other - found[:, 0])
    return Estimate(float(found[0, 0]), float(error[0])), Estimate(float(found[1, 0]), float(error[1]))


def _zero(grid: np.ndarray, difference: np.ndarray, height: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Interpolate the place and the height in each row's one chosen interval; NaN if there is not just one."""
    rows, k = np.arange(len(chosen)), chosen.argmax(1)
    with np.errstate(all="ignore"):
        part = difference[rows, k] / (difference[rows, k] - difference[rows, k + 1])
        found = grid[k] + part * (grid[1] - grid[0]), (1 - part) * height[rows, k] + part * height[rows, k + 1]
    return np.where(chosen.sum(1) == 1, found, np.nan)


def crossing(grid: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return _zero(grid, a - b, a, np.diff(a > b))


def peak(grid: np.ndarray, y: np.ndarray) -> np.ndarray:
    slope, top = np.gradient(y, axis=1), y == y.max(1, keepdims=True)
    return _zero(grid, slope, y, np.diff(slope > 0) & (top[:, 1:] | top[:, :-1]))
