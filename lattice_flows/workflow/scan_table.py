"""The table of a scan's folder, which gains a row for each finished point and keeps those of earlier scans."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from lattice_flows.analysis.scaling import Scan, load_scan
from lattice_flows.analysis.scan_rows import TABLE, Row, is_label, row_of
from lattice_flows.records import whole_name
from lattice_flows.storage.atomic import keep_original
from lattice_flows.storage.attributes import EnsembleAttributes
from lattice_flows.storage.files import Reader, attributes_if_ours
from lattice_flows.storage.layout import SCAN_DIAGNOSTICS, reserved_names
from lattice_flows.storage.pieces import ENSEMBLE
from lattice_flows.theory import Phi4, Theory
from lattice_flows.theory.lattice import shape_text
from lattice_flows.theory.observables import moment_name
from lattice_flows.theory.phi4 import COUPLINGS, FURTHER_TERMS, convention_of


def point_folder(folder: Path, theory: Theory) -> Path:
    names = {name: repr(value) for name, value in theory.to_dict().items() if name in theory.couplings} | theory.labels
    if "kinetic" in names:  # its text is long
        names["kinetic"] = hashlib.sha256(names["kinetic"].encode()).hexdigest()[:10]
    parts = (f"{name}={text}".replace(" ", "-") for name, text in names.items())
    own = [] if isinstance(theory, Phi4) else [re.sub(r"\W+", "-", theory.to_dict()["name"])[:40]]
    return folder / "_".join([shape_text(theory.shape), *own, *parts])


def check_convention(folder: Path, theory: Theory) -> None:
    """Raise unless the folder's table, if it has one, can take rows of this theory."""
    rows = _rows_written(folder, theory)
    if rows and _kind(rows[0]["action"]) != _kind(theory.formula):
        raise ValueError(f"{folder} holds a scan of another action, {_kind(rows[0]['action'])}; use a new folder")
    needed = theory.convention.keys if isinstance(theory, Phi4) else theory.values
    if rows and (missing := set(needed) - {column.removesuffix("_values") for column in rows[0]}):
        raise ValueError(f"{folder} holds a scan in a convention without {missing.pop()}; use a new folder")


def _kind(formula: str) -> str:
    return "φ⁴ theory" if formula.startswith("S = ") else formula.partition(", ")[0]


def update_table(folder: Path, theories: Sequence[Theory]) -> Scan:
    """Return the rows of those theories that are finished, and add them to the folder's table."""

    def finished() -> list[Theory]:
        return [theory for theory in theories if (point_folder(folder, theory) / ENSEMBLE).exists()]

    while done := finished():
        rows, earlier = [_row(folder, theory) for theory in done], _rows_written(folder, theories[0])
        if earlier is None:  # the user's own file, or one that they have edited
            keep_original(folder / TABLE)
            earlier = list(map(row_of, finished_before(folder, theories[0])))
        latest = {(row["shape"], row["action"]): row for row in earlier + rows}
        Scan(sorted(latest.values(), key=lambda row: row["volume"])).save(folder / TABLE)
        # Another task may have finished a point meanwhile, and this table has then replaced its newer one.
        if finished() == done:
            return Scan(rows, [point_folder(folder, theory) / ENSEMBLE for theory in done])
    return Scan([])


def _rows_written(folder: Path, like: Theory) -> list[Row] | None:
    """Return the rows of the folder's table, or None if that file is not as we wrote it."""
    path = folder / TABLE
    if not path.exists():
        return []
    try:
        table = load_scan(path)
    except ValueError:
        return None
    powers = {power for term in FURTHER_TERMS.values() for power in term.terms(like.shape).potential}
    estimates = reserved_names(like) | set(map(moment_name, powers))
    first = next((attributes_if_ours(path, EnsembleAttributes) for path in folder.glob(f"*/{ENSEMBLE}")), None)
    estimates |= set(first.signatures or () if first else ())  # the user's own observables
    estimates |= {name for name in table.rows[0] if "[" in name and whole_name(name) in estimates}
    columns = {"shape", "volume", *COUPLINGS, *like.values, *SCAN_DIAGNOSTICS, "trusted", "problems", "action"}
    columns |= estimates | {f"{name}_error" for name in estimates} | set(filter(is_label, table.rows[0]))
    is_ours = "action" in table.rows[0] and set(table.rows[0]) <= columns
    return table.rows if is_ours and table.to_csv().encode() == path.read_bytes() else None


def finished_before(folder: Path, like: Theory) -> Iterator[EnsembleAttributes]:
    """Yield the finished points of any earlier scan of this folder in the same convention."""
    for path in sorted(folder.glob(f"*/{ENSEMBLE}")):
        attrs = attributes_if_ours(path, EnsembleAttributes)
        if not attrs or path.parent != point_folder(folder, attrs.stored_theory()):
            continue
        if convention_of(attrs.theory) == convention_of(like.values) and _kind(attrs.action) == _kind(like.formula):
            yield attrs


def _row(folder: Path, theory: Theory) -> Row:
    with Reader(point_folder(folder, theory) / ENSEMBLE, EnsembleAttributes) as reader:
        return row_of(reader.attrs)
