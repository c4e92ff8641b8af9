"""What a file holds."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lattice_flows.analysis.display import text_table
from lattice_flows.analysis.estimate import strict
from lattice_flows.analysis.weights import ImportanceWeights
from lattice_flows.config.presets import presets, pretrained
from lattice_flows.config.reading import parse, read_values
from lattice_flows.records import below
from lattice_flows.storage.attributes import Attributes, CheckpointAttributes, EnsembleAttributes, ModelAttributes
from lattice_flows.storage.files import Reader
from lattice_flows.storage.layout import (
    ACCEPTED,
    AUDIT,
    AXES,
    FIELDS,
    LAST_FIELDS,
    LENGTHS,
    OBSERVABLES,
    TRAINER,
    WEIGHTS,
)
from lattice_flows.storage.pieces import CHECKPOINT, MODEL, pieces, runs_inside
from lattice_flows.theory.lattice import shape_text


@dataclass(frozen=True, repr=False)
class Info:
    """Plain facts by name."""

    facts: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        return strict(self.facts)

    def __repr__(self) -> str:
        return text_table([[k, v if isinstance(v, str) else json.dumps(v)] for k, v in self.to_dict().items()])


def info(source: str | Path | None = None) -> Info:
    """Describe a model, a checkpoint, an ensemble, a run's folder or a preset's model; or else list the presets."""
    if source is None:
        theories = {name: parse(read_values(path))[0] for name, path in presets().items()}
        return Info({name: f"{shape_text(theory.shape)}, {theory.formula}" for name, theory in theories.items()})
    path = Path(source).expanduser()
    if path.is_dir():
        found = [*pieces(path)[-1:], *(path / name for name in (MODEL, CHECKPOINT) if (path / name).exists())]
        if not found:
            raise ValueError(f"{path} holds no model, checkpoint or ensemble{runs_inside(path)}")
        path = found[0]
    elif not path.exists():
        path = pretrained().get(str(source).lower(), path)
    with Reader[Attributes](path, ModelAttributes, CheckpointAttributes, EnsembleAttributes) as reader:
        attrs = reader.attrs
        facts = {"file": str(path), "kind": attrs.kind, "format_version": attrs.format_version}
        facts |= {"shape": attrs.theory["shape"], "action": attrs.action}
        facts |= _of_ensemble(reader, attrs) if isinstance(attrs, EnsembleAttributes) else _of_training(reader)
        facts |= {key: value for key, value in attrs.config.items() if key != "theory"}
        later = ("training_seconds", "sampling_seconds", "created", "sources", "devices", "versions")
        return Info(facts | {key: attrs[key] for key in later if key in attrs})


def _of_training(reader: Reader) -> dict[str, Any]:
    weights = sum(math.prod(shape) for shape in below(WEIGHTS, reader.shapes).values())
    if isinstance(reader.attrs, ModelAttributes):
        return {"weights": weights, "ess": round(ImportanceWeights.of([reader.read(f"{AUDIT}/log_weight")]).ess, 4)}
    step = f"{TRAINER}/step"
    return {"weights": weights, "step": int(reader.read(step)) if step in reader.shapes else 0}


def _of_ensemble(reader: Reader, attrs: EnsembleAttributes) -> dict[str, Any]:
    if attrs.analysis is None:
        chains = reader.shapes[LAST_FIELDS][0]  # a segment may have the series of only some
        return {"kind": "run in progress", "chains": chains, "draws": chains * max(attrs.next_draw, 0)}
    return {
        "chains": reader.shapes[ACCEPTED][0],
        "draws": int(reader.read(LENGTHS).sum()),
        "observables": [name for name in below(OBSERVABLES, reader.shapes) if name not in AXES],
        "fields": reader.shapes.get(FIELDS),
    } | {key: attrs.analysis["diagnostics"][key] for key in ("algorithm", "ess", "trusted", "problems")}
