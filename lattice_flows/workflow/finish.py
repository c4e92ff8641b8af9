"""Writing an ensemble file together with its analysis."""

import os
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from lattice_flows.analysis.summary import Analysis, analyze
from lattice_flows.storage import Ensemble
from lattice_flows.storage.atomic import atomic
from lattice_flows.storage.files import create, grouped, reopen, write_arrays, write_attrs


def write_ensemble(
    path: Path, fill: Callable[[Any], Mapping[str, Any]], *, seconds: Callable[[], float], overwrite: bool = True
) -> Analysis:
    """`fill` writes the arrays and returns the attributes; `seconds` is asked once those are on disk."""
    with atomic(path, overwrite=overwrite) as stream:
        with create(stream, "ensemble") as file:
            attrs = dict(fill(file))
            file.flush()
            os.fsync(stream.fileno())
            created = datetime.now(UTC).isoformat(timespec="seconds")
            write_attrs(file, attrs | {"sampling_seconds": seconds(), "created": created})
        stream.flush()
        with Ensemble(stream.name) as ensemble:
            analysis = analyze(ensemble)
        with reopen(stream) as file:
            write_attrs(file, {"analysis": analysis.to_dict(), "lag_draws": analysis.lag_draws})
            write_arrays(file, _results(analysis))
    return analysis


def _results(analysis: Analysis) -> dict[str, np.ndarray]:
    observables = analysis.observables.items()
    numbers = {name: value for name, value in analysis.diagnostics.items() if isinstance(value, int | float)}
    times = {name: [e.tau_int, e.tau_int_error] for name, e in observables}
    return (
        grouped("estimates", {name: [e.mean, e.error] for name, e in observables})
        | grouped("correlators", analysis.correlators.curves())
        | grouped("diagnostics", numbers)
        | grouped("diagnostics/autocorrelation", analysis.autocorrelation)
        | grouped("diagnostics/autocorrelation_time", times)
    )
