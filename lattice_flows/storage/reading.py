"""Reading a file from several processes at once, and reading an array with any NumPy index."""

import io
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_COPY_BYTES = 2**24


class SharedFile(io.RawIOBase):
    """An open file whose position is this object's own. That of a plain file is shared with every forked process."""

    def __init__(self, file: IO[bytes]) -> None:
        file.flush()
        self._file, self._position = file, 0
        self._name = Path(file.name).absolute() if isinstance(file.name, str) else None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = 0 if whence == os.SEEK_SET else self._position if whence == os.SEEK_CUR else self._size
        self._position = origin + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self._file.fileno(), [buffer], self._position)
        self._position += count
        return count

    def close(self) -> None:
        self._file.close()
        super().close()

    @property
    def _size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def content(self) -> Iterator[bytes]:
        """Yield the whole content."""
        return (os.pread(self._file.fileno(), _COPY_BYTES, start) for start in range(0, self._size, _COPY_BYTES))

    def path(self) -> Path | None:
        """Return the file's name, unless it has none or another file has taken it."""
        there = (
            self._name and self._name.exists() and os.path.samestat(self._name.stat(), os.fstat(self._file.fileno()))
        )
        return self._name if there else None

    def is_hdf5(self) -> bool:
        """The signature stands at the start, or after a user block of 512 bytes times a power of two."""
        starts = (0, *(2**power for power in range(9, self._size.bit_length())))
        return any(os.pread(self._file.fileno(), len(_SIGNATURE), start) == _SIGNATURE for start in starts)


def read_any_index(read: Callable[[Any], np.ndarray], shape: tuple[int, ...], index: Any) -> np.ndarray:
    """Return array[index] as NumPy would, given a `read` that takes only rising slices, as HDF5 does.

    A bad index raises NumPy's own IndexError.
    """
    entries = index if isinstance(index, tuple) else (index,)
    result = np.broadcast_to(False, shape)[index]
    if all(isinstance(entry, slice) and (entry.step or 1) > 0 for entry in entries):
        return read(index)

    # Find the positions that each axis needs, and the same index for an array of only those.
    entries = tuple(part for entry in entries for part in _by_axis(entry))
    left_out = len(shape) - sum(entry is not None and entry is not ... for entry in entries)
    needed: list[np.ndarray] = []
    local: list[Any] = []
    for entry in entries if any(entry is ... for entry in entries) else (*entries, ...):
        if entry is None or entry is ...:
            needed += [np.arange(length) for length in shape[len(needed) :][: left_out * (entry is ...)]]
            local.append(entry)
        else:
            positions = np.arange(shape[len(needed)])[entry]
            needed.append(np.unique(positions))
            is_slice = isinstance(entry, slice)
            local.append(
                slice(None, None, np.sign(entry.step or 1)) if is_slice else needed[-1].searchsorted(positions)
            )
    if not np.size(result):
        return np.empty(np.shape(result), read(np.s_[:0]).dtype)
    return np.asarray(_read_product(read, needed)[tuple(local)])


def _by_axis(entry: Any) -> tuple[Any, ...]:
    """A mask stands for one list of positions on each of its axes."""
    is_mask = not (entry is None or entry is ... or isinstance(entry, slice)) and np.asarray(entry).dtype == bool
    if is_mask and not np.ndim(entry):
        raise IndexError("a lone True or False is no index here; give numbers, slices or a mask of an axis")
    return np.nonzero(entry) if is_mask else (entry,)


def _read_product(read: Callable[[Any], np.ndarray], needed: list[np.ndarray]) -> np.ndarray:
    """Read every combination of rising positions. HDF5 takes one list, so the other axes are read from end to end."""
    if not needed:
        return read(())
    steps = [int(np.gcd.reduce(np.diff(positions))) or 1 for positions in needed]
    spans = [np.arange(p[0], p[-1] + 1, step) for p, step in zip(needed, steps, strict=True)]
    plain: list[Any] = [slice(span[0], span[-1] + 1, step) for span, step in zip(spans, steps, strict=True)]
    sparsest = max(range(len(needed)), key=lambda axis: len(spans[axis]) / len(needed[axis]))
    if len(spans[sparsest]) > len(needed[sparsest]):
        plain[sparsest] = spans[sparsest] = needed[sparsest]
    block = read(tuple(plain))
    for axis, (span, positions) in enumerate(zip(spans, needed, strict=True)):
        block = block if len(span) == len(positions) else block.take(span.searchsorted(positions), axis)
    return block
