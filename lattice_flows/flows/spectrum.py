"""A learnt scale for every Fourier mode."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float

from lattice_flows.flows.variables import fixed, parameter
from lattice_flows.theory.gaussian import FreeField
from lattice_flows.theory.lattice import momentum_squared


class Spectrum(nnx.Module):
    """x(p) → exp(s(p̂²)) x(p), with log-determinant Σ_p s. It starts by turning white noise into the free field.

    Linear checkerboard layers give every pair of modes (p, p + π) the same determinant, so they cannot do this.
    """

    def __init__(self, free: FreeField) -> None:
        self.shape = free.shape
        _, first, kind = self._classes()
        self.kind = fixed(kind.reshape(free.shape))
        self.log_scale = parameter(np.log(free.spectrum.flat[first] / free.spectrum.mean()) / 2)

    def _classes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the distinct values of p̂², a mode that has each, and every mode's place among them."""
        return np.unique(momentum_squared(self.shape).round(10), return_index=True, return_inverse=True)

    def adopt(self, other: Spectrum) -> None:
        """Take over what was learnt on another lattice, interpolated in p̂²."""
        self.log_scale[...] = np.interp(self._classes()[0], other._classes()[0], other.log_scale[...]).astype("f4")

    def scale(self, x: Float[Array, "site batch"], *, inverse: bool) -> tuple[Array, Array]:
        """Return the fields with their modes scaled, or scaled back, and the log-determinant of that."""
        log_scale = self.log_scale[...][self.kind[...]] * (-1 if inverse else 1)
        axes = range(1, len(self.shape) + 1)
        modes = jnp.fft.rfftn(x.T.reshape(-1, *self.shape), axes=axes)
        modes *= jnp.exp(log_scale[..., : modes.shape[-1]])
        return jnp.fft.irfftn(modes, self.shape, axes).reshape(x.shape[::-1]).T, log_scale.sum(dtype=float)
