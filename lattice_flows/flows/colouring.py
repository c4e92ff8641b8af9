"""Colouring a periodic grid so that like colours lie far apart, and ordering the colours.

For a squared separation of 4, a grid gets four colours, which are drawn in this order:

    0 2 0 2      Colour 1 lies as far as it can from colour 0. So the drawn cells fill the grid evenly,
    3 1 3 1      and every new one finds drawn ones on all its sides.
"""

import itertools
import math

import numpy as np

from lattice_flows.theory.lattice import coordinates, shortest, site_index


def colour_ranks(cells: np.ndarray, separation: int, *, staggered: bool) -> np.ndarray:
    """Return the turn of each cell in C order, where cells of one turn lie at least √separation apart."""
    points, colours = coordinates(cells), _colours(cells, separation)
    if staggered:
        colours = min([*_staggered_colours(cells, separation), colours], key=lambda found: len(np.unique(found)))
    _, first_cell, colour, sizes = np.unique(colours, return_index=True, return_inverse=True, return_counts=True)
    crowding, rank = np.zeros(len(sizes)), np.zeros(len(sizes), int)
    for turn in range(len(sizes)):
        chosen = np.argmin(crowding.round(9))  # rounded, so that every machine breaks a tie alike
        rank[chosen] = turn
        # A drawn cell crowds the others as 1/distance⁴, so that the nearest count most.
        distance2 = (shortest(points - points[first_cell[chosen]], cells) ** 2).sum(1)
        crowding += np.bincount(colour, np.maximum(distance2, 1.0) ** -2.0) / sizes
        crowding[chosen] = np.inf
    return rank[colour]


def _colours(cells: np.ndarray, separation: int) -> np.ndarray:
    """Use few colours. Prefer a linear colouring, (stride · x) mod count, whose cells can all share one network."""
    points, period = coordinates(cells), math.ceil(math.sqrt(separation))
    in_block = np.stack([_count_in_blocks(side, period)[x] for side, x in zip(cells, points.T, strict=True)], 1)
    block = in_block.max(0) + 1
    distance2 = (shortest(points, cells) ** 2).sum(1)
    too_near = points[(distance2 > 0) & (distance2 < separation)]
    # Unequal blocks need many networks, so then a linear colouring is worth up to twice their colours.
    most = block.prod() * (2 if (cells % block).any() else 1)
    for count in range(2, most):
        divisors = np.gcd(cells, count)
        strides = coordinates(divisors) * (count // divisors)  # all that close around the grid
        valid = (too_near @ strides.T % count != 0).all(0)
        if valid.any():
            return points @ strides[valid.argmax()] % count
    return site_index(in_block, block)


def _staggered_colours(cells: np.ndarray, separation: int) -> list[np.ndarray]:
    """Return a list of one colouring, or of none if it does not close around the grid.

    Smaller blocks take turns as on a chessboard, so like colours meet only along the diagonals.
    """
    points, period = coordinates(cells), math.ceil(math.sqrt(separation / 2))
    if (cells % (2 * period))[cells > period].any():
        return []
    return [2 * site_index(points % period, [period] * len(cells)) + (points // period).sum(1) % 2]


def _count_in_blocks(side: int, period: int) -> np.ndarray:
    """Count along an axis in blocks at least `period` long, as in 0 1 2 0 1 0 1. They are equal if they can be."""
    dividing = (length for length in range(period, 2 * period) if side % length == 0)
    length = next(itertools.chain(dividing, [period]))
    starts = np.linspace(0, side, max(side // length, 1), endpoint=False).round().astype(int)
    cells = np.arange(side)
    return cells - starts[np.searchsorted(starts, cells, side="right") - 1]
