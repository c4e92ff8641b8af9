"""Which axes of another program's array are the chain, the draw, the lattice and the component."""

import hashlib
import math
from typing import Any, NamedTuple

import numpy as np

from lattice_flows.storage.foreign import blamed
from lattice_flows.theory.lattice import Shape

_WORDS = ("chain", "draw", "lattice", "component")
_USUAL = ("draw,lattice", "chain,draw,lattice")
_MAX_DIMENSIONS = 4
_NAMING_DRAWS = 8  # two runs may start from one field, but they differ by then


class AxisOrder(NamedTuple):
    """`roles` has one of the four words for each axis of an array of this `shape`."""

    shape: Shape
    roles: tuple[str, ...]

    @classmethod
    def named(cls, text: str, shape: Shape, components: int) -> AxisOrder:
        """In the text, "lattice" stands for all axes that have no other word. A component's axis follows it."""
        words = [word.strip().lower() for word in text.split(",")]
        if not {"draw", "lattice"} <= set(words) <= set(_WORDS) or len(set(words)) < len(words):
            raise ValueError(f"--layout is {text!r}; list draw, lattice, and any of chain and component, once each")
        if components > 1 and "component" not in words:
            words.insert(words.index("lattice") + 1, "component")
        repeats = len(shape) - len(words) + 1
        return cls(shape, tuple(word for word in words for _ in range(repeats if word == "lattice" else 1)))

    def sides(self, role: str) -> Shape:
        return tuple(side for side, own in zip(self.shape, self.roles, strict=False) if own == role)

    def length(self, role: str) -> int:
        return math.prod(self.sides(role))

    def holds(self, lattice: Shape | None, components: int) -> bool:
        """Whether these can be fields of such a theory. The lattice may be flattened into one axis."""
        sides = self.sides("lattice")
        is_lattice = sides in (lattice, (math.prod(lattice),)) if lattice else 1 <= len(sides) <= _MAX_DIMENSIONS
        return is_lattice and self.length("component") == components

    def is_likely(self, lattice: Shape | None) -> bool:
        """Runs have more draws than chains, and nearly always more than a side has sites."""
        return self.length("draw") >= self.length("chain") and bool(
            lattice or self.length("draw") > max(self.sides("lattice"))
        )

    def read(self, array: Any, draws: slice) -> np.ndarray:
        """Return some draws of all chains, with the axes in the order (chain, draw, *lattice, component)."""
        part = np.asarray(array[tuple(draws if role == "draw" else slice(None) for role in self.roles)])
        part = part.transpose(np.argsort([_WORDS.index(role) for role in self.roles], kind="stable").tolist())
        return part if "chain" in self.roles else part[None]


def possible_layouts(shape: Shape, text: str | None, lattice: Shape | None, components: int) -> list[AxisOrder]:
    layouts = (AxisOrder.named(words, shape, components) for words in ([text] if text else _USUAL))
    return [layout for layout in layouts if layout.holds(lattice, components)]


def layout_of(shape: Shape, text: str | None, lattice: Shape | None, components: int) -> AxisOrder:
    """Return the layout that the text gives, or without one the only likely one. Otherwise say what settles it."""
    possible = possible_layouts(shape, text, lattice, components)
    likely = [layout for layout in possible if text or layout.is_likely(lattice)]
    if len(likely) == 1:
        return likely[0]
    if not possible:
        wanted = f"the lattice {list(lattice)}" if lattice else f"1 to {_MAX_DIMENSIONS} dimensions"
        wanted += f" with {components} components" * (components > 1)
        raise ValueError(
            f"an array of shape {shape} does not hold fields of {wanted} as {text or ' or '.join(_USUAL)}; check "
            "theory.shape and theory.components, or give the order of its axes, as in --layout lattice,draw"
        )
    fix = "give --layout chain,draw,lattice or draw,chain,lattice" if lattice else "give theory.shape, or --layout"
    raise ValueError(f"it is not clear which axis of the shape {shape} counts the draws; {fix}")


class ForeignFields(NamedTuple):
    """Another program's fields, seen as (chain, draw, *field)."""

    name: str
    array: Any
    layout: AxisOrder
    field_shape: Shape
    discard: int

    @property
    def size(self) -> tuple[int, int]:
        """The chains, and the draws of each."""
        return self.layout.length("chain"), self.layout.length("draw") - self.discard

    def read(self, first: int, stop: int) -> np.ndarray:
        with blamed(self.name), np.errstate(over="ignore"):
            phi = self.layout.read(self.array, slice(self.discard + first, self.discard + stop)).astype(np.float32)
        if not np.isfinite(phi).all():
            chain, draw, *_ = np.argwhere(~np.isfinite(phi))[0]
            place = f"draw {self.discard + first + draw} of chain {chain}"
            raise ValueError(f"{place} in {self.name} is not finite in float32; save only the finished draws")
        return phi.reshape(*phi.shape[:2], *self.field_shape)

    @property
    def seed(self) -> int:
        """A number that two imports share if they are of the same run, so that they are never merged."""
        with blamed(self.name), np.errstate(over="ignore"):
            first = self.layout.read(self.array, slice(_NAMING_DRAWS)).astype(np.float32)
        return int.from_bytes(hashlib.sha256(first.tobytes()).digest()[:6])
