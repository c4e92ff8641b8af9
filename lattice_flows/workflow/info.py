"""What a file holds."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lattice_flows.analysis.display import text_table
from lattice_flows.analysis.estimate import strict
from lattice_flows.analysis.weights import Weights
from lattice_flows.storage.files import Reader
from lattice_flows.storage.layout import AUDIT, FIELDS, LENGTHS, is_series, pieces, runs_inside
from lattice_flows.theory.lattice import shape_text
from lattice_flows.workflow.config import parse, presets, pretrained, read_values
from lattice_flows.workflow.folder import CHECKPOINT, MODEL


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
    with Reader(path, "model", "checkpoint", "ensemble") as reader:
        attrs = reader.attrs
        facts = {"file": str(path), "kind": reader.kind, "format_version": attrs["format_version"]}
        facts |= {"shape": attrs["theory"]["shape"], "action": attrs["action"]}
        facts |= _of_ensemble(reader) if reader.kind == "ensemble" else _of_training(reader)
        facts |= {key: value for key, value in attrs["config"].items() if key != "theory"}
        later = ("training_seconds", "sampling_seconds", "created", "sources", "devices", "versions")
        return Info(facts | {key: attrs[key] for key in later if key in attrs})


def _of_training(reader: Reader) -> dict[str, Any]:
    learnt = re.compile(r"^weights/.*(/own/|/shared/|/raw$|/log_scale$)")
    sizes = [math.prod(shape) for name, shape in reader.shapes.items() if learnt.search(name)]
    if reader.kind == "checkpoint":
        return {"weights": sum(sizes), "step": int(reader.read("trainer/step"))}
    return {"weights": sum(sizes), "ess": round(Weights.of([reader.read(f"{AUDIT}/log_weight")]).ess, 4)}


def _of_ensemble(reader: Reader) -> dict[str, Any]:
    chains = reader.shapes["diagnostics/accepted"][0]
    if "analysis" not in reader.attrs:
        return {"kind": "run in progress", "chains": chains, "draws": chains * max(reader.attrs["next_draw"], 0)}
    diagnostics = reader.attrs["analysis"]["diagnostics"]
    return {
        "chains": chains,
        "draws": int(reader.read(LENGTHS).sum()),
        "observables": [k.split("/")[1] for k in reader.shapes if k.startswith("observables/") and is_series(k)],
        "fields": reader.shapes.get(FIELDS),
    } | {key: diagnostics[key] for key in ("algorithm", "ess", "trusted", "problems")}
