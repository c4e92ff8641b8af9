"""What sampling and the audit hand on. Storage gives these records their places in a file."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from lattice_flows.records import below

SITE, SLAB, WINDING = "site", "slab", "winding"
"""The kinds of excursion that turn a part of the field. All others move the whole of it."""


class Draws(NamedTuple):
    """Series that begin with (chain, draw), or inside compiled code with (draw, chain). None where there is none."""

    observables: dict[str, Any]  # of the chain after each draw
    proposals: dict[str, Any]  # the same of the flow's proposal
    log_weight: Any  # of that proposal; NaN without a flow
    accepted: Any  # its fate, or without a flow the trajectory's
    hmc_accepted: Any = None
    target_log_weight: Any = None  # of the field that the reference moves left
    phi: Any = None  # of some draws only


class WindowDraws(NamedTuple):
    """The chains of an umbrella window, as (chain, draw)."""

    magnetization: Any
    target_log_weight: Any  # of the chains' fields
    log_weight: Any  # of the proposals, of which a draw has several along one more axis


class Excursions(NamedTuple):
    """Fields forced into one rare sector, as (chain, excursion)."""

    observables: Mapping[str, np.ndarray]
    target_log_weight: np.ndarray
    log_share: np.ndarray  # of the probability that each stands for
    slice_power: np.ndarray  # in a finished audit, only its mean over the sector


class Audit(NamedTuple):
    """The reference chains, as (chain, draw), and the flow's weights, which are NaN without a flow.

    An audit of format 1 has only the weights, or nothing at all. The page on files describes each array.
    """

    log_weight: np.ndarray = np.empty((0, 0))  # of the flow's own proposals
    target_log_weight: np.ndarray = np.empty((0, 0))  # of the reference chains' fields
    observables: Mapping[str, np.ndarray] = {}
    excursions: Mapping[str, Excursions] = {}
    slice_moments: np.ndarray | None = None
    start: np.ndarray | None = None
    signature: np.ndarray | None = None

    @classmethod
    def from_paths(cls, arrays: Mapping[str, np.ndarray]) -> Audit:
        """Undo `records.by_path`."""

        def entries(arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
            plain = {path: array for path, array in arrays.items() if "/" not in path}
            return plain | {"observables": below("observables", arrays)}

        kinds = sorted({path.split("/")[0] for path in below("excursions", arrays)})
        excursions = {kind: Excursions(**entries(below(f"excursions/{kind}", arrays))) for kind in kinds}
        return cls(**entries(arrays), excursions=excursions)

    @property
    def crosses_barriers(self) -> bool:
        """Whether the chains started from every well, and made the moves between them. Those of format 1 did not."""
        return self.start is not None

    def is_of(self, signature: np.ndarray) -> bool:
        """Whether this is a whole audit of the action with this signature, up to a sum's rounding in float32."""
        return self.signature is not None and np.allclose(self.signature, signature, rtol=1e-6, equal_nan=True)
