"""The critical coupling and the exponents, from one fit to all lattice sizes L.

At the critical coupling, finite-size scaling says of the Binder cumulant U, of R = ξ/L and of χ:

    U = U*,    R = R*,    |dU/dx| ∝ L^(1/ν),    |dR/dx| ∝ L^(1/ν),    χ ∝ L^(γ/ν).

On a finite lattice, U, R and the logarithms of the others each have the corrections

    L^(−ω) (a + b L^(−δ) + c L^(−2δ)).

For given ω and δ, the five laws are linear in all that is unknown, and near a first guess also in the critical
coupling. Neither is assumed: the fits for a grid of them are averaged, each weighted by its Bayesian evidence.
"""

import itertools
import math
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import scipy

from lattice_flows.analysis.blocks import Fluctuations
from lattice_flows.analysis.covariance import covariance
from lattice_flows.analysis.estimate import Estimate
from lattice_flows.analysis.features import crossing
from lattice_flows.analysis.finding import Fit
from lattice_flows.analysis.multihistogram import Reweighted
from lattice_flows.analysis.quantities import Quantity, formula_of, title_of
from lattice_flows.theory.lattice import shape_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LEAST_LATTICES, _TESTING_LATTICES = 3, 4  # for a fit, and for one that is trusted
_LEAST_BLOCKS = 24  # for the covariance of five laws
_OMEGAS = np.linspace(0.6, 2.2, 17)  # 3D has about 0.8, and 2D up to 2
_GAPS = (0.5, 1.0, 1.5)  # δ
_TERMS = 3  # of the corrections; with two, a third in the data makes the errors too small
_CORRECTION = 2.0
"""The size expected of a, b and c on the smallest lattice of the fit, which keeps a fit of few sizes finite.

Where a lattice is still near the free field, they are about this large and cancel each other.
"""
_GOOD_FIT = 0.02  # the least chance of χ² at which the smallest lattice stays in the fit
_ROUNDS = 3  # of moving the guess to the fitted coupling
_POWERS = {"chi": 1, "chi_abs": 1, "structure_factor": 1, "magnetization2": 1, "abs_magnetization": 0.5}
"""Of L^(γ/ν), as which each grows; the moments of M also fall with the same power of the volume."""


@dataclass(frozen=True, repr=False, kw_only=True)
class CriticalPoint(Fit):
    """The coupling under its own name, `nu`, `gamma_over_nu`, and the limits `binder` and `xi_over_L`.

    `lattices` are those in the fit.
    """

    lattices: list[Reweighted]

    def plot(self, quantity: Quantity = "binder", ax: Axes | None = None) -> Axes:
        """Draw the collapse of a quantity. `chi`, `chi_abs` and the moments of M are divided by their power of L."""
        from lattice_flows.analysis.scan_plots import collapse

        power = _POWERS.get(title := title_of(quantity), 0)
        exponent = power * (self["gamma_over_nu"].mean - ("magnetization" in title) * len(self.lattices[0].shape))
        return collapse(self.lattices, quantity, self[self.lattices[0].along].mean, self["nu"].mean, exponent, ax)


class _Laws(NamedTuple):
    """One lattice's left sides of the laws at the guessed coupling, and their slopes in it."""

    side: int
    values: np.ndarray
    slopes: np.ndarray
    whiten: np.ndarray  # makes their errors independent, and of size 1

    @classmethod
    def of(cls, lattice: Reweighted, ratios: Sequence[str], x: float) -> _Laws:
        """In the order: the ratios, the logarithms of their slopes, and log χ."""
        stretch, formulas = lattice.stretch_at(x), list(map(formula_of, ratios))
        assert stretch
        of_ratios, of_slopes = ([stretch.estimate(f, x, order) for f in formulas] for order in (0, 1))
        log_chi, slopes = formula_of("log(chi)"), np.array([estimate.mean for estimate in of_slopes])
        of_chi = stretch.estimate(log_chi, x)
        values = np.r_[[estimate.mean for estimate in of_ratios], np.log(abs(slopes)), of_chi.mean]
        curvatures = np.array([stretch.values(f, x, 2)[0] for f in formulas])
        factors = np.r_[np.ones(len(ratios)), 1 / slopes, 1]
        matrix = covariance([*of_ratios, *of_slopes, of_chi]) * np.outer(factors, factors)
        if not np.isfinite(matrix).all() or stretch.blocks < _LEAST_BLOCKS:
            raise ValueError(f"an ensemble of {shape_text(lattice.shape)} is too short for the fit; make more draws")
        matrix *= (stretch.blocks - 1) / (stretch.blocks - len(values) - 2)  # for an unbiased inverse (Hartlap, 2007)
        changes = np.r_[slopes, curvatures / slopes, stretch.values(log_chi, x, 1)]
        return cls(max(lattice.shape), values, changes, np.linalg.inv(np.linalg.cholesky(matrix)))


class _Solution(NamedTuple):
    """The unknowns are the change of the coupling, 1/ν, γ/ν, and each law's constant."""

    mean: np.ndarray
    covariance: np.ndarray
    chi2: float
    freedom: float

    @property
    def chance(self) -> float:
        return float(scipy.special.chdtrc(self.freedom, self.chi2))


def _solved(data: Sequence[_Laws], omegas: np.ndarray) -> tuple[_Solution, float]:
    """Return the linear fit for these exponents of the corrections, and the log of its evidence."""
    laws, unit = len(data[0].values), np.eye(len(data[0].values))
    of_exponents = np.stack([unit[laws // 2 : -1].sum(0), unit[-1]], 1)

    def rows(one: _Laws) -> np.ndarray:
        size = one.side / data[0].side
        return one.whiten @ np.column_stack(
            [-one.slopes, math.log(size) * of_exponents, unit, *(size**-w * unit for w in omegas)]
        )

    measured, wanted = np.vstack(list(map(rows, data))), 3 + laws
    expected = np.eye(measured.shape[1])[wanted:] / _CORRECTION
    matrix = np.vstack([measured, expected])
    goal = np.r_[*(one.whiten @ one.values for one in data), np.zeros(len(expected))]
    q, r = scipy.linalg.qr(matrix, mode="economic")
    inverse = scipy.linalg.solve_triangular(r, np.eye(len(r)))
    unknowns = inverse @ (q.T @ goal)
    misfit = (matrix @ unknowns - goal) ** 2
    chi2, freedom = misfit[: len(measured)].sum(), len(measured) - (q[: len(measured)] ** 2).sum()
    if len(data) <= _TERMS + 1:  # the corrections can then fit any data, and only their expected size is a test
        chi2, freedom = misfit.sum(), len(measured) - wanted
    found = _Solution(unknowns[:wanted], (inverse @ inverse.T)[:wanted, :wanted], chi2, freedom)
    return found, -misfit.sum() / 2 - np.log(abs(np.diag(r))).sum()


def _averaged(data: Sequence[_Laws], omega: float | None) -> _Solution:
    grid = itertools.product(_OMEGAS if omega is None else [omega], _GAPS)
    solutions, evidence = zip(*(_solved(data, first + gap * np.arange(_TERMS)) for first, gap in grid), strict=True)
    weights = scipy.special.softmax(evidence)
    mean, within, chi2, freedom = (np.tensordot(weights, np.array(part), 1) for part in zip(*solutions, strict=True))
    apart = np.array([solution.mean for solution in solutions]) - mean
    return _Solution(mean, within + (weights * apart.T) @ apart, float(chi2), float(freedom))


def _fitted(data: Sequence[_Laws], omega: float | None) -> tuple[_Solution, int]:
    """Leave out small lattices until the fit is good. Return it, and how many that were."""
    dropped, spare = 0, len(data) - _TESTING_LATTICES
    while (solution := _averaged(data[dropped:], omega)).chance < _GOOD_FIT and dropped < spare:
        dropped += 1
    return _with_doubt(solution, _averaged(data[dropped + 1 :], omega)) if dropped <= spare else solution, dropped


def fit_critical_point(lattices: Sequence[Reweighted], about: str, omega: float | None = None) -> CriticalPoint:
    """Fit lattices that are given from small to large. `omega` fixes the leading correction's exponent."""
    _check(lattices, omega)
    crossings = (crossing(a, b, formula_of("binder")) for a, b in reversed(list(itertools.pairwise(lattices))))
    if (found := next(filter(None, crossings), None)) is None:
        raise ValueError(
            "the Binder cumulants of no two sizes clearly cross; scan couplings on both sides, and closer together"
        )
    guess, along = found[0].mean, lattices[0].along
    ratios = ["binder"] + ["xi/L"] * bool(lattices[-1].parts[0].definitions.has_length)
    used = [lattice for lattice in lattices if lattice.stretch_at(guess)]
    if len(used) < _LEAST_LATTICES:
        raise ValueError(
            f"fewer than {_LEAST_LATTICES} sizes have trusted ensembles near {along} = {guess:.6g}; sample there"
        )
    stretches = [stretch for lattice in used if (stretch := lattice.stretch_at(guess))]
    low, high = max(stretch.low for stretch in stretches), min(stretch.high for stretch in stretches)
    for _ in range(_ROUNDS):
        solution, dropped = _fitted([_Laws.of(lattice, ratios, guess) for lattice in used], omega)
        x = guess + solution.mean[0]
        guess = float(np.clip(x, low, high))

    used, problems = used[dropped:], Fit.misfit(solution.chance, "these sizes do not scale yet; add larger lattices")
    if len(used) < _TESTING_LATTICES:
        problems = [f"{len(used)} sizes fit any law, so nothing tests this one; add a larger lattice"]
    if x != guess:
        problems.append(f"not all sizes reach the fitted coupling; sample near {along} = {x:.6g}")
    if solution.mean[1] < 10 * math.sqrt(solution.covariance[1, 1]):
        problems.append("nu is known to less than a tenth, so its error is not Gaussian; add sizes or draws")
    if len(used[0].shape) < 3 and used[0].parts[0].theory.space.is_vector:
        problems.append("several components have no such critical point below three dimensions")
    if len(used[0].shape) > 3:
        problems.append("in four dimensions the corrections are logarithms, which this fit does not allow for")
    return CriticalPoint(
        about=[about, f"Finite-size scaling of {', '.join(shape_text(lattice.shape) for lattice in used)}"],
        estimates=_estimates(solution, x, [along, "nu", "gamma_over_nu", "binder", "xi_over_L"][: 3 + len(ratios)]),
        problems=problems,
        runs=[],
        chi2=solution.chi2,
        freedom=solution.freedom,
        chance=solution.chance,
        lattices=used,
    )


def _check(lattices: Sequence[Reweighted], omega: float | None) -> None:
    if len(lattices) < _LEAST_LATTICES:
        raise ValueError(f"a fit needs trusted ensembles of {_LEAST_LATTICES} sizes, and is better with five")
    if len({tuple(np.divide(lattice.shape, max(lattice.shape))) for lattice in lattices}) > 1:
        raise ValueError("the lattices of a fit must have the same proportions")
    if not all(part.attrs.symmetric for lattice in lattices for part in lattice.parts):
        raise ValueError(
            "the fit is for the transition that breaks the symmetry of the sign, so the action must be even"
        )
    if omega is not None and not omega > 0:
        raise ValueError(f"omega is {omega}; make it positive")


def _with_doubt(solution: _Solution, without_smallest: _Solution) -> _Solution:
    """If leaving out the smallest lattice moves a result by more than its larger error explains, add the rest."""
    explained = np.diag(without_smallest.covariance - solution.covariance)
    unexplained = np.maximum((without_smallest.mean - solution.mean) ** 2 - np.maximum(explained, 0), 0)
    return solution._replace(covariance=solution.covariance + np.diag(unexplained))


def _estimates(solution: _Solution, coupling: float, names: list[str]) -> dict[str, Estimate]:
    """The rows of the covariance's Cholesky factor, with both signs, serve as their fluctuations."""
    count, nu = len(names), 1 / solution.mean[1]
    means, factors = [coupling, nu, *solution.mean[2:count]], np.r_[1, -(nu**2), np.ones(count - 2)]
    root = factors[:, None] * np.linalg.cholesky(solution.covariance[:count, :count])
    source = f"fit_{uuid.uuid4().hex[:8]}"
    return {
        name: Estimate(
            float(mean), math.hypot(*row), fluctuations={source: Fluctuations(np.arange(2 * count), np.r_[row, -row])}
        )
        for name, mean, row in zip(names, means, root, strict=True)
    }
