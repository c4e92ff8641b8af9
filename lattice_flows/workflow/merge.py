"""Joining ensembles of one theory."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lattice_flows.analysis.result import Analysis
from lattice_flows.analysis.source import Source
from lattice_flows.storage import Ensemble, load_ensemble
from lattice_flows.storage.joining import stack
from lattice_flows.workflow.finish import write_ensemble
from lattice_flows.workflow.own_functions import changed

_OF_EACH_SOURCE = ("config", "versions", "devices", "model", "thin")
"""The merged file has the first source's as its own."""


def merge(sources: Sequence[Source], out: str | Path) -> Analysis:
    """Write all chains of the ensembles into a new file, and return its analysis."""
    if isinstance(sources, str | Path) or len(sources) < 2:
        raise ValueError("merge takes at least two ensembles")
    ensembles = [load_ensemble(source) for source in sources]
    for ensemble in ensembles:
        if ensemble.attrs.analysis is None:
            raise ValueError(f"{ensemble.name} is a run in progress; let it finish first")
    for a, b in itertools.combinations(ensembles, 2):
        _check_pair(a, b)
    each = [ensemble.attrs for ensemble in ensembles]
    attrs = replace(
        each[0],
        algorithm="+".join(sorted({algorithm.name for ensemble in ensembles for algorithm in ensemble.algorithms})),
        seeds=[seed for one in each for seed in one.seeds],
        sources=[source for ensemble in ensembles for source in _sources(ensemble)],
        training_seconds=sum({one.model: one.training_seconds for one in each}.values()),  # once for each model
        plain_hmc_draws=max(one.plain_hmc_draws for one in each),
        next_draw=max(one.next_draw for one in each),
        analysis=None,
        lag_draws=None,
    )
    seconds = sum(one.sampling_seconds for one in each)
    return write_ensemble(
        Path(out), attrs, lambda file: stack(file, ensembles), seconds=lambda: seconds, overwrite=False
    )


def _check_pair(a: Ensemble, b: Ensemble) -> None:
    if a.attrs.theory != b.attrs.theory:
        raise ValueError(f"{a.name} is of {a.theory!r} but {b.name} of {b.theory!r}; merge takes one theory")
    if a.audit.signature is not None and b.audit.signature is not None and not a.audit.is_of(b.audit.signature[0]):
        raise ValueError(f"{a.name} and {b.name} have actions of one name that differ; merge takes one theory")
    if shared := set(a.attrs.seeds) & set(b.attrs.seeds):
        raise ValueError(
            f"{a.name} and {b.name} were both drawn with seed {shared.pop()}, so they repeat one random stream; "
            "give each run its own seed"
        )
    if function := changed(a.attrs.signatures, b.attrs.signatures):
        raise ValueError(f"{function} gives other values in {a.name} than in {b.name}; merge takes one function")
    if differing := set(a.observables) ^ set(b.observables):
        raise ValueError(f"only one of {a.name} and {b.name} has the observable {differing.pop()!r}")


def _sources(ensemble: Ensemble) -> list[dict[str, Any]]:
    own = {"file": ensemble.name, "chains": ensemble.chains} | {key: ensemble.attrs[key] for key in _OF_EACH_SOURCE}
    return ensemble.attrs.sources or [own]
