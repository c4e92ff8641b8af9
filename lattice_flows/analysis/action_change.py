"""The action at other couplings, as a linear combination of what an ensemble has measured on each draw.

If the odd part of the action changes, we sum over both signs of each field, which brings back a peak that the ensemble
never visited:

    weight = exp(S_old,even − S_new,even) · cosh(S_new,odd)/cosh(S_old,odd)
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lattice_flows.storage import Ensemble
from lattice_flows.theory import Phi4, StoredAction, Symmetry, Theory
from lattice_flows.theory.custom import slope_name
from lattice_flows.theory.observables import Columns, Observables, moment_name, odd_density
from lattice_flows.theory.terms import Terms

Combination = dict[str, float]
"""The coefficient of each measured column."""
_ROUNDING = 1e-9  # of a combination, relative to the terms that it is to give


class ActionChange:
    """From an ensemble's action to that with other values of some keys."""

    def __init__(self, ensemble: Ensemble, values: Mapping[str, Any]) -> None:
        old, self.theory = ensemble.theory, _with_values(ensemble, values)
        self._old, self._new = old.terms or Terms(), self.theory.terms or Terms()
        self.definitions = Observables(self.theory)
        self.of_odd_part = not self._new.odd().plus(self._old.odd(), times=-1).is_even
        if isinstance(old, Phi4) and isinstance(self.theory, Phi4):
            self._changes = _changes_of_terms(ensemble, old, self.theory)
        else:
            self._changes = {"action_density": _change_by_slopes(ensemble, self.theory)}

    def _changed(self, o: Columns) -> dict[str, np.ndarray]:
        return {name: o[name] + _combined(o, change) for name, change in self._changes.items() if name in o}

    def of_action(self, o: Columns) -> np.ndarray:
        """Return the change of S/V on each draw."""
        return _combined(o, self._changes["action_density"])

    def log_weight(self, o: Columns) -> np.ndarray:
        volume = self.theory.volume
        log_weight = -volume * self.of_action(o)
        if self.of_odd_part:
            old_odd = volume * odd_density(o, self._old)
            new_odd = volume * odd_density({**o, **self._changed(o)}, self._new)
            with np.errstate(invalid="ignore"):
                log_weight += new_odd - old_odd + np.logaddexp(new_odd, -new_odd) - np.logaddexp(old_odd, -old_odd)
        return log_weight

    def columns(self, o: Columns) -> dict[str, np.ndarray]:
        """Return the columns that depend on the couplings."""
        changed = self._changed(o)
        changed |= self.definitions.drawwise({**o, **changed})
        if not (self._old.is_even and self._new.is_even):
            changed |= self.definitions.over_both_signs({**o, **changed})
        return changed

    def has_finite_variance(self) -> bool:
        """⟨w²⟩ is the partition function of 2 S_new − S_old, so that action must bound the field, if we can tell."""
        doubled = self._new.plus(self._new).plus(self._old, times=-1)
        return self.theory.terms is None or doubled.bounds_the_field(self.theory.space)


def _combined(o: Columns, combination: Combination) -> np.ndarray:
    return sum((value * o[name].astype(float) for name, value in combination.items()), 0.0 * o["action_density"])


def _with_values(ensemble: Ensemble, values: Mapping[str, Any]) -> Theory:
    theory = ensemble.theory
    keys = [*theory.values, *theory.labels.keys() & {"kinetic"}]
    if not keys:
        raise ValueError(f"the custom action {theory.formula!r} has no couplings; give it `parameters` to reweight in")
    if foreign := values.keys() - keys:
        raise ValueError(f"this ensemble has no coupling {foreign.pop()}; choose from {', '.join(keys)}")
    if any(np.ndim(value) for key, value in values.items() if key in theory.couplings):
        raise ValueError("reweight takes one value for each coupling; call it in a loop for several")
    changed = theory.with_values(values)
    if isinstance(changed, StoredAction):
        return replace(
            changed, found_symmetry=Symmetry(*(ensemble.attrs.reweighting or {}).get("symmetry", theory.symmetry))
        )
    if changed.space != theory.space:
        raise ValueError("theory.kinetic would then treat the axes otherwise, so the draws lack its correlators")
    return changed


def _change_by_slopes(ensemble: Ensemble, new: Theory) -> Combination:
    old, change = ensemble.theory, {}
    for key in (key for key, value in old.values.items() if not np.array_equal(value, new.values[key])):
        if slope_name(key) not in ensemble.observables:
            raise ValueError(f"the action of {ensemble.name} is not linear in a number {key}; sample at the new value")
        change[slope_name(key)] = new.couplings[key] - old.couplings[key]
    together = set(map(slope_name, (ensemble.attrs.reweighting or {}).get("together", ())))
    if len(change) > 1 and not change.keys() <= together:
        raise ValueError(f"these couplings multiply each other in the action of {ensemble.name}; change one at a time")
    return change


def _changes_of_terms(ensemble: Ensemble, old: Phi4, new: Phi4) -> dict[str, Combination]:
    """Return what is to be added to each column that depends on the couplings."""
    moments = {moment_name(n): Terms(potential={n: 1.0}) for n in {*old.terms.potential, *new.terms.potential}}
    measured = {name: terms for name, terms in (moments | old.part_terms).items() if name in ensemble.observables}
    measured["action_density"] = old.terms
    difference = new.terms.plus(old.terms, times=-1)
    wanted = {"action_density": difference, "schwinger_dyson": difference.virial()}
    wanted |= {name: terms.plus(old.part_terms.get(name, Terms()), times=-1) for name, terms in new.part_terms.items()}

    vectors = _as_vectors([*measured.values(), *wanted.values()])
    basis, goals = vectors[:, : len(measured)], vectors[:, len(measured) :]
    lengths = np.linalg.norm(basis, axis=0)
    coefficients = np.linalg.lstsq(basis / lengths, goals)[0] / lengths[:, None]
    if (abs(basis @ coefficients - goals).max(0) > _ROUNDING * abs(goals).max(0) + 1e-14 * abs(basis).max()).any():
        raise ValueError(f"{ensemble.name} did not measure all the terms that this changes; sample there")
    return {name: dict(zip(measured, column, strict=True)) for name, column in zip(wanted, coefficients.T, strict=True)}


def _as_vectors(many: list[Terms]) -> np.ndarray:
    """Return a column with all the numbers of each."""
    rows = []
    for of_each in zip(*many, strict=True):  # the links, the potential, and what varies
        for key in {key for entries in of_each for key in entries}:
            rows.append(np.stack(np.broadcast_arrays(*(np.ravel(entries.get(key, 0.0)) for entries in of_each)), 1))
    return np.concatenate(rows)
