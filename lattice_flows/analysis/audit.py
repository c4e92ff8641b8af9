"""Reading an audit: the reference chains, the excursions into rare sectors, and the flow's weights of both."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import fdtrc

from lattice_flows.analysis.rare import Sector
from lattice_flows.storage.files import Reader, below
from lattice_flows.storage.layout import AUDIT

_REFERENCE_STAY = 4.0  # a cluster update undoes a flipped site or slab with odds of ½, so a visit has 2 τ_int ≈ 4
_UNDERWEIGHT = 10.0  # fields that the flow proposes this much too seldom are a rare sector to it
_ENDLESS = 1e12  # a stay beyond the longest run
_STARTS_DIFFER = 1e-6  # the chance of a false alarm


@dataclass(frozen=True, eq=False)
class Audit:
    """The arrays of an audit by their path; the page on files lists them."""

    arrays: Mapping[str, np.ndarray]

    @classmethod
    def of(cls, file: Reader) -> Audit:
        return cls(file.group(AUDIT))

    @property
    def crosses_barriers(self) -> bool:
        """The audits of format 1 did not: they hold only the weights of plain HMC chains from one start."""
        return "start" in self.arrays

    def is_of(self, signature: np.ndarray) -> bool:
        """Whether this is a whole audit of the action with this signature."""
        return self.crosses_barriers and np.allclose(self.arrays["signature"], signature, 1e-6, equal_nan=True)

    @property
    def reference(self) -> dict[str, np.ndarray]:
        """The observables of the reference chains, as (chain, draw)."""
        return {name: values[self._distinct] for name, values in below("observables", self.arrays).items()}

    @property
    def _distinct(self) -> np.ndarray:
        """Merged runs may have been audited by the same chains, which must count once."""
        return np.unique(self.arrays["observables/phi2"][:, 0], return_index=True)[1]

    @property
    def remembers_start(self) -> bool:
        """Whether reference chains from different wells ended in different places, by an analysis of variance."""
        start, reference = self.arrays["start"][self._distinct], self.reference
        sizes = np.bincount(start)
        between_freedom, within_freedom = len(sizes) - 1, len(start) - len(sizes)

        def chance(series: np.ndarray) -> float:
            means = series.mean(1)
            expected = (np.bincount(start, means) / sizes)[start]
            with np.errstate(all="ignore"):
                ratio = expected.var() / between_freedom / ((means - expected).var() / within_freedom)
            return float(fdtrc(between_freedom, within_freedom, ratio))

        return any(chance(reference[name]) < _STARTS_DIFFER for name in ("magnetization", "phi2", "action_density"))

    def sectors(self, log_z: float | None = None) -> dict[str, Sector]:
        """Return the rare sectors as the reference moves meet them, or given log Z, as the flow alone does.

        Independent Metropolis leaves a field whose weight is w times the mean after about w draws.
        """

        def sector(arrays: Mapping[str, np.ndarray], share: np.ndarray) -> Sector:
            kept, stay = share > 0, np.full(share.shape, _REFERENCE_STAY)
            if log_z is not None:  # in a merged file, the audits of HMC alone have no weights
                log_weight = np.minimum(arrays["target_log_weight"] - log_z, np.log(_ENDLESS))
                stay = np.where(np.isnan(log_weight), stay, np.maximum(2 * np.exp(log_weight), 1))
            columns = {name: values[kept][None] for name, values in below("observables", arrays).items()}
            return Sector(columns, share[kept][None] / share.size, stay[kept][None])

        kinds = sorted({name.split("/")[0] for name in below("excursions", self.arrays)})
        excursions = {kind: below(f"excursions/{kind}", self.arrays) for kind in kinds}
        found = {kind: sector(arrays, np.exp(arrays["log_share"])) for kind, arrays in excursions.items()}
        if log_z is not None and self.crosses_barriers:
            underweight = self.arrays["target_log_weight"] > log_z + np.log(_UNDERWEIGHT)
            found |= {"underweight": sector(self.arrays, underweight.astype(float))} if underweight.any() else {}
        return found

    def log_z_error(self, log_z: float, draws: int) -> float:
        """Return the least error of log Z from so many proposals, which leave out the sectors that they miss."""
        errors = [sector.error(sector.stay > 2 * _UNDERWEIGHT, draws) for sector in self.sectors(log_z).values()]
        return float(np.linalg.norm(errors))
