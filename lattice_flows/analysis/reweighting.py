"""Observables at nearby couplings, from one ensemble (Ferrenberg and Swendsen, 1988).

A draw gets the weight exp(S_old − S_new), which `action_change` finds from what was measured on it.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from lattice_flows.analysis.action_change import ActionChange
from lattice_flows.analysis.covariance import weighted_sum
from lattice_flows.analysis.estimate import Estimate
from lattice_flows.analysis.observables import chain_table, read_slabs, standard_results
from lattice_flows.analysis.source import Source, opened
from lattice_flows.analysis.summary import analyze
from lattice_flows.analysis.table import WEIGHT
from lattice_flows.analysis.weights import ImportanceWeights
from lattice_flows.records import whole_name
from lattice_flows.storage.layout import OBSERVABLES
from lattice_flows.theory.observables import Columns

# Beyond these limits the weighted means are far from Gaussian, and their errors too small.
_MIN_OVERLAP, _MIN_REWEIGHTED = 0.1, 500
_MIN_CARRYING = 50  # effective samples behind the variance of the weights, and so behind every error
# A run that missed the few largest weights overrates that number, but the shape of the tail still shows. An error needs
# their variance, which ends at the index ½; and weights below ten times the mean do no harm.
_MAX_TAIL_INDEX, _HARMLESS = 0.4, 10


def reweight(ensemble: Source, **couplings: Any) -> dict[str, Estimate]:
    """Return the observables at other values of the ensemble's couplings or `h`: `reweight(ensemble, lam=4.82)`.

    Site values may be multiplied by a number and shifted by another, and `kinetic` may have other weights.

    Raises a ValueError where the two distributions overlap too little for reliable errors.
    """
    ensemble = opened(ensemble)
    change, before = ActionChange(ensemble, couplings), analyze(ensemble)

    def log_weights() -> Iterator[np.ndarray]:
        return map(change.log_weight, read_slabs(ensemble, OBSERVABLES))

    weights, squares = ImportanceWeights.of(log_weights()), ImportanceWeights.of(2 * slab for slab in log_weights())
    if flaw := _flaw(change, weights, squares, before.diagnostics.effective_samples):
        goal = ", ".join(key if np.ndim(value) else f"{key} = {value}" for key, value in couplings.items())
        raise ValueError(
            f"the overlap with {goal} is too small: the weights {flaw}; choose nearer couplings, or sample there"
        )

    def columns(plain: Columns) -> Columns:
        return change.columns(plain) | {WEIGHT: np.exp(change.log_weight(plain) - weights.log_mean)}

    table, definitions = chain_table(ensemble, columns), change.definitions
    found = {name: result.estimate for name, result in standard_results(table, definitions).items()}
    outdated = set(ensemble.definitions.names) - set(definitions.names)
    outdated |= {"schwinger_dyson"} if change.theory.terms is None else set()
    taken, keys = (ensemble.attrs.reweighting or {}).get("taken", {}), {key.lower() for key in couplings}
    outdated |= {name for name in taken if keys & set(taken[name])}  # they were measured at the old couplings
    found = {name: estimate for name, estimate in found.items() if whole_name(name) not in outdated}
    if change.of_odd_part:  # the parity of a user's own observables is unknown
        found = {name: estimate for name, estimate in found.items() if name in definitions.names}
        found |= {"magnetization": Estimate(0.0, 0.0)} if definitions.symmetry.even else {}
    ratio, log_z = table.estimate(WEIGHT), before["log_z"]
    error = math.hypot(log_z.error, 0 if ratio.reason else ratio.error)
    carried = weighted_sum([(1.0, log_z), (1.0, ratio)])
    return found | {"log_z": replace(log_z, mean=log_z.mean + weights.log_mean, error=error, fluctuations=carried)}


def _flaw(change: ActionChange, weights: ImportanceWeights, squares: ImportanceWeights, effective: float) -> str | None:
    """Say what is wrong with the weights of so many effective samples, if anything."""
    if weights.ess < _MIN_OVERLAP or not weights.ess * effective >= _MIN_REWEIGHTED:
        return f"have ESS {weights.ess:.2%} and amount to {weights.ess * effective:.0f} effective samples"
    if not change.has_finite_variance():
        return "have an infinite variance"
    promises_larger = weights.tail_index > _MAX_TAIL_INDEX and weights.maximum > _HARMLESS
    if weights.heavy_tailed or promises_larger or squares.ess * effective < _MIN_CARRYING:
        return "have so heavy a tail that a few draws would set the errors"
    return None
