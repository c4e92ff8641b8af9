"""Coarse-to-fine masks: the order in which sites are drawn, and the drawn sites that each one sees.

Level 0 is the lattice, and each further level keeps every other coordinate of the one before, down to one site.
The sites that a level adds to the next coarser one are drawn in steps, each a set of sites that lie far enough
apart to be nearly independent.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lattice_flows.theory.lattice import Shape, coordinates, offsets_by_distance, shortest, site_index

ABSENT = -1


class Step(NamedTuple):
    """Sites drawn together, the sites each one sees (nearest first, padded with ABSENT), and the offsets to those."""

    sites: np.ndarray  # (site,)
    stencil: np.ndarray  # (site, neighbour)
    offsets: np.ndarray  # (site, neighbour, axis); zero where absent


def level_axes(shape: Shape) -> list[list[np.ndarray]]:
    """Return the coordinates that each level keeps along each axis, finest level first."""
    levels = []
    axes = [np.arange(side) for side in shape]
    while True:
        axes = [_widest_gap_last(axis, side) for axis, side in zip(axes, shape, strict=True)]
        levels.append(axes)
        if max(map(len, axes)) == 1:
            return levels
        axes = [axis[::2] for axis in axes]


def _widest_gap_last(axis: np.ndarray, side: int) -> np.ndarray:
    """Halving an odd count leaves the last gap as it is; make that the widest, so that gaps stay alike."""
    if len(axis) % 2 == 0:
        return axis
    gaps = (np.roll(axis, -1) - axis) % side
    return np.roll(axis, np.argmax(gaps[::-1]))


def final_step(shape: Shape) -> Step:
    """The odd sites, less those that touch another across the boundary: given the rest they are independent."""
    points, sides = coordinates(shape), np.array(shape)
    seam = ((points == sides - 1) & (sides % 2 == 1) & (sides > 1)).any(1)
    sites = np.flatnonzero((points.sum(1) % 2 == 1) & ~seam)
    units = np.eye(len(shape), dtype=int)[sides > 1]
    offsets = np.tile(np.concatenate([units, -units]), (len(sites), 1, 1))
    return Step(sites, site_index(points[sites, None] + offsets, shape), offsets)


def level_steps(shape: Shape, settings: Callable[[int], tuple[int, int]]) -> dict[int, list[Step]]:
    """Return the steps of every level, coarsest first, for all sites but those of the final step.

    `settings(level)` gives the number of neighbours seen, and the least squared distance between the sites of
    one step, in units of the next coarser level's spacing.
    """
    drawn = np.zeros(np.prod(shape), bool)
    final = np.isin(np.arange(len(drawn)), final_step(shape).sites)
    levels: dict[int, list[Step]] = {}
    for level, axes in reversed(list(enumerate(level_axes(shape)))):
        neighbours, separation = settings(level)
        extent = np.array([len(axis) for axis in axes])
        index = coordinates(extent)
        points = np.stack([axis[i] for axis, i in zip(axes, index.T, strict=True)], 1)
        sites = site_index(points, shape)
        new = np.flatnonzero(~drawn[sites] & ~final[sites])
        cells, corner = (extent + 1) // 2, index[new] % 2
        colour = _colour_ranks(cells, separation)[site_index(index[new] // 2, cells)]
        order = np.stack([corner.sum(1) % 2, -corner.sum(1), site_index(corner, [2] * len(shape)), colour], 1)
        kinds, step_of = np.unique(order, axis=0, return_inverse=True)
        # At least one site in 2^d is drawn already, so the stencil lies among these.
        candidates = offsets_by_distance(extent)[: 2 * neighbours * 2 ** len(shape)]
        levels[level] = []
        for members in (new[step_of == k] for k in range(len(kinds))):
            near = site_index(index[members, None] + candidates, extent)
            offsets = shortest(points[near] - points[members, None], shape)
            levels[level].append(_nearest(sites[members], sites[near], offsets, drawn, neighbours))
            drawn[sites[members]] = True
    return levels


def _nearest(sites: np.ndarray, near: np.ndarray, offsets: np.ndarray, drawn: np.ndarray, count: int) -> Step:
    padding = max(count - near.shape[1], 0)
    near = np.pad(np.where(drawn[near], near, ABSENT), ((0, 0), (0, padding)), constant_values=ABSENT)
    offsets = np.pad(offsets, ((0, 0), (0, padding), (0, 0))) * (near != ABSENT)[..., None]
    distance = np.where(near == ABSENT, np.inf, (offsets**2).sum(-1))
    chosen = np.arange(len(sites))[:, None], np.argsort(distance, axis=1, kind="stable")[:, :count]
    return Step(sites, near[chosen], offsets[chosen])


def _colour_ranks(cells: np.ndarray, separation: int) -> np.ndarray:
    """Colour a periodic grid so that like colours lie √separation apart, and rank the colours to fill it evenly."""
    points = coordinates(cells)
    colour = np.unique(_colouring(cells, separation), return_inverse=True)[1]
    first, sizes = points[np.unique(colour, return_index=True)[1]], np.bincount(colour)
    crowding, rank = np.zeros(len(first)), np.zeros(len(first), int)
    for position in range(len(first)):
        chosen = np.argmin(crowding.round(9))
        rank[chosen] = position
        distance2 = (shortest(points - first[chosen], cells) ** 2).sum(1)
        crowding += np.bincount(colour, np.maximum(distance2, 1e-4) ** -2.0) / sizes
        crowding[chosen] = np.inf
    return rank[colour]


def _colouring(cells: np.ndarray, separation: int) -> np.ndarray:
    """Use few colours, and prefer translation-invariant ones, whose sites can all share one network."""
    points = coordinates(cells)
    blocks = np.stack([_axis_colours(n, int(np.ceil(np.sqrt(separation))))[i] for n, i in zip(cells, points.T)], 1)  # noqa: B905
    periods = blocks.max(0) + 1
    distance2 = (shortest(points, cells) ** 2).sum(1)
    too_near = points[(distance2 > 0) & (distance2 < separation)]
    for count in range(2, periods.prod() * (2 if (cells % periods).any() else 1)):
        divisors = np.gcd(cells, count)
        strides = coordinates(divisors) * (count // divisors)  # all linear colourings that close around the lattice
        valid = (too_near @ strides.T % count != 0).all(0)
        if valid.any():
            return points @ strides[valid.argmax()] % count
    return site_index(blocks, periods)


def _axis_colours(cells: int, period: int) -> np.ndarray:
    """Count along an axis in blocks at least `period` long: equal ones if possible."""
    length = next(itertools.chain((n for n in range(period, 2 * period) if cells % n == 0), [period]))
    starts = np.linspace(0, cells, max(cells // length, 1), endpoint=False).round().astype(int)
    return np.arange(cells) - starts[np.searchsorted(starts, np.arange(cells), side="right") - 1]
