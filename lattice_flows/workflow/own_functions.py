"""Noticing that a user's function has changed between the jobs of one run.

Files hold no code. They hold each function's *signature*: its values on a few fields that are always the same.
"""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lattice_flows.analysis.estimate import strict
from lattice_flows.storage.attributes import ACTION, are_alike
from lattice_flows.theory import CustomAction, Theory

Signatures = dict[str, list[float | None]]  # None where a value is not finite


def signatures(theory: Theory, observables: Mapping[str, Callable[[Any], Any]]) -> Signatures:
    """Return that of a custom action, and of each of the user's observables."""
    found = {ACTION: _signature(theory, "the action")} if isinstance(theory, CustomAction) else {}
    for name, function in observables.items():
        as_action = CustomAction(
            theory.shape, partial(_as_one_number, function), name, components=theory.space.components
        )
        found[name] = _signature(as_action, f"the observable {name!r}")
    return strict(found)


def _as_one_number(function: Callable[[Any], Any], phi: Any) -> Any:
    """Add up an array's entries with different factors. That of a lone number is 1."""
    import jax.numpy as jnp

    values = jnp.ravel(jnp.asarray(function(phi)))
    return values @ np.cos(np.arange(values.size))


def _signature(function: CustomAction, title: str) -> np.ndarray:
    try:
        return function.signature()
    except ValueError as error:
        raise ValueError(str(error).replace("the action", title)) from error
    except TypeError as error:
        hint = "write it with jax.numpy and with no `if` on the field, and take each coupling as a float"
        raise ValueError(f"{title} fails on a field ({str(error).splitlines()[0]}); {hint}") from error


def for_reweighting(theory: Theory, observables: Mapping[str, Callable[[Any], Any]]) -> dict[str, Any]:
    """Return what `CustomAction.for_reweighting` does, and under `taken` the couplings that observables were given."""
    taken = {name: [key.lower() for key in f.keywords] for name, f in observables.items() if isinstance(f, partial)}
    of_action = theory.for_reweighting() if isinstance(theory, CustomAction) and theory.couplings else {}
    return strict(of_action) | ({"taken": taken} if taken else {})


def changed(one: Signatures | None, other: Signatures | None) -> str | None:
    """Name a function that both have, and that gives other values in each."""
    one, other = one or {}, other or {}
    for name in sorted(one.keys() & other.keys()):
        if not are_alike(one[name], other[name]):
            return "the action" if name == ACTION else f"the observable {name!r}"
    return None


def check_unchanged(stored: Signatures | None, now: Signatures, folder: Path) -> None:
    if function := changed(stored, now):
        raise ValueError(f"{function} gives other values than when {folder} was made; restore it, or use a new folder")
