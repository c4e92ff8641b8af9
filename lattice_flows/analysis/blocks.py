"""Stretches of the chains that are long enough to be independent. How estimates vary among them gives covariances.

A draw's *place* is its number when all chains are laid end to end, and a block is known by the place where it starts:

    chain 0: ├──────┼──────┼───┤   chain 1: ├──────┼──────┼───┤
    starts:  0      64     128              150    214    278

Blocks of different sizes fit into each other, since the sizes are powers of two.
"""

from collections.abc import Mapping
from functools import reduce
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

Starts = Int[np.ndarray, " block"]
MIN_BLOCKS = 8  # for a jackknife over them


class Fluctuations(NamedTuple):
    """What each block contributes to the deviation of some estimates from the truth, up to a factor for each."""

    starts: Starts
    deviations: Float[np.ndarray, "block *estimate"]


BySource = Mapping[str, Fluctuations]
"""By the name of the draws behind them. Draws of different names are independent."""


class Blocks(NamedTuple):
    """Each chain of an ensemble, cut into blocks of `size` draws. Its last block may be shorter."""

    source: str
    lengths: Int[np.ndarray, " chain"]
    size: int

    @property
    def _firsts(self) -> np.ndarray:
        return np.arange(0, self.lengths.max(), self.size)

    @property
    def starts(self) -> Starts:
        places = starts_of(self.lengths)[:, None] + self._firsts
        return places[self._firsts < self.lengths[:, None]]

    def of_draws(self, first: int, count: int) -> Int[np.ndarray, "chain draw"]:
        """Return the block of so many draws of each chain. Beyond a chain's end, that is its last."""
        draws = np.minimum(np.arange(first, first + count), self.lengths[:, None] - 1)
        return starts_of(-(-self.lengths // self.size))[:, None] + draws // self.size

    def fluctuations(self, deviations: Float[np.ndarray, "chain point"], spacing: int | np.ndarray) -> BySource:
        """Add up a series whose points lie `spacing` draws apart, which may be given for each chain."""
        sums, points = np.zeros((len(deviations), len(self._firsts))), deviations.shape[1]
        for one in np.unique(spacing):
            chains = slice(None) if np.ndim(spacing) == 0 else spacing == one
            edges = np.minimum(-(-self._firsts // one), points)
            has_points = np.diff(edges, append=points) > 0
            sums[chains] = has_points * np.add.reduceat(deviations[chains], np.minimum(edges, points - 1), axis=1)
        return {self.source: Fluctuations(self.starts, sums[self._firsts < self.lengths[:, None]])}


def starts_of(lengths: np.ndarray) -> Starts:
    """Return where consecutive stretches of these lengths start."""
    return np.cumsum(lengths) - lengths


def common_starts(*many: Starts) -> Starts:
    """Return the smallest blocks that consist of whole blocks of each kind."""
    return reduce(np.intersect1d, many)


def regrouped(sums: np.ndarray, starts: Starts, coarser: Starts) -> np.ndarray:
    """Turn sums over blocks into sums over larger ones."""
    return np.add.reduceat(sums, np.searchsorted(starts, coarser))


def power_of_two(least: float) -> int:
    """Return the first that is not below a number."""
    return 1 << max(int(np.ceil(least)) - 1, 0).bit_length()
