"""An exact update of a run's own fields, which must leave every observable where it was.

It is written in NumPy from the action's terms, and on purpose shares no move with the samplers: a chain that is stuck
or biased cannot then pass by a fault that the two have in common.
"""

import math

import numpy as np

from lattice_flows.device.arrays import batch_first, batch_last
from lattice_flows.storage import Ensemble
from lattice_flows.storage.layout import FIELDS
from lattice_flows.theory import Phi4
from lattice_flows.theory.lattice import ahead, behind
from lattice_flows.theory.measurements import FieldBatch
from lattice_flows.theory.observables import Columns
from lattice_flows.theory.space import Space
from lattice_flows.theory.terms import Terms

_SITES = 2**18  # in all the fields that are updated, which then takes some 30 ms
_MIN_FIELDS = 16  # for the change of an observable to have an error


def before_and_after(ensemble: Ensemble) -> tuple[Columns, Columns] | None:
    """Return the observables of some stored fields as (chain, draw), and those after one update of each."""
    theory = ensemble.theory
    if not isinstance(theory, Phi4) or FIELDS not in ensemble.shapes:
        return None
    terms, space, size = theory.terms, theory.space, theory.size
    wanted = max(_SITES // size, _MIN_FIELDS)
    stored = ensemble.fields(np.s_[:wanted, : math.ceil(wanted / ensemble.chains)]).astype(float)
    stored = stored[ensemble.are_kept(stored).all(1)]
    if stored.size < _MIN_FIELDS * size:
        return None

    def measured(phi: np.ndarray) -> Columns:
        parts = {name: part.action(phi, space) for name, part in theory.part_terms.items()}
        batch = FieldBatch(phi, space, terms.action(phi, space), terms.virial().action(phi, space), parts)
        return {entry.name: entry.of_fields(batch).reshape(stored.shape[:2]) for entry in ensemble.definitions.measured}

    f = np.ascontiguousarray(batch_last(stored.reshape(-1, *ensemble.theory.field_shape)))
    return measured(batch_first(f)), measured(batch_first(_updated(terms.sitewise(space), space, f)))


def _updated(terms: Terms, space: Space, f: np.ndarray) -> np.ndarray:
    """Metropolis on sites of which no two are linked, in (*field, batch). The proposal is ±φ plus a little noise."""
    rng, shape, old = np.random.default_rng(0), space.shape, np.stack(space.apart(f))
    links = {offset: np.broadcast_to(weight, (*shape, 1)) for offset, weight in terms.links_on(shape).items()}
    # A site moves if it outranks all that are linked to it. Even sites rank first, so on most lattices those move.
    rank = ((np.indices(shape).sum(0) % 2 == 0) + rng.random(shape))[..., None]
    movable = np.all([rank > shifted(rank, offset) for offset in links for shifted in (ahead, behind)], axis=0)
    total_weight = sum(weight + behind(weight, offset) for offset, weight in links.items())
    pulls = [sum(w * ahead(part, offset) + behind(w * part, offset) for offset, w in links.items()) for part in old]

    def energy(parts: np.ndarray) -> np.ndarray:
        of_links = sum(part * (total_weight * part - 2 * pull) for part, pull in zip(parts, pulls, strict=True))
        return of_links + terms.site_potential(list(parts))

    # The noise is about as wide as a well, whichever term makes that narrow.
    stiffness = [abs(value) ** (2 / power) for power, value in terms.potential.items() if power > 2]
    width = (space.components * (abs(total_weight) + 2 * abs(terms.potential.get(2, 0.0)) + sum(stiffness))) ** -0.5
    proposed = rng.choice([-1.0, 1.0], old.shape[1:]) * old + width * rng.normal(size=old.shape)
    accepted = movable & (energy(proposed) - energy(old) < rng.exponential(size=old.shape[1:]))
    return np.moveaxis(np.where(accepted, proposed, old), 0, -2).reshape(f.shape)
