"""Observables at nearby couplings, from one ensemble (Ferrenberg and Swendsen, 1988)."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lattice_flows.analysis.estimate import Estimate
from lattice_flows.analysis.observables import Quantities, Source, chain_table, opened, read_slabs
from lattice_flows.analysis.summary import analyze
from lattice_flows.analysis.table import WEIGHT, Columns
from lattice_flows.analysis.weights import Weights
from lattice_flows.theory import Phi4
from lattice_flows.theory.names import BUILT_IN

_MIN_OVERLAP, _MIN_EFFECTIVE = 0.1, 500
_MIN_CARRYING = 50  # effective samples behind the variance of the weights, and so behind every error


def reweight(ensemble: Source, **couplings: float) -> dict[str, Estimate]:
    """Return the observables at other values of the ensemble's couplings or `h`: `reweight(ensemble, lam=4.82)`.

    Raises a ValueError where the two distributions overlap too little for reliable errors.
    """
    ensemble = opened(ensemble)
    old = ensemble.theory
    if foreign := set(couplings) - {*old.couplings, "h"}:
        raise ValueError(f"this ensemble has no coupling {foreign.pop()}; give {', '.join(old.couplings)} or h")
    if any(np.ndim(value) for value in couplings.values()):
        raise ValueError("reweight takes one value for each coupling; call it in a loop for several")
    new = replace(old, **couplings)  # type: ignore[arg-type]

    def log_weights() -> Iterator[np.ndarray]:
        return (_moved(old, new, slab)[WEIGHT] for slab in read_slabs(ensemble, "observables"))

    weights, before = Weights.of(log_weights()), analyze(ensemble)
    effective = weights.ess * before.diagnostics["effective_samples"]
    squares = Weights.of(2 * slab for slab in log_weights())
    if weights.ess < _MIN_OVERLAP or not effective >= _MIN_EFFECTIVE:
        flaw = f"have ESS {weights.ess:.2%} and amount to {effective:.0f} effective samples"
    elif not _has_finite_variance(old, new):
        flaw = "have an infinite variance"
    elif weights.heavy_tailed or squares.ess * before.diagnostics["effective_samples"] < _MIN_CARRYING:
        flaw = "have so heavy a tail that a few draws would set the errors"
    else:
        flaw = None
    if flaw:
        raise ValueError(
            f"the overlap with {couplings} is too small: the weights {flaw}; choose nearer couplings, or sample there"
        )

    def columns(slab: Columns) -> Columns:
        moved = _moved(old, new, slab)
        return moved | {WEIGHT: np.exp(moved[WEIGHT] - weights.log_mean)}

    table = chain_table(ensemble, columns)
    found = {name: result.estimate for name, result in Quantities.of(new).standard(table).items()}
    if new.h != old.h:  # the parity of a user's own observables is unknown
        found = {name: estimate for name, estimate in found.items() if name in BUILT_IN}
        found |= {"magnetization": Estimate(0.0, 0.0)} if new.symmetric else {}
    ratio, log_z = table.estimate(WEIGHT), before["log_z"]
    error = math.hypot(log_z.error, 0 if ratio.reason else ratio.error)
    return found | {"log_z": replace(log_z, mean=log_z.mean + weights.log_mean, error=error)}


def _has_finite_variance(old: Phi4, new: Phi4) -> bool:
    """⟨w²⟩ is the partition function of 2 S_new − S_old, so that action must bound the field."""
    kinetic, quadratic, quartic, _ = 2 * np.array(new.coefficients) - old.coefficients
    return quartic > 0 or (quartic == 0 and quadratic + min(4 * len(old.shape) * kinetic, 0) > 0)


def _moved(old: Phi4, new: Phi4, o: Columns) -> dict[str, np.ndarray]:
    """Return each draw's log-weight, and those of its measurements that depend on the couplings."""
    a, b, volume, m = old.coefficients, new.coefficients, old.volume, o["magnetization"]
    even = o["action_density"] + a.field * m
    gradient = (even - a.quadratic * o["phi2"] - a.quartic * o["phi4"]) / a.kinetic
    quadratic, quartic = b.kinetic * gradient + b.quadratic * o["phi2"], b.quartic * o["phi4"]
    log_weight = volume * (even - quadratic - quartic)
    if a.field != b.field:
        # Summing over the field's two signs exactly brings back a peak that the ensemble never visited.
        before, after = a.field * volume * m, b.field * volume * m
        with np.errstate(invalid="ignore"):
            log_weight += np.logaddexp(after, -after) - np.logaddexp(before, -before)
    if a.field or b.field:
        m = m * np.tanh(b.field * volume * m)
    return {
        WEIGHT: log_weight,
        "magnetization": m,
        "action_density": quadratic + quartic - b.field * m,
        "schwinger_dyson": 2 * quadratic + 4 * quartic - b.field * m,
    }
