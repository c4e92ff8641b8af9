"""The free energies of the ordered and the disordered phase, from a flow's weighted proposals.

A proposal belongs to the ordered phase if its |M| lies above a cut between the two peaks. Each phase's Z is then the
mean of its weights, also at nearby couplings. The phases coexist where

    Δ = log(Z_ordered/(n Z_disordered)) = 0,

and n counts the ordered phases. With that factor, a finite lattice shifts the point by only exponentially little
(Borgs and Kotecký, 1990).
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lattice_flows.analysis.action_change import ActionChange
from lattice_flows.analysis.estimate import Estimate
from lattice_flows.analysis.observables import read_slabs
from lattice_flows.analysis.weights import LOG_Q_ROUNDING, ImportanceWeights
from lattice_flows.storage import Ensemble
from lattice_flows.storage.layout import LOG_WEIGHT, PROPOSALS

_VALLEY = 0.3  # of the cut, on either side of it


class Balance(NamedTuple):
    """The weights of each phase, and of the fields between them."""

    ordered: ImportanceWeights
    disordered: ImportanceWeights
    between: ImportanceWeights
    log_degeneracy: float
    rounding: float

    @classmethod
    def of(cls, ensemble: Ensemble, cut: float, **couplings: float) -> Balance:
        change = ActionChange(ensemble, couplings)

        def within(low: float, high: float) -> Iterator[np.ndarray]:
            for slab in read_slabs(ensemble, PROPOSALS, LOG_WEIGHT):
                size = ensemble.definitions.drawwise(slab)["abs_magnetization"]
                yield np.where((low <= size) & (size < high), slab[LOG_WEIGHT] + change.log_weight(slab), np.nan)

        ranges = (cut, math.inf), (0, cut), ((1 - _VALLEY) * cut, (1 + _VALLEY) * cut)
        ordered, disordered, between = (ImportanceWeights.of(within(*span)) for span in ranges)
        has_two_signs = ensemble.definitions.symmetry.even and not ensemble.theory.space.is_vector
        return cls(ordered, disordered, between, math.log(1 + has_two_signs), LOG_Q_ROUNDING * ensemble.volume)

    @property
    def delta(self) -> Estimate:
        """Δ, which is infinite if one phase was never proposed."""
        phases = self.ordered, self.disordered
        error = math.sqrt(sum(1 / (one.count * one.ess) if one.ess > 0 else math.inf for one in phases))
        difference = _log_sum(self.ordered) - _log_sum(self.disordered) - self.log_degeneracy
        return Estimate(difference, math.hypot(error, self.rounding))

    @property
    def share_between(self) -> float:
        """The probability of lying between the peaks, over that of the lesser phase."""
        return math.exp(min(_log_sum(self.between) - min(_log_sum(self.ordered), _log_sum(self.disordered)), 0))


def _log_sum(weights: ImportanceWeights) -> float:
    return weights.log_mean + math.log(weights.count) if weights.ess > 0 else -math.inf
