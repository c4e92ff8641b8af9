"""A kinetic term that is given link by link."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from lattice_flows.theory.lattice import Offset, Shape, forwards

_LONGEST_STEP, _MOST_LINKS = 8, 128  # far beyond any improved action; every link is compiled
_FORM = "give a list such as [{offset = [1, 0], weight = 1.5}, {offset = [0, 1], weight = 0.5}]"


class Link(NamedTuple):
    """It adds weight · (φ(x + offset) − φ(x))² for each site x."""

    offset: Offset
    weight: float


def checked_kinetic(kinetic: Any, shape: Shape) -> tuple[Link, ...]:
    """Return the links. An offset and its opposite are one link, whose weights add up."""
    if not isinstance(kinetic, list | tuple) or not 1 <= len(kinetic) <= _MOST_LINKS:
        raise ValueError(f"theory.kinetic is not a list of 1 to {_MOST_LINKS} links; {_FORM}")
    weights: dict[Offset, float] = {}
    for offset, weight in (_checked_link(entry, shape) for entry in kinetic):
        weights[forwards(offset)] = weights.get(forwards(offset), 0.0) + weight
    return tuple(Link(offset, weights[offset]) for offset in sorted(weights, reverse=True))


def _checked_link(entry: Any, shape: Shape) -> Link:
    entry = entry._asdict() if isinstance(entry, Link) else entry
    if not isinstance(entry, Mapping) or sorted(str(key).lower() for key in entry) != list(Link._fields):
        raise ValueError(f"theory.kinetic has {entry!r}, which is no link; {_FORM}")
    offset, weight = (value for _, value in sorted(entry.items(), key=lambda item: item[0].lower()))
    steps = list(offset) if isinstance(offset, list | tuple | np.ndarray) else [offset]
    if len(steps) != len(shape) or not all(isinstance(step, Integral) for step in steps):
        raise ValueError(f"theory.kinetic has the offset {offset}; give a whole number for each of {len(shape)} axes")
    if not 1 <= max(map(abs, steps)) <= _LONGEST_STEP:
        raise ValueError(f"theory.kinetic has the offset {offset}; its longest step must be from 1 to {_LONGEST_STEP}")
    if isinstance(weight, bool) or not isinstance(weight, Real) or not np.isfinite(float(weight)):
        raise ValueError(f"theory.kinetic has the weight {weight!r}; give a finite number")
    return Link(tuple(map(int, steps)), float(weight))
