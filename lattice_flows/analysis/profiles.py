"""The field's mean on each site, for theories that are not invariant under translations."""

from dataclasses import dataclass

import numpy as np

from lattice_flows.analysis.curves import MIN_CHAINS, TOO_FEW_CHAINS, Curve, in_blocks, jackknife
from lattice_flows.analysis.reference import sectors_of_run
from lattice_flows.analysis.source import Source, opened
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
    return profiles_of(opened(ensemble))


def profiles_of(ensemble: Ensemble) -> Profiles:
    if reason := _why_none(ensemble):
        return Profiles(Curve.unknown(ensemble.shape), Curve.unknown(ensemble.shape), reason)
    counts = in_blocks(ensemble.read(f"{SUMS}/mode_count"))
    phi, phi2 = (
        jackknife(lambda sums: sums[0] / sums[1], (in_blocks(ensemble.read(f"{SNAPSHOTS}/{name}")), counts))
        for name in (PROFILE, SQUARE_PROFILE)
    )
    # In a rare sector, a site's value can be anywhere in its usual range. A flipped site is at one place of many.
    doubts = [
        sector.error(1.0, ensemble.draws) / (ensemble.volume**0.5 if kind == SITE else 1)
        for kind, sector in sectors_of_run(ensemble).items()
        if kind != "sign"  # the two signs are summed exactly
    ]
    least = np.linalg.norm(doubts)
    phi = phi._replace(error=np.maximum(phi.error, 2 * least * phi2.mean**0.5 * (phi.error > 0)))
    return Profiles(phi, phi2._replace(error=np.maximum(phi2.error, least * phi2.mean)))


def _why_none(ensemble: Ensemble) -> str | None:
    if ensemble.definitions.symmetry.homogeneous:
        return "the action is invariant under translations, so all sites are alike"
    if f"{SNAPSHOTS}/{PROFILE}" not in ensemble.shapes:
        return "these draws are of a version that did not measure them; sample again"
    return TOO_FEW_CHAINS if ensemble.chains < MIN_CHAINS else None
