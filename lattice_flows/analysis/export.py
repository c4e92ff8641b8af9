"""An ensemble's series in other programs' formats."""

import gzip
import json
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from lattice_flows.analysis.source import Source, opened
from lattice_flows.analysis.sums import name_of
from lattice_flows.storage import Ensemble
from lattice_flows.storage.atomic import atomic
from lattice_flows.storage.layout import DIAGNOSTICS, OBSERVABLES, slabs

_ENTRIES = 2**22  # read at a time


def export(ensemble: Source, path: str | Path, *, overwrite: bool = False) -> None:
    """Write the series as `.csv`, as NumPy's `.npz`, or as pyerrors' `.json.gz` or `.json`, by the name's ending."""
    path = Path(path)
    writers = {".csv": _csv, ".npz": _npz, ".json.gz": _pyerrors_gz, ".json": _pyerrors}
    write = next((write for ending, write in writers.items() if path.name.lower().endswith(ending)), None)
    if write is None:
        raise ValueError(f"{path} names no format; end it in .csv, .npz (NumPy) or .json.gz (pyerrors)")
    source = opened(ensemble)
    with atomic(path, overwrite=overwrite) as stream:
        write(source, stream)


def _paths(ensemble: Ensemble, *groups: str) -> dict[str, str]:
    return {name: path for group in groups for name, path in ensemble.series_paths(group).items()}


def _in_order(ensemble: Ensemble, path: str) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield (chain, first draw, values) in C order, reading a bounded amount at a time."""
    shape = ensemble.shapes[path]
    group = max(_ENTRIES // max(math.prod(shape[1:]), 1), 1)
    for first in range(0, shape[0], group):
        for slab in slabs((1, *shape[1:]), size=_ENTRIES):
            for chain, values in enumerate(ensemble.read(path, np.s_[first : first + group, slab]), first):
                yield chain, slab.start, values


def _csv(ensemble: Ensemble, stream: IO[bytes]) -> None:
    """One row for each draw. The couplings are columns too, so a table always says what it is of."""
    paths = _paths(ensemble, OBSERVABLES, DIAGNOSTICS)
    couplings = {name: repr(value) for name, value in ensemble.attrs.theory.items() if isinstance(value, float)}
    couplings |= {name: json.dumps(text) for name, text in ensemble.theory.labels.items()}
    stream.write((",".join(["chain", "draw", *paths, *couplings]) + "\n").encode())
    ending = "".join(f",{value}" for value in couplings.values()) + "\n"
    for pieces in zip(*(_in_order(ensemble, path) for path in paths.values()), strict=True):
        chain, first, _ = pieces[0]
        for part in slabs((1, min(len(pieces[0][2]), max(ensemble.lengths[chain] - first, 0))), size=2**14):
            columns = ((values[part] * 1).tolist() for _, _, values in pieces)
            rows = enumerate(zip(*columns, strict=True), first + part.start)
            stream.write("".join(f"{chain},{n},{','.join(map(repr, row))}{ending}" for n, row in rows).encode())


def _npz(ensemble: Ensemble, stream: IO[bytes]) -> None:
    with zipfile.ZipFile(stream, "w") as archive:
        for name, value in {"action": np.array(ensemble.attrs.action), "chain_length": ensemble.lengths}.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, value)
        for name, path in _paths(ensemble, OBSERVABLES, DIAGNOSTICS, "fields").items():
            descr = ensemble.read(path, np.s_[:0]).dtype.str
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                header = {"descr": descr, "fortran_order": False, "shape": ensemble.shapes[path]}
                np.lib.format.write_array_header_1_0(member, header)
                member.writelines(values.tobytes() for _, _, values in _in_order(ensemble, path))


def _pyerrors_gz(ensemble: Ensemble, stream: IO[bytes]) -> None:
    with gzip.GzipFile("", "wb", compresslevel=1, fileobj=stream) as compressed:
        _pyerrors(ensemble, compressed)  # type: ignore[arg-type]


def _pyerrors(ensemble: Ensemble, stream: IO[bytes]) -> None:
    """One `Obs` for each observable, tagged with its name, with each chain as a replica."""
    # pyerrors takes series of one name as drawn together, so different ensembles need different names.
    name = name_of(ensemble)
    of_m = [name for name in ("magnetization", "magnetization2") if name in ensemble.observables]
    columns = ensemble.definitions.drawwise({name: ensemble.observables[name] for name in of_m})
    powers = {name: values for name, values in columns.items() if values.dtype != bool}
    head = {"program": "lattice_flows", "version": "1.1", "description": ensemble.attrs.action}
    stream.write(json.dumps(head).removesuffix("}").encode() + b', "obsdata": [')
    paths = ensemble.series_paths(OBSERVABLES)
    for k, tag in enumerate([*paths, *powers]):
        series = powers[tag] if tag in powers else ensemble.read(paths[tag])
        mean = float(np.nanmean(series))
        replicas = [
            {"name": f"{name}|r{chain}", "deltas": list(enumerate((series[chain, :length] - mean).tolist(), 1))}
            for chain, length in enumerate(ensemble.lengths)
        ]
        entry = {"type": "Obs", "layout": "1", "tag": [tag], "value": [mean]}
        stream.write(b"," * bool(k) + json.dumps(entry | {"data": [{"id": name, "replica": replicas}]}).encode())
    stream.write(b"]}\n")
