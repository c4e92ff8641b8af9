"""Reading an ensemble."""

import os
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from lattice_flows.storage.atomic import atomic
from lattice_flows.storage.files import Reader, below, create, write_attrs
from lattice_flows.storage.layout import (
    AUDIT,
    ENSEMBLE,
    FIELDS,
    LENGTHS,
    is_series,
    join,
    pieces,
    runs_inside,
    slabs,
    span,
)
from lattice_flows.theory import Phi4
from lattice_flows.theory.lattice import shape_text
from lattice_flows.theory.names import MEASURED, is_reserved


class Ensemble(Reader):
    """Markov chains of one theory. Arrays are read when asked for, so it may be larger than memory.

    `attrs` holds the file's attributes, and `read(path, index)` returns any array. It can be pickled, and forked
    processes can read it at the same time.
    """

    def __init__(self, source: str | Path | IO[bytes]) -> None:
        super().__init__(source, "ensemble")
        weakref.finalize(self, _close, self._file, self._stream)
        self.lengths = self.read(LENGTHS)
        self.chains, self.draws = len(self.lengths), int(self.lengths.sum())
        self.shape: tuple[int, ...] = tuple(self.attrs["theory"]["shape"])
        self.volume = int(np.prod(self.shape))

    @property
    def is_custom(self) -> bool:
        """Whether the action was a user's own function."""
        return "name" in self.attrs["theory"]

    @property
    def flow_alone(self) -> bool:
        """Whether some chain made no moves but the flow's."""
        return "flow" in self.attrs["algorithm"].split("+")

    @property
    def theory(self) -> Phi4:
        """The φ⁴ theory that was sampled."""
        if self.is_custom:
            raise ValueError(f"{self.name} holds the custom action {self.attrs['action']!r}, not φ⁴ theory")
        return Phi4(**self.attrs["theory"])

    @property
    def observables(self) -> Mapping[str, np.ndarray]:
        """The measurements on each draw, as (chain, draw)."""
        return _Group(self, "observables")

    def series_paths(self, group: str) -> dict[str, str]:
        """Return the paths of a group's series by name.

        Format 1 let a user's observable take a name of ours, and such a one is called own_NAME here.
        """
        paths = {name: f"{group}/{name}" for name in below(group, self.shapes) if is_series(f"{group}/{name}")}
        if group != "observables":
            return paths
        clashes = {name for name in paths if name not in MEASURED and is_reserved(name, self.attrs["theory"])}
        return {f"own_{name}" if name in clashes else name: path for name, path in paths.items()}

    def fields(self, index: object = ()) -> np.ndarray:
        """Return the kept fields as (chain, kept_draw, *lattice), or the part that `index` selects."""
        if FIELDS not in self.shapes:
            raise ValueError(f"{self.name} holds no fields; sample with fields = true")
        return self.read(FIELDS, index)

    def slabs(self, path: str) -> Iterator[np.ndarray]:
        """Yield a (chain, draw) series in consecutive stretches of bounded size."""
        return (self.read(path, np.s_[:, slab]) for slab in slabs(self.shapes[path], size=2**20))

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write a copy of the whole file."""
        with atomic(path, overwrite=overwrite) as copy:
            copy.writelines(self._stream.pieces())

    def __reduce__(self) -> tuple[Any, ...]:
        """A file that still has its name is opened again, and any other is sent whole."""
        if path := self._stream.path():
            return _reopened, (path, self.attrs)
        return _rebuilt, (list(self._stream.pieces()), self.name)

    def __repr__(self) -> str:
        size = shape_text(self.shape)
        return f"<Ensemble of {self.draws:,} draws in {self.chains} chains on {size}: {self.attrs['action']}>"


class _Group(Mapping[str, np.ndarray]):
    def __init__(self, ensemble: Ensemble, group: str) -> None:
        self._ensemble = ensemble
        self._paths = {path.removeprefix(f"{group}/"): path for path in ensemble.series_paths(group).values()}

    def __getitem__(self, name: str) -> np.ndarray:
        return self._ensemble.read(self._paths[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)

    def __repr__(self) -> str:
        return f"<observables {', '.join(self)}>"


def _reopened(path: Path, attrs: dict[str, Any]) -> Ensemble:
    ensemble = Ensemble(path)
    if ensemble.attrs != attrs:
        raise ValueError(f"{path} has changed since this ensemble was pickled; load it again")
    return ensemble


def _rebuilt(content: list[bytes], name: str) -> Ensemble:
    stream = tempfile.TemporaryFile()  # noqa: SIM115
    stream.writelines(content)
    ensemble = Ensemble(stream)
    ensemble.name = name
    return ensemble


def _close(*files: Any) -> None:
    for file in files:
        file.close()


def load_ensemble(source: str | Path | Ensemble) -> Ensemble:
    """Open an ensemble file or a run's folder. Of a run in progress, this gives the draws so far, without fields."""
    if isinstance(source, Ensemble):
        return source
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"give an ensemble, as `sample` returns it, or its file or folder, not a {type(source).__name__}"
        )
    path = Path(source).expanduser()
    if not path.is_dir():
        return Ensemble(path)
    found = pieces(path)
    if found == [path / ENSEMBLE]:
        return Ensemble(found[0])
    stream = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        if not found or span(found[-1])[1] <= 0:
            raise ValueError(f"{path} holds no draws{runs_inside(path) or ' yet'}")
        with create(stream, "ensemble") as file:
            attrs = join(file, found, copied=("state/", AUDIT), fields=False)
            write_attrs(file, {name: value for name, value in attrs.items() if name != "analysis"})
    except FileNotFoundError:  # the run has just joined its segments
        stream.close()
        return load_ensemble(path)
    ensemble = Ensemble(stream)
    ensemble.name = str(path)
    return ensemble if ensemble.lengths.max() == attrs["next_draw"] else load_ensemble(path)
