"""An exact update of a run's own fields, which must leave every observable where it was.

It is written in NumPy from the action's definition, and on purpose shares no code with the samplers: a chain that is
stuck or biased cannot then pass by a fault that the two have in common.
"""

import numpy as np

from lattice_flows.storage import Ensemble
from lattice_flows.storage.layout import FIELDS
from lattice_flows.theory import Phi4
from lattice_flows.theory.lattice import longest_axes

Columns = dict[str, np.ndarray]
_SITES = 2**18  # in all the fields that are updated, which then takes some 30 ms
_MIN_FIELDS = 16


def before_and_after(ensemble: Ensemble) -> tuple[Columns, Columns] | None:
    """Return the observables of some stored fields as (chain, draw), and those after one update of each."""
    if ensemble.is_custom or FIELDS not in ensemble.shapes:
        return None
    wanted = max(_SITES // ensemble.volume, _MIN_FIELDS)
    phi = ensemble.fields(np.s_[:wanted, : -(-wanted // ensemble.chains)]).astype(float)
    phi = phi[np.isfinite(phi).reshape(len(phi), -1).all(1)]  # a merged file pads the chains that kept fewer
    if phi.size < _MIN_FIELDS * ensemble.volume:
        return None
    return _measured(ensemble.theory, phi), _measured(ensemble.theory, _updated(ensemble.theory, phi))


def _updated(theory: Phi4, phi: np.ndarray) -> np.ndarray:
    """Metropolis on sites of which no two are neighbours. The proposal is ±φ plus a little noise."""
    c, rng, points = theory.coefficients, np.random.default_rng(0), np.indices(theory.shape)
    axes = [axis for axis in range(2, phi.ndim) if phi.shape[axis] > 1]
    neighbours = sum(np.roll(phi, step, axis) for axis in axes for step in (1, -1))
    # On an odd side the checkerboard does not close, so its last slice stays.
    closed = [(x < side - side % 2) | (side == 1) for x, side in zip(points, theory.shape, strict=True)]
    movable = (points.sum(0) % 2 == 0) & np.all(closed, axis=0)

    def energy(f: np.ndarray) -> np.ndarray:
        links = 2 * c.kinetic * f * (len(axes) * f - neighbours)
        return links + f * (f * (c.quadratic + c.quartic * f * f) - c.field)

    width = (2 * len(axes) * c.kinetic + 2 * abs(c.quadratic) + np.sqrt(c.quartic)) ** -0.5
    proposed = rng.choice([-1.0, 1.0], phi.shape) * phi + width * rng.normal(size=phi.shape)
    return np.where(movable & (energy(proposed) - energy(phi) < rng.exponential(size=phi.shape)), proposed, phi)


def _measured(theory: Phi4, phi: np.ndarray) -> Columns:
    c, axes, side = theory.coefficients, tuple(range(2, phi.ndim)), max(theory.shape)
    m, phi2, phi4 = phi.mean(axes), (phi * phi).mean(axes), ((phi * phi) ** 2).mean(axes)
    quadratic = c.quadratic * phi2 + c.kinetic * sum(((np.roll(phi, 1, mu) - phi) ** 2).mean(axes) for mu in axes)
    wave = np.exp(2j * np.pi * np.arange(side) / side)
    slices = (phi.sum(axes[:mu] + axes[mu + 1 :]) for mu in longest_axes(theory.shape))
    return {
        "magnetization": m,
        "phi2": phi2,
        "phi4": phi4,
        "action_density": quadratic + c.quartic * phi4 - c.field * m,
        "structure_factor": np.mean([abs(sums @ wave) ** 2 for sums in slices], 0) / theory.volume,
        "schwinger_dyson": 2 * quadratic + 4 * c.quartic * phi4 - c.field * m,
    }
