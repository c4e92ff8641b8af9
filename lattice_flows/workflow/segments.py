"""Saving a run's draws as it goes."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from lattice_flows.sampling.sampler import Block
from lattice_flows.storage import files
from lattice_flows.storage.attributes import CheckpointAttributes, EnsembleAttributes
from lattice_flows.storage.files import Content, attributes_if_ours
from lattice_flows.storage.hdf5 import draws_in_a_chunk
from lattice_flows.storage.joining import Piece
from lattice_flows.storage.layout import series_by_path
from lattice_flows.storage.pieces import AUDIT_CHECKPOINT, SEGMENTS, pieces, segment_path, segments
from lattice_flows.workflow.resources import DRAWS_PER_STATE

_SEGMENT_BYTES = 2**26  # of draws that may wait in memory


class Segments:
    """Collects blocks of draws, and writes them with the chains' state. Only the `leader` touches the disk.

    A state can be far larger than the draws between two saves. So until a segment's draws outweigh it, they stay
    here too, and the next save replaces that segment by a longer one.
    """

    def __init__(
        self, folder: Path, beside_draws: Callable[[Block], Content[EnsembleAttributes]], *, leader: bool
    ) -> None:
        self._folder, self._beside_draws, self._leader = folder, beside_draws, leader
        self._final, self._least_bytes = pieces(folder), 0
        self._waiting: list[dict[str, np.ndarray]] = []
        self._waiting_bytes = 0
        self.fresh: list[Path] = []
        """The segments that this process has written."""

    def add(self, block: Block) -> None:
        if not self._waiting:
            self._first_draw = block.first
        self._waiting.append(series_by_path(block.draws))
        self._waiting_bytes += sum(array.nbytes for array in self._waiting[-1].values())
        self._last_block = block

    @property
    def full(self) -> bool:
        """Whether to save now. If it can soon, a segment ends where the chunks of the joined file do."""
        limit, last = max(_SEGMENT_BYTES, self._least_bytes), self._last_block
        ends_a_chunk = last.stop % draws_in_a_chunk(len(last.draws.accepted)) == 0
        return self._waiting_bytes > (limit if ends_a_chunk else 1.25 * limit)

    def save(self) -> None:
        """Every process must call this together."""
        if not self._waiting:
            return
        content, path = self._content(), segment_path(self._folder, self._first_draw, self._last_block.stop)
        if self._leader:
            files.save(path, content, overwrite=_is_segment(path))
            self.remove_others(path)
        state_bytes = sum(array.nbytes for array in content.arrays.values()) - self._waiting_bytes
        self._least_bytes = DRAWS_PER_STATE * state_bytes
        if self._waiting_bytes >= self._least_bytes:
            self._final.append(path)
            self.fresh.append(path)
            self._waiting, self._waiting_bytes = [], 0

    def parts(self) -> list[Piece]:
        """Return all draws in order. Every process must call this together."""
        return [*self._final, self._content()] if self._waiting else [*self._final]

    def _content(self) -> Content[EnsembleAttributes]:
        attrs, others = self._beside_draws(self._last_block)
        series = {path: np.concatenate([block[path] for block in self._waiting], 1) for path in self._waiting[0]}
        return Content(attrs, {**series, **others})

    def remove_others(self, *kept: Path) -> None:
        """Delete the segments that are not part of the run: superseded ones, and any beyond a gap."""
        _remove(set(segments(self._folder)) - {*self._final, *kept})

    def remove_all(self) -> None:
        """Delete what the run wrote into the folder of segments, and that folder if nothing else is in it."""
        _remove(segments(self._folder))
        if attributes_if_ours(self._folder / AUDIT_CHECKPOINT, CheckpointAttributes):
            (self._folder / AUDIT_CHECKPOINT).unlink()
        with suppress(OSError):
            (self._folder / SEGMENTS).rmdir()


def _remove(paths: Iterable[Path]) -> None:
    for path in filter(_is_segment, paths):
        path.unlink()


def _is_segment(path: Path) -> bool:
    """A user's file may have a segment's name, and may even be an ensemble; but then it has been analyzed."""
    attrs = attributes_if_ours(path, EnsembleAttributes)
    return attrs is not None and attrs.analysis is None
