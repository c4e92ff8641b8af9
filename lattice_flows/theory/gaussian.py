"""The free field nearest to a theory: the starting point of flows and of HMC chains."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from lattice_flows.theory.base import Action, Theory
from lattice_flows.theory.lattice import Shape, site_index, unit_offsets
from lattice_flows.theory.space import ANTIPERIODIC, PERIODIC, Space
from lattice_flows.theory.terms import Terms

FIELD_SIZES = (1e-4, 1e4)
"""The least and the greatest size of a field that we look for."""
MAX_WELLS = 8
"""The lowest ones, which get a Gaussian each. The usual number of chains can start a few times from each."""
_FIT_SITES = 2**13  # in all the trial fields of a fit, which then finds ⟨S⟩/V to about a percent


@dataclass(frozen=True)
class FreeField:
    """φ = ±mean + a Gaussian field whose mode p has variance 1/(stiffness (K(p) + mass2)).

    K is what the `links` cost above their least, which for the usual ones is p̂². The sign is + with odds
    exp(log_odds). With several components, the mean lies along the first. It knows no walls.
    """

    shape: Shape
    stiffness: float = 1.0
    mass2: float = 1.0
    mean: float = 0.0
    log_odds: float = 0.0
    components: int = 1
    twisted_axes: Sequence[int] = ()
    links: Sequence[Any] = ()  # (offset, weight)

    @property
    def space(self) -> Space:
        kinds = (ANTIPERIODIC if axis in self.twisted_axes else PERIODIC for axis in range(len(self.shape)))
        return Space(self.shape, self.components, tuple(kinds))

    @cached_property
    def spectrum(self) -> np.ndarray:
        """The variance of each Fourier mode of one component."""
        links = {tuple(offset): weight for offset, weight in self.links} or dict.fromkeys(unit_offsets(self.shape), 1.0)
        cost = Terms(links).link_cost(self.space)
        return 1 / (self.stiffness * (cost - cost.min() + self.mass2))

    def covariance(self, offsets: np.ndarray) -> np.ndarray:
        """Return ⟨φ(0) φ(x)⟩ for one component, on average, at offsets given as (..., axis)."""
        found = self._fluctuations.ravel()[site_index(offsets, self.shape)]
        return found * self.space.factor(np.moveaxis(offsets, -1, 0)) + self.mean**2 / self.components

    @cached_property
    def _fluctuations(self) -> np.ndarray:
        return (np.fft.ifftn(self.spectrum) * np.exp(1j * self.space.twist())).real

    @property
    def rms(self) -> float:
        """√⟨φ·φ⟩."""
        return float(np.sqrt(self.components * self.spectrum.mean() + self.mean**2))

    def from_noise(self, noise: np.ndarray) -> np.ndarray:
        """Turn white noise (batch, *field) into fields of the + peak."""
        axes, phases = range(-len(self.shape), 0), np.exp(1j * self.space.twist()) if self.twisted_axes else 1
        each = np.moveaxis(noise, -1, 1) if self.components > 1 else noise[:, None]
        each = (np.fft.ifftn(np.fft.fftn(each / phases, axes=axes) * np.sqrt(self.spectrum), axes=axes) * phases).real
        each[:, 0] += self.mean
        return np.moveaxis(each, 1, -1).reshape(noise.shape)


def uniform_field(space: Space, position: float) -> np.ndarray:
    """Return a batch of one field, which has this value in the first component on every site."""
    return np.broadcast_to(position * (np.arange(space.components) == 0), (1, *space.field_shape))


def fit_free_field(theory: Theory, well: float | None = None) -> FreeField:
    """Minimize the variational free energy ⟨S⟩ − entropy over one Gaussian peak: the best, or that near a `well`.

    The best one of an antiperiodic theory is antiperiodic too, and has no mean.
    """
    from scipy.optimize import minimize  # here, because it is slow to import and a stored model needs no fit

    action, noise, space = theory.host_action(), _trial_noise(theory), theory.space
    twisted_axes = tuple(space.twisted_axes if well is None else ())
    like = FreeField(theory.shape, components=space.components, twisted_axes=twisted_axes, links=_own_links(theory))

    def trial(log_stiffness: float, log_mass2: float, mean: float) -> FreeField:
        stiffness, mass2 = float(np.exp(log_stiffness)), float(np.exp(log_mass2))
        return replace(like, stiffness=stiffness, mass2=mass2, mean=0.0 if twisted_axes else float(mean))

    def free_energy(parameters: np.ndarray) -> float:
        return _free_energy(action, trial(*parameters), noise)

    with np.errstate(all="ignore"):
        guesses = _first_guesses(action, space, noise, well)
        # Training does the rest, so a percent is near enough.
        options = {"initial_simplex": guesses, "xatol": 1e-2, "fatol": 1e-6, "maxfev": 300}
        best = trial(*minimize(free_energy, guesses[0], method="Nelder-Mead", options=options).x)
    phi = best.from_noise(noise)
    return replace(best, log_odds=_mean_action(action, -phi) - _mean_action(action, phi))


def variational_free_energy(theory: Theory, field: FreeField) -> float:
    """Return ⟨S⟩ − entropy for each site, up to a constant."""
    return _free_energy(theory.host_action(), field, _trial_noise(theory))


def _free_energy(action: Action, field: FreeField, noise: np.ndarray) -> float:
    entropy = field.components * np.log(field.spectrum).sum() / 2
    return (_mean_action(action, field.from_noise(noise)) - entropy) / field.spectrum.size


def _own_links(theory: Theory) -> tuple[Any, ...]:
    """Return the links in units of the strongest, or none if they are the usual ones."""
    links = theory.terms.links if theory.terms else {}
    strongest = max(map(abs, links.values()), default=0)
    relative = {offset: weight / strongest for offset, weight in links.items()} if strongest else {}
    return () if relative == dict.fromkeys(unit_offsets(theory.shape), 1.0) else tuple(relative.items())


def _trial_noise(theory: Theory) -> np.ndarray:
    """White noise with unit power in every mode and both signs, on which the quadratic part of ⟨S⟩ has no error."""
    noise = np.random.default_rng(0).normal(size=(math.ceil(_FIT_SITES / theory.volume), *theory.field_shape))
    axes = tuple(range(1, 1 + len(theory.shape)))
    modes = np.fft.fftn(noise, axes=axes, norm="ortho")
    noise = np.fft.ifftn(modes / np.sqrt((abs(modes) ** 2).mean(0)), axes=axes, norm="ortho").real
    return np.concatenate([noise, -noise])


def _first_guesses(action: Action, space: Space, noise: np.ndarray, well: float | None) -> np.ndarray:
    """Return four values of (log stiffness, log mass2, mean), near the best uniform field and the best white noise."""
    sizes, shape = np.geomspace(*FIELD_SIZES, 49), space.shape  # six in each decade
    position = well
    if position is None:
        position = min([0.0, *sizes, *-sizes], key=lambda size: _mean_action(action, uniform_field(space, size)))
    # A search for one well must start narrow and with small steps, or it would leap into another. So must one
    # whose action cannot take fields around zero.
    centre = uniform_field(space, position * (well is not None or not np.isfinite(action(sizes[0] * noise)).all()))
    free_energies = (_mean_action(action, centre + size * noise) - noise[0].size * np.log(size) for size in sizes)
    rising = (wider > here for here, wider in itertools.pairwise(free_energies))
    width = next(itertools.compress(sizes, rising), sizes[-1])
    reach = width if well is not None else max(abs(position), width)
    # With mass2 = 1, a site has about this width if the stiffness is 1/(width² (1 + 2d)).
    start = np.array([-np.log(width**2 * (1 + 2 * len(shape))), 0.0, position])
    # The search begins with steps that change each parameter by a good part of itself.
    return start + np.vstack([np.zeros(3), np.diag([0.5, 1.0, 0.3 * reach])])


def _mean_action(action: Action, phi: np.ndarray) -> float:
    return float(np.nan_to_num(np.mean(action(phi)), nan=np.inf))
