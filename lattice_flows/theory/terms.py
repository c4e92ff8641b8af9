"""An action as a sum of local terms, each on one link or on one site:

    S = Σ_x Σ_links weight (φ(x + offset) − φ(x))²  +  Σ_x Σ_n (c_n + v_n(x)) φ(x)ⁿ

With several components, an even power of φ is a power of φ·φ, and an odd one is that times the first component.

Whatever needs more of an action than its value reads it from these: the cluster moves, reweighting, the sum over the
field's two signs, and the check that a run is stationary.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Float

from lattice_flows.device.arrays import batch_last, site_sum
from lattice_flows.theory.lattice import Offset, Shape, ahead, forwards, opposite
from lattice_flows.theory.space import DIRICHLET, Space

_DENSE = 512  # sites, up to which all eigenvalues are quickly found
_ROUNDING = 1e-12  # of an eigenvalue, relative to the matrix


class Terms(NamedTuple):
    """It is a pytree, so the couplings are data to compiled code, and one compilation serves a whole scan."""

    links: Mapping[Offset, Any] = {}  # the weight of each offset
    potential: Mapping[int, Any] = {}  # c_n for each power n
    varying: Mapping[int, Any] = {}  # v_n, in the lattice's shape

    def action(self, phi: Float[Any, "batch *field"], space: Space) -> Float[Any, " batch"]:
        """Return S of NumPy or JAX fields."""
        parts, terms = space.apart(batch_last(phi)), self.sitewise(space, phi.dtype)
        links = (w * sum((ahead(f, offset) - f) ** 2 for f in parts) for offset, w in terms.links.items())
        return site_sum(sum(links) + terms.site_potential(parts))

    def sitewise(self, space: Space, dtype: Any = float) -> Terms:
        """Return the same action on a periodic lattice, with numbers or arrays that broadcast to (*lattice, batch).

        A link with k = 1 if it is kept, and with the factor s for its far end, is

            k (φ² + φ′²) − 2 s φ φ′  =  s (φ′ − φ)²  +  (k − s) (φ² + φ′²).
        """
        if space.is_periodic and not self.varying:
            return self
        links, potential = dict(self.links), dict(self.potential)
        for power, values in self.varying.items():
            potential[power] = potential.get(power, 0.0) + values
        for offset, weight in self.links.items():
            (kept, factor), (kept_behind, factor_behind) = space.link_ends(offset), space.link_ends(opposite(offset))
            links[offset] = weight * factor
            potential[2] = potential.get(2, 0.0) + weight * (kept - factor + kept_behind - factor_behind)

        def laid_out(values: Mapping[Any, Any]) -> dict[Any, Any]:
            return {key: v.astype(dtype)[..., None] if np.ndim(v) else v for key, v in values.items()}

        return Terms(laid_out(links), laid_out(potential))

    def site_potential(self, parts: list[Any]) -> Any:
        """Return Σ c_n φⁿ at every site, given the field's components."""
        square = sum(f * f for f in parts)
        even = {power // 2: value for power, value in self.potential.items() if power % 2 == 0}
        odd = {power // 2: value for power, value in self.potential.items() if power % 2}
        return (_horner(even, square) if even else 0 * square) + (parts[0] * _horner(odd, square) if odd else 0)

    def plus(self, other: Terms, times: float = 1.0) -> Terms:
        """Return these terms plus a multiple of others."""

        def added(ours: Any, theirs: Any) -> dict[Any, Any]:
            return {**ours, **{key: ours.get(key, 0.0) + times * value for key, value in theirs.items()}}

        return Terms(*map(added, self, other, strict=True))

    def virial(self) -> Terms:
        """Return Σ φ ∂S/∂φ, in which each term counts as often as it holds φ."""
        links = {offset: 2 * weight for offset, weight in self.links.items()}
        return Terms(links, *({n: n * value for n, value in part.items()} for part in (self.potential, self.varying)))

    def odd(self) -> Terms:
        """Return the terms that change sign with the field."""
        parts = self.potential, self.varying
        return Terms({}, *({n: value for n, value in part.items() if n % 2 and np.any(value)} for part in parts))

    @property
    def is_even(self) -> bool:
        return not any(self.odd())

    def links_on(self, shape: Shape) -> dict[Offset, Any]:
        """Return the links that join two different sites. One that winds around a short side does not."""
        return {offset: weight for offset, weight in self.links.items() if np.mod(offset, shape).any()}

    def link_cost(self, space: Space) -> np.ndarray:
        """Return what the links cost for a wave with unit φ², at every momentum of a lattice without walls."""
        p = space.momenta()
        return sum((4 * w * np.sin(p @ offset / 2) ** 2 for offset, w in self.links.items()), np.zeros(space.shape))

    def bounds_the_field(self, space: Space) -> bool:
        """Whether exp(−S) has a finite integral."""
        highest = max((power for power, value in self.potential.items() if value), default=0)
        if highest > 2:
            return highest % 2 == 0 and self.potential[highest] > 0
        mass = self.potential.get(2, 0.0) + self.varying.get(2, 0.0)
        if not space.walled_axes and not np.ndim(mass):
            return bool(mass + self.link_cost(space).min() > 0)
        # Links of positive weight cost something for any field that they tie to a Dirichlet end.
        ends = [axis for axis, kind in enumerate(space.boundary) if kind == DIRICHLET]
        is_tied = any(
            w > 0 and np.count_nonzero(o) == 1 and np.any(np.take(o, ends)) for o, w in self.links.items() if ends
        )
        if min(self.links.values(), default=0) >= 0 and (np.min(mass) > 0 or (np.min(mass) == 0 and is_tied)):
            return True
        return self._is_positive(space)

    def _is_positive(self, space: Space) -> bool:
        """Whether the quadratic terms are, for every field."""
        terms, sites = self.sitewise(space), np.arange(space.volume).reshape(space.shape)

        def diagonal(values: Any) -> Any:
            return scipy.sparse.diags_array(np.broadcast_to(values, (*space.shape, 1)).ravel())

        matrix, unit = diagonal(terms.potential.get(2, 0.0)), diagonal(1.0).tocsr()
        for offset, weight in terms.links.items():
            difference = unit[ahead(sites, offset).ravel()] - unit
            matrix = matrix + difference.T @ diagonal(weight) @ difference
        if space.volume <= _DENSE:
            lowest = np.linalg.eigvalsh(matrix.toarray())[0]
        else:
            lowest = scipy.sparse.linalg.eigsh(matrix, 1, which="SA", rng=0)[0][0]
        return bool(lowest > _ROUNDING * abs(matrix.data).max(initial=0))

    def treats_alike(self, mu: int, nu: int) -> bool:
        """Whether the links stay as they are if these two axes change places."""

        def swapped(offset: Offset) -> Offset:
            return forwards(tuple(offset[{mu: nu, nu: mu}.get(axis, axis)] for axis in range(len(offset))))

        links = {forwards(offset): weight for offset, weight in self.links.items() if weight}
        return links == {swapped(offset): weight for offset, weight in links.items()}

    def as_pytree(self, space: Space) -> Any:
        """Return `action` as an argument that compiled functions can take."""
        from jax.tree_util import Partial  # here, so that analysis does not wait for JAX

        return Partial(_ActionIn(space), self)


@dataclass(frozen=True)
class _ActionIn:
    """Compiled code depends on the space, so that must be part of the function."""

    space: Space

    def __call__(self, terms: Terms, phi: Any) -> Any:
        return terms.action(phi, self.space)


def _horner(coefficients: Mapping[int, Any], x: Any) -> Any:
    total = coefficients[max(coefficients)]
    for power in reversed(range(max(coefficients))):
        total = total * x + coefficients[power] if power in coefficients else total * x
    return total
