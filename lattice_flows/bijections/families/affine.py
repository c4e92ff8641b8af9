"""The affine map."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from lattice_flows.bijections.base import Family, pytree
from lattice_flows.bijections.numerics import squash

_MAX_LOG_SCALE = 8.0


@pytree
@dataclass(frozen=True, eq=False)
class Affine(Family):
    """y = exp(log_scale) x + shift.

    Raw parameters: even (log_scale, kept within ±8), odd (shift).
    """

    log_scale: ArrayLike
    shift: ArrayLike

    n_even = 1
    n_odd = 1
    has_width = False

    @staticmethod
    def _constrain(even: list[Array], odd: list[Array], width: float) -> tuple[ArrayLike, ...]:
        return _MAX_LOG_SCALE * squash(even[0], _MAX_LOG_SCALE), odd[0]

    def transform(self, x: Array, *, inverse: bool) -> tuple[Array, Array]:
        log_scale, shift = self._parameters_like(x)
        if inverse:
            return (x - shift) * jnp.exp(-log_scale), -log_scale
        return x * jnp.exp(log_scale) + shift, log_scale


FAMILY = Affine
