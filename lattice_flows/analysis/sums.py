"""What an ensemble's chains have added up as they went, arranged in independent blocks of draws."""

import hashlib
import json
import math
from collections.abc import Iterable

import numpy as np

from lattice_flows.analysis.blocks import MIN_BLOCKS, Blocks, Starts, common_starts, power_of_two, regrouped, starts_of
from lattice_flows.analysis.curves import MAX_BLOCKS
from lattice_flows.analysis.table import mean_of
from lattice_flows.storage import Ensemble
from lattice_flows.storage.layout import BIN_DRAWS, OBSERVABLES, SLICE_TOTALS, SUMMED_DRAWS, SUMS

TOO_FEW_BLOCKS = f"their errors need {MIN_BLOCKS} independent stretches of draws; make more draws or more chains"
_BLOCKS = 1024  # about; a covariance matrix needs many times as many as it has rows
_TAUS_IN_A_BLOCK = 32  # neighbouring blocks are then so nearly independent that an error is right to 2%
_TRIED = 2**17  # draws from which τ_int is found for that


def name_of(ensemble: Ensemble) -> str:
    """Return a name that ensembles share only if they begin with the same draws."""
    attrs = ensemble.attrs
    identity = json.dumps([attrs.theory, attrs.seeds, attrs.algorithm, attrs.model])
    return "phi4_" + hashlib.sha256(identity.encode()).hexdigest()[:8]


def blocks_of(ensemble: Ensemble) -> Blocks:
    """Return the blocks that all of an ensemble's estimates share.

    Runs of other theories with the same seed use the same random numbers, so they share the blocks' name too.
    """
    source = "draws_" + hashlib.sha256(repr((ensemble.attrs.seeds, ensemble.lengths.tolist())).encode()).hexdigest()[:8]
    first = np.s_[:, : max(_TRIED // ensemble.chains, 1024)]
    m, *others = (ensemble.read(f"{OBSERVABLES}/{name}", first) for name in ("magnetization", "phi2", "action_density"))
    times = [mean_of(series).tau_int for series in (m, abs(m), *others)]
    size = max(_TAUS_IN_A_BLOCK * np.nan_to_num(times).max(), ensemble.draws / _BLOCKS)
    return Blocks(source, ensemble.lengths, power_of_two(size))


class StoredSums:
    """The sums of whole chains, or of an imported ensemble's stretches, in at most MAX_BLOCKS blocks."""

    def __init__(self, ensemble: Ensemble, blocks: Blocks) -> None:
        lengths = ensemble.read(SUMMED_DRAWS) if SUMMED_DRAWS in ensemble.shapes else ensemble.lengths
        self._ensemble, self._stored = ensemble, starts_of(lengths)
        starts = common_starts(self._stored, blocks.starts)
        self.starts = starts[:: math.ceil(len(starts) / MAX_BLOCKS)]

    def read(self, path: str) -> np.ndarray:
        return regrouped(self._ensemble.read(path), self._stored, self.starts)


def slice_power_in_blocks(ensemble: Ensemble, blocks: Blocks) -> tuple[Starts, np.ndarray]:
    """Return the slices' power in the smallest independent blocks that the file allows.

    Each chain has noted its running total at the end of some bins of draws. An older file has only the last.
    """
    if SLICE_TOTALS not in ensemble.shapes:
        stored = StoredSums(ensemble, blocks)
        return stored.starts, stored.read(f"{SUMS}/slice_power")
    places, sums = [], []
    chains = ensemble.read(SLICE_TOTALS), ensemble.read(BIN_DRAWS), ensemble.lengths, starts_of(ensemble.lengths)
    for totals, width, length, start in zip(*chains, strict=True):
        firsts = width * np.arange(len(totals))
        noted = np.isfinite(totals).all(1) & (firsts < length)
        places.append(start + np.r_[0, firsts[noted][:-1] + width])
        sums.append(np.diff(totals[noted], axis=0, prepend=0))
    stored_starts = np.concatenate(places)
    starts = common_starts(stored_starts, blocks.starts)
    return starts, regrouped(np.concatenate(sums), stored_starts, starts)


def series_in_blocks(slabs: Iterable[np.ndarray], blocks: Blocks) -> np.ndarray:
    """Add up a series that is given in consecutive (chain, draw) slabs. NaN counts as 0."""
    sums, first = np.zeros(len(blocks.starts)), 0
    for slab in slabs:
        sums += np.bincount(blocks.of_draws(first, slab.shape[1]).ravel(), np.nan_to_num(slab).ravel(), len(sums))
        first += slab.shape[1]
    return sums
