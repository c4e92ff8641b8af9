"""Sums over the sites of fields, which come as (batch, *lattice) in NumPy or in JAX. The results are float64."""

import math
from typing import Any, NamedTuple

from jaxtyping import Float

from lattice_flows.device.arrays import batch_last, site_sum
from lattice_flows.theory.lattice import longest_axes


class FieldBatch(NamedTuple):
    """All that a measurement is given."""

    phi: Float[Any, "batch *lattice"]
    action: Float[Any, " batch"]  # S
    virial: Float[Any, " batch"]  # Σ φ ∂S/∂φ

    @property
    def volume(self) -> int:
        return math.prod(self.phi.shape[1:])

    @property
    def sites(self) -> Float[Any, "*lattice batch"]:
        """The fields in float64, laid out for `mean`, and for `lattice.ahead` and `lattice.behind`."""
        return batch_last(self.phi).astype(float)

    def mean(self, density: Float[Any, "*lattice batch"]) -> Float[Any, " batch"]:
        """Average over the sites."""
        return site_sum(density) / self.volume


def slice_sums(phi: Float[Any, "batch *lattice"]) -> Float[Any, "axis batch slice"]:
    """Return the sum over each slice across each of the longest axes."""
    f, axes = batch_last(phi), range(phi.ndim - 1)
    sums = [f.sum(tuple(other for other in axes if other != axis)).T for axis in longest_axes(phi.shape[1:])]
    return phi.__array_namespace__().stack(sums)


def magnetization(phi: Float[Any, "batch *lattice"]) -> Float[Any, " batch"]:
    """Return M = Σφ/V."""
    return slice_sums(phi)[0].sum(1, dtype=float) / math.prod(phi.shape[1:])


def slice_power(phi: Float[Any, "batch *lattice"]) -> Float[Any, "batch k"]:
    """Return |Σ_x φ(x) exp(i p x_μ)|²/V for p = 2πk/L with k = 0 … L/2, averaged over the longest axes."""
    modes = phi.__array_namespace__().fft.rfft(slice_sums(phi))
    return _power(modes).mean(0).astype(float) / math.prod(phi.shape[1:])


def structure_factor(phi: Float[Any, "batch *lattice"]) -> Float[Any, " batch"]:
    """Return the slices' power at the lowest momentum above zero, which a lattice of one site does not have."""
    power = slice_power(phi)
    return power[:, min(1, power.shape[1] - 1)]


def mode_power(phi: Float[Any, "batch *lattice"]) -> Float[Any, "batch *momentum"]:
    """Return |Σ_x φ(x) exp(i p·x)|²/V at the momenta of a real FFT over the lattice."""
    modes = phi.__array_namespace__().fft.rfftn(phi, axes=range(1, phi.ndim))
    return _power(modes).astype(float) / math.prod(phi.shape[1:])


def _power(modes: Any) -> Any:
    return modes.real**2 + modes.imag**2
