"""The wells of a theory, and what it takes to cross between them."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from lattice_flows.theory.base import Theory
from lattice_flows.theory.gaussian import FIELD_SIZES, MAX_WELLS, FreeField, fit_free_field
from lattice_flows.theory.lattice import Shape
from lattice_flows.theory.local import LocalAction, exact_local_action, fit_local_action
from lattice_flows.theory.terms import Terms

_OUT_OF_REACH = 30  # a site whose potential lies this far above the lowest is never seen
_SAME_RING = 0.2  # of the field's size; an external field shifts the two sides of a ring by less


class Wells(NamedTuple):
    """The Gaussian nearest to each of several wells: its mean, and the log of each real Fourier mode's width."""

    means: Float[Any, " well"]
    log_widths: Float[Any, "well *momentum"]
    log_volumes: Float[Any, " well"]  # Σ log width, over all modes

    @classmethod
    def of(cls, fits: list[FreeField]) -> Wells:
        log_widths = np.log([fit.spectrum for fit in fits]) / 2
        halves = log_widths[..., : log_widths.shape[-1] // 2 + 1]
        return cls(np.array([fit.mean for fit in fits]), halves, log_widths.reshape(len(fits), -1).sum(1))

    def _level(self, phi: Float[Any, "batch *field"]) -> tuple[Any, Any]:
        """Return M and 1, or with several components |M| and M's direction. Both broadcast against the fields."""
        m = phi.mean(tuple(range(1, self.log_widths.ndim)), keepdims=True)
        if phi.ndim == self.log_widths.ndim:
            return m, 1
        size = (m * m).sum(-1, keepdims=True) ** 0.5
        return size, m / size

    def nearest(self, phi: Float[Any, "batch *field"]) -> Int[Any, " batch"]:
        return abs(self._level(phi)[0].reshape(-1, 1) - self.means).argmin(1)

    def carry(self, phi: Float[Any, "batch *field"], steps: Int[Any, " batch"]) -> tuple[Any, Any]:
        """Move each field `steps` wells on from its nearest, cyclically, and stretch its fluctuations to fit there.

        Return the fields and the map's log-determinant, which is −inf where the opposite step would not lead back.
        """
        xp, axes, source = phi.__array_namespace__(), tuple(range(1, self.log_widths.ndim)), self.nearest(phi)
        goal, (level, direction) = (source + steps) % len(self.means), self._level(phi)
        old_mean, new_mean = (self.means[well].reshape(level.shape) for well in (source, goal))
        log_stretch = self.log_widths[goal] - self.log_widths[source]
        log_stretch = log_stretch.reshape(log_stretch.shape + (1,) * (phi.ndim - log_stretch.ndim))
        modes = xp.fft.rfftn(phi - old_mean * direction, axes=axes) * xp.exp(log_stretch)
        moved = new_mean * direction + xp.fft.irfftn(modes, phi.shape[1 : 1 + len(axes)], axes)
        log_det, leads_back = self.log_volumes[goal] - self.log_volumes[source], self.nearest(moved) == goal
        if phi.ndim > self.log_widths.ndim:  # M keeps its direction, so across that it is stretched as its length is
            of_zero_mode = log_stretch.reshape(len(phi), -1)[:, 0]
            growth = (new_mean.ravel() + xp.exp(of_zero_mode) * (level - old_mean).ravel()) / level.ravel()
            log_det += (phi.shape[-1] - 1) * (log_det - of_zero_mode + xp.log(abs(growth)))
            leads_back &= growth > 0
        return moved, xp.where(leads_back, log_det, -np.inf)


class Barriers(NamedTuple):
    """What the moves across barriers need, as a pytree."""

    local: LocalAction
    centres: Float[Any, " centre"]  # of reflections that exchange two wells
    wells: Wells | None  # None where there is one well, or φ → −φ leads from one to the other
    faithful: Any  # whether `local` matches the action, so that all sites can move at once


class Landscape(NamedTuple):
    """A theory's barriers, the Gaussian nearest to each well, and the best of those."""

    barriers: Barriers
    fits: list[FreeField]
    free: FreeField

    def starts(self, chains: int) -> Int[np.ndarray, " chain"]:
        """Return how each chain starts: in one of the wells, or with the last two numbers, disordered or ordered."""
        return np.arange(chains) % (len(self.fits) + 2)

    def starting_fields(self, rng: np.random.Generator, chains: int) -> Float[np.ndarray, "chain *field"]:
        disordered = len(self.fits)

        def field(start: int) -> np.ndarray:
            noise = rng.normal(size=(1, *self.free.space.field_shape))
            if start < disordered:
                return self.fits[start].from_noise(noise)
            if start == disordered:  # every site in a well of its own choice
                return np.choose(
                    rng.integers(len(self.fits), size=noise.shape), [f.from_noise(noise) for f in self.fits]
                )
            return np.copysign(self.free.from_noise(noise), self.free.mean)

        return np.concatenate([field(start) for start in self.starts(chains)])


def explore(theory: Theory, free: FreeField | None = None) -> Landscape:
    """Find a theory's wells. `free` spares the fit of its nearest free field, if that is known."""
    free = free or fit_free_field(theory)
    mirrored = [free, replace(free, mean=-free.mean)]
    terms, is_vector, line = theory.terms, theory.space.is_vector, theory.first_component()
    if terms is not None and _is_quartic(terms):
        local = exact_local_action(terms, theory.space)
        barriers = Barriers(local.embedded() if is_vector else local, np.zeros(1), None, np.array(True))
        return Landscape(barriers, mirrored, free)

    action, even = line.host_action(), theory.symmetry.even
    positions, span = _minima(action, theory.shape)
    local = fit_local_action(line, positions[0], span) if terms is None else exact_local_action(terms, theory.space)
    midpoints = [(a + b) / 2 for a, b in itertools.combinations(positions, 2) if not is_vector]
    centres = np.unique(np.round(np.array([0.0, *midpoints]) / free.rms, 2)) * free.rms  # near ones count once
    if is_vector:  # a well is then a ring, which the line of the first component cuts twice
        positions = _distinct(np.abs(positions), free.rms)
    if len(positions) == 1 or (len(positions) == 2 and even and not is_vector):
        fits, wells = mirrored if even else [free], None
    else:
        fits = [fit_free_field(theory, position) for position in positions]
        fits = [replace(fit, mean=abs(fit.mean)) for fit in fits] if is_vector else fits
        wells = Wells.of(fits)
    barriers = Barriers(local.embedded() if is_vector else local, centres, wells, np.array(False))
    phi = Landscape(barriers, fits, free).starting_fields(np.random.default_rng(0), len(fits) + 2)
    phi = phi[..., 0] if is_vector else phi
    with np.errstate(all="ignore"):
        faithful = np.ptp(action(phi) - local.action(phi)) < 1  # so the true action rejects few moves
    return Landscape(barriers._replace(faithful=np.array(faithful)), fits, free)


def _distinct(radii: np.ndarray, size: float) -> list[float]:
    return [float(r) for k, r in enumerate(radii) if (abs(radii[:k] - r) > _SAME_RING * size).all()]


def _is_quartic(terms: Terms) -> bool:
    """Whether the wells are at most two, and nearly mirror images of each other, so that none need be sought."""
    return set(terms.potential) <= {1, 2, 4}


def _minima(action: Callable[[np.ndarray], np.ndarray], shape: Shape) -> tuple[list[float], tuple[float, float]]:
    """Return the minima of the action among uniform fields, lowest first, and the span of values that a site takes."""

    def potential(positions: np.ndarray) -> np.ndarray:
        values = np.concatenate([action(np.full((1, *shape), position)) for position in positions]) / np.prod(shape)
        return np.where(np.isfinite(values), values, np.inf)

    sizes = np.geomspace(*FIELD_SIZES, 400)  # in steps of 5%
    coarse = np.concatenate([-sizes[::-1], sizes])
    values = potential(coarse)
    if not np.isfinite(values).any():
        raise ValueError("the action is not finite for any uniform field")
    lower_than_both = np.r_[False, (values[1:-1] < values[:-2]) & (values[1:-1] < values[2:]), False]
    # A narrow well may lie between two points of the grid, and be far deeper than they show.
    within = np.flatnonzero((values < values.min() + _OUT_OF_REACH) | lower_than_both)
    low, high = coarse.take([within[0] - 1, within[-1] + 1], mode="clip")
    fine = np.linspace(low, high, 1001)
    values = np.r_[np.inf, potential(fine), np.inf]
    minima = np.flatnonzero((values[1:-1] < values[:-2]) & (values[1:-1] <= values[2:]))
    lowest = minima[np.argsort(values[minima + 1], kind="stable")][:MAX_WELLS]
    finite = fine[np.isfinite(values[1:-1])]
    return fine[lowest].tolist(), (float(finite[0]), float(finite[-1]))
