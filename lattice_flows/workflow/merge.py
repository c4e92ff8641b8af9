"""Joining ensembles of one theory."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lattice_flows.analysis.audit import Audit
from lattice_flows.analysis.observables import Source
from lattice_flows.analysis.summary import Analysis
from lattice_flows.storage import Ensemble, load_ensemble
from lattice_flows.storage.layout import stack
from lattice_flows.workflow.finish import write_ensemble

_DESCRIBING = ("config", "versions", "devices", "model", "thin")


def merge(sources: Sequence[Source], out: str | Path) -> Analysis:
    """Write all chains of the ensembles into a new file, and return its analysis."""
    if isinstance(sources, str | Path) or len(sources) < 2:
        raise ValueError("merge takes at least two ensembles")
    ensembles = [load_ensemble(source) for source in sources]
    for ensemble in ensembles:
        if "analysis" not in ensemble.attrs:
            raise ValueError(f"{ensemble.name} is a run in progress; let it finish first")
    for a, b in itertools.combinations(ensembles, 2):
        _check_pair(a, b)
    first = ensembles[0].attrs

    def each(key: str) -> list[Any]:
        return [ensemble.attrs[key] for ensemble in ensembles]

    def fill(file: Any) -> dict[str, Any]:
        stack(file, ensembles)
        symmetries = [key for key in ("symmetric", "homogeneous", "isotropic") if key in first]
        trainings = dict(zip(each("model"), each("training_seconds"), strict=True))
        return {key: first[key] for key in ("theory", "action", *symmetries, *_DESCRIBING)} | {
            "algorithm": "+".join(sorted({name for names in each("algorithm") for name in names.split("+")})),
            "seeds": [seed for seeds in each("seeds") for seed in seeds],
            "sources": [source for ensemble in ensembles for source in _sources(ensemble)],
            "training_seconds": sum(trainings.values()),
            "plain_hmc_draws": max(ensemble.attrs.get("plain_hmc_draws", 0) for ensemble in ensembles),
            "next_draw": max(each("next_draw")),
        }

    return write_ensemble(Path(out), fill, seconds=lambda: sum(each("sampling_seconds")), overwrite=False)


def _check_pair(a: Ensemble, b: Ensemble) -> None:
    if a.attrs["theory"] != b.attrs["theory"]:
        raise ValueError(
            f"{a.name} is of {a.attrs['theory']} but {b.name} of {b.attrs['theory']}; merge takes one theory"
        )
    audits = Audit.of(a), Audit.of(b)
    if all(audit.crosses_barriers for audit in audits) and not audits[0].is_of(audits[1].arrays["signature"][0]):
        raise ValueError(f"{a.name} and {b.name} have actions of one name that differ; merge takes one theory")
    if shared := set(a.attrs["seeds"]) & set(b.attrs["seeds"]):
        raise ValueError(
            f"{a.name} and {b.name} were both drawn with seed {shared.pop()}, so they repeat one random stream; "
            "give each run its own seed"
        )
    if differing := set(a.observables) ^ set(b.observables):
        raise ValueError(f"only one of {a.name} and {b.name} has the observable {differing.pop()!r}")


def _sources(ensemble: Ensemble) -> list[dict[str, Any]]:
    own = {"file": ensemble.name, "chains": ensemble.chains} | {key: ensemble.attrs[key] for key in _DESCRIBING}
    return ensemble.attrs.get("sources", [own])
