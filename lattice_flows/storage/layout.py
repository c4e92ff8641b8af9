"""The layout of an ensemble file, and how pieces of one are joined.

A run stores its draws in segments: small ensemble files that are never changed, each with the chains' state
after its last draw. Joining copies them into one file of the same layout.
"""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from lattice_flows.storage.files import Reader, Record, create_array, write_arrays

ENSEMBLE, SEGMENTS = "ensemble.h5", "segments"
FIELDS, LENGTHS = "fields/phi", "diagnostics/chain_length"
LOG_WEIGHT = "diagnostics/log_weight"
SUMS, AUDIT = "state/sums", "diagnostics/audit"
_DIAGNOSTIC_SERIES = ("log_weight", "target_log_weight", "accepted", "hmc_accepted")
_SLAB_BYTES = 2**25


def is_series(name: str) -> bool:
    """Whether the array at this path begins with (chain, draw)."""
    group, _, rest = name.partition("/")
    if group == "diagnostics":
        return rest in _DIAGNOSTIC_SERIES
    return group in ("observables", "proposals", "fields") and rest not in ("chain", "draw")


def slabs(shape: tuple[int, ...], multiple: int = 1, size: int = _SLAB_BYTES // 8) -> Iterator[slice]:
    """Cut the draw axis of an array into pieces of about `size` entries, each a multiple of so many draws."""
    step = max(size // (shape[0] * math.prod(shape[2:]) * multiple), 1) * multiple
    return (slice(start, min(start + step, shape[1])) for start in range(0, shape[1], step))


def span(segment: Path) -> tuple[int, int]:
    """Return a segment's first draw and the one after its last."""
    first, stop = segment.stem.split("_")
    return int(first), int(stop)


def segments(folder: Path) -> list[Path]:
    """Return the files that are named as a run's segments, in the order of their spans."""
    named = (path for path in (folder / SEGMENTS).glob("*.h5") if re.fullmatch(r"-?[0-9]+_-?[0-9]+", path.stem))
    return sorted(named, key=span)


def pieces(folder: Path) -> list[Path]:
    """Return the files that hold a run's draws, in order and without a gap."""
    # Segments are listed first: if they are joined meanwhile, the joined file is newer than the list.
    spans = {span(path)[0]: path for path in segments(folder) if span(path)[0] < span(path)[1]}  # the longest of each
    found, position = [], min((first for first in spans if first < 0), default=None)
    if (folder / ENSEMBLE).exists():
        with Reader(folder / ENSEMBLE, "ensemble") as reader:
            found, position = [folder / ENSEMBLE], reader.attrs["next_draw"]
    while position in spans:
        found.append(spans[position])
        position = span(spans[position])[1]
    return found


def runs_inside(folder: Path) -> str:
    """Return advice to add to an error if the folder holds other runs, as a scan's does, and otherwise nothing."""
    inner = min(folder.glob(f"*/{ENSEMBLE}"), default=None)
    return f" of its own; name one of the runs in it, such as {inner.parent}" if inner else ""


class _InMemory:
    """A record that reads like a file."""

    def __init__(self, record: Record) -> None:
        self.attrs, self._arrays = record.attrs, record.arrays
        self.shapes = {name: array.shape for name, array in record.arrays.items()}

    def read(self, name: str, index: Any = ()) -> np.ndarray:
        return self._arrays[name][index]


def _opened(part: Path | Record) -> AbstractContextManager[Any]:
    return Reader(part, "ensemble") if isinstance(part, Path) else nullcontext(_InMemory(part))


def join(
    file: h5py.File, parts: Sequence[Path | Record], *, copied: tuple[str, ...] = ("state/",), fields: bool = True
) -> dict[str, Any]:
    """Copy consecutive pieces of one run into the file, and return the attributes of the last.

    The arrays whose paths begin as in `copied` are taken from the last piece.
    """
    lengths: dict[str, int] = {}
    for part in parts:  # one at a time, since a long run has more segments than a process may open
        with _opened(part) as source:
            for name in filter(lambda name: is_series(name) and (fields or name != FIELDS), source.shapes):
                lengths[name] = lengths.get(name, 0) + source.shapes[name][1]
    done = dict.fromkeys(lengths, 0)
    for part in parts:
        with _opened(part) as source:
            for name in lengths:
                chains, draws = source.shapes[name][:2]
                _copy(source, name, file, (chains, lengths[name]), 0, done[name])
                done[name] += draws
    with _opened(parts[-1]) as last:
        write_arrays(file, {name: last.read(name) for name in last.shapes if name.startswith(copied)})
        write_arrays(file, {LENGTHS: np.full(chains, lengths["diagnostics/accepted"])})
        _label_axes(file)
        return dict(last.attrs)


def stack(file: h5py.File, sources: Sequence[Reader]) -> None:
    """Copy the chains of several ensembles into the file. Where a chain has no value, NaN or False stands."""
    starts = np.cumsum([0, *(source.shapes[LENGTHS][0] for source in sources)]).tolist()
    for name in {name for source in sources for name in source.shapes if is_series(name)}:
        like = name if name == FIELDS else "diagnostics/accepted"
        longest = max(source.shapes.get(like, (0, 0))[1] for source in sources)
        for source, start in zip(sources, starts, strict=False):
            if name in source.shapes:
                _copy(source, name, file, (starts[-1], longest), start, 0)
    names = [name for name in sources[0].shapes if name == LENGTHS or name.startswith(SUMS)]
    write_arrays(file, {name: np.concatenate([source.read(name) for source in sources]) for name in names})
    write_arrays(file, _stacked_audits(sources))
    _label_axes(file)


def _stacked_audits(sources: Sequence[Reader]) -> dict[str, np.ndarray]:
    """Put the audits' chains together. Beside one of format 1, the others are cut down to what it has."""
    names = {name for source in sources for name in source.shapes if name.startswith(AUDIT)}
    if not all(f"{AUDIT}/start" in source.shapes for source in sources):
        names &= {f"{AUDIT}/log_weight", f"{AUDIT}/target_log_weight"}
    found = {name: [source.read(name) for source in sources if name in source.shapes] for name in names}
    for name, parts in found.items():
        if len(lengths := {part.shape[1:] for part in parts}) > 1:
            gaps = [((0, 0), (0, max(lengths)[0] - part.shape[1])) for part in parts]
            found[name] = [np.pad(part, gap, constant_values=np.nan) for part, gap in zip(parts, gaps, strict=True)]
    return {name: np.concatenate(parts) for name, parts in found.items()}


def _copy(source: Any, name: str, file: h5py.File, size: tuple[int, int], chain: int, draw: int) -> None:
    shape = source.shapes[name]
    if name not in file:
        create_array(file, name, size + shape[2:], source.read(name, np.s_[:, :0]).dtype)
    for slab in slabs(shape):
        file[name][chain : chain + shape[0], draw + slab.start : draw + slab.stop] = source.read(name, np.s_[:, slab])


def _label_axes(file: h5py.File) -> None:
    """Attach dimension scales, by which xarray knows the axes as `chain` and `draw`."""
    for group in ("observables", "proposals"):
        arrays = list(file.get(group, {}).values())
        for axis, name in enumerate(("chain", "draw") if arrays else ()):
            scale = file[group].create_dataset(name, data=np.arange(arrays[0].shape[axis]))
            scale.make_scale(name)
            for array in arrays:
                array.dims[axis].attach_scale(scale)
