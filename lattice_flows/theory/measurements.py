"""Sums over the sites of fields, which come as (batch, *field) in NumPy or in JAX. The results are float64.

Powers of Fourier modes are summed over the components. Along an antiperiodic axis, mode k has the momentum
(2k + 1) π/L in place of 2k π/L.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from lattice_flows.device.arrays import batch_last, site_sum
from lattice_flows.theory.space import Space

FieldStack = Float[Any, "batch *field"]


class FieldBatch(NamedTuple):
    """All that a measurement is given."""

    phi: FieldStack
    space: Space
    action: Float[Any, " batch"]  # S
    virial: Float[Any, " batch"]  # Σ φ ∂S/∂φ
    parts: Mapping[str, Float[Any, " batch"]] = {}  # of the action, as `Theory.parts` names them

    @property
    def volume(self) -> int:
        return self.space.volume

    @property
    def sites(self) -> Float[Any, "*field batch"]:
        """The fields in float64, laid out for `mean`, and for `lattice.ahead` and `lattice.behind`."""
        return batch_last(self.phi).astype(float)

    def power(self, n: int) -> Float[Any, "*lattice batch"]:
        """Return φⁿ as `terms` defines it."""
        parts = self.space.apart(self.sites)
        even = sum(f * f for f in parts) ** (n // 2)
        return even * parts[0] if n % 2 else even

    def mean(self, density: Float[Any, "*field batch"]) -> Float[Any, " batch"]:
        """Average over the sites, and sum over any components."""
        return site_sum(density) / self.volume


def slice_sums(f: Float[Any, "*lattice batch"], axis: int) -> Float[Any, "batch slice"]:
    """Return the sum of one component over each slice across an axis."""
    return f.sum(tuple(other for other in range(f.ndim - 1) if other != axis)).T


def magnetization(phi: FieldStack, space: Space) -> list[Float[Any, " batch"]]:
    """Return each component of M = Σφ/V."""
    return [slice_sums(f, space.time_axes[0]).sum(1, dtype=float) / space.volume for f in space.apart(batch_last(phi))]


def magnetization2(phi: FieldStack, space: Space) -> Float[Any, " batch"]:
    """Return M·M."""
    return sum(m * m for m in magnetization(phi, space))


def slice_power(phi: FieldStack, space: Space) -> Float[Any, "batch k"]:
    """Return |Σ_x φ(x) exp(i p·x)|²/V for the modes k = 0 … L/2 along a time axis, averaged over those axes.

    Across them p is as low as the boundaries allow, with both its signs averaged.
    """
    xp, powers = phi.__array_namespace__(), []
    for axis in space.time_axes:
        parts, side = space.apart(batch_last(phi)), space.shape[axis]
        if across := [other for other in space.twisted_axes if other != axis]:
            waves = [wave(space.twist(across))[..., None].astype(phi.dtype) for wave in (np.cos, np.sin)]
            parts = [f * wave for f in parts for wave in waves]
        sums = xp.stack([slice_sums(f, axis) for f in parts])
        if axis in space.twisted_axes:
            modes = xp.fft.fft(sums * np.exp(-1j * space.twist([axis]).ravel()))[..., : side // 2 + 1]
        else:
            modes = xp.fft.rfft(sums)
        powers.append(_power(modes).sum(0))
    return xp.stack(powers).mean(0).astype(float) / space.volume


def structure_factor(phi: FieldStack, space: Space) -> Float[Any, " batch"]:
    """Return the slices' power at the lowest momentum above zero, which a lattice of one site does not have."""
    power = slice_power(phi, space)
    return power[:, 0 if space.time_axes[0] in space.twisted_axes else min(1, power.shape[1] - 1)]


def mode_power(phi: FieldStack, space: Space) -> Float[Any, "batch *momentum"]:
    """Return |Σ_x φ(x) exp(i p·x)|²/V at the momenta of a real FFT, or with an antiperiodic axis of a complex one."""
    fft, axes = phi.__array_namespace__().fft, range(1, 1 + len(space.shape))
    if space.twisted_axes:
        phases = np.exp(-1j * space.twist()).astype(np.result_type(phi.dtype, np.complex64))
        modes = fft.fftn(phi * (phases[..., None] if space.is_vector else phases), axes=axes)
    else:
        modes = fft.rfftn(phi, axes=axes)
    return (_power(modes).sum(-1) if space.is_vector else _power(modes)).astype(float) / space.volume


def _power(modes: Any) -> Any:
    return modes.real**2 + modes.imag**2
