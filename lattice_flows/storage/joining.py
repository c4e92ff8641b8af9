"""Copying ensembles into one file: the pieces of a run end to end, or the chains of several runs side by side."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from lattice_flows.records import by_path
from lattice_flows.sampling.results import Audit
from lattice_flows.storage.attributes import EnsembleAttributes
from lattice_flows.storage.files import Content, Reader
from lattice_flows.storage.hdf5 import create_array, write_arrays
from lattice_flows.storage.layout import (
    ACCEPTED,
    AUDIT,
    AXES,
    FIELDS,
    IDENTITIES,
    LAST_FIELDS,
    LENGTHS,
    OBSERVABLES,
    PROPOSALS,
    STATE,
    SUMMED_DRAWS,
    SUMS,
    is_series,
    slabs,
)
from lattice_flows.storage.pieces import share_path

Piece = Path | Content[EnsembleAttributes]


@contextmanager
def _opened(piece: Piece) -> Iterator[Any]:
    if not isinstance(piece, Path):
        yield piece
        return
    with ExitStack() as opened:
        files = [opened.enter_context(Reader(piece, EnsembleAttributes))]
        while (chains := sum(file.shapes[ACCEPTED][0] for file in files)) < files[0].shapes[LAST_FIELDS][0]:
            if not (share := share_path(piece, chains)).exists():
                raise FileNotFoundError(f"{share} is missing; restore it, or delete {piece.name} to go on from before")
            files.append(opened.enter_context(Reader(share, EnsembleAttributes)))
        yield files[0] if len(files) == 1 else _WithShares(files)


def series_lengths(parts: Sequence[Piece]) -> Counter[str]:
    """Return the draws of each series in all these pieces together. Raise if a piece is incomplete."""
    lengths = Counter[str]()
    for part in parts:  # one at a time, since a long run has more segments than a process may open
        with _opened(part) as source:
            lengths.update({path: shape[1] for path, shape in source.shapes.items() if is_series(path)})
    return lengths


class _WithShares:
    """The series of a segment and of its shares, read as if they were in one file."""

    def __init__(self, files: Sequence[Reader]) -> None:
        self._files, self.group = files, files[0].group
        chains = sum(file.shapes[ACCEPTED][0] for file in files)
        self.shapes = {path: (chains, *shape[1:]) for path, shape in files[0].shapes.items() if is_series(path)}

    def read(self, path: str, index: tuple[slice, slice]) -> np.ndarray:
        """The index must take all chains."""
        return np.concatenate([file.read(path, index) for file in self._files])


def join(
    file: h5py.File,
    parts: Sequence[Piece],
    *,
    beside: Mapping[str, Any],
    fields: bool = True,
    fresh: Sequence[Path] = (),
) -> None:
    """Copy the series of consecutive pieces of one run into the file, their last state, and any arrays `beside`.

    The `fresh` pieces have only just been written, so they are not checked again.
    """
    lengths, copied = series_lengths(parts), Counter[str]()
    if not fields:
        del lengths[FIELDS]
    goals: dict[str, h5py.Dataset] = {}
    for part in parts:
        with _opened(part) as source:
            for path, length in lengths.items():
                chains, draws = source.shapes[path][:2]
                if path not in goals:
                    goals[path] = _array_like(source, path, file, (chains, length))
                unchecked = isinstance(source, Reader) and part in fresh
                _copy(source, path, goals[path], at=(0, copied[path]), unchecked=unchecked)
                copied[path] += draws
    with _opened(parts[-1]) as last:
        write_arrays(file, by_path({STATE: last.group(STATE), LENGTHS: np.full(chains, lengths[ACCEPTED])}))
    write_arrays(file, beside)
    label_axes(file)


def stack(file: h5py.File, sources: Sequence[Reader]) -> None:
    """Copy the chains of several ensembles into the file. Where a chain has no value, NaN or False stands."""
    *first_chains, chains = np.cumsum([0, *(source.shapes[LENGTHS][0] for source in sources)]).tolist()
    for path in {path for source in sources for path in source.shapes if is_series(path)}:
        as_long_as = FIELDS if path == FIELDS else ACCEPTED
        longest = max(source.shapes.get(as_long_as, (0, 0))[1] for source in sources)
        placed = [(source, first) for source, first in zip(sources, first_chains, strict=True) if path in source.shapes]
        goal = _array_like(placed[0][0], path, file, (chains, longest))
        for source, first in placed:
            _copy(source, path, goal, at=(first, 0))
    of_chains = [path for path in sources[0].shapes if path == LENGTHS or path.startswith(SUMS)]
    of_chains = [path for path in of_chains if all(path in source.shapes for source in sources)]
    sums = {path: _one_above_the_other([source.read(path) for source in sources]) for path in of_chains}
    if any(SUMMED_DRAWS in source.shapes for source in sources):
        sums[SUMMED_DRAWS] = np.concatenate(
            [s.read(SUMMED_DRAWS if SUMMED_DRAWS in s.shapes else LENGTHS) for s in sources]
        )
    write_arrays(file, sums)
    tested = [source.group(IDENTITIES) for source in sources]
    rows = {name: np.concatenate([one[name] for one in tested if one]) for name in max(tested, key=len)}
    write_arrays(file, by_path(rows, IDENTITIES))
    write_arrays(file, by_path(_stacked_audits([source.group(AUDIT) for source in sources]), AUDIT))
    label_axes(file)


def _stacked_audits(audits: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Put the audits' chains together. Beside one that has only weights, the others are cut down to those."""
    paths = {path for audit in audits for path in audit}
    if not all(Audit.from_paths(audit).crosses_barriers for audit in audits):
        paths &= {"log_weight", "target_log_weight"}
    return {path: _one_above_the_other([audit[path] for audit in audits if path in audit]) for path in paths}


def _one_above_the_other(parts: list[np.ndarray]) -> np.ndarray:
    """Concatenate the chains, and pad any that are shorter with NaN."""
    if len({part.shape[1:] for part in parts}) > 1:
        longest = max(part.shape[1] for part in parts)
        rest = [(0, 0)] * (parts[0].ndim - 2)
        parts = [np.pad(part, [(0, 0), (0, longest - part.shape[1]), *rest], constant_values=np.nan) for part in parts]
    return np.concatenate(parts)


def _array_like(source: Any, path: str, file: h5py.File, size: tuple[int, int]) -> h5py.Dataset:
    """Add an array for a source's series to the file, with this many chains and draws."""
    return create_array(file, path, size + source.shapes[path][2:], source.read(path, np.s_[:, :0]).dtype)


def _copy(source: Any, path: str, goal: h5py.Dataset, *, at: tuple[int, int], unchecked: bool = False) -> None:
    """Copy a series into an array, beginning at this chain and draw."""
    shape, (chain, draw) = source.shapes[path], at
    done = source.copy_chunks(path, goal, draw) if unchecked else 0
    for slab in slabs((shape[0], shape[1] - done, *shape[2:])):
        start, stop = done + slab.start, done + slab.stop
        goal[chain : chain + shape[0], draw + start : draw + stop] = source.read(path, np.s_[:, start:stop])


def label_axes(file: h5py.File) -> None:
    """Attach dimension scales, by which xarray knows the axes."""
    for group in (OBSERVABLES, PROPOSALS):
        arrays = list(file.get(group, {}).values())
        for axis, name in enumerate(AXES if arrays else ()):
            scale = file[group].create_dataset(name, data=np.arange(arrays[0].shape[axis]))
            scale.make_scale(name)
            for array in arrays:
                array.dims[axis].attach_scale(scale)
