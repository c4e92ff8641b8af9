"""Theories whose action is a user's own function. JAX is imported on use, so that analysis does not wait for it."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, NoReturn, Self

import numpy as np
import scipy

from lattice_flows.theory.base import Action, Symmetry, Theory
from lattice_flows.theory.lattice import longest_axes
from lattice_flows.theory.site_values import CouplingValue, as_text, checked_coupling, plain
from lattice_flows.theory.space import Space, checked_components

OWN_KEYS = ("shape", "name", "components")
"""The keys of a custom action's [theory] that are no couplings."""
_ROUNDING = 1e-6  # a user's function may sum in float32, and a moved field is summed in another order
_LINEAR = 1e-9  # the relative error up to which the action counts as linear in a coupling


@dataclass(frozen=True)
class _Named(Theory):
    """What a file holds of a custom action."""

    _: KW_ONLY
    parameters: Mapping[str, Any] = field(default_factory=dict, compare=False)
    components: int = 1
    _values_text: str = field(init=False, repr=False)  # it stands for the parameters in comparisons

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in self.parameters:
            if key in OWN_KEYS or not key.isidentifier():
                raise ValueError(f"{key!r} cannot name a coupling; choose another name")
        parameters = {key: checked_coupling(key, value, self.shape) for key, value in self.parameters.items()}
        components = checked_components(self.components, self.shape)
        text = "".join(f", {key} = {as_text(value)}" for key, value in parameters.items())
        vars(self).update(parameters=parameters, components=components, _values_text=text)

    @property
    def space(self) -> Space:
        return Space(self.shape, self.components)

    @property
    def values(self) -> dict[str, CouplingValue]:
        return dict(self.parameters)

    @property
    def formula(self) -> str:
        return f"{self.to_dict()['name']}{self._values_text}"

    def to_dict(self) -> dict[str, Any]:
        vector = {"components": self.components} if self.space.is_vector else {}
        values = {key: plain(value) for key, value in self.parameters.items()}
        return {"shape": list(self.shape), "name": vars(self)["name"], **values, **vector}

    def with_values(self, values: Mapping[str, Any]) -> Self:
        return replace(self, parameters={**self.parameters, **values})


def slope_name(coupling: str) -> str:
    """Name the derivative of S/V with respect to a coupling."""
    return f"slope_{coupling}"


@dataclass(frozen=True)
class CustomAction(_Named):
    """Your own action: `function` takes one field and the `parameters` as keywords, and returns S.

    Write it with jax.numpy. A field has the lattice's shape, and with several `components` one more axis. Files store
    the name and the parameters, but never the function. Nothing is remembered of that between calls, so it may read
    variables that you change.
    """

    function: Callable[..., Any]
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
        even = all_alike([-phi], 0)
        turns = [_random_turn(self.components, kept=int(not even))] if self.space.is_vector else []
        others = (all_alike(moved, _ROUNDING) for moved in (translated, swapped, (phi @ turn for turn in turns)))
        return Symmetry(even, *others)

    @property
    def part_names(self) -> list[str]:
        return [slope_name(key) for key in self.couplings if self._is_linear_in([key])]

    def parts(self) -> dict[str, Action]:
        """The action is linear in each of these couplings, so its difference for any step is its slope."""

        def slope(key: str, phi: Any) -> Any:
            return (self._shifted({key: 1.0})._of_one(phi) - self._of_one(phi)) / _trial_step(self.couplings[key])

        names = self.part_names
        return {slope_name(key): _of_batches(partial(slope, key)) for key in self.couplings if slope_name(key) in names}

    def for_reweighting(self) -> dict[str, Any]:
        """Return what a file must know of the couplings in which the action is linear.

        That is a set in which it is linear `together`, the `symmetry` left if all of them change, and the `slopes` of
        the signature.
        """
        linear, together = [key for key in self.couplings if self._is_linear_in([key])], list[str]()
        for key in linear:
            together += [key] * (not together or self._is_linear_in([*together, key]))
        here, symmetry = self.signature(), list(self._shifted(_unlike_shares(linear)).symmetry)
        slopes = {k: (self._shifted({k: 1.0}).signature() - here) / _trial_step(self.couplings[k]) for k in linear}
        return {"together": together, "symmetry": symmetry, "slopes": slopes}

    def _shifted(self, shares: Mapping[str, float]) -> CustomAction:
        return self.with_values({k: self.couplings[k] + x * _trial_step(self.couplings[k]) for k, x in shares.items()})

    def _is_linear_in(self, keys: list[str]) -> bool:
        here, shares = self.signature(), _unlike_shares(keys)
        try:
            found, *slopes = (self._shifted(step).signature() - here for step in (shares, *({k: 1.0} for k in keys)))
        except ArithmeticError, TypeError, ValueError:  # the function takes no such values
            return False
        expected, size = np.dot(list(shares.values()), slopes), abs(here) + np.abs(slopes).sum(0)
        return bool((abs(found - expected) <= _LINEAR * size)[np.isfinite(here)].all())

    def first_component(self) -> CustomAction:
        def of_first(phi: Any) -> Any:
            return self._of_one(phi[..., None] * (np.arange(self.components) == 0))

        return CustomAction(self.shape, of_first, self.name) if self.space.is_vector else self

    def _of_one(self, phi: Any) -> Any:
        return self.function(phi, **self.parameters)

    def action(self, phi: Any) -> Any:
        return self.action_pytree()(phi)

    def action_pytree(self) -> Action:
        return _of_batches(self._of_one if self.parameters else self.function)

    def host_action(self) -> Action:
        import jax

        compiled = jax.jit(lambda phi: self.action(phi))  # a new function, so that JAX traces it anew
        return jax.enable_x64(True)(lambda phi: np.asarray(compiled(np.asarray(phi, float))))


def _trial_step(value: float) -> float:
    return 0.61 * max(abs(value), 1.0)


def _unlike_shares(keys: list[str]) -> dict[str, float]:
    return {key: -0.37 / (number + 1) for number, key in enumerate(keys)}


def _random_turn(components: int, kept: int) -> np.ndarray:
    """Return an orthogonal matrix that leaves the first few components alone, and includes a reflection."""
    turn, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(components - kept,) * 2))
    turn[:, 0] *= -np.sign(np.linalg.det(turn))
    return scipy.linalg.block_diag(np.eye(kept), turn)


def _of_batches(function: Callable[[Any], Any]) -> Action:
    from jax.tree_util import Partial

    from lattice_flows.device.user_code import wrapped

    return Partial(_of_each_field, wrapped(function))


def _of_each_field(function: Callable[[Any], Any], phi: Any) -> Any:
    import jax

    action = jax.vmap(function)(jax.numpy.asarray(phi)).astype(float)
    if action.shape != phi.shape[:1]:
        raise ValueError(f"the action must return one number for a field, not shape {action.shape[1:]}")
    return action


@dataclass(frozen=True)
class StoredAction(_Named):
    """A custom action as a file knows it: all but the function, which is enough to analyze its draws."""

    name: str
    found_symmetry: Symmetry

    @property
    def symmetry(self) -> Symmetry:
        return self.found_symmetry

    @property
    def part_names(self) -> list[str]:
        """The draws have only some of these, if the action is not linear in all its couplings."""
        return [slope_name(key) for key in self.couplings]

    def action_pytree(self) -> NoReturn:
        raise ValueError(f"a file does not hold the function of the custom action {self.name!r}")

    def action(self, phi: Any) -> NoReturn:
        self.action_pytree()

    parts = first_component = action_pytree
