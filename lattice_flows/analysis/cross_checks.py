"""Each estimate of a run against what other chains and other moves say of it."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from lattice_flows.analysis.audit import Audit
from lattice_flows.analysis.observables import Quantities, prepared
from lattice_flows.analysis.stationarity import before_and_after
from lattice_flows.analysis.table import Result, Table
from lattice_flows.analysis.weights import TargetSide, Weights
from lattice_flows.storage import Ensemble

_SIGMAS = 6  # a dozen estimates are compared, with errors from as few as 16 chains
_MIN_ESS = 0.25


class CrossChecks(NamedTuple):
    """The names of the estimates that fail each check."""

    missed: list[str]  # fields that the flow proposes too seldom dominate the error
    unlike_reference: list[str]  # the audit's chains find another value
    not_stationary: list[str]  # an exact update of the run's own fields moves it


def cross_check(ensemble: Ensemble, audit: Audit, table: Table, results: Mapping[str, Result]) -> CrossChecks:
    known = {name: result for name, result in results.items() if not result.estimate.reason}
    quantities, checks = Quantities.of(ensemble), CrossChecks([], [], [])
    if audit.crosses_barriers:
        with_moves, reference = prepared(audit.sectors(), quantities), quantities.columns(audit.reference)
        for name, result in known.items():
            if result.estimate.error > 3 * max(result.scatter, table.least_error(result, with_moves, table.draws)):
                checks.missed.append(name)
            if _is_shifted(table.deviations(result, reference), result, spread=result.variance):
                checks.unlike_reference.append(name)
    if pair := before_and_after(ensemble):
        before, after = map(quantities.columns, pair)
        for name, result in known.items():
            if _is_shifted(table.deviations(result, after) - table.deviations(result, before), result):
                checks.not_stationary.append(name)
    return checks


def _is_shifted(deviations: np.ndarray, result: Result, spread: float = 0.0) -> bool:
    """Whether the mean of (chain, draw) deviations is not zero. `spread` is the least variance of one of them."""
    shift = Table([{"shift": deviations}]).estimate("shift")
    if shift.reason:
        return False
    error = max(shift.error, math.sqrt(spread * 2 * shift.tau_int / deviations.size))
    return abs(shift.mean) > _SIGMAS * math.hypot(error, result.scatter)


def choose_algorithm(audit: Audit, quantities: Quantities, draws: int) -> str:
    """Return "flow" if a flow alone will do for so many draws, and "mixed" if it needs the reference moves' help."""
    own = Weights.of([audit.arrays["log_weight"]])
    target = TargetSide.of(audit.arrays["target_log_weight"], own)
    sound = not own.flaw and not target.flaw(own) and min(own.ess, target.ess) >= _MIN_ESS and not own.nonfinite
    if not sound or audit.remembers_start or any(_needs_moves(audit, quantities, own.log_mean, draws)):
        return "mixed"
    return "flow"


def _needs_moves(audit: Audit, quantities: Quantities, log_z: float, draws: int) -> Iterator[bool]:
    """Yield, for each estimate, whether what the flow misses would set its error."""
    table = Table([quantities.columns(audit.reference)])
    alone, with_moves = (prepared(audit.sectors(given), quantities) for given in (log_z, None))
    for result in quantities.standard(table).values():
        if not result.estimate.reason:
            otherwise = max(math.sqrt(result.variance / draws), table.least_error(result, with_moves, draws))
            yield table.least_error(result, alone, draws) > 1.5 * otherwise
