"""Arrays of estimates, and their errors by a jackknife over independent blocks of draws."""

import math
from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from lattice_flows.analysis.blocks import BySource, Fluctuations, Starts, common_starts, regrouped
from lattice_flows.analysis.estimate import Estimate

MAX_BLOCKS = 64
"""Where each costs a Fourier transform of the lattice; more would hardly improve an error."""
_MAX_KEPT = 2**24  # fluctuations of one curve; the covariance of a larger one would fit no memory


class _Pair(NamedTuple):
    mean: np.ndarray
    error: np.ndarray


class Curve(_Pair):
    """An array of estimates, as the pair (mean, error). Both are NaN where there is no estimate."""

    fluctuations: BySource = MappingProxyType({})

    @classmethod
    def unknown(cls, shape: tuple[int, ...]) -> Curve:
        return cls(np.full(shape, np.nan), np.full(shape, np.nan))

    @classmethod
    def of(cls, estimates: Sequence[Estimate], shape: tuple[int, ...]) -> Curve:
        """Put estimates into an array, in C order."""
        mean, error = (np.reshape([getattr(one, name) for one in estimates], shape) for name in cls._fields)
        carried = {}
        for source in {source for one in estimates for source in one.fluctuations}:
            parts = [one.fluctuations.get(source) for one in estimates]
            starts = common_starts(*(part.starts for part in parts if part))
            columns = [regrouped(p.deviations, p.starts, starts) if p else np.zeros(len(starts)) for p in parts]
            carried[source] = Fluctuations(starts, np.stack(columns, 1).reshape(-1, *shape))
        return cls(mean, error).carrying(carried)

    def carrying(self, fluctuations: BySource) -> Curve:
        """Return the same curve with these fluctuations."""
        curve = Curve(*self)
        curve.fluctuations = dict(fluctuations)
        return curve

    def at(self, index: Any) -> Any:
        """Return one `Estimate`, or the `Curve` that a NumPy index selects, with its correlations."""
        chosen = np.arange(self.mean.size).reshape(self.mean.shape)[index]
        carried = {
            source: Fluctuations(starts, deviations.reshape(len(starts), -1)[:, chosen])
            for source, (starts, deviations) in self.fluctuations.items()
        }
        mean, error = self.mean[index], self.error[index]
        if np.ndim(chosen):
            return Curve(mean, error).carrying(carried)
        if math.isnan(error):
            return Estimate.unknown("the curve has no estimate there")
        return Estimate(float(mean), float(error), fluctuations=carried)


def in_blocks(of_chains: np.ndarray) -> np.ndarray:
    """Add up the sums of consecutive chains, if there are many."""
    chains = len(of_chains)
    return np.add.reduceat(of_chains, np.linspace(0, chains, min(chains, MAX_BLOCKS), endpoint=False).astype(int))


def jackknife(
    function: Callable[[Any], np.ndarray],
    blocks: Sequence[np.ndarray],
    shifted: Sequence[Any] = (),
    *,
    of_draws: tuple[str, Starts] | None = None,
    at_once: bool = False,
) -> Curve:
    """Evaluate a function of several sums, leaving out each block in turn, or `at_once` along a leading axis.

    No error is smaller than what the `shifted` sums make of it. `of_draws` names the blocks' source and starts, so that
    the curve can carry its fluctuations.
    """
    totals, count = [of_blocks.sum(0) for of_blocks in blocks], len(blocks[0])
    mean, pairs = function(totals), list(zip(totals, blocks, strict=True))
    changes: Any = (mean - function([total - of_blocks[n] for total, of_blocks in pairs]) for n in range(count))
    is_kept = np.size(mean) * count <= _MAX_KEPT
    if at_once:
        changes = mean - function([total - of_blocks for total, of_blocks in pairs])
    elif is_kept:
        changes = np.array(list(changes))
    variance = ((changes**2).sum(0) if at_once or is_kept else sum(c**2 for c in changes)) * (count - 1) / count
    unseen = sum((function(sums) - mean) ** 2 for sums in shifted)
    curve = Curve(mean, np.asarray(np.maximum(variance, unseen)) ** 0.5)
    return curve.carrying({of_draws[0]: Fluctuations(of_draws[1], changes)}) if of_draws and is_kept else curve
