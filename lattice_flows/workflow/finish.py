"""Writing an ensemble file together with its analysis."""

import os
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from lattice_flows.analysis.result import Analysis
from lattice_flows.analysis.summary import analyze
from lattice_flows.records import by_path
from lattice_flows.storage import Ensemble, hdf5
from lattice_flows.storage.atomic import atomic
from lattice_flows.storage.attributes import EnsembleAttributes
from lattice_flows.storage.files import write_attributes
from lattice_flows.storage.layout import AUTOCORRELATION, CORRELATORS, DIAGNOSTICS, ESTIMATES, PROFILES, TIMES


def write_ensemble(
    path: Path,
    attrs: EnsembleAttributes,
    fill: Callable[[Any], None],
    *,
    seconds: Callable[[], float],
    overwrite: bool = True,
) -> Analysis:
    """`fill` writes the arrays into the open file, and `seconds` is asked once those are on disk."""
    with atomic(path, overwrite=overwrite) as stream:
        with hdf5.create(stream) as file:
            fill(file)
            file.flush()
            os.fsync(stream.fileno())
            created = datetime.now(UTC).isoformat(timespec="seconds")
            write_attributes(file, replace(attrs, sampling_seconds=seconds(), created=created))
        stream.flush()
        with Ensemble(stream.name) as ensemble:
            analysis = analyze(ensemble)
        with hdf5.reopen(stream) as file:
            hdf5.write_attrs(file, {"analysis": analysis.to_dict(), "lag_draws": analysis.lag_draws})
            hdf5.write_arrays(file, _results(analysis))
    return analysis


def _results(analysis: Analysis) -> dict[str, Any]:
    """Return the analysis as arrays, for programs that read the file themselves."""
    groups = {
        ESTIMATES: {name: [e.mean, e.error] for name, e in analysis.items()},
        CORRELATORS: {name: list(curve) for name, curve in analysis.correlators.curves().items()},
        PROFILES: {name: list(curve) for name, curve in analysis.profiles.curves().items()},
        DIAGNOSTICS: {name: value for name, value in analysis.diagnostics.items() if isinstance(value, int | float)},
        AUTOCORRELATION: analysis.autocorrelation,
        TIMES: {name: [e.tau_int, e.tau_int_error] for name, e in analysis.items()},
    }
    return by_path(groups)
