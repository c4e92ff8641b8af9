"""The standard analysis of an ensemble: the chains' estimates, the flow's weights, the verdict, and log Z."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lattice_flows.analysis import convergence
from lattice_flows.analysis.blocks import Blocks, Fluctuations
from lattice_flows.analysis.correlators import from_sums
from lattice_flows.analysis.cross_checks import cross_check
from lattice_flows.analysis.diagnostics import Diagnostics, acceptances, longest_without
from lattice_flows.analysis.estimate import Estimate
from lattice_flows.analysis.observables import (
    chain_table,
    draws_in_a_point,
    read_slabs,
    standard_results,
    with_all_columns,
)
from lattice_flows.analysis.profiles import profiles_of
from lattice_flows.analysis.reference import least_log_z_error, sectors
from lattice_flows.analysis.result import Analysis
from lattice_flows.analysis.source import Source
from lattice_flows.analysis.sums import name_of
from lattice_flows.analysis.table import WEIGHT, Result, Table
from lattice_flows.analysis.verdict import Evidence, problems
from lattice_flows.analysis.weights import LOG_Q_ROUNDING, MIN_EFFECTIVE_WEIGHTS, Flaw, ImportanceWeights, TargetSide
from lattice_flows.sampling.algorithms import MIXED
from lattice_flows.storage import Ensemble, load_ensemble
from lattice_flows.storage.layout import ACCEPTED, HMC_ACCEPTED, LOG_WEIGHT, PROPOSALS, TARGET_LOG_WEIGHT

_NO_FLOW = Flaw("without a flow there are no importance weights")
_TARGET_FIELDS = 2**18  # at most, whose weights are read; they are correlated, so the bridge takes more of them


class _FlowQuality(NamedTuple):
    """The flow's weights on its own proposals and on the target's fields, and why they mislead, if they do."""

    own: ImportanceWeights
    target: TargetSide | None
    flaw: Flaw | None


def analyze(ensemble: Source) -> Analysis:
    """Analyze an ensemble, an ensemble file or a run's folder, in bounded memory."""
    ensemble = load_ensemble(ensemble)
    table, flow = chain_table(ensemble), _flow_quality(ensemble)
    results, lag_draws, blocks = standard_results(table, ensemble.definitions), table.size, table.blocks
    assert blocks
    evidence = _evidence(ensemble, table, results, flow)
    del table  # before the proposals take its place in memory
    found = problems(evidence)
    diagnostics = replace(evidence.diagnostics, trusted=not found, problems=found)

    if flow.flaw is None:
        least_error = least_log_z_error(ensemble.audit, flow.own.log_mean, flow.own.count)
        log_z = replace(flow.own.log_z, error=max(flow.own.log_z.error, least_error))
    elif flow.target and not found and _can_bridge(ensemble, flow.own, flow.target):
        log_z = flow.target.log_z
        diagnostics = replace(diagnostics, target_log_z=log_z)
    else:
        log_z = Estimate.unknown(flow.flaw.text)

    return Analysis(
        theory=ensemble.attrs.theory,
        action=ensemble.attrs.action,
        observables={**evidence.estimates, **_free_energy(log_z, ensemble.volume, name_of(ensemble))},
        importance=_importance(ensemble, flow, list(results), blocks),
        diagnostics=diagnostics,
        autocorrelation={name: result.rho for name, result in results.items() if result.rho.size},
        lag_draws=lag_draws,
        correlators=from_sums(ensemble, blocks),
        profiles=profiles_of(ensemble, blocks),
    )


def _flow_quality(ensemble: Ensemble) -> _FlowQuality:
    """The target's fields are the chains' own where the reference moves made them, and otherwise the audit's."""
    own = ImportanceWeights.of(ensemble.slabs(LOG_WEIGHT))
    if not own.count:
        return _FlowQuality(own, None, _NO_FLOW)
    of_target = ensemble.audit.target_log_weight
    if ensemble.algorithms == [MIXED]:
        of_target = ensemble.read(TARGET_LOG_WEIGHT, np.s_[:, : max(_TARGET_FIELDS // ensemble.chains, 1)])
    target = TargetSide.of(of_target, own) if of_target.size else None
    return _FlowQuality(own, target, (target.flaw(own) if target else None) or own.flaw)


def _evidence(ensemble: Ensemble, table: Table, results: dict[str, Result], flow: _FlowQuality) -> Evidence:
    estimates = {name: result.estimate for name, result in results.items()}
    slow = [name for name in ensemble.definitions.slow if name in estimates]
    slowest = max((estimates[name] for name in slow), key=lambda e: math.inf if e.reason else e.tau_int)
    series = {name: table.series(name) for name in (*slow, "magnetization")}  # the last tells the two peaks apart
    acceptance, hmc_acceptance = acceptances(ensemble)
    no_bridge = Estimate.unknown(flow.flaw.text if flow.flaw else "the flow was not audited")
    diagnostics = Diagnostics(
        algorithm=ensemble.attrs.algorithm,
        chains=ensemble.chains,
        draws=ensemble.draws,
        kept_fields=ensemble.kept_fields,
        ess=flow.own.ess,
        target_ess=flow.target.ess if flow.target else math.nan,
        target_log_z=flow.target.log_z if flow.target and not flow.flaw else no_bridge,
        tail_index=flow.own.tail_index,
        largest_weight=flow.own.maximum,
        nonfinite_proposals=flow.own.nonfinite,
        acceptance=acceptance,
        hmc_acceptance=hmc_acceptance,
        longest_rejection=longest_without(ensemble, ACCEPTED),
        tau_int=slowest.tau_int,
        tau_int_error=slowest.tau_int_error,
        effective_samples=ensemble.draws / (2 * slowest.tau_int),
        r_hat=float(np.max([convergence.r_hat(values) for values in series.values()])),
        positive_share=table.estimate("positive"),
        widened=[name for name, result in results.items() if result.estimate.error > result.scatter],
        sampling_seconds=ensemble.attrs.sampling_seconds,
        training_seconds=ensemble.attrs.training_seconds,
    )
    missing = [name for name, value in diagnostics.items() if isinstance(value, float) and not math.isfinite(value)]
    tau_in_points = max(slowest.tau_int / table.size, 0.5)
    return Evidence(
        ensemble,
        estimates,
        replace(diagnostics, reasons={name: _why_missing(name, flow.own, slowest) for name in missing}),
        flow.flaw,
        longest_standstill=longest_without(ensemble, ACCEPTED, HMC_ACCEPTED),
        drift=max(convergence.early_drift(series[name], tau_in_points) for name in slow),
        cross_checks=cross_check(ensemble, table, results),
    )


def _why_missing(name: str, weights: ImportanceWeights, slowest: Estimate) -> str:
    """Say why a diagnostic has no value."""
    if name == "hmc_acceptance":
        return "the run used no HMC"
    if name in ("ess", "target_ess", "tail_index", "largest_weight"):
        return "there are too few distinct weights" if weights.count else _NO_FLOW.text
    return slowest.reason or "the chains are too short, or do not move"


def _can_bridge(ensemble: Ensemble, own: ImportanceWeights, target: TargetSide) -> bool:
    """Sound reference moves reach what the flow misses, so the bridge to them needs no sound weights, only overlap."""
    return ensemble.algorithms == [MIXED] and not own.nonfinite and target.overlap >= MIN_EFFECTIVE_WEIGHTS


def _free_energy(log_z: Estimate, volume: int, source: str) -> dict[str, Estimate]:
    """They come from the proposals, so they count as independent of what the chains give."""
    # A flow can be so exact that the rounding of log q outweighs the weights' scatter.
    error = math.hypot(log_z.error, LOG_Q_ROUNDING * volume)

    def scaled(factor: float) -> Estimate:
        own = {f"{source}_log_z": Fluctuations(np.zeros(1, int), np.array([factor]))}
        return replace(log_z, mean=factor * log_z.mean, error=abs(factor) * error, fluctuations=own)

    return {"log_z": scaled(1), "free_energy_density": scaled(-1 / volume)}


def _importance(ensemble: Ensemble, flow: _FlowQuality, names: list[str], blocks: Blocks) -> dict[str, Estimate]:
    """Return the observables from the weighted proposals, on which the identities are not measured."""
    definitions = ensemble.definitions
    if flow.flaw:
        identities = [entry.name for entry in definitions.measured if entry.exact_mean is not None]
        return {name: Estimate.unknown(flow.flaw.text) for name in names if name not in identities}

    def weighted(columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        weight = np.exp(columns.pop(LOG_WEIGHT) - flow.own.log_mean)
        if flow.own.nonfinite:
            columns = {name: np.where(weight == 0, 0, column) for name, column in columns.items()}
        return definitions.columns(columns) | {WEIGHT: weight}

    rare = with_all_columns(sectors(ensemble.audit, flow.own.log_mean), definitions)
    slabs = map(weighted, read_slabs(ensemble, PROPOSALS, LOG_WEIGHT))
    table = Table(slabs, draws_in_a_point(ensemble), rare, blocks)
    return {name: result.estimate for name, result in standard_results(table, definitions).items()}
