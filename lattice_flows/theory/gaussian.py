"""The free field nearest to a theory: the starting point of flows and of HMC chains."""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from lattice_flows.theory.base import Action, Theory
from lattice_flows.theory.lattice import Shape, momentum_squared

FIELD_SIZES = (1e-4, 1e4)
"""The least and the greatest size of a field that we look for."""
MAX_WELLS = 8
"""The lowest ones, which get a Gaussian each. The usual number of chains can start a few times from each."""
_FIT_SITES = 2**13  # in all the trial fields of a fit, which then finds ⟨S⟩/V to about a percent


@dataclass(frozen=True)
class FreeField:
    """φ = ±mean + a Gaussian field whose mode p has variance 1/(stiffness (p̂² + mass2)).

    The sign is + with odds exp(log_odds).
    """

    shape: Shape
    stiffness: float = 1.0
    mass2: float = 1.0
    mean: float = 0.0
    log_odds: float = 0.0

    @property
    def spectrum(self) -> np.ndarray:
        """The variance of each Fourier mode."""
        return 1 / (self.stiffness * (momentum_squared(self.shape) + self.mass2))

    @property
    def covariance(self) -> np.ndarray:
        """⟨φ(0) φ(x)⟩ at every site x."""
        return np.fft.ifftn(self.spectrum).real + self.mean**2

    @property
    def rms(self) -> float:
        """√⟨φ²⟩."""
        return float(np.sqrt(self.spectrum.mean() + self.mean**2))

    def from_noise(self, noise: np.ndarray) -> np.ndarray:
        """Turn white noise (batch, *lattice) into fields of the + peak."""
        axes = tuple(range(1, noise.ndim))
        return self.mean + np.fft.ifftn(np.fft.fftn(noise, axes=axes) * np.sqrt(self.spectrum), axes=axes).real


def fit_free_field(theory: Theory, well: float | None = None) -> FreeField:
    """Minimize the variational free energy ⟨S⟩ − entropy over one Gaussian peak: the best, or that near a `well`."""
    from scipy.optimize import minimize  # here, because it is slow to import and a stored model needs no fit

    action, noise = theory.host_action(), _trial_noise(theory)

    def trial(log_stiffness: float, log_mass2: float, mean: float) -> FreeField:
        return FreeField(theory.shape, float(np.exp(log_stiffness)), float(np.exp(log_mass2)), float(mean))

    def free_energy(parameters: np.ndarray) -> float:
        field = trial(*parameters)
        entropy = np.log(field.spectrum).sum() / 2
        return (_mean_action(action, field.from_noise(noise)) - entropy) / theory.volume

    with np.errstate(all="ignore"):
        guesses = _first_guesses(action, noise, well)
        # Training does the rest, so a percent is near enough.
        options = {"initial_simplex": guesses, "xatol": 1e-2, "fatol": 1e-6, "maxfev": 300}
        best = trial(*minimize(free_energy, guesses[0], method="Nelder-Mead", options=options).x)
    phi = best.from_noise(noise)
    return replace(best, log_odds=_mean_action(action, -phi) - _mean_action(action, phi))


def _trial_noise(theory: Theory) -> np.ndarray:
    """White noise with unit power in every mode and both signs, on which the quadratic part of ⟨S⟩ has no error."""
    noise = np.random.default_rng(0).normal(size=(math.ceil(_FIT_SITES / theory.volume), *theory.shape))
    axes = tuple(range(1, noise.ndim))
    modes = np.fft.fftn(noise, axes=axes, norm="ortho")
    noise = np.fft.ifftn(modes / np.sqrt((abs(modes) ** 2).mean(0)), axes=axes, norm="ortho").real
    return np.concatenate([noise, -noise])


def _first_guesses(action: Action, noise: np.ndarray, well: float | None) -> np.ndarray:
    """Return four values of (log stiffness, log mass2, mean), near the best uniform field and the best white noise."""
    sizes, shape = np.geomspace(*FIELD_SIZES, 49), noise.shape[1:]  # six in each decade
    position = well
    if position is None:
        position = min([0.0, *sizes, *-sizes], key=lambda size: _mean_action(action, np.full((1, *shape), size)))
    # A search for one well must start narrow and with small steps, or it would leap into another. So must one
    # whose action cannot take fields around zero.
    centre = position if well is not None or not np.isfinite(action(sizes[0] * noise)).all() else 0
    free_energies = (_mean_action(action, centre + size * noise) - math.prod(shape) * np.log(size) for size in sizes)
    rising = (wider > here for here, wider in itertools.pairwise(free_energies))
    width = next(itertools.compress(sizes, rising), sizes[-1])
    reach = width if well is not None else max(abs(position), width)
    # With mass2 = 1, a site has about this width if the stiffness is 1/(width² (1 + 2d)).
    start = np.array([-np.log(width**2 * (1 + 2 * len(shape))), 0.0, position])
    # The search begins with steps that change each parameter by a good part of itself.
    return start + np.vstack([np.zeros(3), np.diag([0.5, 1.0, 0.3 * reach])])


def _mean_action(action: Action, phi: np.ndarray) -> float:
    return float(np.nan_to_num(np.mean(action(phi)), nan=np.inf))
