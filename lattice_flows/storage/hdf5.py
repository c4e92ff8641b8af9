"""HDF5 files in which every array and attribute has a checksum."""

import json
import math
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np

from lattice_flows.storage.reading import SharedFile, read_any_index

_AS_JSON = {
    "theory",
    "config",
    "versions",
    "devices",
    "free_field",
    "seeds",
    "sources",
    "analysis",
    "signatures",
    "reweighting",
}
_CHECKSUM = "_crc32"
_HDF5 = ("v110", "v110")  # from this version on, HDF5 checksums its own metadata
_CHUNK_BYTES = 2**20  # the size of HDF5's cache of chunks
_FLETCHER_BYTES = 4  # of the checksum at a chunk's end
_CHUNK_ENTRIES = 2**15  # of a series; a segment holds about ten such chunks
_LONG = 16  # chunks, beside which the room that is wasted in the last does not matter


def create(stream: IO[bytes]) -> h5py.File:
    """HDF5's own, larger cache of chunks would not stay in the processor's, and writing would take twice as long."""
    return h5py.File(stream, "w", libver=_HDF5, rdcc_nbytes=_CHUNK_BYTES)


def reopen(stream: IO[bytes]) -> h5py.File:
    """Add to a file that `atomic` has yet to put in place."""
    return h5py.File(stream, "r+", libver=_HDF5)


def create_array(file: h5py.File, name: str, shape: tuple[int, ...], dtype: Any) -> h5py.Dataset:
    """Add a checksummed array, in chunks that span the first axis and a stretch of the second."""
    if not shape or not math.prod(shape):
        compact = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        compact.set_layout(h5py.h5d.COMPACT)  # it then lies in the metadata, under their checksum
        kind, space = h5py.h5t.py_create(np.dtype(dtype), logical=True), h5py.h5s.create_simple(shape)
        file[name] = h5py.Dataset(h5py.h5d.create(file.id, None, kind, space, dcpl=compact))
        return file[name]
    room = max(_CHUNK_BYTES // (np.dtype(dtype).itemsize * math.prod(shape[2:])), 1)
    chunks, stretch = list(shape), _regular_stretch(shape, room)
    for axis, length in enumerate(shape[:2]):
        count = math.ceil(length / room)
        chunks[axis] = math.ceil(length / count)  # equal chunks waste no room in the last
        room = max(room // chunks[axis], 1)
    if stretch and (shape[1] % stretch == 0 or shape[1] > _LONG * stretch):
        chunks[:2] = shape[0], stretch
    fill = np.nan if np.issubdtype(dtype, np.floating) else None
    return file.create_dataset(name, shape, dtype, chunks=tuple(chunks), fletcher32=True, fillvalue=fill)


def draws_in_a_chunk(chains: int) -> int:
    """Series that are cut at multiples of this can be joined by copying their chunks as they are."""
    return 1 << max(_CHUNK_ENTRIES // chains, 1).bit_length() - 1


def _regular_stretch(shape: tuple[int, ...], room: int) -> int:
    """Return a chunk's length along the second axis that does not depend on the array's, or 0 if there is none."""
    if len(shape) < 2 or room < shape[0]:
        return 0
    return min(1 << (room // shape[0]).bit_length() - 1, draws_in_a_chunk(shape[0]))


def write_arrays(file: h5py.File, arrays: Mapping[str, Any]) -> None:
    for name, value in arrays.items():
        create_array(file, name, np.shape(value), np.asarray(value).dtype)[...] = value


def write_attrs(file: h5py.File, attrs: Mapping[str, Any]) -> None:
    for name, value in attrs.items():
        if name in _AS_JSON:
            value = json.dumps(value)
        if isinstance(value, str):  # with a fixed length, since HDF5 keeps other strings where no checksum covers them
            file.attrs[name + _CHECKSUM] = zlib.crc32(value.encode())  # it does so with long ones in any case
            value = np.array(value.encode(), h5py.string_dtype(length=max(len(value.encode()), 1)))
        file.attrs[name] = value


class CheckedFile:
    """An open HDF5 file, as it is stored. It takes no lock, and keeps its content even if a run replaces the file."""

    def __init__(self, source: str | Path | IO[bytes]) -> None:
        self.name = str(source) if isinstance(source, str | Path) else "the ensemble"
        self.stream = SharedFile(Path(source).expanduser().open("rb") if isinstance(source, str | Path) else source)
        self._file: Any = None
        self._arrays: dict[str, h5py.Dataset] = {}  # while one is open, HDF5 keeps its last chunks

    def open(self) -> None:
        with self.blamed():
            self._file = h5py.File(self.stream, "r", rdcc_nbytes=_CHUNK_BYTES)

    def attribute(self, name: str) -> Any:
        """Return one attribute, or None if there is none of that name."""
        with self.blamed():
            value, checksum = self._file.attrs.get(name), self._file.attrs.get(name + _CHECKSUM)
            if not isinstance(value, bytes):
                value = np.asarray(value).tolist()
            elif checksum in (None, zlib.crc32(value)):
                value = value.decode()
            else:
                raise ValueError(f"the attribute {name} fails its checksum")
            return json.loads(value) if name in _AS_JSON else value

    def attributes(self) -> dict[str, Any]:
        with self.blamed():
            names = [name for name in self._file.attrs if not name.endswith(_CHECKSUM)]
        return {name: self.attribute(name) for name in names}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of every array, by its path."""
        found = {}

        def note(path: bytes, info: Any) -> None:  # h5py's plain objects are slow to make
            if info.type == h5py.h5o.TYPE_DATASET:
                found[path.decode()] = h5py.h5d.open(self._file.id, path).shape

        with self.blamed():
            h5py.h5o.visit(self._file.id, note, info=True)
        return found

    def read(self, path: str, index: Any = ()) -> np.ndarray:
        """Return an array, or the part of it that any NumPy index selects."""
        array = self._array(path)

        def read_plain(plain: Any) -> np.ndarray:
            with self.blamed():
                return np.asarray(array[plain])

        return read_any_index(read_plain, array.shape, index)

    def copy_chunks(self, path: str, goal: h5py.Dataset, first: int) -> int:
        """Copy the whole chunks of a series, with their checksums unread, to this draw of another and on.

        Return the number of draws copied, which is 0 if the chunks do not fit.
        """
        array = self._array(path)
        if not goal.chunks or array.chunks != goal.chunks or len(goal) != goal.chunks[0] or first % goal.chunks[1]:
            return 0
        stretch, rest = goal.chunks[1], (0,) * (goal.ndim - 2)
        whole = array.shape[1] - array.shape[1] % stretch
        room = bytearray(math.prod(goal.chunks) * goal.dtype.itemsize + _FLETCHER_BYTES)
        for draw in range(0, whole, stretch):
            with self.blamed():
                filters, data = array.id.read_direct_chunk((0, draw, *rest), out=room)
            goal.id.write_direct_chunk((0, first + draw, *rest), data, filters)
        return whole

    def _array(self, path: str) -> h5py.Dataset:
        if path not in self._arrays:
            with self.blamed():
                self._arrays[path] = self._file[path]
        return self._arrays[path]

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Report whatever goes wrong inside as damage to the file."""
        try:
            yield
        except (OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError) as error:
            reason = str(error).splitlines()[0]
            fix = "restore it from a copy, or delete it and run again"
            raise ValueError(f"{self.name} is truncated or damaged ({reason}); {fix}") from error

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self.stream.close()
