"""Noticing that a user's function has changed between the jobs of one run.

Files hold no code. They hold each function's *signature*: its values on a few fields that are always the same.
"""

from collections.abc import Mapping

import numpy as np

from lattice_flows.sampling.recording import OwnObservables
from lattice_flows.theory import CustomAction, Theory

Signatures = dict[str, list[float]]
ACTION = "action"  # no observable can have this name
_ROUNDING = 1e-6  # of a sum in float32


def signatures(theory: Theory, observables: OwnObservables) -> Signatures:
    """Return that of a custom action, and of each of the user's observables."""
    found = {ACTION: theory.signature()} if isinstance(theory, CustomAction) else {}
    for name, function in observables.items():
        try:
            found[name] = CustomAction(theory.shape, function, name, components=theory.space.components).signature()
        except ValueError as error:
            raise ValueError(str(error).replace("the action", f"the observable {name!r}")) from error
    return {name: values.tolist() for name, values in found.items()}


def check_unchanged(place: object, stored: Mapping[str, list[float]], now: Signatures) -> None:
    for name in stored.keys() & now.keys():
        if not np.allclose(stored[name], now[name], _ROUNDING, 0, equal_nan=True):
            function = "action" if name == ACTION else f"observable {name!r}"
            raise ValueError(
                f"the {function} gives other values than when {place} was made; restore it, or use a new folder"
            )
