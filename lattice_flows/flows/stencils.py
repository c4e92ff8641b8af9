"""A site's *stencil*: the nearest sites of earlier steps.

Most sites of a step have the same surroundings. So the search is made for one site of each such *class*, and the others
take the same offsets within their level's grid.
"""

from typing import NamedTuple

import numpy as np

from lattice_flows.flows.masks import Level, final_sites
from lattice_flows.theory.lattice import Shape, coordinates, offsets_by_distance, shortest, site_index, unit_offsets

ABSENT = -1
"""In a table of sites, the place of one that is not there."""


class Step(NamedTuple):
    """Sites drawn together, the sites each one sees (nearest first, padded with ABSENT), and the offsets to those."""

    sites: np.ndarray  # (site,)
    stencil: np.ndarray  # (site, neighbour)
    class_of_site: np.ndarray  # (site,); the classes are numbered in the order of their first sites
    offsets: np.ndarray  # (class, neighbour, axis); zero where absent


def final_step(shape: Shape) -> Step:
    """Return the final sites, each of which sees its nearest neighbours."""
    sites, units = final_sites(shape), np.array(unit_offsets(shape), int).reshape(-1, len(shape))
    offsets = np.concatenate([units, -units])[None]
    return Step(sites, site_index(coordinates(shape)[sites, None] + offsets, shape), np.zeros_like(sites), offsets)


class Search:
    """Finds the `count` nearest drawn sites within one level's grid. Of two that lie equally far, the same one wins."""

    def __init__(self, level: Level, shape: Shape, count: int) -> None:
        self._axes, self._shape, self._count = level.axes, shape, count
        # One site in 2^d is drawn already. Twice the number that this calls for leaves room for uneven gaps.
        self._candidates = offsets_by_distance(level.extent)[: 2 * count * 2 ** len(shape)]
        self._reach = abs(self._candidates).max(0)
        self._grid = np.ravel_multi_index(np.ix_(*level.axes), shape).astype(np.int32)
        self._wrapped = np.pad(self._grid, [(reach, reach) for reach in self._reach], mode="wrap")

    def step(self, members: Level, drawn: np.ndarray) -> Step:
        """Return the step of these sites, and mark them in `drawn`, which has a flag for each site of the lattice."""
        examples, class_of_site = self._classes(members.places, drawn)
        chosen, offsets = self._nearest(members.places[examples], drawn)
        strides = np.array(self._wrapped.strides) // self._wrapped.itemsize
        origins, leaps = (members.places + self._reach) @ strides, self._candidates[chosen] @ strides
        stencil = self._wrapped.ravel()[origins[:, None] + leaps[class_of_site]]
        stencil[~offsets.any(-1)[class_of_site]] = ABSENT
        missing = (0, 0), (0, self._count - chosen.shape[1])  # a small grid has too few candidates
        drawn[members.sites] = True
        stencil, offsets = np.pad(stencil, missing, constant_values=ABSENT), np.pad(offsets, (*missing, (0, 0)))
        return Step(members.sites, stencil, class_of_site, offsets)

    def _classes(self, places: np.ndarray, drawn: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the first site of each class, and each site's class.

        A place's surroundings are summed up in one 64-bit number: each drawn site within reach adds a random number
        that belongs to its offset, and so does each gap between the grid's coordinates.
        """
        rng, summary = np.random.default_rng(0), drawn[self._wrapped].astype(np.uint64)
        gaps = np.zeros(len(places), np.uint64)
        for axis, (kept, reach) in enumerate(zip(self._axes, self._reach, strict=True)):
            of_sites, of_gaps = rng.integers(2**64, size=(2, 2 * reach + 1), dtype=np.uint64)
            summary = np.lib.stride_tricks.sliding_window_view(summary, len(of_sites), axis) @ (of_sites | 1)
            offsets = self._along_axis(axis, np.arange(len(kept)), np.arange(-reach, reach + 1))[1]
            gaps += (offsets.astype(np.uint64) @ of_gaps)[places[:, axis]]
        _, first, label = np.unique(summary[*places.T] + gaps, return_index=True, return_inverse=True)
        return np.unique(first[label], return_inverse=True)

    def _nearest(self, places: np.ndarray, drawn: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the candidates that each place takes, and the offsets to them on the lattice."""
        along = [self._along_axis(axis, places[:, axis], steps) for axis, steps in enumerate(self._candidates.T)]
        reached, offsets = zip(*along, strict=True)
        is_drawn, distance2 = drawn[np.ravel_multi_index(reached, self._shape)], sum(offset**2 for offset in offsets)
        chosen = _least_first(np.where(is_drawn, distance2, np.max(distance2) + 1))[:, : self._count]
        return chosen, np.stack([np.take_along_axis(offset * is_drawn, chosen, 1) for offset in offsets], -1)

    def _along_axis(self, axis: int, places: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the lattice's coordinate that each step reaches from each place, and the offset to it."""
        kept = self._axes[axis]
        distinct, row = np.unique(places, return_inverse=True)  # many places share a coordinate
        reached = kept[(distinct[:, None] + steps) % len(kept)]
        return reached[row], shortest(reached - kept[distinct, None], [self._shape[axis]])[row]


def _least_first(values: np.ndarray) -> np.ndarray:
    """Return the stable argsort of each row of whole numbers. Sorting them with their column attached is far faster."""
    columns = values.shape[1]
    return np.sort(values * columns + np.arange(columns), axis=1) % columns
