"""Opening an ensemble for analysis."""

import warnings
from pathlib import Path

from lattice_flows.storage import Ensemble, load_ensemble

Source = Ensemble | str | Path


class UntrustedWarning(UserWarning):
    """Numbers were taken from an ensemble whose verdict is not to trust it."""


def opened(source: Source) -> Ensemble:
    """Open an ensemble for a result that carries no verdict of its own."""
    ensemble = load_ensemble(source)
    if problems := ensemble.attrs.problems:
        warnings.warn(f"{ensemble.name} is not trusted: {problems[0]}", UntrustedWarning, stacklevel=3)
    return ensemble
