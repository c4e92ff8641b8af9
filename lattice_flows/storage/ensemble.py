"""Reading an ensemble."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np

from lattice_flows.storage.atomic import atomic
from lattice_flows.storage.files import Reader, create, write_attrs
from lattice_flows.storage.layout import ENSEMBLE, FIELDS, LENGTHS, is_series, join, pieces, runs_inside, slabs
from lattice_flows.theory import Phi4
from lattice_flows.theory.lattice import shape_text


class Ensemble(Reader):
    """Markov chains of one theory. Arrays are read when asked for, so it may be larger than memory.

    `attrs` holds the file's attributes, and `read(path, index)` returns any array.
    """

    def __init__(self, source: str | Path | IO[bytes]) -> None:
        super().__init__(source, "ensemble")
        weakref.finalize(self, _close, self._file, self._stream)
        self.lengths = self.read(LENGTHS)
        self.chains, self.draws = len(self.lengths), int(self.lengths.sum())
        self.shape: tuple[int, ...] = tuple(self.attrs["theory"]["shape"])
        self.volume = int(np.prod(self.shape))

    @property
    def theory(self) -> Phi4:
        """The φ⁴ theory that was sampled."""
        if "name" in self.attrs["theory"]:
            raise ValueError(f"{self.name} holds the custom action {self.attrs['action']!r}, not φ⁴ theory")
        return Phi4(**self.attrs["theory"])

    @property
    def observables(self) -> Mapping[str, np.ndarray]:
        """The measurements on each draw, as (chain, draw)."""
        return _Group(self, "observables")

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
            self._stream.seek(0)
            shutil.copyfileobj(self._stream, copy)

    def __repr__(self) -> str:
        size = shape_text(self.shape)
        return f"<Ensemble of {self.draws:,} draws in {self.chains} chains on {size}: {self.attrs['action']}>"


class _Group(Mapping[str, np.ndarray]):
    def __init__(self, ensemble: Ensemble, group: str) -> None:
        self._ensemble = ensemble
        self._paths = {k.split("/", 1)[1]: k for k in ensemble.shapes if k.startswith(f"{group}/") and is_series(k)}

    def __getitem__(self, name: str) -> np.ndarray:
        return self._ensemble.read(self._paths[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)

    def __repr__(self) -> str:
        return f"<observables {', '.join(self)}>"


def _close(*files: IO[bytes]) -> None:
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
        if not found or found[-1].stem.split("_")[1].startswith(("-", "0")):
            raise ValueError(f"{path} holds no draws{runs_inside(path) or ' yet'}")
        with create(stream, "ensemble") as file:
            attrs = join(file, found, fields=False)
            write_attrs(file, {name: value for name, value in attrs.items() if name != "analysis"})
    except FileNotFoundError:  # the run has just joined its segments
        stream.close()
        return load_ensemble(path)
    ensemble = Ensemble(stream)
    ensemble.name = str(path)
    return ensemble if ensemble.lengths.max() == attrs["next_draw"] else load_ensemble(path)
