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
        _, first, kind = np.unique(momentum_squared(free.shape).round(10), return_index=True, return_inverse=True)
        self.kind = fixed(kind.reshape(free.shape))
        self.log_scale = parameter(np.log(free.spectrum.flat[first] / free.spectrum.mean()) / 2)

    def scale(self, x: Float[Array, "site batch"], *, inverse: bool) -> tuple[Array, Array]:
        """Return the fields with their modes scaled, or scaled back, and the log-determinant of that."""
        log_scale = self.log_scale[...][self.kind[...]] * (-1 if inverse else 1)
        modes = jnp.fft.rfft(x.reshape(*self.shape, -1), axis=0)
        for axis in range(1, len(self.shape)):  # one at a time, because XLA transforms at most three axes at once
            modes = jnp.fft.fft(modes, axis=axis)
        modes *= jnp.exp(log_scale[: len(modes), ..., None])
        for axis in range(1, len(self.shape)):
            modes = jnp.fft.ifft(modes, axis=axis)
        return jnp.fft.irfft(modes, self.shape[0], axis=0).reshape(x.shape), log_scale.sum(dtype=float)
