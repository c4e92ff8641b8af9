"""Saving a run's draws as it goes."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from lattice_flows.sampling.sampler import Block
from lattice_flows.storage.files import Reader, Record, is_ours, save_record
from lattice_flows.storage.layout import SEGMENTS, pieces, segments
from lattice_flows.workflow.defaults import DRAWS_PER_STATE
from lattice_flows.workflow.folder import AUDIT_CHECKPOINT

_SEGMENT_BYTES = 2**26


class Segments:
    """Collects blocks of draws, and writes them with the chains' state. Only the `leader` touches the disk.

    A state can be far larger than the draws between two saves. So until a segment's draws outweigh it, they stay
    here too, and the next save replaces that segment by a longer one.
    """

    def __init__(self, folder: Path, beside_draws: Callable[[Block], Record], *, leader: bool) -> None:
        self._folder, self._beside_draws, self._leader = folder, beside_draws, leader
        self._whole, self._waiting, self._least_bytes = pieces(folder), list[Block](), 0

    def add(self, block: Block) -> None:
        if self._waiting:  # only the last state is needed, and each holds a device's memory
            self._waiting[-1] = self._waiting[-1]._replace(state=None)  # type: ignore[arg-type]
        self._waiting.append(block)

    @property
    def full(self) -> bool:
        return self._bytes > max(_SEGMENT_BYTES, self._least_bytes)

    @property
    def _bytes(self) -> int:
        return sum(array.nbytes for block in self._waiting for array in block.series.values())

    def save(self) -> None:
        """Every process must call this together."""
        if not self._waiting:
            return
        record, path = self._record(), self._folder / SEGMENTS / f"{self._waiting[0].first}_{self._waiting[-1].stop}.h5"
        if self._leader:
            save_record(path, "ensemble", record, overwrite=_is_segment(path))
            self.remove_others(path)
        self._least_bytes = DRAWS_PER_STATE * (sum(array.nbytes for array in record.arrays.values()) - self._bytes)
        if self._bytes >= self._least_bytes:
            self._whole.append(path)
            self._waiting.clear()

    def parts(self) -> list[Path | Record]:
        """Return all draws in order. Every process must call this together."""
        return [*self._whole, self._record()] if self._waiting else [*self._whole]

    def _record(self) -> Record:
        blocks, rest = self._waiting, self._beside_draws(self._waiting[-1])
        series = {name: np.concatenate([block.series[name] for block in blocks], 1) for name in blocks[0].series}
        return Record(rest.attrs, series | rest.arrays)

    def remove_others(self, *kept: Path) -> None:
        """Delete the segments that are not part of the run: superseded ones, and any beyond a gap."""
        _remove(set(segments(self._folder)) - {*self._whole, *kept})

    def remove_all(self) -> None:
        """Delete what the run wrote into the folder of segments, and that folder if nothing else is in it."""
        _remove(set(segments(self._folder)))
        if is_ours(checkpoint := self._folder / SEGMENTS / AUDIT_CHECKPOINT, "checkpoint"):
            checkpoint.unlink()
        with suppress(OSError):
            (self._folder / SEGMENTS).rmdir()


def _remove(paths: set[Path]) -> None:
    for path in filter(_is_segment, paths):
        path.unlink()


def _is_segment(path: Path) -> bool:
    """A user's file may have a segment's name, and may even be an ensemble; but then it has been analyzed."""
    with suppress(ValueError, OSError), Reader(path, "ensemble") as reader:
        return "analysis" not in reader.attrs
    return False
