"""The first few sites of the multiscale flow, which decide where the whole field lies:

    q(coarse sites) = Σ_s P(s) q(coarse sites | s)

The sign s = ±1 is drawn first, and the coarse tier sees it. So each of the mixture's two components can be one peak of
a two-peaked theory, with no gap to stretch over. A field of several components needs no sign, as its peak is a ring.

The zero-mode bijection acts on these sites too, and every later site sees its result. It stands in one of two places:

    noise z ──"latent"──▶ moved ──coarse tier, given s──▶ ──"field"──▶ coarse sites
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from lattice_flows.flows.base import log_prior
from lattice_flows.flows.coupling import FIRST_ROW, TierCoupling
from lattice_flows.flows.variables import fixed, parameter
from lattice_flows.flows.zero_mode import ZeroMode, moved_at
from lattice_flows.kernels.backend import Backend

_ZERO_MODE_STACK = ("rational", "rational")  # the sign makes the two peaks, so this need only shape them


class CoarseSites(nnx.Module):
    """`log_odds` are those of the sign +1 at the start, or None to keep them even."""

    def __init__(self, tier: TierCoupling, zero_mode: str | None, log_odds: float | None) -> None:
        self.tier, self.is_tilted = tier, log_odds is not None and tier.signed
        self.log_odds = parameter(np.full((1, 1), log_odds)) if self.is_tilted else fixed(np.zeros((1, 1)))
        self.zero_mode = ZeroMode(zero_mode, _ZERO_MODE_STACK) if zero_mode else None

    def stored(self) -> dict[str, nnx.Variable]:
        """Return its arrays but the zero mode's, by their names in a file."""
        tier = {f"tier0/{name}": variable for name, variable in self.tier.stored().items()}
        return ({"log_odds": self.log_odds} if self.is_tilted else {}) | tier

    def draw(self, luck: Array, z: Array, backend: Backend | None) -> tuple[Array, Array, Array]:
        """Turn one normal number into the sign, and the noise z into the sites. Return those, log q and log P(s)."""
        # A normal number lies below Φ⁻¹(p) with probability p.
        threshold = jax.scipy.special.ndtri(jax.nn.sigmoid(self.log_odds[0, 0])) if self.is_tilted else 0
        sign = jnp.where(luck < threshold, 1, -1).astype(z.dtype)
        moved, latent_log_det = moved_at("latent", self.zero_mode, z)
        blank = jnp.zeros((len(z), *self.tier.site_shape, len(sign)), z.dtype)
        rows, log_q = self.tier.draw(as_rows(sign, blank), moved, backend)
        sites, field_log_det = moved_at("field", self.zero_mode, rows[FIRST_ROW:])
        if moved is not z:  # the tier took that for white noise
            log_q += log_prior(z) - log_prior(moved) - latent_log_det
        log_q += self._log_choice(sign) - field_log_det
        if self.tier.signed:
            log_q = jnp.logaddexp(log_q, self._joint_log_prob(sites, -sign, backend))
        return sites, log_q, self._log_choice(sign)

    def log_prob(self, sites: Array, backend: Backend | None) -> Array:
        """Return the mixture's log-density. Both components go through the tier as one batch."""
        if not self.tier.signed:
            return self._joint_log_prob(sites, jnp.zeros(sites.shape[-1], sites.dtype), backend)
        signs = jnp.repeat(jnp.array([1, -1], sites.dtype), sites.shape[1])
        return jnp.logaddexp(*jnp.split(self._joint_log_prob(jnp.tile(sites, 2), signs, backend), 2))

    def _joint_log_prob(self, sites: Array, sign: Array, backend: Backend | None) -> Array:
        sites, field_log_det = moved_at("field", self.zero_mode, sites, inverse=True)
        moved, log_q = self.tier.invert(as_rows(sign, sites), backend, together=True)
        z, latent_log_det = moved_at("latent", self.zero_mode, moved, inverse=True)
        if z is not moved:
            log_q += log_prior(z) - log_prior(moved) + latent_log_det
        return log_q + field_log_det + self._log_choice(sign)

    def _log_choice(self, sign: Array) -> Array:
        """Return log P(s)."""
        log_choice = jax.nn.log_sigmoid(sign * self.log_odds[0, 0].astype(float))
        return log_choice if self.tier.signed else jnp.zeros_like(log_choice)


def as_rows(sign: Array | float, sites: Array) -> Array:
    """Put the row of zeros and the sign's row before the sites."""
    zeros = jnp.zeros_like(sites[:1])
    return jnp.concatenate([zeros, zeros + sign, sites])
