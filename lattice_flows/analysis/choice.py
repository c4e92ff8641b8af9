"""Choosing from its audit whether a flow can sample alone."""

import math

from lattice_flows.analysis.cross_checks import MAX_WIDENING
from lattice_flows.analysis.observables import standard_results, with_all_columns
from lattice_flows.analysis.reference import reference_chains, remembers_start, sectors
from lattice_flows.analysis.table import Table
from lattice_flows.analysis.weights import ImportanceWeights, TargetSide
from lattice_flows.sampling.algorithms import FLOW, MIXED, Algorithm
from lattice_flows.sampling.results import Audit
from lattice_flows.theory.observables import Observables

_MIN_ESS = 0.25  # below this, the audit's few thousand weights say too little of their tail
_SAFE_WIDENING = MAX_WIDENING / 2  # of an error, so that a run which is chosen here passes the verdict


def choose_algorithm(audit: Audit, definitions: Observables, draws: int) -> Algorithm:
    """Return the flow alone if it will do for so many draws, and otherwise the flow with the reference moves."""
    own = ImportanceWeights.of([audit.log_weight])
    target = TargetSide.of(audit.target_log_weight, own)
    sound = not own.flaw and not target.flaw(own) and min(own.ess, target.ess) >= _MIN_ESS and not own.nonfinite
    if not sound or remembers_start(audit) or _misses_too_much(audit, definitions, own.log_mean, draws):
        return MIXED
    return FLOW


def _misses_too_much(audit: Audit, definitions: Observables, log_z: float, draws: int) -> bool:
    """Whether what the flow misses would set the error of any estimate."""
    table = Table([definitions.columns(reference_chains(audit))])
    rare_alone = with_all_columns(sectors(audit, log_z), definitions)
    rare_with_moves = with_all_columns(sectors(audit), definitions)
    for result in standard_results(table, definitions).values():
        if not result.estimate.reason:
            otherwise = max(math.sqrt(result.variance / draws), table.least_error(result, rare_with_moves, draws))
            if table.least_error(result, rare_alone, draws) > _SAFE_WIDENING * otherwise:
                return True
    return False
