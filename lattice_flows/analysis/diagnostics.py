"""The diagnostics of a run, and how those of its moves are read from the file."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from lattice_flows.analysis.convergence import longest_run
from lattice_flows.analysis.estimate import Estimate
from lattice_flows.records import ByName
from lattice_flows.storage import Ensemble
from lattice_flows.storage.layout import ACCEPTED, HMC_ACCEPTED, LOG_WEIGHT, TARGET_LOG_WEIGHT, slabs


@dataclass(frozen=True, kw_only=True)
class Diagnostics(ByName):
    """Read them as `diagnostics.ess` or `diagnostics["ess"]`. The page on diagnostics defines each.

    A number that has no value is NaN, and `reasons` says why.
    """

    algorithm: str
    chains: int
    draws: int
    kept_fields: int
    ess: float
    target_ess: float
    target_log_z: Estimate
    tail_index: float
    largest_weight: float
    nonfinite_proposals: int
    acceptance: float
    hmc_acceptance: float
    longest_rejection: int
    tau_int: float
    tau_int_error: float
    effective_samples: float
    r_hat: float
    positive_share: Estimate
    widened: list[str]
    sampling_seconds: float
    training_seconds: float
    trusted: bool = False
    problems: list[str] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)


def acceptances(ensemble: Ensemble) -> tuple[float, float]:
    """Return the flow's and HMC's, each over the chains that make that move, which in a merged file are not all."""

    def chains_with(path: str) -> np.ndarray:
        if path not in ensemble.shapes:
            return np.zeros(ensemble.chains, bool)
        return ~np.isnan(ensemble.read(path, np.s_[:, 0]))

    def rate(path: str, chains: np.ndarray) -> float:
        if not chains.any() or path not in ensemble.shapes:
            return math.nan
        return sum(int(slab[chains].sum()) for slab in ensemble.slabs(path)) / int(ensemble.lengths[chains].sum())

    with_flow = chains_with(LOG_WEIGHT)
    with_hmc = ~with_flow | chains_with(TARGET_LOG_WEIGHT)
    return rate(ACCEPTED, with_flow if with_flow.any() else with_hmc), rate(HMC_ACCEPTED, with_hmc)


def longest_without(ensemble: Ensemble, *paths: str) -> int:
    """Return the longest run of draws at which none of the moves with these series of fates was accepted."""

    def rejected() -> Iterator[np.ndarray]:
        for slab in slabs(ensemble.shapes[ACCEPTED], size=2**20):  # `longest_run` needs several integers for each
            fates = [ensemble.read(path, np.s_[:, slab]) for path in paths if path in ensemble.shapes]
            yield ~np.any(fates, axis=0) & (np.arange(slab.start, slab.stop) < ensemble.lengths[:, None])

    return longest_run(rejected())
