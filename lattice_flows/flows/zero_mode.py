"""The zero-mode bijection."""

import math
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from lattice_flows.bijections import Stack, StackSpec
from lattice_flows.flows.radial_site import radial
from lattice_flows.flows.variables import parameter

_GAIN = 4.0  # its few weights must move far, and learn from every field, so an optimizer step counts more


class ZeroMode(nnx.Module):
    """An odd analytic bijection f of u = Σx/√n over n sites, which leaves every other Fourier mode alone.

    x → x + (f(u) − u)/√n, with log-determinant log f′(u). Its `position` in a flow is "latent", on the noise,
    or "field", on the sites that coupling layers have made of that. With several components, f acts on |u|.
    """

    def __init__(self, position: str, families: tuple[str, ...]) -> None:
        self.position, self.stack = position, StackSpec(families)
        self.raw = parameter(np.zeros((self.stack.n_even, 1)))

    def bijection(self) -> Stack:
        """Return f."""
        return self.stack.build(_GAIN * self.raw[...], [0.0] * self.stack.n_odd)

    def curve(self) -> dict[str, ArrayLike]:
        """Return f on a grid, as `u` and `f`."""
        u = np.linspace(-8, 8, 161, dtype=self.raw.dtype)  # u has a size near 1, or a few in a broken phase
        return {"u": u, "f": jax.jit(lambda self: self.bijection().forward(u)[0])(self)}

    def forward(self, x: Float[Array, "site batch"]) -> tuple[Array, Array]:
        """Return the moved fields and the log-determinant."""
        return self._move(x, inverse=False)

    def inverse(self, x: Float[Array, "site batch"]) -> tuple[Array, Array]:
        """Undo `forward`, and return the log-determinant of that."""
        return self._move(x, inverse=True)

    def _move(self, x: Array, *, inverse: bool) -> tuple[Array, Array]:
        norm, f = 1 / math.sqrt(len(x)), self.bijection()
        u = x.sum(0) * norm
        if u.ndim > 1:
            moved, log_det = radial(f, u, inverse=inverse)
        else:
            moved, log_det = f.inverse(u) if inverse else f.forward(u)
        return x + (moved - u) * norm, log_det


def moved_at(position: str, zero_mode: ZeroMode | None, x: Array, *, inverse: bool = False) -> tuple[Array, Any]:
    """Apply a zero-mode bijection if it sits at this position; return the fields and the log-determinant."""
    if zero_mode is None or zero_mode.position != position:
        return x, 0.0
    return zero_mode.inverse(x) if inverse else zero_mode.forward(x)
