"""Theories whose action is a user's own function. JAX is imported on use, so that analysis does not wait for it."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from lattice_flows.theory.base import Action, Symmetry, Theory
from lattice_flows.theory.lattice import longest_axes

_ROUNDING = 1e-6  # a user's function may sum in float32, and a moved field is summed in another order


@dataclass(frozen=True)
class CustomAction(Theory):
    """Your own action: `function` takes one field of the lattice's shape and returns S, written with jax.numpy.

    Files store `name` but never the function, so let the name hold the couplings. Nothing is remembered of the
    function between calls, so it may read variables that you change.
    """

    function: Callable[[Any], Any]
    name: str

    @property
    def symmetry(self) -> Symmetry:
        """It is found by trying the action on random fields."""
        action, phi = self.host_action(), self.trial_fields()
        before = action(phi)

        def all_alike(moved_fields: Iterable[np.ndarray], tolerance: float) -> bool:
            absolute = tolerance * math.sqrt(self.volume)
            return all(np.allclose(action(f), before, tolerance, absolute, equal_nan=True) for f in moved_fields)

        translated = (np.roll(phi, 1, axis) for axis in range(1, len(self.shape) + 1))
        swapped = (phi.swapaxes(mu + 1, nu + 1) for mu, nu in itertools.pairwise(longest_axes(self.shape)))
        return Symmetry(all_alike([-phi], 0), all_alike(translated, _ROUNDING), all_alike(swapped, _ROUNDING))

    @property
    def formula(self) -> str:
        return self.name

    def to_dict(self) -> dict[str, Any]:
        return {"shape": list(self.shape), "name": self.name}

    def action(self, phi: Any) -> Any:
        return self.action_pytree()(phi)

    def action_pytree(self) -> Action:
        from jax.tree_util import Partial

        from lattice_flows.device.user_code import wrapped

        return Partial(_of_each_field, wrapped(self.function))

    def host_action(self) -> Action:
        import jax

        compiled = jax.jit(lambda phi: self.action(phi))  # a new function, so that JAX traces it anew
        return jax.enable_x64(True)(lambda phi: np.asarray(compiled(np.asarray(phi, float))))


def _of_each_field(function: Callable[[Any], Any], phi: Any) -> Any:
    import jax

    action = jax.vmap(function)(jax.numpy.asarray(phi)).astype(float)
    if action.shape != phi.shape[:1]:
        raise ValueError(f"the action must return one number for a field, not shape {action.shape[1:]}")
    return action


@dataclass(frozen=True)
class StoredAction(Theory):
    """A custom action as a file knows it: by its name and its symmetry, which is enough to analyze its draws."""

    name: str
    found_symmetry: Symmetry

    @property
    def symmetry(self) -> Symmetry:
        return self.found_symmetry

    @property
    def formula(self) -> str:
        return self.name

    def to_dict(self) -> dict[str, Any]:
        return {"shape": list(self.shape), "name": self.name}

    def action(self, phi: Any) -> NoReturn:
        self.action_pytree()

    def action_pytree(self) -> NoReturn:
        raise ValueError(f"a file does not hold the function of the custom action {self.name!r}")
