"""The rows of a scan's table, one for each ensemble, and their CSV file."""

import csv
import io
import math
from pathlib import Path
from typing import Any

from lattice_flows.analysis.estimate import strict
from lattice_flows.storage.attributes import EnsembleAttributes
from lattice_flows.storage.layout import SCAN_DIAGNOSTICS
from lattice_flows.theory.lattice import shape_text
from lattice_flows.theory.phi4 import SETTINGS

Row = dict[str, Any]
TABLE = "scan.csv"


def row_of(attrs: EnsembleAttributes) -> Row:
    """Return that of a finished ensemble."""
    assert attrs.analysis is not None
    theory, diagnostics = attrs.stored_theory(), attrs.analysis["diagnostics"]
    numbers: dict[str, float | None] = {}
    for name, estimate in attrs.analysis["observables"].items():
        numbers |= {name: estimate["mean"], f"{name}_error": estimate["error"]}
    numbers |= {name: diagnostics[name] for name in SCAN_DIAGNOSTICS}
    return {
        "shape": shape_text(theory.shape),
        "volume": theory.volume,
        **theory.couplings,
        **theory.labels,
        **{name: math.nan if value is None else value for name, value in numbers.items()},
        "trusted": diagnostics["trusted"],
        "problems": " | ".join(diagnostics["problems"]),
        "action": theory.formula,
    }


def is_label(column: str) -> bool:
    """Whether a column holds one of `Theory.labels`."""
    return column in SETTINGS or column.endswith("_values")


def as_csv(rows: list[Row]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(strict(rows))
    return text.getvalue()


def read_rows(path: Path) -> list[Row]:
    with path.open(encoding="utf-8-sig", newline="") as stream:
        rows = list(csv.DictReader(stream, restval=""))
    if not rows or not {"shape", "volume", "trusted"} <= set(rows[0]) or any(None in row for row in rows):
        raise ValueError(f"{path} is not the table of a scan")

    def parsed(column: str, text: str) -> Any:
        if column in ("shape", "action", "problems") or is_label(column):
            return text
        if column == "trusted":
            return text.lower() == "true"
        return int(text) if text.isdigit() else float(text or "nan")

    return [{column: parsed(column, text) for column, text in row.items()} for row in rows]
