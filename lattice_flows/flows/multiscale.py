"""The coarse-to-fine flow. It draws a few distant sites, then those between them, and so on, each site once:

    q(φ) = [Σ_s P(s) q(coarse sites | s)] · Π_later sites q(φ(x) | its stencil)

The sign s = ±1 is drawn first, and the coarse tier sees it. So each of the mixture's two components can be one peak of
a two-peaked theory, with no gap to stretch over. The zero-mode bijection acts on the coarse tier too, and every later
site sees its result. It stands in one of two places:

    noise z ──"latent"──▶ moved ──coarse tier, given s──▶ ──"field"──▶ coarse sites
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from lattice_flows.bijections import StackSpec
from lattice_flows.device.arrays import read_rows
from lattice_flows.flows.base import Flow, PathSample, log_prior
from lattice_flows.flows.conditioner import Conditioner, Sizes
from lattice_flows.flows.coupling import FIRST_ROW, SIGN_ROW, TierCoupling
from lattice_flows.flows.free_start import free_start
from lattice_flows.flows.packing import check_partition, pack, rows_of_sites
from lattice_flows.flows.plan import Tier, digest_of_tiers
from lattice_flows.flows.variables import fixed, parameter
from lattice_flows.flows.zero_mode import ZeroMode
from lattice_flows.kernels.rows import normal, scaled_rows
from lattice_flows.records import by_path
from lattice_flows.theory.gaussian import FreeField

# Every site pays for these, so they are small. The final tier holds half of all sites, and has only one input.
_BOTTLENECK, _HEAD, _FINAL_HEAD = 2, 6, 4
_ZERO_MODE_STACK = ("rational", "rational")  # the sign makes the two peaks, so this need only shape them


class Multiscale(Flow):
    """`tiers` come from `plan.plan_tiers`. `zero_mode` is that bijection's position, or None for none.

    With `wells`, the site function is that of the module `wells`.
    """

    def __init__(
        self,
        free: FreeField,
        tiers: Sequence[Tier],
        *,
        stack: StackSpec,
        symmetric: bool,
        zero_mode: str | None,
        wells: bool,
        rng: np.random.Generator,
    ) -> None:
        self.shape, self.symmetric, self.scale = free.shape, symmetric, fixed(free.rms)
        self.wells = wells
        self.plan_digest = digest_of_tiers((tier.sites, tier.network, tier.stencil) for tier in tiers)
        self.geometries = nnx.List(fixed(tier.offsets) for tier in tiers)
        self.log_odds = fixed(np.zeros((1, 1))) if symmetric else parameter(np.full((1, 1), free.log_odds))
        self.zero_mode = ZeroMode(zero_mode, _ZERO_MODE_STACK) if zero_mode else None

        packed = [pack(tier) for tier in tiers]
        check_partition(packed, int(np.prod(free.shape)))
        # The zero mode sums over the coarse tier's rows. Its steps have one site each, so they need no padding.
        assert packed[0].sites.size == len(tiers[0].sites)
        rows, site_of_row = rows_of_sites(packed)
        row_of_site = FIRST_ROW + rows
        self.row_of_site, self.site_of_row = fixed(row_of_site), fixed(np.maximum(site_of_row, 0))

        self.tiers, first_row = nnx.List[TierCoupling](), FIRST_ROW
        for tier, rounds in zip(tiers, packed, strict=True):
            signed = first_row == FIRST_ROW
            start = free_start(tier.offsets, free, far=tier.far, signed=signed, averaged=not tier.width)
            sizes = Sizes(tier.width, _BOTTLENECK, _HEAD if tier.width else _FINAL_HEAD, further=int(wells))
            conditioner = Conditioner(start, sizes, stack, symmetric=symmetric, heads=1, rng=rng)
            self.tiers.append(TierCoupling(conditioner, rounds, row_of_site, first_row, signed=signed, wells=wells))
            first_row += rounds.sites.size

    @property
    def _kind(self) -> str:
        return f"multiscale {self.tiers[0].conditioner.stack} {self.wells}"

    def _stored_layers(self) -> dict[str, nnx.Variable]:
        tiers = {f"tier{number}": tier.conditioner.stored() for number, tier in enumerate(self.tiers)}
        return ({} if self.symmetric else {"log_odds": self.log_odds}) | by_path(tiers)

    def path_sample(self, key: PRNGKeyArray, count: int) -> PathSample:
        """Sample for the path gradient in one sweep, with no second pass through the inverse."""
        if self.wells:  # every site is a choice, so all that is learnt comes by the score function
            phi, log_q = jax.lax.stop_gradient(self).sample(key, count)
            return PathSample(phi, log_q, self.log_prob(phi))
        x, log_q, sign = self._draw(key, count, path=True)
        return PathSample(*self._to_field(x, log_q), self._log_choice(sign))

    def _sample(self, key: PRNGKeyArray, count: int) -> tuple[Float[Array, "site batch"], Float[Array, " batch"]]:
        return self._draw(key, count, path=False)[:2]

    def _draw(self, key: PRNGKeyArray, count: int, *, path: bool) -> tuple[Array, Array, Array]:
        """Return the sites, their log q, and the sign."""
        coarse, dtype = self.tiers[0], self.scale.dtype

        def white(rows: slice) -> Array:
            shape = rows.stop - rows.start, *([2] if self.wells else []), count
            return normal(self.backend, key, shape, dtype, skip=rows.start * count)

        sites, log_q, sign = self._draw_coarse(white(slice(SIGN_ROW, coarse.span.stop)), path=path)
        x = jnp.zeros((self.tiers[-1].span.stop, count), dtype).at[coarse.span].set(sites)
        for tier in self.tiers[1:]:
            x, tier_log_q = tier.draw(x, white(tier.span), self.backend, path=path)
            log_q += tier_log_q
        return scaled_rows(self.backend, x, self.row_of_site[...], self.scale[...]), log_q, sign

    def _draw_coarse(self, z: Array, *, path: bool) -> tuple[Array, Array, Array]:
        """Turn the first row of noise into the sign, and the others into the coarse sites."""
        # A normal number lies below Φ⁻¹(p) with probability p.
        threshold = 0 if self.symmetric else jax.scipy.special.ndtri(jax.nn.sigmoid(self.log_odds[0, 0]))
        sign, z = jnp.where(z[0].reshape(-1, z.shape[-1])[0] < threshold, 1, -1).astype(z.dtype), z[1:]
        moved, latent_log_det = self._move_zero_mode("latent", z)
        blank = jnp.zeros((len(z), len(sign)), z.dtype)
        rows, log_q = self.tiers[0].draw(_as_rows(sign, blank), moved, self.backend)
        sites, field_log_det = self._move_zero_mode("field", rows[FIRST_ROW:])
        if path:
            return sites, jax.lax.stop_gradient(self)._coarse_log_prob(sites), sign
        if moved is not z:  # the tier took that for white noise
            log_q += log_prior(z) - log_prior(moved) - latent_log_det
        log_q += self._log_choice(sign) - field_log_det
        return sites, jnp.logaddexp(log_q, self._component_log_prob(sites, -sign)), sign

    def _log_prob(self, x: Float[Array, "site batch"]) -> Float[Array, " batch"]:
        rows = _as_rows(jnp.zeros_like(x[0]), read_rows(x, self.site_of_row[...]))
        log_q = self._coarse_log_prob(rows[self.tiers[0].span])
        for tier in self.tiers[1:]:
            log_q += tier.invert(rows, self.backend)[1]
        return log_q

    def _coarse_log_prob(self, sites: Array) -> Array:
        """Return the mixture's log-density. Both components go through the tier as one batch."""
        signs = jnp.repeat(jnp.array([1, -1], sites.dtype), sites.shape[1])
        plus, minus = jnp.split(self._component_log_prob(jnp.tile(sites, 2), signs), 2)
        return jnp.logaddexp(plus, minus)

    def _component_log_prob(self, sites: Array, sign: Array) -> Array:
        """Return the joint log-density of a sign and the coarse sites."""
        sites, field_log_det = self._move_zero_mode("field", sites, inverse=True)
        moved, log_q = self.tiers[0].invert(_as_rows(sign, sites), self.backend, together=True)
        if self.zero_mode is not None and self.zero_mode.position == "latent":
            z, latent_log_det = self.zero_mode.inverse(moved)
            log_q += log_prior(z) - log_prior(moved) + latent_log_det
        return log_q + field_log_det + self._log_choice(sign)

    def _log_choice(self, sign: Array) -> Array:
        """Return log P(s)."""
        return jax.nn.log_sigmoid(sign * self.log_odds[0, 0].astype(float))


def _as_rows(sign: Array, sites: Array) -> Array:
    """Put the row of zeros and the sign's row before the sites."""
    return jnp.concatenate([jnp.zeros_like(sign)[None], sign[None], sites])
