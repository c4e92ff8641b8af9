"""Saving a run's draws as it goes."""

import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np

from lattice_flows.device.mesh import own_chains, wait_for_all
from lattice_flows.sampling.sampler import Block
from lattice_flows.storage import files
from lattice_flows.storage.attributes import CheckpointAttributes, EnsembleAttributes
from lattice_flows.storage.files import Content, attributes_if_ours
from lattice_flows.storage.hdf5 import draws_in_a_chunk
from lattice_flows.storage.joining import Piece
from lattice_flows.storage.layout import series_by_path
from lattice_flows.storage.pieces import AUDIT_CHECKPOINT, SEGMENTS, pieces, segment_path, segments, share_path, shares
from lattice_flows.workflow.resources import DRAWS_PER_STATE

_SEGMENT_BYTES = 2**26  # of draws that may wait in a process's memory


class Segments:
    """Collects the blocks of this process's chains, and writes them. The `leader` adds the state of all chains.

    A state can be far larger than the draws between two saves. So until a segment's draws outweigh it, they stay
    here too, and the next save replaces that segment by a longer one.

    The leader writes in a thread of its own, so that the devices need not wait for the disk.
    """

    def __init__(
        self, folder: Path, chains: int, beside_draws: Callable[[Block], Content[EnsembleAttributes]], *, leader: bool
    ) -> None:
        self._folder, self._chains, self._beside_draws, self._leader = folder, chains, beside_draws, leader
        self._final, self._least_bytes = pieces(folder), 0
        self._waiting: list[dict[str, np.ndarray]] = []
        self._waiting_bytes = 0  # in all processes
        self._writing: Future[None] | None = None
        self.fresh: list[Path] = []
        """The segments that this job has written."""

    def add(self, block: Block) -> None:
        if not self._waiting:
            self._first_draw = block.first
        self._waiting.append(series := series_by_path(block.draws))
        self._waiting_bytes += self._chains * sum(a.itemsize * math.prod(a.shape[1:]) for a in series.values())
        self._last_block = block

    @property
    def full(self) -> bool:
        """Whether to save now. If it can soon, a segment ends where the chunks of the joined file do."""
        limit = max(_SEGMENT_BYTES * jax.process_count(), self._least_bytes)
        ends_a_chunk = self._last_block.stop % draws_in_a_chunk(self._chains) == 0
        return self._waiting_bytes > (limit if ends_a_chunk else 1.25 * limit)

    def save(self) -> None:
        """Begin to write what has been added. Every process must call this together."""
        if self._waiting:
            path, state_bytes = self._write()
            self._least_bytes = DRAWS_PER_STATE * state_bytes
            if self._waiting_bytes >= self._least_bytes:
                self._keep(path)

    def wait(self) -> None:
        """Return once all that was saved is on disk, or raise what went wrong."""
        if writing := self._writing:
            wait([writing])  # if this is interrupted, the next call must wait again
            self._writing = None
            writing.result()

    def parts(self) -> list[Piece]:
        """Return all draws in order. Every process must call this together."""
        if self._waiting and jax.process_count() > 1:  # the leader can see the others' draws only on disk
            self._keep(self._write()[0])
        self.wait()
        if not self._waiting:
            return [*self._final]
        attrs, others = self._beside_draws(self._last_block)
        return [*self._final, Content(attrs, {**self._series(), **others})]

    def _series(self) -> dict[str, np.ndarray]:
        return {path: np.concatenate([block[path] for block in self._waiting], 1) for path in self._waiting[0]}

    def _write(self) -> tuple[Path, int]:
        """Return the segment, and the bytes beside its draws. It is written last, so its shares are never missing."""
        attrs, others = self._beside_draws(self._last_block)
        path, own = segment_path(self._folder, self._first_draw, self._last_block.stop), own_chains(self._chains)
        series = self._series() if own else {}
        self.wait()
        wait_for_all()  # or the leader's tidying up after the last segment could delete the shares of this one
        if own and not self._leader:
            _save(share_path(path, own.start), Content(attrs, series))
        wait_for_all()
        if self._leader:
            thread = ThreadPoolExecutor(1)
            self._writing = thread.submit(self._replace_others, path, Content(attrs, {**series, **others}))
            thread.shutdown(wait=False)
        return path, sum(array.nbytes for array in others.values())

    def _replace_others(self, path: Path, content: Content[EnsembleAttributes]) -> None:
        _save(path, content)
        self.remove_others(path)

    def _keep(self, path: Path) -> None:
        self._final.append(path)
        self.fresh.append(path)
        self._waiting, self._waiting_bytes = [], 0

    def remove_others(self, *kept: Path) -> None:
        """Delete the segments that are not part of the run: superseded ones, and any beyond a gap."""
        self._remove_all_but({*self._final, *kept})

    def remove_all(self) -> None:
        """Delete what the run wrote into the folder of segments, and that folder if nothing else is in it."""
        self._remove_all_but(set())
        if attributes_if_ours(self._folder / AUDIT_CHECKPOINT, CheckpointAttributes):
            (self._folder / AUDIT_CHECKPOINT).unlink()
        with suppress(OSError):
            (self._folder / SEGMENTS).rmdir()

    def _remove_all_but(self, kept: set[Path]) -> None:
        for path, segment in ({path: path for path in segments(self._folder)} | shares(self._folder)).items():
            if segment not in kept and (path in self.fresh or _is_segment(path)):
                path.unlink()


def _save(path: Path, content: Content[EnsembleAttributes]) -> None:
    files.save(path, content, overwrite=_is_segment(path))


def _is_segment(path: Path) -> bool:
    """A user's file may have a segment's name, and may even be an ensemble; but then it has been analyzed."""
    attrs = attributes_if_ours(path, EnsembleAttributes)
    return attrs is not None and attrs.analysis is None
