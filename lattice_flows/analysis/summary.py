"""The standard analysis of an ensemble."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lattice_flows.analysis import convergence, display
from lattice_flows.analysis.audit import Audit
from lattice_flows.analysis.correlators import Correlators, from_sums
from lattice_flows.analysis.cross_checks import cross_check
from lattice_flows.analysis.estimate import Estimate, strict
from lattice_flows.analysis.observables import Quantities, Source, chain_table, prepared, read_slabs
from lattice_flows.analysis.table import MAX_POINTS, WEIGHT, Table, bin_size, observable
from lattice_flows.analysis.verdict import SLOW, barrier_problems, problems
from lattice_flows.analysis.weights import MIN_EFFECTIVE, TargetSide, Weights
from lattice_flows.storage import Ensemble, load_ensemble
from lattice_flows.storage.layout import LOG_WEIGHT, slabs

_TARGET_LOG_WEIGHT = "diagnostics/target_log_weight"
_ACCEPTED, _HMC_ACCEPTED = "diagnostics/accepted", "diagnostics/hmc_accepted"
_NO_FLOW = "HMC alone gives no importance weights"


@dataclass(frozen=True, repr=False)
class Analysis(Mapping[str, Estimate]):
    """Observables with errors, diagnostics and a verdict. It is a mapping of its `observables`.

    `importance` holds the same observables from the weighted proposals instead of the chains. The lags of
    `autocorrelation` are `lag_draws` draws each.
    """

    theory: dict[str, Any]
    action: str
    observables: dict[str, Estimate]
    importance: dict[str, Estimate]
    diagnostics: dict[str, Any]
    autocorrelation: dict[str, np.ndarray]
    lag_draws: int
    correlators: Correlators

    def __getitem__(self, name: str) -> Estimate:
        return observable(self.observables, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.observables)

    def __len__(self) -> int:
        return len(self.observables)

    @property
    def trusted(self) -> bool:
        return self.diagnostics["trusted"]

    @property
    def problems(self) -> list[str]:
        return self.diagnostics["problems"]

    def to_dict(self) -> dict[str, Any]:
        """Return what `analyze --json` prints."""
        parts = {name: getattr(self, name) for name in ("theory", "action", "observables", "importance", "diagnostics")}
        curves = {name: getattr(self.correlators, name)._asdict() for name in ("zero_momentum", "effective_mass")}
        notes = {"reason": self.correlators.reason, "tunnelling": self.correlators.tunnelling}
        return strict(parts | {"correlators": curves | notes})

    def __repr__(self) -> str:
        return display.analysis_text(self)

    def _repr_html_(self) -> str:
        return display.analysis_html(self)


def analyze(ensemble: Source) -> Analysis:
    """Analyze an ensemble, an ensemble file or a run's folder, in bounded memory."""
    ensemble = load_ensemble(ensemble)
    attrs, table, audit = ensemble.attrs, chain_table(ensemble), Audit.of(ensemble)
    results = Quantities.of(ensemble).standard(table)
    observables = {name: result.estimate for name, result in results.items()}

    weights = Weights.of(ensemble.slabs(LOG_WEIGHT))
    target = _target_side(ensemble, audit, weights)
    flaw = (target and target.flaw(weights)) or weights.flaw if weights.count else _NO_FLOW

    slowest = max((observables[name] for name in SLOW), key=lambda e: math.inf if e.reason else e.tau_int)
    series = {name: table.series(name) for name in (*SLOW, "magnetization")}
    diagnostics = {
        "algorithm": attrs["algorithm"],
        "chains": ensemble.chains,
        "draws": ensemble.draws,
        "ess": weights.ess,
        "target_ess": target.ess if target else math.nan,
        "target_log_z": target.log_z if target and not flaw else Estimate.unknown(flaw or "the flow was not audited"),
        "tail_index": weights.tail_index,
        "largest_weight": weights.maximum,
        "nonfinite_proposals": weights.nonfinite,
        **_acceptances(ensemble),
        "longest_rejection": convergence.longest_run(_rejected(ensemble, _ACCEPTED)),
        "tau_int": slowest.tau_int,
        "tau_int_error": slowest.tau_int_error,
        "effective_samples": ensemble.draws / (2 * slowest.tau_int),
        "r_hat": float(np.max([convergence.r_hat(values) for values in series.values()])),
        "positive_share": table.estimate("positive"),
        "widened": [name for name, result in results.items() if result.estimate.error > result.scatter],
        "sampling_seconds": attrs["sampling_seconds"],
        "training_seconds": attrs["training_seconds"],
    }
    facts = {
        "flow_alone": ensemble.flow_alone,
        "weight_flaw": flaw,
        "symmetric": attrs["symmetric"],
        "shortest": int(ensemble.lengths.min()),
        "longest_standstill": convergence.longest_run(_rejected(ensemble, _ACCEPTED, _HMC_ACCEPTED)),
        "drift": max(convergence.early_drift(series[n], max(slowest.tau_int / table.size, 0.5)) for n in SLOW),
    }
    found = list(problems(observables, diagnostics, facts))
    found += barrier_problems(ensemble, audit, observables, cross_check(ensemble, audit, table, results))
    log_z = Estimate.unknown(flaw) if flaw else weights.log_z
    if not flaw:
        log_z = replace(log_z, error=max(log_z.error, audit.log_z_error(log_z.mean, weights.count)))
    # Sound HMC chains reach what the flow misses, so the bridge to them needs no sound weights, only overlap.
    bridged = flaw and attrs["algorithm"] == "mixed" and not found and not weights.nonfinite
    if bridged and target and target.overlap >= MIN_EFFECTIVE:
        log_z = diagnostics["target_log_z"] = target.log_z
    observables |= _free_energy(log_z, ensemble.volume)
    missing = [name for name, value in diagnostics.items() if isinstance(value, float) and not math.isfinite(value)]
    diagnostics |= {
        "trusted": not found,
        "problems": found,
        "reasons": {n: _reason(n, weights, slowest) for n in missing},
    }
    rho = {name: result.rho for name, result in results.items() if result.rho.size}
    size = table.size
    del table, series  # before the proposals take their place in memory
    importance = _importance(ensemble, audit, weights, flaw, list(results))
    return Analysis(
        attrs["theory"], attrs["action"], observables, importance, diagnostics, rho, size, from_sums(ensemble)
    )


def _acceptances(ensemble: Ensemble) -> dict[str, float]:
    """Each rate is over the chains that make its move, which in a merged file are not all."""

    def has(path: str) -> np.ndarray:
        return (
            ~np.isnan(ensemble.read(path, np.s_[:, 0])) if path in ensemble.shapes else np.zeros(ensemble.chains, bool)
        )

    def rate(path: str, chains: np.ndarray) -> float:
        if not chains.any():
            return math.nan
        return sum(int(slab[chains].sum()) for slab in ensemble.slabs(path)) / int(ensemble.lengths[chains].sum())

    with_flow = has(LOG_WEIGHT)
    return {
        "acceptance": rate(_ACCEPTED, with_flow if with_flow.any() else ~with_flow),
        "hmc_acceptance": rate(_HMC_ACCEPTED, ~with_flow | has(_TARGET_LOG_WEIGHT)),
    }


def _rejected(ensemble: Ensemble, *paths: str) -> Iterator[np.ndarray]:
    """Yield, in slabs, the draws at which none of these moves was accepted."""
    for slab in slabs(ensemble.shapes[_ACCEPTED], size=2**20):
        moved = np.any([ensemble.read(path, np.s_[:, slab]) for path in paths if path in ensemble.shapes], axis=0)
        yield ~moved & (np.arange(slab.start, slab.stop) < ensemble.lengths[:, None])


def _target_side(ensemble: Ensemble, audit: Audit, own: Weights) -> TargetSide | None:
    """Weigh the chains' own fields where HMC moved them, and otherwise those of the flow's audit."""
    if ensemble.attrs["algorithm"] == "mixed":
        draws = max(MAX_POINTS // 8 // ensemble.chains, 1)
        return TargetSide.of(ensemble.read(_TARGET_LOG_WEIGHT, np.s_[:, :draws]), own)
    audited = own.count and "target_log_weight" in audit.arrays
    return TargetSide.of(audit.arrays["target_log_weight"], own) if audited else None


def _free_energy(log_z: Estimate, volume: int) -> dict[str, Estimate]:
    # A flow can be so exact that the float32 rounding of log q outweighs the weights' scatter.
    error = math.hypot(log_z.error, 1e-7 * volume)
    density = replace(log_z, mean=-log_z.mean / volume, error=error / volume)
    return {"log_z": replace(log_z, error=error), "free_energy_density": density}


def _importance(
    ensemble: Ensemble, audit: Audit, weights: Weights, flaw: str | None, names: list[str]
) -> dict[str, Estimate]:
    if flaw:
        return {name: Estimate.unknown(flaw) for name in names if name != "schwinger_dyson"}

    def weighted(columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        weight = np.exp(columns.pop(LOG_WEIGHT) - weights.log_mean)
        if weights.nonfinite:
            columns = {name: np.where(weight == 0, 0, column) for name, column in columns.items()}
        return quantities.columns(columns) | {WEIGHT: weight}

    quantities, size = Quantities.of(ensemble), bin_size(ensemble.shapes[LOG_WEIGHT])
    rare = prepared(audit.sectors(weights.log_mean), quantities)
    table = Table(map(weighted, read_slabs(ensemble, "proposals", LOG_WEIGHT)), size, rare)
    return {name: result.estimate for name, result in quantities.standard(table).items()}


def _reason(name: str, weights: Weights, slowest: Estimate) -> str:
    """Say why a diagnostic has no value."""
    if name == "hmc_acceptance":
        return "the run used no HMC"
    if name in ("ess", "target_ess", "tail_index", "largest_weight"):
        return "there are too few distinct weights" if weights.count else _NO_FLOW
    return slowest.reason or "the chains are too short, or do not move"
