"""Coarse-to-fine masks: the order in which sites are drawn, and the drawn sites that each one sees.

Level 0 is the lattice, and each further level keeps every other coordinate of the one before, down to one site. The
coarsest level is drawn first. On 8×8, these levels add the sites:

    3 · 1 · 2 · 1 ·      The sites marked · are the final step. All their neighbours are drawn by then,
    · 0 · 0 · 0 · 0      and if only those interact, they are independent of each other.
    1 · 1 · 1 · 1 ·
    · 0 · 0 · 0 · 0      In 2D a level adds three sites to each cell of the coarser one. The centres come
    2 · 1 · 2 · 1 ·      first, being farthest from what is drawn, and then the two kinds of edge. Level 0
    · 0 · 0 · 0 · 0      leaves its edges to the final step.
    1 · 1 · 1 · 1 ·
    · 0 · 0 · 0 · 0

Sites that are drawn together cannot see each other. So each kind is split into *steps* by a colouring of the cells, in
which like colours lie far apart.

A level's *early* sites are those of its first kind, but no more than half of all. They have the least around them that
is drawn already, so their densities are the hardest to learn. The others are *late*.
"""

from typing import NamedTuple

import numpy as np

from lattice_flows.flows.colouring import colour_ranks
from lattice_flows.theory.lattice import Shape, coordinates, site_index

EARLY, LATE = 0, 1
Pair = tuple[int, int]
"""A setting for a level's early sites and for its late ones."""


class Level(NamedTuple):
    """A grid within the lattice, and the sites that it adds to the next coarser one."""

    number: int
    axes: list[np.ndarray]  # the lattice's coordinates that it keeps along each axis
    places: np.ndarray  # (site, axis): where the added sites lie in the grid
    sites: np.ndarray  # (site,): their index in the lattice

    def only(self, members: np.ndarray) -> Level:
        """Return the same grid with some of the added sites."""
        return self._replace(places=self.places[members], sites=self.sites[members])

    @property
    def extent(self) -> np.ndarray:
        return np.array([len(axis) for axis in self.axes])


def final_sites(shape: Shape) -> np.ndarray:
    """Return the odd sites, less those that touch another across the boundary of an odd side."""
    points, sides = coordinates(shape), np.array(shape)
    on_seam = ((points == sides - 1) & (sides % 2 == 1) & (sides > 1)).any(1)
    return np.flatnonzero((points.sum(1) % 2 == 1) & ~on_seam)


def levels(shape: Shape, *, final_step: bool = True) -> list[Level]:
    """Return the levels, coarsest first. Together they add all sites but those of the final step, if any."""
    taken = np.zeros(np.prod(shape), bool)
    taken[final_sites(shape)] = final_step
    found = []
    for number, axes in reversed(list(enumerate(_level_axes(shape)))):
        places = coordinates([len(axis) for axis in axes])
        points = np.stack([axis[place] for axis, place in zip(axes, places.T, strict=True)], 1)
        sites = site_index(points, shape)
        new = ~taken[sites]
        found.append(Level(number, axes, places[new], sites[new]))
        taken[sites] = True
    return found


def _level_axes(shape: Shape) -> list[list[np.ndarray]]:
    """Return the coordinates that each level keeps along each axis, finest level first."""
    found = []
    axes = [np.arange(side) for side in shape]
    while True:
        axes = [_widest_gap_last(axis, side) for axis, side in zip(axes, shape, strict=True)]
        found.append(axes)
        if max(map(len, axes)) == 1:
            return found
        axes = [axis[::2] for axis in axes]


def _widest_gap_last(axis: np.ndarray, side: int) -> np.ndarray:
    """Halving an odd count leaves the last gap as it is; make that the widest, so that gaps stay alike."""
    if len(axis) % 2 == 0:
        return axis
    gaps = (np.roll(axis, -1) - axis) % side
    return np.roll(axis, np.argmax(gaps[::-1]))


def level_steps(level: Level, separation: int | Pair) -> list[tuple[Level, int]]:
    """Return the sites of each step in the order of drawing, and whether they are EARLY or LATE.

    `separation` is the least squared distance between the sites of one step, in cells of the coarser level. A pair
    gives that for the first kind and for the others, and allows staggered colourings.
    """
    if not len(level.sites):
        return []
    cells, corner = (level.extent + 1) // 2, level.places % 2
    # In any dimension, the corners of a cell with an even number of odd coordinates come first, the farthest first.
    distance2, dimensions = corner.sum(1), len(cells)
    is_edge, nearness, which_corner = distance2 % 2, dimensions - distance2, site_index(corner, [2] * dimensions)
    kind = np.ravel_multi_index((is_edge, nearness, which_corner), (2, dimensions + 1, 2**dimensions))
    is_first_kind, cell = kind == kind.min(), site_index(level.places // 2, cells)
    if isinstance(separation, int):
        colour = colour_ranks(cells, separation, staggered=False)[cell]
    else:
        colour = np.where(is_first_kind, *(colour_ranks(cells, each, staggered=True)[cell] for each in separation))

    turn = kind * (colour.max() + 1) + colour
    in_order = np.argsort(turn, kind="stable")
    firsts = np.flatnonzero(np.diff(turn[in_order], prepend=-1))
    return [
        (level.only(members), EARLY if is_first_kind[members[0]] and 2 * before < len(turn) else LATE)
        for before, members in zip(firsts, np.split(in_order, firsts[1:]), strict=True)
    ]
