"""What the rest of the package may ask of a theory."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lattice_flows.theory.lattice import Shape, checked_shape
from lattice_flows.theory.site_values import CouplingValue, digest_of
from lattice_flows.theory.space import Space
from lattice_flows.theory.terms import Terms

Action = Callable[[Any], Any]
"""Fields as (batch, *field) -> their S as (batch,)."""


class Symmetry(NamedTuple):
    """What leaves the action as it is. None means that it is not known."""

    even: bool  # φ → −φ
    homogeneous: bool | None  # translations
    isotropic: bool | None  # exchanging the time axes, over which correlators are averaged
    rotational: bool = True  # turning the components: all of them if it is even, and otherwise all but the first

    @property
    def why_no_correlators(self) -> str | None:
        """Why ⟨φ(x) φ(y)⟩ cannot be given as a function of x − y, or None if it can."""
        if self.homogeneous is None:
            return "this file of format 1 does not say whether its action is invariant under translations; sample again"
        if not self.homogeneous:
            return "the action is not invariant under translations, so no correlator depends on distance alone"
        if not (self.even or self.rotational):
            return "the action may give any component a mean, and only that of the first is measured"
        return None

    @property
    def why_no_length(self) -> str | None:
        """Why there is no correlation length or mass, or None if there is."""
        if self.homogeneous and not self.isotropic:
            return "the action treats the longest axes differently, and only their average is measured"
        return self.why_no_correlators


@dataclass(frozen=True)
class Theory(ABC):
    """A field on a lattice, with density exp(−S)/Z. `observables.Observables` lists what it measures."""

    shape: Shape

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", checked_shape(self.shape))

    @property
    def volume(self) -> int:
        """The number of sites."""
        return math.prod(self.shape)

    @property
    @abstractmethod
    def space(self) -> Space:
        """Its lattice, boundaries and components."""

    @property
    def field_shape(self) -> Shape:
        """The shape of one field: the lattice's, and then the components if there are several."""
        return self.space.field_shape

    @property
    def size(self) -> int:
        """The numbers in one field."""
        return math.prod(self.field_shape)

    @property
    def terms(self) -> Terms | None:
        """The action as local terms, if it is known in that form."""
        return None

    @property
    @abstractmethod
    def values(self) -> dict[str, CouplingValue]:
        """The numbers and the arrays of site values in the action, by their keys."""

    @property
    def couplings(self) -> dict[str, float]:
        """Those of them that are numbers."""
        return {key: value for key, value in self.values.items() if not isinstance(value, np.ndarray)}

    @property
    def labels(self) -> dict[str, str]:
        """Whatever else sets it apart from the plain theory, as short texts for a table."""
        arrays = {f"{key}_values": digest_of(v) for key, v in self.values.items() if isinstance(v, np.ndarray)}
        return arrays | ({"components": str(self.space.components)} if self.space.is_vector else {})

    @property
    @abstractmethod
    def part_names(self) -> list[str]:
        """The parts of the action that are measured on every draw, so that it can be reweighted."""

    @abstractmethod
    def parts(self) -> dict[str, Action]:
        """Return those parts, each like `action_pytree`."""

    @abstractmethod
    def with_values(self, values: Mapping[str, Any]) -> Theory:
        """Return the same theory at other values of some keys."""

    @abstractmethod
    def first_component(self) -> Theory:
        """Return the theory of fields whose other components are zero."""

    @property
    @abstractmethod
    def symmetry(self) -> Symmetry:
        """What leaves the action as it is."""

    @property
    @abstractmethod
    def formula(self) -> str:
        """The action in words, as every output states it."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Return the plain values that files store to identify the theory."""

    @abstractmethod
    def action(self, phi: Any) -> Any:
        """Return S for fields given as (batch, *field)."""

    @abstractmethod
    def action_pytree(self) -> Action:
        """Return `action` as an argument that compiled functions can take."""

    def host_action(self) -> Action:
        """Return `action` as a function from NumPy arrays to NumPy arrays, in float64."""
        return self.action

    def trial_fields(self) -> np.ndarray:
        """Return small and large fields, as different terms lead on each, and a positive one for any logarithm."""
        noise = np.random.default_rng(0).normal(size=(4, *self.field_shape))
        return np.stack([0.1 * noise[0], noise[1], 3 * noise[2], abs(noise[3])])

    def signature(self) -> np.ndarray:
        """Return the action of the trial fields, which changes when the action does."""
        return self.host_action()(self.trial_fields())
