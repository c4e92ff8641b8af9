"""The field's mean on each site, for theories that are not invariant under translations."""

from dataclasses import dataclass

import numpy as np

from lattice_flows.analysis.blocks import MIN_BLOCKS, Blocks
from lattice_flows.analysis.curves import Curve, jackknife
from lattice_flows.analysis.reference import sectors_of_run
from lattice_flows.analysis.source import Source, opened
from lattice_flows.analysis.sums import TOO_FEW_BLOCKS, StoredSums, blocks_of
from lattice_flows.sampling.results import SITE
from lattice_flows.storage import Ensemble
from lattice_flows.storage.layout import SNAPSHOTS, SUMS
from lattice_flows.theory.snapshots import PROFILE, SQUARE_PROFILE


@dataclass(frozen=True)
class Profiles:
    """⟨φ(x)⟩, of the first component, and ⟨φ(x)·φ(x)⟩, in the lattice's shape. If there are none, `reason` says why."""

    phi: Curve
    phi2: Curve
    reason: str | None = None

    def curves(self) -> dict[str, Curve]:
        return {} if self.reason else {"phi": self.phi, "phi2": self.phi2}


def profiles(ensemble: Source) -> Profiles:
    """Return the profiles, with jackknife errors over the chains. No stored field is needed."""
    ensemble = opened(ensemble)
    return profiles_of(ensemble, blocks_of(ensemble))


def profiles_of(ensemble: Ensemble, blocks: Blocks) -> Profiles:
    stored = StoredSums(ensemble, blocks)
    if reason := _why_none(ensemble, stored):
        return Profiles(Curve.unknown(ensemble.shape), Curve.unknown(ensemble.shape), reason)
    counts, of_draws = stored.read(f"{SUMS}/mode_count"), (blocks.source, stored.starts)
    phi, phi2 = (
        jackknife(lambda sums: sums[0] / sums[1], (stored.read(f"{SNAPSHOTS}/{name}"), counts), of_draws=of_draws)
        for name in (PROFILE, SQUARE_PROFILE)
    )
    # In a rare sector, a site's value can be anywhere in its usual range. A flipped site is at one place of many.
    doubts = [
        sector.error(1.0, ensemble.draws) / (ensemble.volume**0.5 if kind == SITE else 1)
        for kind, sector in sectors_of_run(ensemble).items()
        if kind != "sign"  # the two signs are summed exactly
    ]
    least = np.linalg.norm(doubts)
    return Profiles(_at_least(phi, 2 * least * phi2.mean**0.5 * (phi.error > 0)), _at_least(phi2, least * phi2.mean))


def _at_least(curve: Curve, error: np.ndarray) -> Curve:
    return Curve(curve.mean, np.maximum(curve.error, error)).carrying(curve.fluctuations)


def _why_none(ensemble: Ensemble, stored: StoredSums) -> str | None:
    if ensemble.definitions.symmetry.homogeneous:
        return "the action is invariant under translations, so all sites are alike"
    if f"{SNAPSHOTS}/{PROFILE}" not in ensemble.shapes:
        return "these draws are of a version that did not measure them; sample again"
    return TOO_FEW_BLOCKS if len(stored.starts) < MIN_BLOCKS else None
