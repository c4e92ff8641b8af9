"""Arrays in other programs' files: NumPy's .npy and .npz, and HDF5, of which Julia's JLD2 is a kind.

None is read whole, and nothing in them is ever run.
"""

import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from lattice_flows.theory.lattice import Shape

_REAL = "fiu"  # NumPy's kinds of real numbers
_LISTED = 8  # datasets, in an error


@contextmanager
def foreign_array(path: Path, dataset: str | None, suits: Callable[[Shape], bool], scratch: Path) -> Iterator[Any]:
    """Yield an array that is read as it is sliced: the one named, or the file's only one with a shape that `suits`.

    One inside a .npz file is first unpacked into the folder `scratch`.
    """
    with path.open("rb") as stream:
        is_npy = stream.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX
    with ExitStack() as held:
        with blamed(path):
            if is_npy:
                arrays = {"": _NumpyArray(path)}
            elif h5py.is_hdf5(path):
                arrays = _datasets(held.enter_context(h5py.File(path, locking=False)))
            elif zipfile.is_zipfile(path):
                arrays = _members(held.enter_context(zipfile.ZipFile(path)), held, scratch)
            else:
                raise ValueError("it is neither .npy, .npz nor HDF5; save the fields with numpy.save")
        name = "" if is_npy else _chosen(path, arrays, dataset, suits)
        if (dtype := arrays[name].dtype).kind not in _REAL:
            raise ValueError(f"{path} holds {dtype}, not real numbers; give a complex field as two components")
        with blamed(path):
            array = arrays[name].opened()
        yield array


@contextmanager
def blamed(source: Path | str) -> Iterator[None]:
    """Report what goes wrong in reading as a fault of the file."""
    try:
        yield
    except (OSError, KeyError, RuntimeError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"cannot read {source}: {str(error).splitlines()[0]}") from error


def _chosen(path: Path, arrays: dict[str, Any], dataset: str | None, suits: Callable[[Shape], bool]) -> str:
    stacks = [name for name, array in arrays.items() if len(array.shape) > 1]
    suitable = [name for name in stacks if suits(arrays[name].shape) and arrays[name].dtype.kind in _REAL] or stacks
    if dataset is None and len(suitable) == 1:
        return suitable[0]
    if dataset is not None and dataset.strip("/") in arrays:
        return dataset.strip("/")
    if not stacks:
        raise ValueError(f"{path} holds no array of fields; save them as (draw, *lattice)")
    listed = [f"{name} {arrays[name].shape}" for name in (stacks if dataset else suitable)]
    found = f"no dataset {dataset!r}" if dataset else "several arrays that could be the fields"
    choices = ", ".join(listed[:_LISTED] + ["..."] * (len(listed) > _LISTED))
    raise ValueError(f"{path} has {found}; with --dataset, choose from {choices}")


class _NumpyArray:
    def __init__(self, path: Path) -> None:
        self._array = np.load(path, mmap_mode="r", allow_pickle=False)
        self.shape, self.dtype = self._array.shape, self._array.dtype

    def opened(self) -> Any:
        return _Mapped(self._array)


class _Mapped:
    """A file that is mapped anew for each slice, so that what has been read does not stay in the process's memory."""

    def __init__(self, array: np.memmap) -> None:
        self.shape, self._path = array.shape, array.filename

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        return np.array(np.load(str(self._path), mmap_mode="r", allow_pickle=False)[index])


class _Member:
    """An array in a .npz file, which can only be read from its start."""

    def __init__(self, archive: zipfile.ZipFile, name: str, held: ExitStack, scratch: Path) -> None:
        self._archive, self._name, self._held, self._scratch = archive, name, held, scratch
        with archive.open(name) as stream:
            is_first_version = np.lib.format.read_magic(stream) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
            self.shape, _, self.dtype = read(stream)

    def opened(self) -> Any:
        copy = self._held.enter_context(tempfile.NamedTemporaryFile(dir=self._scratch, prefix=".", suffix=".npy"))  # noqa: SIM115
        with self._archive.open(self._name) as stream:
            shutil.copyfileobj(stream, copy)
        copy.flush()
        return _NumpyArray(Path(copy.name)).opened()


def _members(archive: zipfile.ZipFile, held: ExitStack, scratch: Path) -> dict[str, Any]:
    names = [name for name in archive.namelist() if name.endswith(".npy")]
    return {name.removesuffix(".npy"): _Member(archive, name, held, scratch) for name in names}


class _Dataset:
    """A plain one, or a list of references to one field each, as which JLD2 stores a vector of arrays."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self._dataset, self.shape, self.dtype = dataset, dataset.shape, dataset.dtype
        self._is_list = bool(h5py.check_ref_dtype(dataset.dtype)) and dataset.ndim == 1 and dataset.size > 0
        if self._is_list and dataset[0] and isinstance(first := dataset.file[dataset[0]], h5py.Dataset):
            self.shape, self.dtype = (dataset.size, *(first.shape or ())), first.dtype

    def opened(self) -> Any:
        return self

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        if not self._is_list:
            return self._dataset[index]
        return np.stack([self._dataset.file[reference][index[1:]] for reference in self._dataset[index[0]]])


def _datasets(file: h5py.File) -> dict[str, Any]:
    found = {}

    def note(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and item.shape:
            found[name] = _Dataset(item)

    file.visititems(note)
    return found
