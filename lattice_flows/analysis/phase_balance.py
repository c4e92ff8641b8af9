"""The free energies of the ordered and the disordered phase, from a flow's weighted proposals or from its chains.

A proposal belongs to the ordered phase if its |M| lies above a cut between the two peaks. Each phase's Z is then the
mean of its weights, also at nearby couplings. The phases coexist where

    Δ = log(Z_ordered/(n Z_disordered)) = 0,

and n counts the ordered phases. With that factor, a finite lattice shifts the point by only exponentially little
(Borgs and Kotecký, 1990).
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy

from lattice_flows.analysis.action_change import ActionChange
from lattice_flows.analysis.estimate import Estimate
from lattice_flows.analysis.observables import chain_table, read_slabs
from lattice_flows.analysis.table import WEIGHT
from lattice_flows.analysis.weights import LOG_Q_ROUNDING, ImportanceWeights
from lattice_flows.storage import Ensemble
from lattice_flows.storage.layout import LOG_WEIGHT, OBSERVABLES, PROPOSALS
from lattice_flows.theory.observables import Columns

_VALLEY = 0.3  # of the cut, on either side of it


class Balance(NamedTuple):
    """The weights of each phase, and of the fields between them."""

    ordered: ImportanceWeights
    disordered: ImportanceWeights
    between: ImportanceWeights
    log_degeneracy: float

    @classmethod
    def of(cls, ensemble: Ensemble, cut: float, **couplings: float) -> Balance:
        change = ActionChange(ensemble, couplings)

        def within(low: float, high: float) -> Iterator[np.ndarray]:
            for slab in read_slabs(ensemble, PROPOSALS, LOG_WEIGHT):
                size = ensemble.definitions.drawwise(slab)["abs_magnetization"]
                yield np.where((low <= size) & (size < high), slab[LOG_WEIGHT] + change.log_weight(slab), np.nan)

        ranges = (cut, math.inf), (0, cut), ((1 - _VALLEY) * cut, (1 + _VALLEY) * cut)
        ordered, disordered, between = (ImportanceWeights.of(within(*span)) for span in ranges)
        return cls(ordered, disordered, between, _log_degeneracy(ensemble))

    @property
    def delta(self) -> float:
        """Δ, which is infinite if one phase was never proposed."""
        return _log_sum(self.ordered) - _log_sum(self.disordered) - self.log_degeneracy

    @property
    def share_between(self) -> float:
        """The probability of lying between the peaks, over that of the lesser phase."""
        return math.exp(min(_log_sum(self.between) - min(_log_sum(self.ordered), _log_sum(self.disordered)), 0))


def delta_of_chains(ensemble: Ensemble, cut: float, **couplings: float) -> Estimate:
    """Return Δ at couplings so near that the chains visit both phases. Unlike the proposals, they miss nothing."""
    change = ActionChange(ensemble, couplings)
    typical = float(np.nanmean(change.log_weight(next(read_slabs(ensemble, OBSERVABLES)))))

    def columns(o: Columns) -> Columns:
        return {"is ordered": o["abs_magnetization"] >= cut, WEIGHT: np.exp(change.log_weight(o) - typical)}

    found = chain_table(ensemble, columns).estimate(lambda o: scipy.special.logit(o["is ordered"]))
    error = math.hypot(found.error, LOG_Q_ROUNDING * ensemble.volume)
    return replace(found, mean=found.mean - _log_degeneracy(ensemble), error=error)


def _log_degeneracy(ensemble: Ensemble) -> float:
    return math.log(2 if ensemble.definitions.symmetry.even and not ensemble.theory.space.is_vector else 1)


def _log_sum(weights: ImportanceWeights) -> float:
    return weights.log_mean + math.log(weights.count) if weights.ess > 0 else -math.inf
