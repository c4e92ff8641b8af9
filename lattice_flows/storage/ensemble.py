"""Reading an ensemble."""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np

from lattice_flows.records import below, by_path, entry_names
from lattice_flows.sampling.algorithms import ALGORITHMS, FLOW, IMPORTED, Algorithm
from lattice_flows.sampling.results import Audit
from lattice_flows.storage import hdf5
from lattice_flows.storage.atomic import atomic
from lattice_flows.storage.attributes import EnsembleAttributes
from lattice_flows.storage.files import Reader, write_attributes
from lattice_flows.storage.joining import join
from lattice_flows.storage.layout import AUDIT, FIELDS, LENGTHS, OBSERVABLES, OWN_PREFIX, is_series, slabs
from lattice_flows.storage.pieces import ENSEMBLE, pieces, runs_inside, span
from lattice_flows.theory.lattice import shape_text
from lattice_flows.theory.observables import Observables

_SLAB_ENTRIES = 2**20  # analysis makes several copies of what it reads


class Ensemble(Reader[EnsembleAttributes]):
    """Markov chains of one theory. Arrays are read when asked for, so it may be larger than memory.

    `attrs` holds the file's attributes, and `read(path, index)` returns any array. It can be pickled, and forked
    processes can read it at the same time.
    """

    def __init__(self, source: str | Path | IO[bytes]) -> None:
        super().__init__(source, EnsembleAttributes)
        weakref.finalize(self, self._file.close)
        self.theory = self.attrs.stored_theory()
        self.shape, self.volume = self.theory.shape, self.theory.volume
        self.lengths = self.read(LENGTHS)
        self.chains, self.draws = len(self.lengths), int(self.lengths.sum())

    @property
    def algorithms(self) -> list[Algorithm]:
        """Those that made the chains: one, unless the file was merged."""
        return [(ALGORITHMS | {IMPORTED.name: IMPORTED})[name] for name in self.attrs.algorithm.split("+")]

    @property
    def flow_alone(self) -> bool:
        """Whether some chain made no moves but the flow's."""
        return FLOW in self.algorithms

    @property
    def is_imported(self) -> bool:
        """Whether some chain comes from another program."""
        return IMPORTED in self.algorithms

    @cached_property
    def audit(self) -> Audit:
        return Audit.from_paths(self.group(AUDIT))

    @cached_property
    def definitions(self) -> Observables:
        """The theory's standard observables."""
        return Observables(self.theory)

    @property
    def observables(self) -> Mapping[str, np.ndarray]:
        """The measurements on each draw, as (chain, draw)."""
        return _StoredObservables(self)

    def series_paths(self, group: str) -> dict[str, str]:
        """Return the paths of a group's series, by name."""
        return {name: f"{group}/{name}" for name in below(group, self.shapes) if is_series(f"{group}/{name}")}

    @property
    def kept_shape(self) -> tuple[int, ...]:
        """That of the kept fields, (chain, kept_draw, *lattice)."""
        self._require_fields()
        return self.shapes[FIELDS]

    def _of_each_chain(self, of_source: Callable[[Mapping[str, Any]], Any]) -> np.ndarray:
        sources = self.attrs.sources or [{"chains": self.chains, **self.attrs}]
        return np.repeat(list(map(of_source, sources)), [source["chains"] for source in sources])

    @property
    def thinning(self) -> np.ndarray:
        """The draws between the kept fields of each chain. They can differ in a merged file."""
        return self._of_each_chain(lambda source: source["thin"])

    @property
    def kept_fields(self) -> int:
        """The number of fields that the file holds."""
        keeps = self._of_each_chain(lambda source: source["config"]["sample"]["fields"])
        return int(-(-self.lengths // self.thinning) @ keeps) if FIELDS in self.shapes else 0

    def fields(self, index: object = ()) -> np.ndarray:
        """Return the kept fields as (chain, kept_draw, *lattice), or the part that `index` selects."""
        self._require_fields()
        return self.read(FIELDS, index)

    def are_kept(self, fields: np.ndarray) -> np.ndarray:
        """Return which of some fields that were read are real. A merged file pads its shorter chains with NaN."""
        return np.isfinite(fields).all(tuple(range(-len(self.theory.field_shape), 0)))

    def _require_fields(self) -> None:
        if FIELDS not in self.shapes:
            raise ValueError(f"{self.name} holds no fields; sample with fields = true")

    def slabs(self, path: str) -> Iterator[np.ndarray]:
        """Yield a (chain, draw) series in consecutive stretches of bounded size."""
        return (self.read(path, np.s_[:, slab]) for slab in slabs(self.shapes[path], size=_SLAB_ENTRIES))

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write a copy of the whole file."""
        with atomic(path, overwrite=overwrite) as copy:
            copy.writelines(self._file.stream.content())

    def __reduce__(self) -> tuple[Any, ...]:
        """A file that still has its name is opened again, and any other is sent whole."""
        if path := self._file.stream.path():
            return _reopened, (path, self.attrs)
        return _rebuilt, (list(self._file.stream.content()), self.name)

    def __repr__(self) -> str:
        size = shape_text(self.shape)
        return f"<Ensemble of {self.draws:,} draws in {self.chains} chains on {size}: {self.attrs.action}>"


class _StoredObservables(Mapping[str, np.ndarray]):
    def __init__(self, ensemble: Ensemble) -> None:
        self._ensemble, self._paths = ensemble, ensemble.series_paths(OBSERVABLES)

    def __getitem__(self, name: str) -> np.ndarray:
        """One that was renamed is still found by the name that its user gave it."""
        if (entries := entry_names(name, self._paths)) is not None:
            series = np.stack([self[entry] for entry in entries.flat], -1)
            return series.reshape(*series.shape[:2], *entries.shape)
        renamed = name not in self._paths and OWN_PREFIX + name in self._paths
        return self._ensemble.read(self._paths[OWN_PREFIX + name if renamed else name])

    def __contains__(self, name: object) -> bool:
        return name in self._paths  # without reading the series

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)

    def __repr__(self) -> str:
        return f"<observables {', '.join(self)}>"


def _reopened(path: Path, attrs: EnsembleAttributes) -> Ensemble:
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
    if not found or span(found[-1])[1] <= 0:
        raise ValueError(f"{path} holds no draws{runs_inside(path) or ' yet'}")
    try:
        ensemble = _so_far(found)
    except FileNotFoundError:
        if pieces(path) == found:  # otherwise the run has just joined or replaced them
            raise
        return load_ensemble(path)
    ensemble.name = str(path)
    # The run may have joined more draws into its first piece since the pieces were listed.
    return ensemble if ensemble.lengths.max() == ensemble.attrs.next_draw else load_ensemble(path)


def _so_far(parts: list[Path]) -> Ensemble:
    """Join the pieces of a run in progress into a temporary file."""
    with Reader(parts[-1], EnsembleAttributes) as last:
        attrs, audit = replace(last.attrs, analysis=None), last.group(AUDIT)
    with ExitStack() as on_failure:
        stream = on_failure.enter_context(tempfile.TemporaryFile())
        with hdf5.create(stream) as file:
            join(file, parts, beside=by_path(audit, AUDIT), fields=False)
            write_attributes(file, attrs)
        on_failure.pop_all()
    return Ensemble(stream)
