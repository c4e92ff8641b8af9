"""Observables at nearby couplings, from one ensemble (Ferrenberg and Swendsen, 1988).

A draw gets the weight exp(S_old − S_new). The stored moments of φ give each action's potential, and what is left of
the stored action is its links. If the odd part of the action changes, we sum over both signs of each field, which
brings back a peak that the ensemble never visited:

    weight = exp(S_old,even − S_new,even) · cosh(S_new,odd)/cosh(S_old,odd)
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lattice_flows.analysis.estimate import Estimate
from lattice_flows.analysis.observables import chain_table, read_slabs, standard_results
from lattice_flows.analysis.source import Source, opened
from lattice_flows.analysis.summary import analyze
from lattice_flows.analysis.table import WEIGHT
from lattice_flows.analysis.weights import ImportanceWeights
from lattice_flows.storage import Ensemble
from lattice_flows.storage.layout import OBSERVABLES
from lattice_flows.theory import Theory
from lattice_flows.theory.observables import Columns, Observables, moment_name, potential_density

# Beyond these limits the weighted means are far from Gaussian, and their errors too small.
_MIN_OVERLAP, _MIN_REWEIGHTED = 0.1, 500
_MIN_CARRYING = 50  # effective samples behind the variance of the weights, and so behind every error
# A run that missed the few largest weights overrates that number, but the shape of the tail still shows. An error needs
# their variance, which ends at the index ½; and weights below ten times the mean do no harm.
_MAX_TAIL_INDEX, _HARMLESS = 0.4, 10


def reweight(ensemble: Source, **couplings: float) -> dict[str, Estimate]:
    """Return the observables at other values of the ensemble's couplings or `h`: `reweight(ensemble, lam=4.82)`.

    Raises a ValueError where the two distributions overlap too little for reliable errors.
    """
    ensemble = opened(ensemble)
    change, before = _Change(ensemble, couplings), analyze(ensemble)

    def log_weights() -> Iterator[np.ndarray]:
        return map(change.log_weight, read_slabs(ensemble, OBSERVABLES))

    weights, squares = ImportanceWeights.of(log_weights()), ImportanceWeights.of(2 * slab for slab in log_weights())
    if flaw := _flaw(change, weights, squares, before.diagnostics.effective_samples):
        raise ValueError(
            f"the overlap with {couplings} is too small: the weights {flaw}; choose nearer couplings, or sample there"
        )

    def columns(plain: Columns) -> Columns:
        return change.columns(plain) | {WEIGHT: np.exp(change.log_weight(plain) - weights.log_mean)}

    table, definitions = chain_table(ensemble, columns), change.definitions
    found = {name: result.estimate for name, result in standard_results(table, definitions).items()}
    if change.of_odd_part:  # the parity of a user's own observables is unknown
        found = {name: estimate for name, estimate in found.items() if name in definitions.names}
        found |= {"magnetization": Estimate(0.0, 0.0)} if definitions.symmetry.even else {}
    ratio, log_z = table.estimate(WEIGHT), before["log_z"]
    error = math.hypot(log_z.error, 0 if ratio.reason else ratio.error)
    return found | {"log_z": replace(log_z, mean=log_z.mean + weights.log_mean, error=error)}


def _flaw(change: _Change, weights: ImportanceWeights, squares: ImportanceWeights, effective: float) -> str | None:
    """Say what is wrong with the weights of so many effective samples, if anything."""
    if weights.ess < _MIN_OVERLAP or not weights.ess * effective >= _MIN_REWEIGHTED:
        return f"have ESS {weights.ess:.2%} and amount to {weights.ess * effective:.0f} effective samples"
    if not change.has_finite_variance():
        return "have an infinite variance"
    promises_larger = weights.tail_index > _MAX_TAIL_INDEX and weights.maximum > _HARMLESS
    if weights.heavy_tailed or promises_larger or squares.ess * effective < _MIN_CARRYING:
        return "have so heavy a tail that a few draws would set the errors"
    return None


class _Change:
    """From an ensemble's action to that at other couplings."""

    def __init__(self, ensemble: Ensemble, couplings: dict[str, float]) -> None:
        self._theory = _at_couplings(ensemble, couplings)
        old, new = ensemble.theory.terms, self._theory.terms
        assert old is not None and new is not None
        self._old, self._new, self.definitions = old, new, Observables(self._theory)
        self.of_odd_part = old.odd() != new.odd()

        offsets = list({**old.links, **new.links})
        old_links, new_links = (np.array([terms.links.get(offset, 0.0) for offset in offsets]) for terms in (old, new))
        self._link_factor = float(new_links @ old_links / (old_links @ old_links)) if old_links.any() else 1.0
        lacks_moments = any(moment_name(power) not in ensemble.observables for power in new.potential)
        if lacks_moments or not np.allclose(new_links, self._link_factor * old_links, rtol=1e-12, atol=0):
            raise ValueError(f"{ensemble.name} did not measure all the terms that {couplings} changes; sample there")

    def _links(self, o: Columns) -> np.ndarray:
        """Return the new links' part of the action density."""
        return self._link_factor * (o["action_density"] - potential_density(o, self._old.potential))

    def log_weight(self, o: Columns) -> np.ndarray:
        volume, new_action = self._theory.volume, self._links(o) + potential_density(o, self._new.potential)
        log_weight = volume * (o["action_density"] - new_action)
        if self.of_odd_part:
            old_odd, new_odd = (volume * potential_density(o, terms.odd()) for terms in (self._old, self._new))
            with np.errstate(invalid="ignore"):
                log_weight += new_odd - old_odd + np.logaddexp(new_odd, -new_odd) - np.logaddexp(old_odd, -old_odd)
        return log_weight

    def columns(self, o: Columns) -> dict[str, np.ndarray]:
        """Return the columns that depend on the couplings."""
        changed = {
            "action_density": self._links(o) + potential_density(o, self._new.potential),
            "schwinger_dyson": 2 * self._links(o) + potential_density(o, self._new.virial().potential),
        }
        changed |= self.definitions.drawwise({**o, **changed})
        if self._old.odd() or self._new.odd():
            changed |= self.definitions.over_both_signs({**o, **changed})
        return changed

    def has_finite_variance(self) -> bool:
        """⟨w²⟩ is the partition function of 2 S_new − S_old, so that action must bound the field."""
        return self._new.plus(self._new).plus(self._old, times=-1).bounds_the_field(self._theory.shape)


def _at_couplings(ensemble: Ensemble, couplings: dict[str, float]) -> Theory:
    theory = ensemble.theory
    if theory.terms is None:
        raise ValueError(f"{ensemble.name} holds the custom action {theory.formula!r}, not φ⁴ theory")
    if foreign := couplings.keys() - theory.couplings.keys():
        raise ValueError(f"this ensemble has no coupling {foreign.pop()}; choose from {', '.join(theory.couplings)}")
    if any(np.ndim(value) for value in couplings.values()):
        raise ValueError("reweight takes one value for each coupling; call it in a loop for several")
    return replace(theory, **couplings)  # type: ignore[arg-type]
