"""The mass, from a correlated fit of the zero-momentum correlator.

Far from its source, one state carries the correlator of a lattice with T time slices:

    C(t) = A (exp(−m t) ± exp(−m (T − t))),      with − if time is antiperiodic.

In a broken phase, tunnelling between the two vacua adds a state that is far lighter than 1/T. It is nearly a constant.

Where "far" begins is not known. So every first slice is tried, and the fits are averaged with the weights of Akaike's
criterion (Jay and Neil, arXiv:2008.01069). Their spread counts in the error. A stronger preference for early slices
would give smaller errors, but ones that a weak second state makes too small.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import scipy

from lattice_flows.analysis.correlators import from_sums
from lattice_flows.analysis.covariance import Factors, weighted_sum
from lattice_flows.analysis.curves import Curve
from lattice_flows.analysis.estimate import Estimate
from lattice_flows.analysis.finding import Fit
from lattice_flows.analysis.source import Source
from lattice_flows.analysis.sums import blocks_of
from lattice_flows.storage import load_ensemble

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BLOCKS_FOR_A_SLICE = 4  # with fewer, the covariance matrix is too noisy to invert
_CLEAR = 4  # errors by which a mass and its amplitude must be positive, to be nearly Gaussian
_GRID = np.geomspace(1e-3, 8, 60)  # of masses, from the best of which a fit starts


class _Model(NamedTuple):
    """The terms of C(t), which the amplitudes multiply."""

    side: int
    sign: int
    light_terms: int  # 1 for a constant, and 2 for its curvature too

    def terms(self, mass: float, t: np.ndarray) -> np.ndarray:
        light = [(t / self.side - 0.5) ** (2 * k) for k in range(self.light_terms)]
        return np.stack([np.exp(-mass * t) + self.sign * np.exp(-mass * (self.side - t)), *light], -1)

    def values(self, parameters: np.ndarray, t: np.ndarray) -> np.ndarray:
        return self.terms(parameters[0], t) @ parameters[1:]


class _Trial(NamedTuple):
    model: _Model
    t: np.ndarray
    parameters: np.ndarray  # the mass, and then the amplitudes
    errors: np.ndarray
    response: np.ndarray  # of each parameter to each C(t)
    chi2: float
    chance: float

    @property
    def freedom(self) -> int:
        return len(self.t) - len(self.parameters)


@dataclass(frozen=True, repr=False, kw_only=True)
class MassFit(Fit):
    """`mass` and `amplitude`. `t` are the slices of the likeliest fit, and `fitted` its values there."""

    correlator: Curve
    t: np.ndarray
    fitted: np.ndarray
    constant: float  # what the tunnelling state adds in that fit

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the correlator, less any constant, with the likeliest fit."""
        from lattice_flows.analysis.style import axes, legend, style

        label = "$C(t) - B$" if self.constant else "$C(t)$"
        ax = axes(ax, title="Mass fit", xlabel="$t$", ylabel=label, yscale="log")
        mean, error = (values[: len(values) // 2 + 1] for values in self.correlator)
        ax.errorbar(np.arange(len(mean)), mean - self.constant, error, **style(0), label="measured")
        ax.plot(self.t, self.fitted - self.constant, color="C1", label=f"fit, $m$ = {self['mass']}")
        ax.locator_params(axis="x", integer=True)
        return legend(ax)


def fit_mass(
    ensemble: Source, *, t_min: int | None = None, t_max: int | None = None, part: str | None = None
) -> MassFit:
    """Fit C(t) with its covariance, and return the mass of the lightest state, or in a broken phase of the particle.

    By default, fits from all first slices `t_min` are averaged, and `t_max` is the lattice's middle, or as far as
    the covariance can be inverted. For a field of
    several components, `part` can be "longitudinal" or "transverse".
    """
    ensemble = load_ensemble(ensemble)
    found, space = from_sums(ensemble, blocks_of(ensemble)), ensemble.theory.space
    if part and part not in found.parts:
        raise ValueError(
            f"{ensemble.name} has no part {part!r} of its correlators; it has {list(found.parts) or 'none'}"
        )
    if part and ensemble.attrs.symmetric:
        raise ValueError("without a field h, each part follows the configuration's own M, and is no particle's; give h")
    found = found.parts[part] if part else found
    if found.reason:
        raise ValueError(f"there are no correlators: {found.reason}")
    side, sign = max(space.shape), -1 if space.time_axes[0] in space.twisted_axes else 1
    models = [_Model(side, sign, terms) for terms in ((1, 2) if found.tunnelling else (0,))]
    trials = _trials(found.zero_momentum, models, t_min, t_max)
    about = [ensemble.attrs.action, f"Correlated fit of the {part or 'zero-momentum'} correlator"]
    if found.tunnelling:
        about.append(
            "The phase is broken, so this is the particle's mass, and a constant stands for the tunnelling state."
        )
    elif ensemble.attrs.symmetric and not space.is_vector:
        about.append("This is the lightest state. Towards the broken phase, that becomes the one that tunnels.")
    if [axis for axis in space.twisted_axes if axis != space.time_axes[0]]:
        about.append("Space is antiperiodic, so this is the energy at the lowest momentum that it allows.")
    return _averaged(found.zero_momentum, trials, about, ensemble.attrs.problems, ensemble.name)


def _trials(c: Curve, models: list[_Model], t_min: int | None, t_max: int | None) -> list[_Trial]:
    factors = Factors.of(c)
    blocks, middle = len(next(iter(factors.of_sources.values()))), (models[0].side - (models[0].sign < 0)) // 2
    last = min(middle, (t_min or 0) + blocks // _BLOCKS_FOR_A_SLICE - 1) if t_max is None else t_max
    if not 0 <= (t_min or 0) <= last <= middle:
        raise ValueError(f"the fit's slices must rise from t_min to t_max, between 0 and {middle}")
    firsts = [
        first for first in (range(last) if t_min is None else [t_min]) if last - first < blocks / _BLOCKS_FOR_A_SLICE
    ]
    windows = [(model, np.arange(first, last + 1)) for model in models for first in firsts]
    trials = [
        _fitted(model, t, c.mean, factors.covariance, blocks) for model, t in windows if len(t) > 2 + model.light_terms
    ]
    if not trials:
        needed = 3 + models[0].light_terms
        raise ValueError(
            f"a fit needs {needed} slices up to t = {middle}, and {_BLOCKS_FOR_A_SLICE} independent blocks of draws "
            f"for each, of which there are {blocks}; change t_min and t_max, or use a longer lattice or more draws"
        )
    return trials


def _fitted(model: _Model, t: np.ndarray, mean: np.ndarray, covariance: np.ndarray, blocks: int) -> _Trial:
    """The amplitudes are linear, so only the mass is searched for."""
    whiten = np.linalg.inv(np.linalg.cholesky(covariance[np.ix_(t, t)]))

    def at_mass(mass: float) -> tuple[np.ndarray, np.ndarray]:
        terms, data = whiten @ model.terms(mass, t), whiten @ mean[t]
        sizes = np.linalg.norm(terms, axis=0) + np.finfo(float).tiny
        amplitudes = np.linalg.lstsq(terms / sizes, data)[0] / sizes
        return np.r_[mass, amplitudes], terms @ amplitudes - data

    start = min(_GRID, key=lambda mass: np.square(at_mass(mass)[1]).sum())
    best = scipy.optimize.least_squares(lambda x: at_mass(x[0])[1], [start], bounds=(_GRID[0] / 10, 2 * _GRID[-1]))
    parameters, step = at_mass(best.x[0])[0], 1e-6 * best.x[0] * np.eye(2 + model.light_terms)[0]
    slope = (model.values(parameters + step, t) - model.values(parameters - step, t)) / (2 * step[0])
    jacobian = whiten @ np.column_stack([slope, model.terms(parameters[0], t)])
    sizes = np.linalg.norm(jacobian, axis=0) + np.finfo(float).tiny
    inverse = np.linalg.pinv(jacobian / sizes) / sizes[:, None]
    # A covariance that is itself estimated makes χ² too large (Hotelling, 1931), and the errors too small.
    freedom = len(t) - len(parameters)
    shrinking = (blocks - freedom - 2) / (blocks - 1)
    chance = scipy.special.fdtrc(
        freedom, blocks - freedom, 2 * best.cost * (blocks - freedom) / (freedom * (blocks - 1))
    )
    errors = np.linalg.norm(inverse, axis=1) / shrinking
    return _Trial(model, t, parameters, errors, inverse @ whiten, 2 * best.cost * shrinking, float(chance))


def _averaged(c: Curve, trials: list[_Trial], about: list[str], problems: list[str], name: str) -> MassFit:
    """A fit that starts where the state has drowned in noise has no say, unless all do."""
    clear = [trial for trial in trials if (trial.parameters[:2] > _CLEAR * trial.errors[:2]).all()]
    if not clear:
        problems = [*problems, "no fit tells the mass and its amplitude from zero; make more draws"]
    trials = clear or trials
    weights = scipy.special.softmax([trial.freedom - trial.chi2 / 2 for trial in trials])
    best = trials[weights.argmax()]

    def average(k: int) -> Estimate:
        values, errors = (np.array([getattr(trial, part)[k] for trial in trials]) for part in ("parameters", "errors"))
        mean = float(weights @ values)
        response: list[tuple[Any, Curve]] = [
            (w * trial.response[k], c.at(trial.t)) for w, trial in zip(weights, trials, strict=True)
        ]
        return Estimate(
            mean, math.sqrt(weights @ (errors**2 + (values - mean) ** 2)), fluctuations=weighted_sum(response)
        )

    return MassFit(
        about=[*about, f"The likeliest of {len(trials)} fits is from t = {best.t[0]} to {best.t[-1]}."],
        estimates={"mass": average(0), "amplitude": average(1)},
        problems=problems + Fit.misfit(best.chance, "other states still count; use a longer lattice, or a later t_min"),
        runs=[name],
        chi2=best.chi2,
        freedom=best.freedom,
        chance=best.chance,
        correlator=c,
        t=best.t,
        fitted=best.model.values(best.parameters, best.t),
        constant=float(best.parameters[2]) if best.model.light_terms else 0.0,
    )
