"""HDF5 files that carry their format, and are checked when read."""

import json
import math
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import h5py
import numpy as np

from lattice_flows.storage.atomic import atomic
from lattice_flows.storage.reading import SharedFile, read_any_index

FORMAT_VERSION = 2
_STRUCTURED = {"theory", "config", "versions", "devices", "free_field", "seeds", "sources", "analysis"}
"""Attributes that are stored as JSON."""
_FILE_NAMES = ("start_from", "ensemble", "file")
"""The keys, in those, that name another file."""
_CHECKSUM = "_crc32"
_HDF5 = ("v110", "v110")  # from this version on, HDF5 checksums its own metadata
_CHUNK_BYTES = 2**20


class Record(NamedTuple):
    """The whole content of a file: attributes, and arrays by their path."""

    attrs: dict[str, Any]
    arrays: dict[str, np.ndarray]

    def group(self, name: str) -> dict[str, np.ndarray]:
        """Return the arrays below one group, by the rest of their path."""
        return below(name, self.arrays)


def below[T](group: str, paths: Mapping[str, T]) -> dict[str, T]:
    """Return what stands below one group, by the rest of its path."""
    return {k.removeprefix(f"{group}/"): v for k, v in paths.items() if k.startswith(f"{group}/")}


def without_folders(value: Any) -> Any:
    """Cut the paths in a configuration down to their last part: files get published, and folders are private."""
    if isinstance(value, dict):
        return {k: Path(v).name if k in _FILE_NAMES and v else without_folders(v) for k, v in value.items()}
    return [without_folders(entry) for entry in value] if isinstance(value, list) else value


def grouped(name: str, arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Put arrays below one group: the opposite of `Record.group`."""
    return {f"{name}/{key}": np.asarray(value) for key, value in arrays.items()}


def create(stream: IO[bytes], kind: str) -> h5py.File:
    """Begin a file of one kind: "model", "checkpoint" or "ensemble"."""
    file = h5py.File(stream, "w", libver=_HDF5)
    write_attrs(file, {"format": f"lattice_flows {kind}", "format_version": FORMAT_VERSION})
    return file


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
        chunks[axis] = -(-length // -(-length // room))
        room = max(room // chunks[axis], 1)
    fill = np.nan if np.issubdtype(dtype, np.floating) else None
    return file.create_dataset(name, shape, dtype, chunks=tuple(chunks), fletcher32=True, fillvalue=fill)


def write_arrays(file: h5py.File, arrays: Mapping[str, Any]) -> None:
    for name, value in arrays.items():
        create_array(file, name, np.shape(value), np.asarray(value).dtype)[...] = value


def write_attrs(file: h5py.File, attrs: Mapping[str, Any]) -> None:
    for name, value in attrs.items():
        if name in _STRUCTURED:
            value = json.dumps(without_folders(value) if name in ("config", "sources") else value)
        if isinstance(value, str):  # with a fixed length, since HDF5 keeps other strings where no checksum covers them
            file.attrs[name + _CHECKSUM] = zlib.crc32(value.encode())  # it does so with long ones in any case
            value = np.array(value.encode(), h5py.string_dtype(length=max(len(value.encode()), 1)))
        file.attrs[name] = value


def save_record(path: Path, kind: str, record: Record, *, overwrite: bool = True) -> None:
    with atomic(path, overwrite=overwrite) as stream, create(stream, kind) as file:
        write_attrs(file, record.attrs)
        write_arrays(file, record.arrays)


class Reader:
    """An open file of ours. It takes no lock, and keeps its content even if a run replaces the file meanwhile."""

    def __init__(self, source: str | Path | IO[bytes], *kinds: str) -> None:
        self._stream = SharedFile(Path(source).expanduser().open("rb") if isinstance(source, str | Path) else source)
        self.name = str(source) if isinstance(source, str | Path) else "the ensemble"
        try:
            self._open(kinds)
        except ValueError:
            self.close()
            raise

    def _open(self, kinds: tuple[str, ...]) -> None:
        if not self._stream.is_hdf5():
            raise ValueError(f"{self.name} is not a lattice_flows {' or '.join(kinds)}: it is no HDF5 file")
        with self._checked():
            self._file = h5py.File(self._stream, "r")
            found, version = (self._attribute(name) for name in ("format", "format_version"))
        self.kind = str(found).removeprefix("lattice_flows ")
        if found not in [f"lattice_flows {kind}" for kind in kinds]:
            actual = f"a lattice_flows {self.kind}" if self.kind != str(found) else "another program's HDF5 file"
            raise ValueError(f"{self.name} is not a lattice_flows {' or '.join(kinds)}, but {actual}")
        if version not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"{self.name} has format version {version}, and this release reads up to {FORMAT_VERSION}; "
                "upgrade lattice_flows"
            )
        self.shapes: dict[str, tuple[int, ...]] = {}
        with self._checked():
            self.attrs = {name: self._attribute(name) for name in self._file.attrs if not name.endswith(_CHECKSUM)}
            self._file.visititems(lambda k, v: self.shapes.update({k: v.shape}) if hasattr(v, "shape") else None)

    def _attribute(self, name: str) -> Any:
        value, checksum = self._file.attrs.get(name), self._file.attrs.get(name + _CHECKSUM)
        if not isinstance(value, bytes):
            value = np.asarray(value).tolist()
        elif checksum in (None, zlib.crc32(value)):
            value = value.decode()
        else:
            raise ValueError(f"the attribute {name} fails its checksum")
        return json.loads(value) if name in _STRUCTURED else value

    def read(self, name: str, index: Any = ()) -> np.ndarray:
        """Return an array, or the part of it that any NumPy index selects."""
        if name not in self.shapes:
            raise ValueError(f"{self.name} holds no /{name}")

        def read_plain(plain: Any) -> np.ndarray:
            with self._checked():
                return np.asarray(self._file[name][plain])

        return read_any_index(read_plain, self.shapes[name], index)

    def group(self, name: str) -> dict[str, np.ndarray]:
        """Read the arrays below one group, by the rest of their path."""
        return {rest: self.read(f"{name}/{rest}") for rest in below(name, self.shapes)}

    def record(self) -> Record:
        """Read everything."""
        return Record(dict(self.attrs), {name: self.read(name) for name in self.shapes})

    @contextmanager
    def _checked(self) -> Iterator[None]:
        try:
            yield
        except (OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError) as error:
            reason = str(error).splitlines()[0]
            fix = "restore it from a copy, or delete it and run again"
            raise ValueError(f"{self.name} is truncated or damaged ({reason}); {fix}") from error

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
        self._stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def is_ours(path: Path, kind: str) -> bool:
    """Whether this is a sound lattice_flows file of that kind."""
    try:
        with Reader(path, kind):
            return True
    except ValueError, OSError:
        return False


def load_record(path: str | Path, kind: str) -> Record:
    with Reader(path, kind) as reader:
        return reader.record()
