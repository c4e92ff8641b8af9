"""What is added up over some of each chain's fields, for results that have a value at every site or momentum."""

from typing import Any, NamedTuple

from lattice_flows.theory.base import Action, Theory
from lattice_flows.theory.measurements import FieldStack, magnetization, mode_power
from lattice_flows.theory.space import Space

PROFILE, SQUARE_PROFILE = "phi", "phi2"
LONGITUDINAL_POWER, LONGITUDINAL_MEAN = "longitudinal_power", "longitudinal_mean"


class Snapshots(NamedTuple):
    """Which of them a theory needs beside the power of its Fourier modes."""

    profiles: bool = False  # where translations are broken
    longitudinal: bool = False  # where a vector has a direction to be split along
    along_field: bool = False  # that direction is the external field's, and not each configuration's M

    @classmethod
    def of(cls, theory: Theory) -> Snapshots:
        symmetry, space = theory.symmetry, theory.space
        longitudinal = space.is_vector and space.is_periodic and bool(symmetry.homogeneous) and symmetry.rotational
        return cls(not symmetry.homogeneous, longitudinal, along_field=not symmetry.even)

    def taken(self, phi: FieldStack, space: Space, action: Action) -> dict[str, Any]:
        """Return arrays in float64 that begin with the batch."""
        if self.profiles:
            return _profiles(phi.astype(float), space, action)
        return self._longitudinal(phi, space) if self.longitudinal else {}

    def _longitudinal(self, phi: FieldStack, space: Space) -> dict[str, Any]:
        xp, sites = phi.__array_namespace__(), tuple(range(1, phi.ndim - 1))
        along = phi[..., 0]
        if not self.along_field:
            m = xp.stack(magnetization(phi, space), -1)
            direction = xp.nan_to_num(m / xp.linalg.norm(m, axis=-1, keepdims=True))
            along = (phi * xp.expand_dims(direction, sites).astype(phi.dtype)).sum(-1)
        along = along.astype(float)  # its zero mode is far larger than its variance
        return {LONGITUDINAL_POWER: mode_power(along, Space(space.shape)), LONGITUDINAL_MEAN: along.mean(sites)}


def _profiles(phi: FieldStack, space: Space, action: Action) -> dict[str, Any]:
    """The first component is averaged over φ and −φ at their exact weights, as the observables are."""
    xp = phi.__array_namespace__()
    first, square = (phi[..., 0], (phi * phi).sum(-1)) if space.is_vector else (phi, phi * phi)
    balance = xp.nan_to_num(xp.tanh((action(-phi) - action(phi)) / 2), nan=1.0)  # NaN where −φ has no weight
    return {PROFILE: first * balance.reshape(-1, *[1] * len(space.shape)), SQUARE_PROFILE: square}
