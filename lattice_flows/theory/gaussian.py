"""The free field nearest to a theory: the starting point of flows and of HMC chains."""

import itertools
from dataclasses import dataclass

import numpy as np

from lattice_flows.theory.base import Theory
from lattice_flows.theory.lattice import Shape, momentum_squared

_FIT_SITES = 2**13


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

    def colour(self, noise: np.ndarray) -> np.ndarray:
        """Turn white noise (batch, *lattice) into fields of the + peak."""
        axes = tuple(range(1, noise.ndim))
        return self.mean + np.fft.ifftn(np.fft.fftn(noise, axes=axes) * np.sqrt(self.spectrum), axes=axes).real


def fit_free_field(theory: Theory, well: float | None = None) -> FreeField:
    """Minimize the variational free energy ⟨S⟩ − entropy over one Gaussian peak: the best, or that near a `well`."""
    from scipy.optimize import minimize  # here, because it is slow to import and a stored model needs no fit

    action = theory.host_action()
    noise = np.random.default_rng(0).normal(size=(-(-_FIT_SITES // theory.volume), *theory.shape))
    axes = tuple(range(1, noise.ndim))
    modes = np.fft.fftn(noise, axes=axes, norm="ortho")
    # With unit power in every mode and both signs present, the quadratic part of ⟨S⟩ has no sampling error.
    noise = np.fft.ifftn(modes / np.sqrt((abs(modes) ** 2).mean(0)), axes=axes, norm="ortho").real
    noise = np.concatenate([noise, -noise])

    def trial(log_stiffness: float, log_mass2: float, mean: float) -> FreeField:
        return FreeField(theory.shape, float(np.exp(log_stiffness)), float(np.exp(log_mass2)), float(mean))

    def mean_action(phi: np.ndarray) -> float:
        return float(np.nan_to_num(np.mean(action(phi)), nan=np.inf))

    def free_energy(parameters: np.ndarray) -> float:
        field = trial(*parameters)
        return (mean_action(field.colour(noise)) - np.log(field.spectrum).sum() / 2) / theory.volume

    with np.errstate(all="ignore"):
        sizes = np.geomspace(1e-4, 1e4, 49)
        level = well
        if level is None:
            level = min([0.0, *sizes, *-sizes], key=lambda size: mean_action(np.full((1, *theory.shape), size)))
        # A search for one well must start narrow and with small steps, or it would leap into another. So must one
        # whose action cannot take fields around zero.
        centre = level if well is not None or not np.isfinite(action(sizes[0] * noise)).all() else 0
        narrow = itertools.pairwise(mean_action(centre + size * noise) - theory.volume * np.log(size) for size in sizes)
        width = next((size for size, (here, wider) in zip(sizes, narrow, strict=False) if wider > here), sizes[-1])
        start = np.array([-np.log(width**2 * (1 + 2 * len(theory.shape))), 0.0, level])
        reach = width if well is not None else max(abs(level), width)
        simplex = start + np.vstack([np.zeros(3), np.diag([0.5, 1.0, 0.3 * reach])])
        options = {"initial_simplex": simplex, "xatol": 1e-2, "fatol": 1e-6, "maxfev": 300}
        best = trial(*minimize(free_energy, start, method="Nelder-Mead", options=options).x)
    phi = best.colour(noise)
    return FreeField(theory.shape, best.stiffness, best.mass2, best.mean, mean_action(-phi) - mean_action(phi))
