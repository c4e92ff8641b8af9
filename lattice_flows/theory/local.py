"""An action as links and a potential, which is what moves of single sites and of clusters need:

    S ≈ Σ_x U_x(φ(x)) + Σ_x Σ_links w_x (φ(x + offset) − φ(x))²

An action that is known as `Terms` has this form exactly. For any other, w and U are fitted to its derivatives, and a
move that is built on the fit is accepted or rejected with the true action.

Reflecting a set of sites about a centre c, φ → 2c − φ, changes no link inside the set. So it costs the change of U
on each of its sites, and 4 w (φ(x) − c)(φ(y) − c) on each link that leaves it.

With several components, we reflect the component along some direction n. That is a field of one component with the same
links (Wolff, 1989). Of its potential only the external field's term changes, whose *tilt* is n's first component.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Float
from numpy.polynomial import chebyshev, polynomial

from lattice_flows.device.arrays import batch_last, site_sum
from lattice_flows.theory.base import Theory
from lattice_flows.theory.lattice import Offset, Shape, ahead, behind, offsets_by_distance, shortest
from lattice_flows.theory.space import Space
from lattice_flows.theory.terms import Terms

SiteValues = Float[Any, "*lattice batch"]
_LINK_RANGE = 2  # as far as improved actions reach
_MAX_DEGREE = 24  # enough for the few periods of a cosine that a field explores
_NEGLIGIBLE = 1e-6  # above the error of the finite differences


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LocalAction:
    """The arrays end in axes that broadcast against fields laid out as (*lattice, batch), in NumPy or in JAX."""

    link_weights: Float[Any, "link *lattice 1"]  # w
    coefficients: Float[Any, "power *lattice 1"]  # of U, in rising powers of φ
    offsets: tuple[Offset, ...] = field(metadata={"static": True})
    fitted: bool = field(default=False, metadata={"static": True})

    def potential(self, f: SiteValues) -> SiteValues:
        """Return U at every site."""
        total = 0 * f
        for power in reversed(range(len(self.coefficients))):
            total = total * f + self.coefficients[power]
        return total

    def action(self, phi: Float[Any, "batch *lattice"], tilt: Any = 1) -> Float[Any, " batch"]:
        f = batch_last(phi)
        links = sum(self.link_weights[k] * (ahead(f, offset) - f) ** 2 for k, offset in enumerate(self.offsets))
        return site_sum(links + tilt * self.potential(f))

    def link_costs(self, f: SiteValues, centre: Any) -> list[SiteValues]:
        """Return, for each offset, what the link from x to x + offset costs if just one of its ends is reflected."""
        return [4 * self.link_weights[k] * (f - centre) * (ahead(f, o) - centre) for k, o in enumerate(self.offsets)]

    def potential_costs(self, f: SiteValues, centre: Any, tilt: Any = 1) -> SiteValues:
        """Return the change of U at each site if it is reflected."""
        return tilt * (self.potential(2 * centre - f) - self.potential(f))

    def site_costs(self, f: SiteValues, centre: Any, tilt: Any = 1) -> SiteValues:
        """Return the change of S if one site alone is reflected, for each site."""
        links = zip(self.link_costs(f, centre), self.offsets, strict=True)
        return sum((cost + behind(cost, offset) for cost, offset in links), self.potential_costs(f, centre, tilt))

    def embedded(self) -> LocalAction:
        """Return that of a reflected component, given that of the first. Any higher odd power makes it a fit."""
        return replace(
            self, coefficients=self.coefficients[:2], fitted=bool(self.fitted or self.coefficients[3::2].any())
        )


def exact_local_action(terms: Terms, space: Space) -> LocalAction:
    def stacked(values: list[Any]) -> np.ndarray:
        one_site = np.zeros([1] * (len(space.shape) + 1))
        return np.stack(np.broadcast_arrays(one_site, *values))[1:]

    terms = terms.sitewise(space)
    links = terms.links_on(space.shape)
    coefficients = [terms.potential.get(power, 0.0) for power in range(max(terms.potential) + 1)]
    return LocalAction(stacked(list(links.values())), stacked(coefficients), tuple(links))


def fit_local_action(theory: Theory, position: float, span: tuple[float, float]) -> LocalAction:
    """Fit w near the uniform field `position`, and U over the `span` of values that the field takes."""
    compiled = jax.jit(jax.grad(lambda phi: theory.action(phi[None])[0]))
    gradient = jax.enable_x64(True)(lambda phi: np.asarray(compiled(phi)))
    with np.errstate(all="ignore"):
        offsets, weights = _fit_links(gradient, theory.shape, position, span[1] - span[0])
        return LocalAction(_compact(weights), _compact(_fit_potential(gradient, theory.shape, span)), offsets, True)


def _fit_links(gradient: Callable, shape: Shape, position: float, size: float) -> tuple[tuple[Offset, ...], np.ndarray]:
    """w is −½ ∂²S/∂φ(x)∂φ(y). Each site's row of that matrix follows from how its force answers a few random pushes."""
    rng = np.random.default_rng(0)
    # A slightly rough field, as a link may vanish on a uniform one; and the best step for a difference in float64.
    around, step = position + 1e-2 * size * rng.normal(size=shape), 1e-5 * size

    def response(push: np.ndarray) -> np.ndarray:
        change = (gradient(around + step * push) - gradient(around - step * push)) / (2 * step)
        return np.where(np.isfinite(change), change, 0)

    # A site in the middle is the least likely to have lost links to a boundary.
    middle, nearby = np.array(shape) // 2, offsets_by_distance(shape)
    nearby = nearby[(nearby**2).sum(1) <= _LINK_RANGE**2]
    alone = np.zeros(shape)
    alone[*middle] = 1
    row = abs(response(alone)[*((middle + nearby) % shape).T])
    linked = nearby[(row > _NEGLIGIBLE * row.max()) | ((nearby**2).sum(1) <= 1)]
    offsets, opposites = (list(map(tuple, found.tolist())) for found in (linked, shortest(-linked, shape)))

    pushes = rng.normal(size=(*shape, 2 * len(offsets) + 4))  # twice the unknowns, for a stable fit
    responses = np.stack([response(push) for push in np.moveaxis(pushes, -1, 0)], -1)
    felt = np.stack([pushes, *(ahead(pushes, offset) for offset in offsets[1:])], -2)
    rows = np.linalg.solve(felt @ felt.mT, felt @ responses[..., None])[..., 0]
    # Each pair of sites gets one link. Across half a side, an offset is its own opposite, and two links share it.
    kept = [k for k in range(1, len(offsets)) if offsets[k] >= opposites[k]]
    weights = [-rows[..., k] / 2 / (1 + (offsets[k] == opposites[k])) for k in kept]
    return tuple(offsets[k] for k in kept), np.reshape(weights, (len(kept), *shape))


def _fit_potential(gradient: Callable, shape: Shape, span: tuple[float, float]) -> np.ndarray:
    """The links exert no force on a uniform field, so there ∂S/∂φ(x) is U′. Fit the lowest polynomial that gives it."""
    reach = max(map(abs, span))
    nodes = np.mean(span) + chebyshev.chebpts1(2 * _MAX_DEGREE) * (span[1] - span[0]) / 2
    forces = np.array([gradient(np.full(shape, value)).ravel() for value in nodes])
    forces = np.where(np.isfinite(forces), forces, 0)
    for degree in range(2, _MAX_DEGREE + 1):
        powers = polynomial.polyvander(nodes / reach, degree - 1)
        slopes = np.linalg.pinv(powers) @ forces
        if abs(powers @ slopes - forces).max() <= _NEGLIGIBLE * abs(forces).max():
            break
    coefficients = polynomial.polyint(slopes, scl=reach) / reach ** np.arange(degree + 1)[:, None]
    return coefficients.reshape(-1, *shape)


def _compact(values: np.ndarray) -> np.ndarray:
    """Add the batch's axis to an array of (term, *lattice), and keep one site if all are alike."""
    first = values[:, *[slice(1)] * (values.ndim - 1)]
    alike = np.allclose(values, first, _NEGLIGIBLE, _NEGLIGIBLE**2 * abs(values).max(initial=0))
    return (first if alike else values)[..., None]
