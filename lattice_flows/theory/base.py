"""What training and sampling need to know of a theory."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from lattice_flows.theory.lattice import Shape, checked_shape, longest_axes


@dataclass(frozen=True)
class Theory(ABC):
    """A real scalar field on a periodic lattice, with density exp(−S)/Z."""

    shape: Shape

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", checked_shape(self.shape))

    @property
    def volume(self) -> int:
        """The number of sites."""
        return math.prod(self.shape)

    @abstractmethod
    def action(self, phi: Any) -> Any:
        """Return S for fields given as (batch, *lattice)."""

    @abstractmethod
    def action_pytree(self) -> Callable[[Any], Any]:
        """Return `action` as an argument that compiled functions can take."""

    def host_action(self) -> Callable[[np.ndarray], np.ndarray]:
        """Return `action` as a function from NumPy arrays to NumPy arrays, in float64."""
        return self.action

    @property
    @abstractmethod
    def symmetric(self) -> bool:
        """Whether S(−φ) = S(φ)."""

    @property
    @abstractmethod
    def homogeneous(self) -> bool:
        """Whether S is invariant under translations."""

    @property
    @abstractmethod
    def isotropic(self) -> bool:
        """Whether S treats the longest axes alike, so that correlators may be averaged over them."""

    @property
    def signature(self) -> np.ndarray:
        """The action of a few fixed fields, which changes when the action does."""
        return self.host_action()(_trial_fields(self.shape))

    @property
    @abstractmethod
    def formula(self) -> str:
        """The action in words, as every output states it."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Return the plain values that files store to identify the theory."""


@dataclass(frozen=True)
class CustomAction(Theory):
    """Your own action: `function` takes one field of the lattice's shape and returns S, written with jax.numpy.

    Files store `name` but never the function, so let the name hold the couplings. Nothing is remembered of the
    function between calls, so it may read variables that you change.
    """

    function: Callable[[Any], Any]
    name: str

    def action(self, phi: Any) -> Any:
        return self.action_pytree()(phi)

    def action_pytree(self) -> Callable[[Any], Any]:
        from jax.tree_util import Partial  # here, so that analysis does not wait for JAX

        from lattice_flows.theory.user_code import wrapped

        return Partial(_of_each_field, wrapped(self.function))

    def host_action(self) -> Callable[[np.ndarray], np.ndarray]:
        import jax

        compiled = jax.jit(lambda phi: self.action(phi))
        return jax.enable_x64(True)(lambda phi: np.asarray(compiled(np.asarray(phi, float))))

    @property
    def symmetric(self) -> bool:
        return self._invariant([np.negative], tolerance=0)

    @property
    def homogeneous(self) -> bool:
        return self._invariant(lambda phi, mu=mu: np.roll(phi, 1, mu + 1) for mu in range(len(self.shape)))

    @property
    def isotropic(self) -> bool:
        pairs = itertools.pairwise(longest_axes(self.shape))
        return self._invariant(lambda phi, mu=mu, nu=nu: phi.swapaxes(mu + 1, nu + 1) for mu, nu in pairs)

    def _invariant(self, changes: Iterable[Callable[..., np.ndarray]], tolerance: float = 1e-6) -> bool:
        """Whether the changes leave the action of random fields alone. The tolerance allows for sums in float32."""
        action, phi = self.host_action(), _trial_fields(self.shape)
        before = action(phi)
        return all(
            np.allclose(action(change(phi)), before, tolerance, tolerance * math.sqrt(self.volume), equal_nan=True)
            for change in changes
        )

    @property
    def formula(self) -> str:
        return self.name

    def to_dict(self) -> dict[str, Any]:
        return {"shape": list(self.shape), "name": self.name}


def _of_each_field(function: Callable[[Any], Any], phi: Any) -> Any:
    import jax

    action = jax.vmap(function)(jax.numpy.asarray(phi)).astype(float)
    if action.shape != phi.shape[:1]:
        raise ValueError(f"the action must return one number for a field, not shape {action.shape[1:]}")
    return action


def _trial_fields(shape: Shape) -> np.ndarray:
    """Small and large fields, since different terms lead on each, and a positive one, which a logarithm can take."""
    noise = np.random.default_rng(0).normal(size=(4, *shape))
    return np.stack([0.1 * noise[0], noise[1], 3 * noise[2], abs(noise[3])])
