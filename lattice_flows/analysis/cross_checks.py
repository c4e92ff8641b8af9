"""Each estimate of a run against what other chains and other moves say of it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lattice_flows.analysis.observables import with_all_columns
from lattice_flows.analysis.reference import reference_chains, sectors
from lattice_flows.analysis.stationarity import before_and_after
from lattice_flows.analysis.table import Result, Table, mean_of
from lattice_flows.storage import Ensemble

_SHIFT_SIGMAS = 6  # a dozen estimates are compared, with errors from as few as 16 chains
MAX_WIDENING = 3  # of an error, by sectors that the flow misses; beyond that it rests on their rough shares alone


class CrossChecks(NamedTuple):
    """The names of the estimates that fail each check."""

    missed: list[str]  # fields that the flow proposes too seldom dominate the error
    unlike_reference: list[str]  # the audit's chains find another value
    not_stationary: list[str]  # an exact update of the run's own fields moves it


def cross_check(ensemble: Ensemble, table: Table, results: Mapping[str, Result]) -> CrossChecks:
    known = {name: result for name, result in results.items() if not result.estimate.reason}
    audit, definitions, checks = ensemble.audit, ensemble.definitions, CrossChecks([], [], [])
    if audit.crosses_barriers:
        rare_with_moves = with_all_columns(sectors(audit), definitions)
        reference = definitions.columns(reference_chains(audit))
        for name, result in known.items():
            error_with_moves = max(result.scatter, table.least_error(result, rare_with_moves, table.draws))
            if result.estimate.error > MAX_WIDENING * error_with_moves and not ensemble.is_imported:
                checks.missed.append(name)
            if _is_shifted(table.deviations(result, reference), result, least_variance=result.variance):
                checks.unlike_reference.append(name)
    if pair := before_and_after(ensemble):
        before, after = map(definitions.columns, pair)
        for name, result in known.items():
            if _is_shifted(table.deviations(result, after) - table.deviations(result, before), result):
                checks.not_stationary.append(name)
    return checks


def _is_shifted(deviations: np.ndarray, result: Result, least_variance: float = 0.0) -> bool:
    """Whether the mean of (chain, draw) deviations is not zero. A short series may understate their variance."""
    shift = mean_of(deviations)
    if shift.reason:
        return False
    error = max(shift.error, math.sqrt(least_variance * 2 * shift.tau_int / deviations.size))
    return abs(shift.mean) > _SHIFT_SIGMAS * math.hypot(error, result.scatter)
