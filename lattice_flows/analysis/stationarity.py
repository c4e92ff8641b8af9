"""An exact update of a run's own fields, which must leave every observable where it was.

It is written in NumPy from the action's terms, and on purpose shares no move with the samplers: a chain that is stuck
or biased cannot then pass by a fault that the two have in common.
"""

import math

import numpy as np

from lattice_flows.device.arrays import batch_first, batch_last
from lattice_flows.storage import Ensemble
from lattice_flows.storage.layout import FIELDS
from lattice_flows.theory.lattice import ahead, behind
from lattice_flows.theory.measurements import FieldBatch
from lattice_flows.theory.observables import Columns
from lattice_flows.theory.terms import Terms

_SITES = 2**18  # in all the fields that are updated, which then takes some 30 ms
_MIN_FIELDS = 16  # for the change of an observable to have an error


def before_and_after(ensemble: Ensemble) -> tuple[Columns, Columns] | None:
    """Return the observables of some stored fields as (chain, draw), and those after one update of each."""
    terms = ensemble.theory.terms
    if terms is None or FIELDS not in ensemble.shapes:
        return None
    wanted = max(_SITES // ensemble.volume, _MIN_FIELDS)
    stored = ensemble.fields(np.s_[:wanted, : math.ceil(wanted / ensemble.chains)]).astype(float)
    stored = stored[ensemble.are_kept(stored).all(1)]
    if stored.size < _MIN_FIELDS * ensemble.volume:
        return None

    def measured(phi: np.ndarray) -> Columns:
        batch = FieldBatch(phi, terms.action(phi), terms.virial().action(phi))
        return {entry.name: entry.of_fields(batch).reshape(stored.shape[:2]) for entry in ensemble.definitions.measured}

    f = np.ascontiguousarray(batch_last(stored.reshape(-1, *ensemble.theory.field_shape)))
    return measured(batch_first(f)), measured(batch_first(_updated(terms, f)))


def _updated(terms: Terms, f: np.ndarray) -> np.ndarray:
    """Metropolis on sites of which no two are linked, in (*lattice, batch). The proposal is ±φ plus a little noise."""
    rng, shape = np.random.default_rng(0), f.shape[:-1]
    links = terms.links_on(shape)
    # A site moves if it outranks all that are linked to it. Even sites rank first, so on most lattices those move.
    rank = ((np.indices(shape).sum(0) % 2 == 0) + rng.random(shape))[..., None]
    movable = np.all([rank > shifted(rank, offset) for offset in links for shifted in (ahead, behind)], axis=0)
    total_weight = 2 * sum(links.values())
    pull = sum(weight * (ahead(f, offset) + behind(f, offset)) for offset, weight in links.items())

    def energy(value: np.ndarray) -> np.ndarray:
        return value * (total_weight * value - 2 * pull) + terms.site_potential(value)

    # The noise is about as wide as a well, whichever term makes that narrow.
    stiffness = [abs(value) ** (2 / power) for power, value in terms.potential.items() if power > 2]
    width = (abs(total_weight) + 2 * abs(terms.potential.get(2, 0.0)) + sum(stiffness)) ** -0.5
    proposed = rng.choice([-1.0, 1.0], f.shape) * f + width * rng.normal(size=f.shape)
    return np.where(movable & (energy(proposed) - energy(f) < rng.exponential(size=f.shape)), proposed, f)
