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
which like colours lie far apart. A site's *stencil* is the nearest sites of earlier steps.
"""

from typing import NamedTuple

import numpy as np

from lattice_flows.flows.colouring import colour_ranks
from lattice_flows.theory.lattice import Shape, coordinates, offsets_by_distance, shortest, site_index, unit_offsets

ABSENT = -1
"""In a table of sites, the place of one that is not there."""


class Step(NamedTuple):
    """Sites drawn together, the sites each one sees (nearest first, padded with ABSENT), and the offsets to those."""

    sites: np.ndarray  # (site,)
    stencil: np.ndarray  # (site, neighbour)
    offsets: np.ndarray  # (site, neighbour, axis); zero where absent


class Level(NamedTuple):
    """A grid within the lattice, and the sites that it adds to the next coarser one."""

    number: int
    axes: list[np.ndarray]  # the lattice's coordinates that it keeps along each axis
    places: np.ndarray  # (site, axis): where the added sites lie in the grid
    sites: np.ndarray  # (site,): their index in the lattice

    @property
    def extent(self) -> np.ndarray:
        return np.array([len(axis) for axis in self.axes])


def final_step(shape: Shape) -> Step:
    """Return the odd sites, less those that touch another across the boundary of an odd side."""
    points, sides = coordinates(shape), np.array(shape)
    on_seam = ((points == sides - 1) & (sides % 2 == 1) & (sides > 1)).any(1)
    sites = np.flatnonzero((points.sum(1) % 2 == 1) & ~on_seam)
    units = np.array(unit_offsets(shape), int).reshape(-1, len(shape))
    offsets = np.tile(np.concatenate([units, -units]), (len(sites), 1, 1))
    return Step(sites, site_index(points[sites, None] + offsets, shape), offsets)


def levels(shape: Shape) -> list[Level]:
    """Return the levels, coarsest first. Together they add all sites but those of the final step."""
    taken = np.zeros(np.prod(shape), bool)
    taken[final_step(shape).sites] = True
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


def level_steps(level: Level, shape: Shape, drawn: np.ndarray, *, neighbours: int, separation: int) -> list[Step]:
    """Return the steps of a level, and mark its sites in `drawn`, which has a flag for each site of the lattice.

    `separation` is the least squared distance between the sites of one step, in cells of the coarser level.
    """
    cells, corner = (level.extent + 1) // 2, level.places % 2
    colour = colour_ranks(cells, separation)[site_index(level.places // 2, cells)]
    # In any dimension, the corners of a cell with an even number of odd coordinates come first, the farthest first.
    distance2 = corner.sum(1)
    is_edge, nearness, which_corner = distance2 % 2, -distance2, site_index(corner, [2] * len(shape))
    order = np.stack([is_edge, nearness, which_corner, colour], 1)
    kinds, step_of_site = np.unique(order, axis=0, return_inverse=True)
    # One site in 2^d is drawn already. Twice the number that this calls for leaves room for uneven gaps.
    candidates = offsets_by_distance(level.extent)[: 2 * neighbours * 2 ** len(shape)]
    steps = []
    for number in range(len(kinds)):
        members = step_of_site == number
        stencil, offsets = _nearest_drawn(level, shape, level.places[members], candidates, drawn, neighbours)
        steps.append(Step(level.sites[members], stencil, offsets))
        drawn[level.sites[members]] = True
    return steps


def _nearest_drawn(
    level: Level, shape: Shape, places: np.ndarray, candidates: np.ndarray, drawn: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `count` nearest drawn sites around each place, and the offsets to them.

    The `candidates` are offsets within the level's grid. Of two that lie equally far, the earlier is taken.
    """
    along_axes = [_along_axis(level.axes[mu], side, places[:, mu], candidates[:, mu]) for mu, side in enumerate(shape)]
    near = np.ravel_multi_index([reached for reached, _ in along_axes], shape)
    distance2 = np.sum([offset**2 for _, offset in along_axes], axis=0)
    chosen = _least_first(np.where(drawn[near], distance2, distance2.max() + 1))[:, :count]

    stencil = np.take_along_axis(near, chosen, axis=1)
    present = drawn[stencil]
    offsets = np.stack([np.take_along_axis(offset, chosen, axis=1) * present for _, offset in along_axes], -1)
    missing = count - chosen.shape[1]  # a small grid has too few candidates
    stencil = np.pad(np.where(present, stencil, ABSENT), ((0, 0), (0, missing)), constant_values=ABSENT)
    return stencil, np.pad(offsets, ((0, 0), (0, missing), (0, 0)))


def _along_axis(kept: np.ndarray, side: int, places: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lattice's coordinate that each step reaches from each place, and the offset to it."""
    distinct, row = np.unique(places, return_inverse=True)  # many places share a coordinate
    reached = kept[(distinct[:, None] + steps) % len(kept)]
    return reached[row], shortest(reached - kept[distinct, None], [side])[row]


def _least_first(values: np.ndarray) -> np.ndarray:
    """Return the stable argsort of each row of whole numbers. Sorting them with their column attached is far faster."""
    columns = values.shape[1]
    return np.sort(values * columns + np.arange(columns), axis=1) % columns
