"""The families by name, and the static description of a stack that a network parametrizes."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module

import numpy as np

from lattice_flows.bijections.base import Family, Raw, check_counts, rows
from lattice_flows.bijections.families import FAMILY_NAMES
from lattice_flows.bijections.stack import Stack

FAMILIES: dict[str, type[Family]] = {
    name: import_module(f"lattice_flows.bijections.families.{name}").FAMILY for name in FAMILY_NAMES
}


@dataclass(frozen=True)
class StackSpec:
    """The names of a stack's layers, in the order in which `forward` applies them."""

    families: Sequence[str]

    def __post_init__(self) -> None:
        if isinstance(self.families, str):
            raise TypeError(f"families is a tuple of names; write ({self.families!r},)")
        object.__setattr__(self, "families", tuple(self.families))
        for name in self.families:
            if name not in FAMILIES:
                raise ValueError(f"there is no bijection family {name!r}; choose from {', '.join(FAMILIES)}")

    @property
    def n_even(self) -> int:
        """The number of raw parameters that keep their sign when the field is negated."""
        return sum(FAMILIES[name].n_even for name in self.families)

    @property
    def n_odd(self) -> int:
        """The number of raw parameters that change sign with the field."""
        return sum(FAMILIES[name].n_odd for name in self.families)

    def build(self, even: Raw, odd: Raw) -> Stack:
        """Deal the raw parameters out to the layers in order, along the leading axis.

        Default widths rise geometrically from 1 to e, so that layers of one family start with different gradients.
        """
        check_counts(repr(self), even, odd, self.n_even, self.n_odd)
        families = [FAMILIES[name] for name in self.families]
        widths = iter(np.geomspace(1, np.e, sum(family.has_width for family in families)).tolist())
        evens, odds = iter(rows(even)), iter(rows(odd))
        layers = (
            family.from_raw(
                [next(evens) for _ in range(family.n_even)],
                [next(odds) for _ in range(family.n_odd)],
                width=next(widths) if family.has_width else 1.0,
            )
            for family in families
        )
        return Stack(tuple(layers))
