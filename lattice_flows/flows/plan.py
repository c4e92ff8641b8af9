"""The plan: which network draws each site, and from which stencil. A plan follows from the lattice and the settings.

The multiscale flow's levels are gathered into *tiers*, which are drawn in this order. With the default settings:

    tier     levels                          a site sees                          networks
    coarse   the first 32 sites or fewer     all earlier ones, and a random sign  one for each site
    middle   all further ones, down to 2     its stencil                          one for each geometry
    middle   1                               its stencil                          one for each geometry
    middle   0                               its stencil                          one for each geometry
    final    the odd sites                   the mean of its neighbours           one

A *geometry* is the list of offsets from a site to its stencil, and sites of one geometry share a network. The networks
of a tier have one size, and share one head. A level has a tier of its own if it has settings of its own.

A file holds no plan, but only its digest. Stored models depend on all that is here and in `masks`, `colouring` and
`halves`, so any other way to plan must come under a setting of its own.
"""

import hashlib
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lattice_flows.flows.masks import Level, Step, final_step, level_steps, levels
from lattice_flows.theory.lattice import Shape

_COARSE_SITES = 32  # they are drawn one by one, and evaluated for both signs, so they must be few
_MAX_NETWORKS = 400  # in a tier; each has weights to train


class Tier(NamedTuple):
    """Sites in the order of drawing. Those of one step are drawn together."""

    sites: np.ndarray  # (site,)
    step: np.ndarray  # (site,)
    network: np.ndarray  # (site,)
    stencil: np.ndarray  # (site, neighbour), padded with ABSENT
    offsets: np.ndarray  # (network, neighbour, axis): the geometry that each network sees
    width: int  # of its networks; 0 in the final tier, whose network has no hidden features


def plan_tiers(
    shape: Shape, *, neighbours: Sequence[int], separation: Sequence[int], width: Sequence[int]
) -> list[Tier]:
    """Return the tiers in the order of drawing.

    The settings are listed by level, finest first, and the last entry serves all coarser levels.
    """
    all_levels, drawn = levels(shape), np.zeros(np.prod(shape), bool)
    totals = np.cumsum([len(level.sites) for level in all_levels])
    coarse = [level for level, total in zip(all_levels, totals, strict=True) if total <= _COARSE_SITES]
    tiers = [_coarse_tier(coarse, shape, drawn, width[-1])]

    last_setting = max(map(len, (neighbours, separation, width))) - 1
    for number, members in itertools.groupby(all_levels[len(coarse) :], lambda level: min(level.number, last_setting)):
        settings = (values[min(number, len(values) - 1)] for values in (neighbours, separation, width))
        tiers += _middle_tier(list(members), shape, drawn, *settings)

    final = final_step(shape)
    return [*tiers, _tier([final], width=0)] if len(final.sites) else tiers


def _coarse_tier(members: list[Level], shape: Shape, drawn: np.ndarray, width: int) -> Tier:
    """Each site sees all earlier ones. A separation beyond the whole grid makes it a step of its own."""
    settings = {"neighbours": max(sum(len(level.sites) for level in members) - 1, 1), "separation": _COARSE_SITES**2}
    return _tier([step for level in members for step in level_steps(level, shape, drawn, **settings)], width)


def _middle_tier(
    members: list[Level], shape: Shape, drawn: np.ndarray, neighbours: int, separation: int, width: int
) -> list[Tier]:
    """Return a list of this one tier, or an empty one if its levels leave all their sites to the final step."""
    others = int(drawn.sum()) + sum(len(level.sites) for level in members) - 1  # no site can see more
    settings = {"neighbours": min(neighbours, others), "separation": separation}
    steps = [step for level in members for step in level_steps(level, shape, drawn, **settings)]
    return [_tier(steps, width)] if steps else []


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


def digest_of_tiers(tiers: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> str:
    """Digest the (sites, network, stencil) of each tier. A density depends on those, but not on the sites' order."""
    return digest(table[np.argsort(tier[0])] for tier in tiers for table in tier)


def digest(tables: Iterable[np.ndarray]) -> str:
    """Digest tables of whole numbers, alike on every machine."""
    return hashlib.sha256(b"".join(table.astype("<i4").tobytes() for table in tables)).hexdigest()[:16]
