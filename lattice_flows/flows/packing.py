"""A tier packed into tables of one shape, so that a single compiled loop serves all its steps.

A *piece* is a few sites that share a network, and one turn of the loop, a *round*, draws a few pieces of one step.
With two pieces of three sites in a round, where a, b and c are networks:

    step 0:  a a a a b b b      ▶   round 0   [a a a] [a · ·]
                                    round 1   [b b b] [· · ·]        · is padding
    step 1:  c c c c c          ▶   round 2   [c c c] [c c ·]

The packing is tuned for plain JAX on a CPU, in `device.sizes`; a fused kernel takes the same pieces and skips the
padding. It decides which random number a site gets, but has no effect on the density.
"""

from typing import NamedTuple

import numpy as np

from lattice_flows.device.sizes import SITES_IN_A_PIECE, round_cost
from lattice_flows.flows.plan import Tier
from lattice_flows.flows.stencils import ABSENT

_PIECES_IN_A_ROUND = np.array([1, 2, 3, 4, 6, 8, 12, 16, 32])  # the numbers that are tried


class Rounds(NamedTuple):
    """The tables of one tier, padded with ABSENT."""

    sites: np.ndarray  # (round, piece, site)
    stencil: np.ndarray  # (round, piece, site, neighbour)
    network: np.ndarray  # (round, piece)
    steps: tuple[int, ...]  # the number of pieces in each


def pack(tier: Tier) -> Rounds:
    """Cut the steps into equal pieces."""
    groups = [_grouped(step, tier.network) for step in _grouped(np.arange(len(tier.step)), tier.step)]
    pieces, size = _cheapest_cut([np.array([len(group) for group in step]) for step in groups])
    pieces_of_steps = [np.concatenate([_in_rows_of(size, group) for group in step]) for step in groups]
    rounds_of_steps = [_in_rows_of(pieces, step) for step in pieces_of_steps]
    member = np.concatenate(rounds_of_steps)
    return Rounds(
        np.where(member == ABSENT, ABSENT, tier.sites[member]),
        np.where(member[..., None] == ABSENT, ABSENT, tier.stencil[member]),
        tier.network[member[..., 0]],
        tuple(len(step) * pieces for step in rounds_of_steps),
    )


def _grouped(members: np.ndarray, label: np.ndarray) -> list[np.ndarray]:
    members = members[np.argsort(label[members], kind="stable")]
    return np.split(members, np.flatnonzero(np.diff(label[members])) + 1)


def _in_rows_of(length: int, entries: np.ndarray) -> np.ndarray:
    """Split the first axis into rows of this length, and pad the last one."""
    padding = np.full((-len(entries) % length, *entries.shape[1:]), ABSENT)
    return np.concatenate([entries, padding]).reshape(-1, length, *entries.shape[1:])


def _cheapest_cut(group_sizes: list[np.ndarray]) -> tuple[int, int]:
    """Return (pieces in a round, sites in a piece), weighing the work on padding against the loop's overhead."""
    largest = min(SITES_IN_A_PIECE, max(sizes.max() for sizes in group_sizes))
    pieces, size = _PIECES_IN_A_ROUND[:, None], np.arange(1, largest + 1)
    rounds = sum(np.ceil(np.ceil(sizes[:, None] / size).sum(0) / pieces) for sizes in group_sizes)
    cost = rounds * round_cost(pieces, size)
    row, column = np.unravel_index(cost.argmin(), cost.shape)
    return int(pieces[row, 0]), int(size[column])


def rows_of_sites(tiers: list[Rounds]) -> tuple[np.ndarray, np.ndarray]:
    """With the tiers' sites as rows in the order of drawing, return each site's row and each row's site or ABSENT."""
    site_of_row = np.concatenate([tier.sites.ravel() for tier in tiers])
    real_rows = np.flatnonzero(site_of_row != ABSENT)
    return real_rows[np.argsort(site_of_row[real_rows])], site_of_row


def check_partition(tiers: list[Rounds], volume: int) -> None:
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
