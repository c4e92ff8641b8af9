"""What an audit says: whether its reference chains met, and which rare sectors there are."""

import numpy as np
import scipy

from lattice_flows.analysis.rare import Sector
from lattice_flows.analysis.weights import ImportanceWeights
from lattice_flows.sampling.results import Audit, Excursions
from lattice_flows.storage import Ensemble
from lattice_flows.storage.layout import LOG_WEIGHT

_REFERENCE_STAY = 4.0  # a cluster update undoes a flipped site or slab with odds of ½, so a visit has 2 τ_int ≈ 4
_UNDERWEIGHT = 10.0  # fields that the flow proposes this much too seldom are a rare sector to it
_ENDLESS = 1e12  # a stay beyond the longest run
_STARTS_DIFFER = 1e-6  # the chance of a false alarm


def reference_chains(audit: Audit) -> dict[str, np.ndarray]:
    """Return the observables of the reference chains, as (chain, draw). In a merged file, those that all have."""
    chains, distinct = len(audit.log_weight), _distinct_chains(audit)
    return {name: values[distinct] for name, values in audit.observables.items() if len(values) == chains}


def _distinct_chains(audit: Audit) -> np.ndarray:
    """Merged runs may have been audited by the same chains, which must count once."""
    return np.unique(audit.observables["phi2"][:, 0], return_index=True)[1]


def remembers_start(audit: Audit) -> bool:
    """Whether reference chains from different wells ended in different places, by an analysis of variance."""
    assert audit.start is not None
    start, chains = audit.start[_distinct_chains(audit)], reference_chains(audit)
    sizes = np.bincount(start)
    between_freedom, within_freedom = len(sizes) - 1, len(start) - len(sizes)

    def chance(series: np.ndarray) -> float:
        means = series.mean(1)
        expected = (np.bincount(start, means) / sizes)[start]
        with np.errstate(all="ignore"):
            ratio = expected.var() / between_freedom / ((means - expected).var() / within_freedom)
        return float(scipy.special.fdtrc(between_freedom, within_freedom, ratio))

    # Wells differ in where they lie, in how far out, or in how deep they are.
    return any(chance(chains[name]) < _STARTS_DIFFER for name in ("magnetization", "phi2", "action_density"))


def sectors(audit: Audit, log_z: float | None = None) -> dict[str, Sector]:
    """Return the rare sectors as the reference moves meet them, or given log Z, as the flow alone does.

    Independent Metropolis leaves a field whose weight is w times the mean after about w draws.
    """

    def sector(fields: Audit | Excursions, share: np.ndarray) -> Sector:
        kept, stay = share > 0, np.full(share.shape, _REFERENCE_STAY)
        if log_z is not None:  # in a merged file, the audits of HMC alone have no weights
            log_weight = np.minimum(fields.target_log_weight - log_z, np.log(_ENDLESS))
            stay = np.where(np.isnan(log_weight), stay, np.maximum(2 * np.exp(log_weight), 1))
        columns = {name: values[kept][None] for name, values in fields.observables.items() if len(values) == len(kept)}
        return Sector(columns, share[kept][None] / share.size, stay[kept][None])

    found = {kind: sector(excursions, np.exp(excursions.log_share)) for kind, excursions in audit.excursions.items()}
    if log_z is not None and audit.crosses_barriers:
        underweight = audit.target_log_weight > log_z + np.log(_UNDERWEIGHT)
        if underweight.any():
            found["underweight"] = sector(audit, underweight.astype(float))
    return found


def sectors_of_run(ensemble: Ensemble) -> dict[str, Sector]:
    """Return the rare sectors as the ensemble's algorithm meets them. Another program's may never do so."""
    if ensemble.is_imported:
        return {
            kind: one._replace(stay=np.full_like(one.stay, _ENDLESS)) for kind, one in sectors(ensemble.audit).items()
        }
    log_z = ImportanceWeights.of([next(ensemble.slabs(LOG_WEIGHT))]).log_mean if ensemble.flow_alone else None
    return sectors(ensemble.audit, log_z)


def least_log_z_error(audit: Audit, log_z: float, proposals: int) -> float:
    """Return the least error of log Z from so many proposals, which leave out the sectors that they miss."""
    errors = [sector.error(sector.stay > 2 * _UNDERWEIGHT, proposals) for sector in sectors(audit, log_z).values()]
    return float(np.linalg.norm(errors))
