"""What training and sampling need to know of a theory."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lattice_flows.theory.lattice import Shape, checked_shape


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

    def action_pytree(self) -> Callable[[Any], Any]:
        """Return `action` as an argument that compiled functions can take."""
        from jax.tree_util import Partial  # here, so that analysis does not wait for JAX

        return Partial(self.action)

    @property
    @abstractmethod
    def symmetric(self) -> bool:
        """Whether S(−φ) = S(φ)."""

    @property
    def homogeneous(self) -> bool:
        """Whether S is invariant under translations, as far as random fields show."""
        phi = np.random.default_rng(0).normal(size=(4, *self.shape))
        moved = [self.action(np.roll(phi, 1, axis)) for axis in range(1, phi.ndim)]
        return bool(np.allclose(moved, self.action(phi), rtol=1e-5, atol=1e-6 * self.volume))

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

    Files store `name` but never the function, so let the name hold the couplings.
    """

    function: Callable[[Any], Any]
    name: str

    def action(self, phi: Any) -> Any:
        import jax

        action = jax.vmap(self.function)(jax.numpy.asarray(phi)).astype(float)
        if action.shape != phi.shape[:1]:
            raise ValueError(f"the action must return one number for a field, not shape {action.shape[1:]}")
        return action

    @cached_property
    def symmetric(self) -> bool:
        phi = np.random.default_rng(0).normal(size=(4, *self.shape))
        return bool(np.array_equal(self.action(phi), self.action(-phi)))

    @property
    def formula(self) -> str:
        return self.name

    def to_dict(self) -> dict[str, Any]:
        return {"shape": list(self.shape), "name": self.name}
