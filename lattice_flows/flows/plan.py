"""Plans: which network draws each site, and from which stencil. A plan follows from the lattice and the settings.

The multiscale flow's levels are gathered into *tiers*, which are drawn in this order. With the default settings:

    tier     levels                          a site sees                          networks
    coarse   the first 32 sites or fewer     all earlier ones, and a random sign  one for each site
    …        all further ones, down to 2     its stencil                          one for each geometry
    …        1                               its stencil                          one for each geometry
    …        0                               its stencil                          one for each geometry
    final    the odd sites                   the mean of its neighbours           one

A *geometry* is the list of offsets from a site to its stencil, and sites of one geometry share a network. The networks
of a tier have one size, and share one head. A level has a tier of its own if it has settings of its own.

A file holds no plan, but only its digest. Stored models depend on all that is here and in `masks` and `colouring`, so
any other way to plan must come under a setting of its own.
"""

import hashlib
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lattice_flows.flows.masks import Level, Step, final_step, level_steps, levels
from lattice_flows.theory.lattice import Shape, coordinates, offsets_by_distance, site_index

_COARSE_SITES = 32  # they are drawn one by one, and evaluated for both signs, so they must be few
_MAX_NETWORKS = 400  # in a tier; each has weights to train


class Tier(NamedTuple):
    """Sites in the order of drawing. Those of one step are drawn together."""

    sites: np.ndarray  # (site,)
    step: np.ndarray  # (site,)
    network: np.ndarray  # (site,)
    stencil: np.ndarray  # (site, neighbour), padded with ABSENT
    offsets: np.ndarray  # (network, neighbour, axis): the geometry that each network sees
    width: int  # of its networks; 0 in the final tier


def plan_tiers(
    shape: Shape, *, neighbours: Sequence[int], separation: Sequence[int], width: Sequence[int]
) -> list[Tier]:
    """Return the tiers in the order of drawing.

    The settings are listed by level, finest first, and the last entry serves all coarser levels.
    """
    all_levels, drawn = levels(shape), np.zeros(np.prod(shape), bool)
    totals = itertools.accumulate(len(level.sites) for level in all_levels)
    drawn_after = {level.number: total for level, total in zip(all_levels, totals, strict=True)}
    last_setting = max(map(len, (neighbours, separation, width))) - 1

    def tier_of(level: Level) -> int | None:
        """Return the number of the finest level in this level's tier, or None for the coarse tier."""
        return None if drawn_after[level.number] <= _COARSE_SITES else min(level.number, last_setting)

    tiers = []
    for finest, group in itertools.groupby(all_levels, tier_of):
        members = list(group)
        if finest is None:  # a separation beyond its whole grid makes each site a step of its own
            seen, apart, size = max(drawn_after[members[-1].number] - 1, 1), _COARSE_SITES**2, width[-1]
        else:
            seen, apart, size = (values[min(finest, len(values) - 1)] for values in (neighbours, separation, width))
            seen = min(seen, drawn_after[finest] - 1)
        steps = [s for level in members for s in level_steps(level, shape, drawn, neighbours=seen, separation=apart)]
        if steps:
            tiers.append(_tier(steps, size))
    if len((final := final_step(shape)).sites):
        tiers.append(_tier([final], width=0))
    return tiers


def _tier(steps: list[Step], width: int) -> Tier:
    sites, stencil, offsets = (np.concatenate(tables) for tables in zip(*steps, strict=True))
    step = np.repeat(np.arange(len(steps)), [len(step.sites) for step in steps])
    examples, network = _geometries(offsets)
    return Tier(sites, step, network, stencil, offsets[examples], width)


def _geometries(offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a site of each geometry, and each site's geometry.

    Where odd sides make too many, the farthest quarter of the neighbours is left out of the comparison, until few
    enough remain.
    """
    compared = offsets.shape[1]
    while True:
        _, examples, geometry = np.unique(offsets[:, :compared], axis=0, return_index=True, return_inverse=True)
        if len(examples) <= _MAX_NETWORKS or compared == 1:
            return examples, geometry
        compared = max(compared * 3 // 4, 1)


class Halves(NamedTuple):
    """The checkerboard's plan. Each colour is an array of as many rows, after which its stencils see a row of zeros."""

    sites: np.ndarray  # (colour, row)
    stencil: np.ndarray  # (colour, neighbour, row): rows of the other colour
    filled: np.ndarray  # (colour, row): false for the rows that the smaller colour leaves over
    offsets: np.ndarray  # (neighbour, axis)

    @property
    def row_of_site(self) -> np.ndarray:
        """Where each site lies when the odd colour's rows follow the even one's."""
        return np.flatnonzero(self.filled)[np.argsort(self.sites[self.filled])]


def plan_halves(shape: Shape, neighbours: int) -> Halves:
    """Give each site the nearest sites of the other colour."""
    points, offsets = coordinates(shape), offsets_by_distance(shape)
    if any(side % 2 and side > 1 for side in shape):
        # Across an odd side the colours do not alternate, so any offset may reach the other colour.
        offsets = offsets[1 : 2 * neighbours + 1]
    else:
        offsets = offsets[offsets.sum(1) % 2 == 1][:neighbours]
    offsets = offsets if len(offsets) else points[:1]  # a lone site sees only the zeros

    colour = points.sum(1) % 2
    counts = np.bincount(colour, minlength=2)
    rows = counts.max()
    filled = np.arange(rows) < counts[:, None]
    sites, row_in_colour = np.zeros((2, rows), int), np.zeros(len(points), int)
    sites[filled] = np.argsort(colour, kind="stable")
    row_in_colour[sites[filled]] = np.nonzero(filled)[1]

    near = site_index(points[sites][:, None] + offsets[:, None], shape)
    of_other_colour = colour[near] != np.arange(2)[:, None, None]
    return Halves(sites, np.where(of_other_colour, row_in_colour[near], rows), filled, offsets)


def digest_of_tiers(tiers: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> str:
    """Digest the (sites, network, stencil) of each tier. A density depends on those, but not on the sites' order."""
    return digest(table[np.argsort(tier[0])] for tier in tiers for table in tier)


def digest(tables: Iterable[np.ndarray]) -> str:
    """Digest tables of whole numbers, alike on every machine."""
    return hashlib.sha256(b"".join(table.astype("<i4").tobytes() for table in tables)).hexdigest()[:16]
