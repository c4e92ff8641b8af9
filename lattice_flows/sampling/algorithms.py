"""The sampling algorithms, and how many chains they get and how long those thermalize."""

from typing import NamedTuple

import numpy as np

DRAWS = 100_000
"""By default, which gives errors of a few parts in a thousand."""
CHAINS = 32
"""The usual number: enough to compare with each other, and to start several times from every well."""
_SHORTEST_CHAIN = 64  # draws; a short run has fewer chains, so that each shows some autocorrelation
_LONG_CHAIN = DRAWS // CHAINS  # as in a default run


class Algorithm(NamedTuple):
    """What one draw consists of."""

    name: str
    uses_reference_moves: bool  # HMC, and the moves across barriers
    uses_flow: bool  # one proposal, accepted by independent Metropolis

    def thermalization(self, ess: float) -> int:
        """Return the draws to discard from each chain."""
        if self.uses_reference_moves:
            return 400  # HMC tunes itself in the first 300
        # A chain waits about 1/ESS draws for each move, and this allows two dozen of those. Beyond 2,000 draws it would
        # not be trusted in any case, and a few dozen cost nothing.
        return int(np.clip(24 / max(ess, 1e-3), 32, 2000))


FLOW = Algorithm("flow", uses_reference_moves=False, uses_flow=True)
HMC = Algorithm("hmc", uses_reference_moves=True, uses_flow=False)
MIXED = Algorithm("mixed", uses_reference_moves=True, uses_flow=True)
ALGORITHMS = {algorithm.name: algorithm for algorithm in (FLOW, HMC, MIXED)}
IMPORTED = Algorithm("imported", uses_reference_moves=False, uses_flow=False)
"""Stands for whatever made another program's fields."""


def bins_in_a_chain(chains: int) -> int:
    """Return how often each chain notes its running total for C(t). A covariance needs about a thousand blocks."""
    return max(2048 >> (chains - 1).bit_length(), 16)


def default_chains(draws: int, busy: int) -> int:
    """Return the usual number, or up to the `busy` one that fills all devices, but only while the chains stay long.

    Short chains are not trusted, and a verdict must not depend on the machine.
    """
    return max(min(busy, draws // _LONG_CHAIN), min(CHAINS, draws // _SHORTEST_CHAIN), 1)


def cluster_sweeps(volume: int) -> int:
    """Return the cluster updates in one draw. If there are several, overrelaxation comes before each.

    Near a critical point they slow down as about L^0.4. On a large lattice one trajectory of HMC costs as much as
    one of them, and does little for the slow modes.
    """
    return 1 if volume <= 2**14 else 4 if volume < 2**17 else 8


class AuditSize(NamedTuple):
    chains: int
    draws: int  # of each chain
    thermalization: int

    @classmethod
    def of(cls, volume: int) -> AuditSize:
        """The audit keeps about two million sites, and at least 16 draws a chain. Above 64² it has half the chains.

        160 draws thermalize the reference moves up to 64². Beyond that they need more cluster updates, and HMC
        needs 64 draws in any case to tune itself.
        """
        times_64_squared = max(volume / 64**2, 1)
        chains = CHAINS if times_64_squared == 1 else CHAINS // 2
        draws = int(np.clip(2**21 // (chains * volume), 16, 128))
        return cls(chains, draws, max(round(160 * times_64_squared**0.2 / cluster_sweeps(volume)), 64))
