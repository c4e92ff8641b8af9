"""Steps packed into tables of one shape, so that a single compiled loop serves them all."""

import itertools
from typing import NamedTuple

import numpy as np

from lattice_flows.flows.masks import ABSENT, Step

_MAX_NETWORKS = 400
_MAX_SITES = 64  # in one piece; with the batch this keeps the activations in cache
_PIECES = (1, 2, 3, 4, 6, 8, 12, 16, 32)


class Tier(NamedTuple):
    """A loop over rounds. A round draws some pieces at once, and a piece is sites that share a network."""

    sites: np.ndarray  # (round, piece, site), padded with ABSENT
    stencil: np.ndarray  # (round, piece, neighbour, site), padded with ABSENT
    network: np.ndarray  # (round, piece)
    offsets: np.ndarray  # (network, neighbour, axis): the geometry that each network sees


def pack(steps: list[Step]) -> Tier:
    """Give one network to all sites that see the same geometry, and cut the steps into equal pieces."""
    offsets = np.concatenate([step.offsets for step in steps])
    first, network = _geometries(offsets)
    ends = np.cumsum([len(step.sites) for step in steps])
    groups = [
        [members[network[members] == k] for k in np.unique(network[members])]
        for members in np.split(np.arange(ends[-1]), ends[:-1])
    ]
    width, size = _cheapest_layout([np.array([len(group) for group in step]) for step in groups])

    def padded(rows: np.ndarray, multiple: int) -> np.ndarray:
        padding = [(0, -len(rows) % multiple)] + [(0, 0)] * (rows.ndim - 1)
        return np.pad(rows, padding, constant_values=ABSENT).reshape(-1, multiple, *rows.shape[1:])

    table = np.concatenate([padded(np.concatenate([padded(g, size) for g in step]), width) for step in groups])
    sites = np.concatenate([step.sites for step in steps])[table]
    stencil = np.concatenate([step.stencil for step in steps])[table]
    return Tier(
        np.where(table == ABSENT, ABSENT, sites),
        np.where(table[..., None] == ABSENT, ABSENT, stencil).swapaxes(2, 3),
        network[table[..., 0]],
        offsets[first],
    )


def _geometries(offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a site of each geometry, and each site's geometry.

    Where odd sides make too many, only the nearer neighbours count, which bounds the number of networks.
    """
    count = offsets.shape[1]
    while True:
        _, first, kind = np.unique(offsets[:, :count], axis=0, return_index=True, return_inverse=True)
        if len(first) <= _MAX_NETWORKS or count == 1:
            return first, kind
        count = max(count * 3 // 4, 1)


def _cheapest_layout(sizes: list[np.ndarray]) -> tuple[int, int]:
    """Return (pieces in a round, sites in a piece), weighing the work on padding against the loop's overhead."""

    def cost(layout: tuple[int, int]) -> float:
        width, size = layout
        rounds = sum(np.ceil(np.ceil(step / size).sum() / width) for step in sizes)
        return rounds * (3 + (size if width == 1 else width * (1 + 1.2 * size)))  # in units of one site's work

    largest = min(_MAX_SITES, max(step.max() for step in sizes))
    return min(itertools.product(_PIECES, range(1, largest + 1)), key=cost)


def check_partition(tiers: list[Tier], volume: int) -> None:
    """Raise unless every site is drawn exactly once, and sees only earlier ones: log q is wrong otherwise."""
    sites = np.concatenate([tier.sites.ravel() for tier in tiers])
    if not np.array_equal(np.sort(sites[sites != ABSENT]), np.arange(volume)):
        raise ValueError("the masks do not partition the lattice")
    drawn = np.arange(volume + 1) == volume  # the last entry stands for ABSENT
    for tier in tiers:
        for members, stencil in zip(tier.sites, tier.stencil, strict=True):
            if not drawn[stencil].all():
                raise ValueError("a stencil reads a site before it is drawn")
            drawn[members] = True
