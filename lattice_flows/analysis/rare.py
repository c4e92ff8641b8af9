"""What sectors that a run seldom or never visits may do to its estimates.

Take a sector with probability p, in which an observable lies δ from its mean, and in which a chain stays for T draws
once it is there. In a run of N draws it adds p δ² T/N to the variance of the mean. A run sees that in its own
scatter only if it makes many visits. If it makes none, its mean is off by p δ instead, and its error shows nothing.
So an error must be at least

    min(√(p δ² T/N), 3 p δ),

where the factor 3 allows for p being known only roughly.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

_DOUBT = 3.0


class Sector(NamedTuple):
    """Fields of one rare kind: what was measured on each, the probability that it stands for, and a visit's length."""

    columns: Mapping[str, Float[np.ndarray, "1 field"]]
    share: Float[np.ndarray, "1 field"]
    stay: Float[np.ndarray, "1 field"]

    def error(self, deviation: Float[np.ndarray, "1 field"] | float, draws: float) -> float:
        """Return the least error that the mean of so many draws can have, given each field's δ."""
        deviation = np.where(np.isfinite(deviation), deviation, 0)
        # One field with an endless stay must not make the others count as never visited, so each decade of the stay
        # is a sector of its own.
        decade = np.log10(self.stay).astype(int).ravel()
        bias = np.bincount(decade, (self.share * deviation).ravel())
        variance = np.bincount(decade, (self.share * deviation**2 * self.stay).ravel()) / draws
        return float(np.sqrt(np.minimum(variance, (_DOUBT * bias) ** 2).sum()))
