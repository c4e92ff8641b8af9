"""Where a field lives: the lattice, its boundaries, and the number of components on each site.

Users see fields as (batch, *lattice), or with several components as (batch, *lattice, component).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from lattice_flows.theory.lattice import MAX_VOLUME, Offset, Shape, longest_axes

PERIODIC, ANTIPERIODIC, OPEN, DIRICHLET = BOUNDARIES = "periodic", "antiperiodic", "open", "dirichlet"
MAX_COMPONENTS = 16
_BEYOND = {PERIODIC: 1, ANTIPERIODIC: -1, OPEN: 0, DIRICHLET: 0}  # φ(x + L)/φ(x)


@dataclass(frozen=True)
class Space:
    """By default it is periodic, and correlators are measured along all the longest axes."""

    shape: Shape
    components: int = 1
    boundary: tuple[str, ...] = ()
    time_axes: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "boundary", tuple(self.boundary) or (PERIODIC,) * len(self.shape))
        object.__setattr__(self, "time_axes", self.time_axes or tuple(longest_axes(self.shape)))

    @property
    def volume(self) -> int:
        return math.prod(self.shape)

    @property
    def is_vector(self) -> bool:
        return self.components > 1

    @property
    def site_shape(self) -> Shape:
        """The shape of the field on one site."""
        return (self.components,) if self.is_vector else ()

    @property
    def field_shape(self) -> Shape:
        return self.shape + self.site_shape

    @property
    def is_periodic(self) -> bool:
        return set(self.boundary) == {PERIODIC}

    @property
    def twisted_axes(self) -> list[int]:
        return [axis for axis, kind in enumerate(self.boundary) if kind == ANTIPERIODIC]

    @property
    def walled_axes(self) -> list[int]:
        """Those along which the lattice ends."""
        return [axis for axis, kind in enumerate(self.boundary) if kind in (OPEN, DIRICHLET)]

    def apart(self, f: Any) -> list[Any]:
        """Return each component of fields that end in the batch, as (*lattice, batch)."""
        return list(f.__array_namespace__().unstack(f, axis=-2)) if self.is_vector else [f]

    def factor(self, points: Any) -> Any:
        """Return the field at points that may lie outside, over that at their periodic images: 1, −1 or 0.

        The points are given as one array of coordinates for each axis.
        """
        along = zip(points, self.shape, self.boundary, strict=True)
        return math.prod(_BEYOND[kind] ** abs(x // side) for x, side, kind in along if kind != PERIODIC)

    def link_ends(self, offset: Offset) -> tuple[Any, Any]:
        """Return whether the link from each x to x + offset is kept, and the `factor` of its far end.

        Both broadcast against the lattice.
        """
        ends = [x + step for x, step in zip(np.indices(self.shape, sparse=True), offset, strict=True)]
        along = zip(ends, self.shape, self.boundary, strict=True)
        return math.prod(x // side == 0 for x, side, kind in along if kind == OPEN), self.factor(ends)

    def twist(self, axes: Sequence[int] | None = None) -> Any:
        """Return the angle Σ π x/L over the antiperiodic axes, or over those among `axes`.

        A field times exp(−i angle) is periodic. So mode k of its Fourier transform has the momentum (2k + 1) π/L.
        """
        points = np.indices(self.shape, sparse=True)
        chosen = [axis for axis in self.twisted_axes if axes is None or axis in axes]
        return sum((np.pi * points[axis] / self.shape[axis] for axis in chosen), np.zeros([1] * len(self.shape)))

    def momenta(self) -> np.ndarray:
        """Return the momentum of every such mode in FFT order, as (*lattice, axis)."""
        halves = np.array([kind == ANTIPERIODIC for kind in self.boundary]) / 2
        return 2 * np.pi * (np.moveaxis(np.indices(self.shape), 0, -1) + halves) / self.shape


def wound(phi: np.ndarray, axis: Any, *, turns: Any) -> np.ndarray:
    """Turn fields that end in two components by an angle that goes around so many times along one of their axes."""
    steps: Any = np.indices(phi.shape[:-1], sparse=True)[axis]
    turned = (phi[..., 0] + 1j * phi[..., 1]) * np.exp(2j * np.pi * turns * steps / phi.shape[axis])
    return np.stack([turned.real, turned.imag], -1)


def checked_components(components: Any, shape: Shape) -> int:
    if (
        isinstance(components, bool)
        or not isinstance(components, Integral)
        or not 1 <= int(components) <= MAX_COMPONENTS
    ):
        raise ValueError(f"theory.components is {components!r}; give a whole number from 1 to {MAX_COMPONENTS}")
    if int(components) * math.prod(shape) > MAX_VOLUME:
        raise ValueError(f"theory.components times the sites of theory.shape is above the limit of {MAX_VOLUME:,}")
    return int(components)


def checked_boundary(boundary: Any, shape: Shape, key: str = "theory.boundary") -> tuple[str, ...]:
    """Return a word for each axis, given those or one for all."""
    words = list(boundary) if isinstance(boundary, list | tuple | np.ndarray) else [boundary]
    words = [str(word).strip().lower().replace("-", "") for word in words]
    if unknown := [word for word in words if word not in BOUNDARIES]:
        raise ValueError(f"{key} has {unknown[0]!r}; choose from {', '.join(BOUNDARIES)}")
    if len(words) not in (1, len(shape)):
        raise ValueError(f"{key} has {len(words)} words for {len(shape)} axes; give one for each, or one for all")
    return tuple(words * (len(shape) // len(words)))
