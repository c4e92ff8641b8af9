"""Umbrella windows: actions S + W(M) that hold the magnetization near one value, and where to put them."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lattice_flows.device.arrays import batch_last, site_sum
from lattice_flows.theory.base import Action
from lattice_flows.theory.gaussian import FreeField, fit_free_field
from lattice_flows.theory.phases import phase_positions
from lattice_flows.theory.phi4 import Phi4

_ALWAYS = 30.0  # log-odds at which a flow's sign is always +


class Umbrella(NamedTuple):
    """W(M) = (M − centre)²/(2 width²)."""

    centre: float
    width: float

    def bias(self, m: Any) -> Any:
        return ((m - self.centre) / self.width) ** 2 / 2

    def force(self, mean: float) -> float:
        """Return U′ at the window's mean M, where it balances W′."""
        return (self.centre - mean) / self.width**2


def mean_of_sites(phi: Any) -> Any:
    return site_sum(batch_last(phi)) / math.prod(phi.shape[1:])


def with_umbrella(action: Action, umbrella: Umbrella, phi: Any) -> Any:
    return action(phi) + umbrella.bias(mean_of_sites(phi))


class Terrain(NamedTuple):
    """What the nearest free fields say of P(M). The numbers in these rules were found by trial."""

    peaks: list[float]  # rising
    least_width: float
    greatest_width: float
    free: FreeField  # of the outermost peak

    @classmethod
    def of(cls, theory: Phi4) -> Terrain:
        positions = phase_positions(theory.terms)
        fits = [fit_free_field(theory, x) for x in positions] if len(positions) > 1 else [fit_free_field(theory)]
        free = max(fits, key=lambda fit: abs(fit.mean))
        # A flow cannot hold M more tightly than its last sites let it vary.
        least = max(math.sqrt(free.spectrum.flat[0] / theory.volume), 0.6 * free.rms / math.sqrt(theory.volume))
        sizes = {abs(fit.mean) if abs(fit.mean) > 2 * least else 0.0 for fit in fits}
        return cls(sorted(sizes | {-size for size in sizes}), least, max(free.rms / 20, least), free)

    def width(self, m: float) -> float:
        """Near a peak a window must be narrow, or its fields would fall into that."""
        return float(np.clip(min(abs(m - peak) for peak in self.peaks) / 9, self.least_width, self.greatest_width))

    def first(self) -> tuple[Umbrella, FreeField]:
        """Return a window in the valley, and the free field that its flow starts as.

        From there a flow follows the slab as it shrinks to a droplet and evaporates. Coming from a peak, it would
        never form the droplet.
        """
        centre, longest = float(np.mean(self.peaks[-2:])), 2 * math.pi / max(self.free.shape)
        mass2 = self.free.mass2 if len(self.peaks) == 1 else min(longest**2, self.free.mass2)
        return Umbrella(centre, self.width(centre)), replace(self.free, mean=centre, mass2=mass2, log_odds=_ALWAYS)

    def following(self, last: Umbrella, mean: float, spread: float, direction: int) -> Umbrella:
        """Return the next window, given the mean and the standard deviation of M in the last."""
        step = direction * 1.6 * min(spread, last.width)
        width, curvature = self.width(mean + step), max(spread**-2 - last.width**-2, 0)
        return Umbrella(mean + step + (last.force(mean) + curvature * step) * width**2, width)
