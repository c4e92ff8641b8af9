"""The constraint effective potential U(M) = −log P(M), from chains in umbrella windows.

Window k has the density p_k = exp(−S − W_k)/Z_k. Its flow gives Z_k itself, by Bennett's bridge between its proposals
and its chains. So no error piles up from window to window, and with h_k the histogram of window k's N_k draws,

    P(M) ∝ Σ_k h_k(M) / Σ_k N_k exp(−W_k(M))/Z_k.

Neighbouring windows overlap, which gives Z_k/Z_(k+1) a second time and so tests them both. All errors are from a
jackknife over the chains.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import scipy

from lattice_flows.analysis.curves import Curve, jackknife
from lattice_flows.analysis.display import Rows
from lattice_flows.analysis.estimate import Estimate, strict, with_error
from lattice_flows.analysis.finding import Finding
from lattice_flows.analysis.weights import LOG_Q_ROUNDING
from lattice_flows.sampling.results import WindowDraws
from lattice_flows.theory.umbrella import Terrain, Umbrella

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CELLS = 32  # of the histograms in the narrowest window's width; W then hardly changes across one
_SIGMAS = 4.5
_LEAST_DRAWS = 500  # in a bin, for its error to be Gaussian
_LEAST_OVERLAP = 0.01
_GREATEST_ERROR = 0.1  # of a window's log Z
_MORE = "raise train.steps or sample.draws"


@dataclass(frozen=True, repr=False, kw_only=True)
class Potential(Finding):
    """`potential` is −log of the mean of P(M) over each bin between the `edges`, where ∫ P dM = 1.

    For an even action only M ≥ 0 is given. If P has two peaks, the estimate `barrier` is U(0) less U at a peak.
    """

    edges: np.ndarray
    potential: Curve

    @property
    def magnetization(self) -> np.ndarray:
        """The middle of each bin."""
        return (self.edges[1:] + self.edges[:-1]) / 2

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | strict({"edges": self.edges, "potential": self.potential._asdict()})

    def to_csv(self) -> str:
        rows = np.column_stack([self.edges[:-1], self.edges[1:], self.magnetization, *self.potential]).tolist()
        return "low,high,magnetization,potential,potential_error\n" + "".join(
            ",".join(map(repr, r)) + "\n" for r in rows
        )

    def plot(self, ax: Axes | None = None) -> Axes:
        from lattice_flows.analysis.style import axes, style

        ax = axes(ax, xlabel="$M$", ylabel=r"$-\log P(M)$")
        ax.errorbar(self.magnetization, *self.potential, **style(0))
        return ax

    def _tables(self) -> list[Rows]:
        rows = [
            [f"{m:.5g}", with_error(u, error)] for m, u, error in zip(self.magnetization, *self.potential, strict=True)
        ]
        return [[["M", "-log P(M)"], *rows], *(super()._tables() if self.estimates else [])]


class WindowSums(NamedTuple):
    """What each chain of a window has added up."""

    umbrella: Umbrella
    guess: float  # of log Z, about which the bridge is built
    bridge: np.ndarray  # (chain, side): the means of w/(w + c) over proposals, and of c/(w + c) over the chain
    cells: np.ndarray  # (cell,): the middle of each, in M
    counts: np.ndarray  # (chain, cell)
    drift: float  # of M from the chains' first halves to their second, in σ

    @property
    def mean(self) -> float:
        """The mean of M over all the window's draws."""
        return float(np.average(self.cells, weights=self.counts.sum(0)))

    @classmethod
    def of(cls, umbrella: Umbrella, draws: WindowDraws, terrain: Terrain) -> WindowSums:
        def bridge(guess: float) -> np.ndarray:
            ours = scipy.special.expit(draws.log_weight - guess).mean((1, 2))
            return np.stack([ours, scipy.special.expit(guess - draws.target_log_weight).mean(1)], 1)

        guess = float(np.median(draws.target_log_weight))
        guess += float(np.subtract(*np.log(bridge(guess).mean(0))))
        size = terrain.least_width / _CELLS
        cell = np.floor(draws.magnetization / size).astype(int)
        low, count = cell.min(), np.ptp(cell) + 1
        counts = np.stack([np.bincount(of_chain - low, minlength=count) for of_chain in cell])
        changes = np.subtract(*(half.mean(1) for half in np.array_split(draws.magnetization.astype(float), 2, 1)))
        drift = abs(changes.mean()) / scipy.stats.sem(changes)
        return cls(umbrella, guess, bridge(guess), (low + np.arange(count) + 0.5) * size, counts, drift)

    def log_z(self, bridge: np.ndarray) -> float:
        """Return log Z, given the sum of `bridge` over some chains."""
        return self.guess + np.log(bridge[0] / bridge[1])


def combined(windows: Sequence[WindowSums], terrain: Terrain, *, even: bool, about: str) -> Potential:
    """Return the potential from windows in any order."""
    windows = sorted(windows, key=lambda window: window.mean)
    size = terrain.least_width / _CELLS
    first = min(window.cells[0] for window in windows)
    cells = first + size * np.arange(round((max(window.cells[-1] for window in windows) - first) / size) + 1)
    counts = np.zeros((len(windows[0].counts), len(cells)))
    for window in windows:
        counts[:, np.round((window.cells - first) / size).astype(int)] += window.counts
    edges = _edges(cells, counts.sum(0), terrain, even=even)
    starts, biases = np.searchsorted(cells, edges), np.array([window.umbrella.bias(cells) for window in windows])

    log_draws = np.log([window.counts.sum() for window in windows])

    def potential(sums: list[np.ndarray]) -> np.ndarray:
        log_z = np.array([window.log_z(bridge) for window, bridge in zip(windows, sums[1], strict=True)])
        with np.errstate(divide="ignore"):
            log_p = np.log(sums[0]) - scipy.special.logsumexp(-biases + (log_draws - log_z)[:, None], axis=0)
        total = scipy.special.logsumexp(log_p[cells > 0]) + np.log(2) if even else scipy.special.logsumexp(log_p)
        in_bins = [np.logaddexp.reduce(log_p[low:high]) for low, high in itertools.pairwise(starts)]
        return total - np.array(in_bins) + np.log(np.diff(edges))

    blocks = (counts, np.stack([window.bridge for window in windows], 1))
    rounding = LOG_Q_ROUNDING * terrain.free.spectrum.size
    curve, estimates = jackknife(potential, blocks), {}
    if even and len(terrain.peaks) < 3 and (lowest := _outer_peak(curve)):
        barrier = jackknife(lambda sums: _barrier(edges, potential(sums), lowest), blocks)
        estimates["barrier"] = Estimate(float(barrier.mean), float(np.hypot(barrier.error, rounding)))
    return Potential(
        about=[about], estimates=estimates, problems=_problems(windows), runs=[], edges=edges, potential=curve
    )


def _edges(cells: np.ndarray, counts: np.ndarray, terrain: Terrain, *, even: bool) -> np.ndarray:
    """A bin is half as wide as the windows there, and one lies around zero. The ends with too few draws are cut off."""
    size, total = terrain.least_width / _CELLS, np.r_[0, np.cumsum(counts)]
    outwards = [size * round(terrain.width(0) / 4 / size)]
    while outwards[-1] < abs(cells).max():
        outwards.append(outwards[-1] + size * round(terrain.width(outwards[-1]) / 2 / size))
    edges = np.r_[np.negative(outwards[:1] if even else outwards[::-1]), outwards]
    filled = np.flatnonzero(np.diff(total[np.searchsorted(cells, edges)]) >= _LEAST_DRAWS)
    return edges[filled[0] : filled[-1] + 2]


def _outer_peak(curve: Curve) -> int:
    """Return the bin where U is lowest, or 0 if that is not clearly below U(0)."""
    lowest = int(np.argmin(curve.mean[:-1]))
    return lowest * bool(curve.mean[0] - curve.mean[lowest] > _SIGMAS * np.hypot(*curve.error[[0, lowest]]))


def _barrier(edges: np.ndarray, u: np.ndarray, lowest: int) -> np.ndarray:
    """Both ends come from a parabola through three bins. A bin's mean lies U″ h²/24 above the point in its middle."""
    middles, widths, near = (edges[1:] + edges[:-1]) / 2, np.diff(edges), slice(lowest - 1, lowest + 2)
    a, b, c = np.polyfit(middles[near] - middles[lowest], u[near], 2)
    at_peak = c - np.clip(b * b / (4 * a), 0, abs(b) * widths[lowest]) - a * widths[lowest] ** 2 / 12
    return u[0] - (u[1] - u[0]) * (widths[0] / middles[1]) ** 2 / 12 - at_peak


def _problems(windows: Sequence[WindowSums]) -> list[str]:
    problems = []
    for window in windows:
        place = f"at M = {window.mean:.3g}"
        if not jackknife(lambda sums, window=window: window.log_z(sums[0]), [window.bridge]).error < _GREATEST_ERROR:  # type: ignore[misc]
            problems.append(f"the flow of the window {place} hardly overlaps with its chains; {_MORE}")
        elif window.drift > _SIGMAS:
            problems.append(f"the chains of the window {place} still drift; raise sample.thermalization")
    return problems + [problem for pair in itertools.pairwise(windows) if (problem := _disagreement(*pair))]


def _disagreement(one: WindowSums, other: WindowSums) -> str | None:
    """The mean of p′/(p + p′) under p must equal that of p/(p + p′) under p′."""

    def overlaps(sums: list[np.ndarray]) -> np.ndarray:
        def log_odds(m: np.ndarray) -> np.ndarray:
            return one.umbrella.bias(m) + one.log_z(sums[0]) - other.umbrella.bias(m) - other.log_z(sums[1])

        ours = np.average(scipy.special.expit(log_odds(one.cells)), weights=sums[2])
        theirs = np.average(scipy.special.expit(-log_odds(other.cells)), weights=sums[3])
        return np.array([min(ours, theirs), np.log(ours / theirs)])

    (overlap, gap), (_, error) = jackknife(overlaps, [one.bridge, other.bridge, one.counts, other.counts])
    places = " and ".join(f"{w.mean:.3g}" for w in (one, other))
    if not overlap > _LEAST_OVERLAP:
        return f"the windows at M = {places} do not overlap; {_MORE}"
    if abs(gap) > _SIGMAS * error:
        return (
            f"the windows at M = {places} differ by {with_error(abs(gap), error)} in log P where they overlap; {_MORE}"
        )
    return None
