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

_AS_JSON = {"theory", "config", "versions", "devices", "free_field", "seeds", "sources", "analysis"}
_CHECKSUM = "_crc32"
_HDF5 = ("v110", "v110")  # from this version on, HDF5 checksums its own metadata
_CHUNK_BYTES = 2**20  # the size of HDF5's cache of chunks


def create(stream: IO[bytes]) -> h5py.File:
    return h5py.File(stream, "w", libver=_HDF5)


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
    chunks = list(shape)
    for axis, length in enumerate(shape[:2]):
        count = math.ceil(length / room)
        chunks[axis] = math.ceil(length / count)  # equal chunks waste no room in the last
        room = max(room // chunks[axis], 1)
    fill = np.nan if np.issubdtype(dtype, np.floating) else None
    return file.create_dataset(name, shape, dtype, chunks=tuple(chunks), fletcher32=True, fillvalue=fill)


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

    def open(self) -> None:
        with self.blamed():
            self._file = h5py.File(self.stream, "r")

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

        def note(path: str, item: Any) -> None:
            if isinstance(item, h5py.Dataset):
                found[path] = item.shape

        with self.blamed():
            self._file.visititems(note)
        return found

    def read(self, path: str, index: Any = ()) -> np.ndarray:
        """Return an array, or the part of it that any NumPy index selects."""
        with self.blamed():
            array = self._file[path]

        def read_plain(plain: Any) -> np.ndarray:
            with self.blamed():
                return np.asarray(array[plain])

        return read_any_index(read_plain, array.shape, index)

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
