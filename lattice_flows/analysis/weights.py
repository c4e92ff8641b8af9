"""What importance weights say about the flow that proposed them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy

from lattice_flows.analysis.estimate import Estimate
from lattice_flows.analysis.table import mean_of

_TAIL = 2**14  # weights kept for the tail's fit, which takes 3√N of them
_FIRST = 2**16  # weights kept for the bridge; their share of its error is then below 0.4%
_HEAVY_TAIL = 0.7  # the index above which no practical number of draws gives a reliable mean (Vehtari et al.)
_LARGE = 20  # times the mean; a weight below this does no harm, whatever the tail's shape
_FAIR_ESS = 0.1  # above this, a flow is good enough that more draws are the cheapest cure
_FAR_ABOVE = 100  # times the mean; a sound flow gives a few thousand of the target's fields no such weight
_LOG_Z_SLACK = 0.05  # since the audit's short chains understate their error
LOG_Q_ROUNDING = 1e-7
"""For each site, in float32."""
MIN_EFFECTIVE_WEIGHTS = 100
"""With fewer, even log ⟨w⟩ has no Gaussian error."""


class Flaw(NamedTuple):
    """Why estimates from some weights cannot be trusted."""

    text: str
    needs_only_more_draws: bool = False


@dataclass(frozen=True)
class ImportanceWeights:
    """A summary of log-weights. −inf marks a proposal that was not finite, and NaN no proposal at all."""

    count: int
    nonfinite: int
    log_mean: float
    ess: float
    largest: np.ndarray  # the largest weights over the mean, in rising order
    first: np.ndarray  # the first proposals' weights over the mean

    @classmethod
    def of(cls, slabs: Iterable[np.ndarray]) -> ImportanceWeights:
        count = nonfinite = 0
        top, first, log_sums = np.empty(0), np.empty(0), np.full(2, -np.inf)
        for slab in slabs:
            finite = slab[np.isfinite(slab)]
            if first.size < _FIRST:
                first = np.append(first, slab[~np.isnan(slab)][: _FIRST - first.size])
            count += int((~np.isnan(slab)).sum())
            nonfinite += int(np.isinf(slab).sum())
            if finite.size:
                w = np.exp(finite - finite.max())
                log_sums = np.logaddexp(log_sums, np.log([w.sum(), w @ w]) + finite.max() * np.array([1, 2]))
                top = np.concatenate([top, finite])
                top = np.partition(top, -_TAIL)[-_TAIL:] if top.size > _TAIL else top
        if not top.size:
            return cls(count, nonfinite, math.nan, math.nan if not count else 0.0, top, top)
        log_mean = float(log_sums[0]) - math.log(count)
        ess = min(math.exp(2 * log_sums[0] - log_sums[1]) / count, 1.0)
        return cls(count, nonfinite, log_mean, ess, np.exp(np.sort(top) - log_mean), np.exp(first - log_mean))

    @property
    def maximum(self) -> float:
        """The largest weight over the mean."""
        return float(self.largest[-1]) if self.largest.size else math.nan

    @property
    def tail_index(self) -> float:
        """Pareto's k of the largest weights (Vehtari et al., arXiv:1507.02646): moments exist below order 1/k.

        The tail is the largest 3√N weights, or the largest fifth. Unlike ArviZ, we do not pull k towards ½.
        """
        size = int(min(self.count / 5, 3 * math.sqrt(self.count), self.largest.size - 1))
        excess = self.largest[-size:] - self.largest[-size - 1] if size >= 10 else np.zeros(1)
        quartile = excess[max(int(size / 4 + 0.5) - 1, 0) % len(excess)]
        if quartile <= 0:
            return math.nan
        # Zhang and Stephens (2009): average the scale over its profile likelihood.
        grid = 30 + math.isqrt(size)
        theta = 1 / excess[-1] + (1 - np.sqrt(grid / (np.arange(grid) + 0.5))) / (3 * quartile)
        k = np.log1p(-theta[:, None] * excess).mean(1)
        likelihood = size * (np.log(-theta / k) - k - 1)
        return float(np.log1p(-np.average(theta, weights=np.exp(likelihood - likelihood.max())) * excess).mean())

    @property
    def heavy_tailed(self) -> bool:
        """Whether single weights matter to the variance and the tail promises larger ones.

        The index alone would also condemn weights that all lie within a few percent of each other.
        """
        share = self.maximum**2 * self.ess / max(self.count, 1)  # of the largest weight in Σw²
        return self.maximum > _LARGE and (self.tail_index > _HEAVY_TAIL or share > 0.5)

    @property
    def flaw(self) -> Flaw | None:
        """Why estimates from these weights cannot be trusted, if they cannot."""
        if self.heavy_tailed:
            largest = f"largest {self.maximum:.3g} times the mean"
            return Flaw(f"the weights have a heavy tail (index {self.tail_index:.2f}, {largest})")
        if not self.count * self.ess >= MIN_EFFECTIVE_WEIGHTS:
            text = f"the weights amount to fewer than {MIN_EFFECTIVE_WEIGHTS} effective samples"
            return Flaw(text, needs_only_more_draws=self.ess > _FAIR_ESS)
        return None

    @property
    def log_z(self) -> Estimate:
        """log ⟨w⟩, with the error of independent draws."""
        error = math.sqrt(max(1 / self.ess - 1, 0) / max(self.count - 1, 1))
        return Estimate(self.log_mean, error, 0.5, 0.0)


@dataclass(frozen=True)
class TargetSide:
    """The weights of fields that come from the target, not from the flow."""

    ess: float
    log_z: Estimate
    missed: float  # the share of the target whose weight exceeds every proposal's, and by far the mean
    overlap: float = 0.0  # the independent fields that carry `log_z`, on the side that has fewer

    @classmethod
    def of(cls, log_weight: np.ndarray, own: ImportanceWeights) -> TargetSide:
        """`log_weight` is (chain, draw). Under the target p, ⟨w⟩/Z = 1/ESS, and Z = ⟨w/(w + c)⟩_q / ⟨1/(w + c)⟩_p.

        That bridge (Bennett, 1976) has bounded terms. The plain ⟨1/w⟩ would condemn a flow for being a little wide.
        """
        log_weight = log_weight[~np.isnan(log_weight).all(1)]
        found = log_weight[~np.isnan(log_weight)]
        if not np.isfinite(found).any() or math.isnan(own.log_mean):
            return cls(0.0, Estimate.unknown("the flow gives no finite weight"), 1.0)
        with np.errstate(all="ignore"):
            relative, theirs = np.exp(found - own.log_mean), mean_of(scipy.special.expit(own.log_mean - log_weight))
            ours = own.first / (own.first + 1)
            ratio = ours.mean() / theirs.mean
            error = math.hypot(theirs.error / theirs.mean, ours.std() / ours.mean() / math.sqrt(ours.size))
            log_z = Estimate(own.log_mean + float(np.log(ratio)), error, reason=theirs.reason)
            ess = float((1 if theirs.reason else ratio) / relative.mean())
        overlap = 0.0 if theirs.reason else min(ours.sum(), theirs.mean * found.size / (2 * theirs.tau_int))
        return cls(min(ess, 1.0), log_z, float((relative > max(3 * own.maximum, _FAR_ABOVE)).mean()), float(overlap))

    def flaw(self, own: ImportanceWeights) -> Flaw | None:
        """Why the flow's own weights mislead, if they do. With so few fields, only a gross difference counts."""
        if self.missed > 0:
            return Flaw(
                f"the flow misses part of the distribution: {self.missed:.1%} of the reference chains' fields "
                "have weights far above any proposal's"
            )
        if self.ess < own.ess / 4 and self.ess < _FAIR_ESS:
            return Flaw(
                f"the ESS is {own.ess:.1%} on the flow's proposals but {self.ess:.1%} on the reference chains' fields"
            )
        gap = self.log_z.mean - own.log_mean
        if own.ess > 2 * _FAIR_ESS and abs(gap) > 5 * math.hypot(self.log_z.error, own.log_z.error) + _LOG_Z_SLACK:
            return Flaw(f"log Z differs by {gap:.2f} between the flow's proposals and the reference chains' fields")
        return None
