"""What is measured on the fields while sampling, so that analysis needs no stored field."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from lattice_flows.theory.lattice import batch_last, longest_axes, site_sum

Action = Callable[[Array], Array]
"""(batch, *lattice) -> (batch,)."""


def measure(action: Action, phi: Float[Array, "batch *lattice"]) -> dict[str, Array]:
    """Return the measurements of each field, in float64 where JAX has it.

    `slice_power` is |Σ_x φ(x) exp(i p x_μ)|²/V for p = 2πk/L, k = 0 … L/2, averaged over the longest axes, as
    (batch, k); `structure_factor` is its k = 1 entry. `schwinger_dyson` is Σ_x φ ∂S/∂φ / V, whose mean is 1.
    """
    shape, f = phi.shape[1:], batch_last(phi)
    volume, axes = math.prod(shape), range(len(shape))
    slices = jnp.stack([f.sum(np.delete(axes, axis).tolist()).T for axis in longest_axes(shape)])
    power = _power(jnp.fft.rfft(slices)).mean(0).astype(float) / volume
    total, virial = jax.jvp(action, (phi.astype(float),), (phi.astype(float),))
    return {
        "magnetization": slices[0].sum(1, dtype=float) / volume,
        "phi2": site_sum(f.astype(float) ** 2) / volume,
        "phi4": site_sum(f.astype(float) ** 4) / volume,
        "action_density": total / volume,
        "structure_factor": power[:, min(1, power.shape[1] - 1)],
        "schwinger_dyson": virial / volume,
        "slice_power": power,
    }


def mode_power(phi: Float[Array, "batch *lattice"]) -> Float[Array, "batch *momentum"]:
    """Return |Σ_x φ(x) exp(i p·x)|²/V at the momenta of a real FFT over the lattice."""
    return _power(jnp.fft.rfftn(phi, axes=range(1, phi.ndim))).astype(float) / phi[0].size


def _power(modes: Array) -> Array:
    return modes.real**2 + modes.imag**2
