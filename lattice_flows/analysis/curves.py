"""Arrays of estimates, from sums that each chain has kept, with errors from the scatter of the chains."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

MIN_CHAINS = 8  # for a jackknife over them
TOO_FEW_CHAINS = f"their errors need {MIN_CHAINS} chains; raise sample.chains, or merge runs"
_MAX_BLOCKS = 64  # of chains; each costs a Fourier transform, and more would hardly improve the error


class Curve(NamedTuple):
    """Means and their one-sigma errors. Both are NaN where there is no estimate."""

    mean: np.ndarray
    error: np.ndarray

    @classmethod
    def unknown(cls, shape: tuple[int, ...]) -> Curve:
        return cls(np.full(shape, np.nan), np.full(shape, np.nan))


def in_blocks(of_chains: np.ndarray) -> np.ndarray:
    """Add up the sums of consecutive chains, if there are many."""
    chains = len(of_chains)
    return np.add.reduceat(of_chains, np.linspace(0, chains, min(chains, _MAX_BLOCKS), endpoint=False).astype(int))


def jackknife(
    function: Callable[[Any], np.ndarray], blocks: Sequence[np.ndarray], shifted: Sequence[Any] = ()
) -> Curve:
    """Evaluate a function of several sums, leaving out each block in turn.

    No error is smaller than what the `shifted` sums make of it.
    """
    totals, count = [of_blocks.sum(0) for of_blocks in blocks], len(blocks[0])
    mean = function(totals)
    without_one = (
        [total - of_blocks[n] for total, of_blocks in zip(totals, blocks, strict=True)] for n in range(count)
    )
    variance = sum((function(sums) - mean) ** 2 for sums in without_one) * (count - 1) / count
    unseen = sum((function(sums) - mean) ** 2 for sums in shifted)
    return Curve(mean, np.asarray(np.maximum(variance, unseen)) ** 0.5)
