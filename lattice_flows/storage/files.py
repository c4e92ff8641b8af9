"""Reading and writing our files: models, checkpoints and ensembles. A file of an earlier format reads like today's."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import numpy as np

from lattice_flows.records import below
from lattice_flows.storage import hdf5
from lattice_flows.storage.atomic import atomic
from lattice_flows.storage.attributes import FORMAT_VERSION, Attributes, without_folders
from lattice_flows.storage.migrate import upgraded


class Content[A: Attributes](NamedTuple):
    """A whole file in memory."""

    attrs: A
    arrays: Mapping[str, Any]  # by their path

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {path: array.shape for path, array in self.arrays.items()}

    def read(self, path: str, index: Any = ()) -> np.ndarray:
        return self.arrays[path][index]

    def group(self, name: str) -> dict[str, np.ndarray]:
        """Return the arrays below one group, by the rest of their path."""
        return below(name, self.arrays)


class Reader[A: Attributes]:
    """An open file of one of the given kinds. `shapes` lists its arrays by their path."""

    def __init__(self, source: str | Path | IO[bytes], *kinds: type[A]) -> None:
        self._file = hdf5.CheckedFile(source)
        self.name = self._file.name
        try:
            kind = self._open(kinds)
            stored = upgraded(self._file, kind)
            with self._file.blamed():
                known = {field.name: stored.attrs[field.name] for field in fields(kind) if field.name in stored.attrs}
                self.attrs: A = kind(**known)
        except ValueError:
            self.close()
            raise
        self._stored_path, self.shapes = stored.paths, stored.shapes

    def _open(self, kinds: tuple[type[A], ...]) -> type[A]:
        """Return the file's kind, or say why it is none of these."""
        wanted = f"{self.name} is not a lattice_flows {' or '.join(kind.kind for kind in kinds)}"
        if not self._file.stream.is_hdf5():
            raise ValueError(f"{wanted}: it is no HDF5 file")
        self._file.open()
        label, version = str(self._file.attribute("format")), self._file.attribute("format_version")
        kind = next((kind for kind in kinds if label == _label(kind.kind)), None)
        if kind is None:
            actual = f"a {label}" if label.startswith(_label("")) else "another program's HDF5 file"
            raise ValueError(f"{wanted}, but {actual}")
        if version not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"{self.name} has format version {version}, and this release reads up to {FORMAT_VERSION}; "
                "upgrade lattice_flows"
            )
        return kind

    def read(self, path: str, index: Any = ()) -> np.ndarray:
        """Return an array, or the part of it that any NumPy index selects."""
        if path not in self.shapes:
            raise ValueError(f"{self.name} holds no /{path}")
        return self._file.read(self._stored_path[path], index)

    def group(self, name: str) -> dict[str, np.ndarray]:
        """Read the arrays below one group, by the rest of their path."""
        return {rest: self.read(f"{name}/{rest}") for rest in below(name, self.shapes)}

    def copy_chunks(self, path: str, goal: Any, first: int) -> int:
        """See `hdf5.CheckedFile.copy_chunks`."""
        return self._file.copy_chunks(self._stored_path[path], goal, first)

    def content(self) -> Content[A]:
        """Read everything."""
        return Content(self.attrs, {path: self.read(path) for path in self.shapes})

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _label(kind: str) -> str:
    return f"lattice_flows {kind}"


def load[A: Attributes](path: str | Path, kind: type[A]) -> Content[A]:
    with Reader(path, kind) as reader:
        return reader.content()


def attributes_if_ours[A: Attributes](path: Path, kind: type[A]) -> A | None:
    """Return a file's attributes, or None if it is missing, damaged, or not of this kind."""
    try:
        with Reader(path, kind) as reader:
            return reader.attrs
    except ValueError, OSError:
        return None


def write_attributes(file: Any, attrs: Attributes) -> None:
    """Write them into an open HDF5 file, with its kind and today's format version."""
    values = dict(attrs) | {"format": _label(attrs.kind), "format_version": FORMAT_VERSION}
    private = {name: without_folders(values[name]) for name in ("config", "sources") if name in values}
    hdf5.write_attrs(file, values | private)


def save(path: Path, content: Content[Any], *, overwrite: bool = True) -> None:
    with atomic(path, overwrite=overwrite) as stream, hdf5.create(stream) as file:
        write_attributes(file, content.attrs)
        hdf5.write_arrays(file, content.arrays)
