"""Refusing at once a job that cannot fit the memory or the free disk."""

import shutil
from pathlib import Path

import numpy as np

from lattice_flows.config.settings import Settings
from lattice_flows.device.memory import memory_limit
from lattice_flows.sampling.algorithms import CHAINS, AuditSize
from lattice_flows.theory import Theory

DRAWS_PER_STATE = 4
"""A segment is final once its draws take this many times the room of the chains' state."""
_SERIES_BYTES_PER_DRAW = 96  # seven doubles, five singles and the fates, with room for the file's own tables
# Estimates, in bytes for each site of each chain
_STATE_BYTES = 12  # the field, and the sums of its Fourier modes
_SNAPSHOT_BYTES = 20  # the further sums of a theory with profiles, several components or a twist
_PROPOSAL_BYTES = 24  # while the flow updates it
_MOVE_BYTES = 120  # while the reference moves do
_PLANNING_BYTES = 16  # for each site and each of its neighbours, while a flow's plan is made


def check_resources(theory: Theory, settings: Settings, folder: Path, *, new_draws: int) -> None:
    sample, new_draws = settings.sample, max(new_draws, 0)
    chains = sample.chains or CHAINS
    size, is_wider = theory.size, theory.terms is None or bool(theory.labels)
    state = (_STATE_BYTES + is_wider * _SNAPSHOT_BYTES) * chains * size
    draw = _SERIES_BYTES_PER_DRAW + (4 * size / (sample.thin or 1) if sample.fields else 0)

    own = chains * (_MOVE_BYTES if sample.chosen and sample.chosen.uses_reference_moves else _PROPOSAL_BYTES)
    working = max(own, AuditSize.of(size).chains * _MOVE_BYTES)
    neighbours = sum(int(np.max(sizes[0])) for sizes in (settings.flow.neighbours, settings.flow.far) if sizes)
    planning = _PLANNING_BYTES * neighbours if sample.needs_flow else 0
    waiting = 2 * min(DRAWS_PER_STATE * state, new_draws * draw)  # to be saved, which copies them once
    memory, limit = size * working + theory.volume * planning + 2 * state + waiting, memory_limit()
    if memory > limit:
        raise MemoryError(
            f"{chains} chains on {theory.volume:,} sites need {memory / 1e9:.3g} GB of memory, and this job may use "
            f"{limit / 1e9:.3g} GB; lower sample.chains or theory.shape"
        )

    # The segments with their states, the file that joins them, and three more states: that file's, the last
    # segment's, and that of the one which replaces it.
    disk = (new_draws * (1 + 1 / DRAWS_PER_STATE) + sample.draws) * draw + 3 * state
    if new_draws and disk > (free := _free_bytes(folder)):
        raise OSError(
            f"sample.draws = {sample.draws:,} needs {disk / 1e9:.3g} GB in {folder}, where {free / 1e9:.3g} GB are "
            "free; lower it or sample.chains, raise sample.thin, or set sample.fields=false"
        )


def _free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(path for path in (folder, *folder.absolute().parents) if path.exists())).free
