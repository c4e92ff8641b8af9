"""The plan: which network draws each site, and from which stencil. A plan follows from the lattice and the settings.

The multiscale flow's levels are gathered into *tiers*, which are drawn in this order. With the default settings:

    tier     levels                          a site sees                          networks
    coarse   the first 32 sites or fewer     all earlier ones, and a random sign  one for each site
    middle   all further ones, down to 2     its stencil                          one for each geometry
    middle   1                               its stencil                          one for each geometry
    middle   0                               its stencil                          one for each geometry
    final    the odd sites                   the mean of its neighbours           one

A *geometry* is the list of offsets from a site to its stencil, and sites of one geometry share a network. The networks
of a tier have one size, and share one head. A level has a tier of its own if it has settings of its own, and two if
those differ between its early and its late sites.

Where a site's neighbours do not all count alike, the final tier is "weighted": it gets a small network that sees each
of them. Where odd sites are linked to each other there is "none", and level 0 draws them too.

A file holds no plan, but only its digest. Stored models depend on all that is here and in `masks`, `stencils`,
`colouring` and `halves`, so any other way to plan must come under a setting of its own.
"""

import hashlib
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lattice_flows.flows.masks import EARLY, Level, Pair, level_steps, levels
from lattice_flows.flows.stencils import Search, Step, final_step
from lattice_flows.theory.lattice import Shape

_COARSE_SITES = 32  # they are drawn one by one, and evaluated for both signs, so they must be few
MAX_NETWORKS = 400
"""In a tier, unless the settings say otherwise. Each has weights to train."""
_FINAL_WIDTH = 3


class Tier(NamedTuple):
    """Sites in the order of drawing. Those of one step are drawn together."""

    sites: np.ndarray  # (site,)
    step: np.ndarray  # (site,)
    network: np.ndarray  # (site,)
    stencil: np.ndarray  # (site, neighbour), padded with ABSENT
    offsets: np.ndarray  # (network, neighbour, axis): the geometry that each network sees
    width: int  # of its networks; 0 for one that sees only a mean, and has no hidden features
    far: int  # the last so many of a stencil's neighbours


class _Size(NamedTuple):
    neighbours: int
    far: int
    width: int


ByLevel = Sequence[int | Pair]
"""A setting for each level, finest first. The last entry serves all coarser levels."""


def plan_tiers(
    shape: Shape,
    *,
    neighbours: ByLevel,
    separation: ByLevel,
    width: ByLevel,
    far: ByLevel = (0,),
    final: str = "mean",
    networks: int = MAX_NETWORKS,
) -> list[Tier]:
    """Return the tiers in the order of drawing."""
    all_levels, drawn = levels(shape, final_step=final != "none"), np.zeros(np.prod(shape), bool)
    totals = np.cumsum([len(level.sites) for level in all_levels])
    coarse = [level for level, total in zip(all_levels, totals, strict=True) if total <= _COARSE_SITES]
    tiers = [_coarse_tier(coarse, shape, drawn, _of_half(width[-1], EARLY))]

    last_setting = max(map(len, (neighbours, far, separation, width))) - 1
    groups: dict[tuple[int, ...], tuple[_Size, list[Level]]] = {}
    for level in all_levels[len(coarse) :]:
        *sizes, apart = (values[min(level.number, len(values) - 1)] for values in (neighbours, far, width, separation))
        is_split = not all(isinstance(size, int) for size in sizes)
        for members, half in level_steps(level, apart):
            key = (level.number, half) if is_split else (min(level.number, last_setting),)
            groups.setdefault(key, (_Size(*(_of_half(size, half) for size in sizes)), []))[1].append(members)
    tiers += [_middle_tier(steps, shape, drawn, size, networks) for size, steps in groups.values()]

    last = final_step(shape)
    if final == "none" or not len(last.sites):
        return tiers
    return [*tiers, _tier([last], width=_FINAL_WIDTH if final == "weighted" else 0, far=0)]


def _of_half(setting: int | Pair, half: int) -> int:
    return setting if isinstance(setting, int) else setting[half]


def _coarse_tier(members: list[Level], shape: Shape, drawn: np.ndarray, width: int) -> Tier:
    """Each site sees all earlier ones. A separation beyond the whole grid makes it a step of its own."""
    steps = [step for level in members for step, _ in level_steps(level, _COARSE_SITES**2)]
    return _tier(_with_stencils(steps, shape, drawn, max(len(steps) - 1, 1)), width, far=0)


def _middle_tier(steps: list[Level], shape: Shape, drawn: np.ndarray, size: _Size, networks: int) -> Tier:
    others = int(drawn.sum()) + sum(len(step.sites) for step in steps) - 1  # no site can see more
    count = min(size.neighbours + size.far, others)
    return _tier(
        _with_stencils(steps, shape, drawn, count), size.width, far=max(count - size.neighbours, 0), most=networks
    )


def _with_stencils(steps: list[Level], shape: Shape, drawn: np.ndarray, count: int) -> list[Step]:
    found = []
    for _, (first, *others) in itertools.groupby(steps, lambda step: step.number):
        search = Search(first, shape, count)
        found += [search.step(members, drawn) for members in (first, *others)]
    return found


def _tier(steps: list[Step], width: int, far: int, most: int = MAX_NETWORKS) -> Tier:
    sites, stencil, class_in_step, offsets = (np.concatenate(tables) for tables in zip(*steps, strict=True))
    step = np.repeat(np.arange(len(steps)), [len(step.sites) for step in steps])
    first_class = np.cumsum([0, *(len(step.offsets) for step in steps)])
    examples, network = _geometries(offsets, most)
    return Tier(sites, step, network[first_class[step] + class_in_step], stencil, offsets[examples], width, far)


def _geometries(offsets: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a class of sites of each geometry, and each class's geometry.

    Where odd sides make too many, the farthest quarter of the neighbours is left out of the comparison, until few
    enough remain.
    """
    compared = offsets.shape[1]
    while True:
        _, examples, geometry = np.unique(offsets[:, :compared], axis=0, return_index=True, return_inverse=True)
        if len(examples) <= most or compared == 1:
            return examples, geometry
        compared = max(compared * 3 // 4, 1)


def digest_of_tiers(tiers: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> str:
    """Digest the (sites, network, stencil) of each tier. A density depends on those, but not on the sites' order."""
    return digest(table[np.argsort(tier[0])] for tier in tiers for table in tier)


def digest(tables: Iterable[np.ndarray]) -> str:
    """Digest tables of whole numbers, alike on every machine."""
    return hashlib.sha256(b"".join(table.astype("<i4").tobytes() for table in tables)).hexdigest()[:16]
