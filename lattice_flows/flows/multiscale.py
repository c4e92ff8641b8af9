"""The coarse-to-fine flow. It draws a few distant sites, then those between them, and so on, each site once:

    q(φ) = [Σ_phases P(phase) q(coarse sites | phase)] · Π_later sites q(φ(x) | its stencil)

Most theories need one phase. At a first-order transition there are two, each with coarse sites of its own, and the
later sites tell them apart by what they see.
"""

from collections.abc import Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from lattice_flows.bijections import StackSpec
from lattice_flows.device.arrays import read_rows
from lattice_flows.flows.base import Flow, PathSample
from lattice_flows.flows.coarse import CoarseSites, as_rows
from lattice_flows.flows.conditioner import Conditioner, Sizes
from lattice_flows.flows.coupling import FIRST_ROW, SIGN_ROW, ZERO_ROW, TierCoupling
from lattice_flows.flows.free_start import free_start
from lattice_flows.flows.packing import check_partition, pack, rows_of_sites
from lattice_flows.flows.places import Places, PlaceTable
from lattice_flows.flows.plan import Tier, digest_of_tiers
from lattice_flows.flows.variables import fixed
from lattice_flows.flows.zero_mode import ZeroMode
from lattice_flows.kernels.rows import normal, scaled_rows
from lattice_flows.records import by_path
from lattice_flows.theory.gaussian import FreeField
from lattice_flows.theory.space import Space

# Every site pays for these, so they are small. The final tier holds half of all sites, and has only one input.
_BOTTLENECK, _HEAD, _FINAL_HEAD = 2, 6, 4


class Multiscale(Flow):
    """It starts as a free field in each phase, and its later sites as in the first of those.

    `tiers` come from `plan.plan_tiers`. `zero_mode` is that bijection's position, or None for none. With `wells`, the
    site function is that of the module `wells`. The module `places` explains `by_site`.
    """

    def __init__(
        self,
        phases: Sequence[FreeField],
        space: Space,
        tiers: Sequence[Tier],
        *,
        stack: StackSpec,
        symmetric: bool,
        zero_mode: str | None,
        wells: bool,
        by_site: bool,
        rng: np.random.Generator,
    ) -> None:
        self.shape, self.site_shape, self.symmetric, self.wells = space.shape, space.site_shape, symmetric, wells
        self.scale, self.phase_shares = fixed(phases[0].rms), fixed(np.full(len(phases), 1 / len(phases)))
        self.plan_digest = digest_of_tiers((tier.sites, tier.network, tier.stencil) for tier in tiers)
        self.geometries = nnx.List(fixed(tier.offsets) for tier in tiers)

        is_plain = space.is_periodic and not by_site
        tables = [None if is_plain else PlaceTable.of(tier, space, by_site=by_site) for tier in tiers]
        packed = [
            pack(t._replace(network=table.of_site) if table else t) for t, table in zip(tiers, tables, strict=True)
        ]
        check_partition(packed, space.volume)
        # The zero mode sums over the coarse tier's rows. Its steps have one site each, so they need no padding.
        assert packed[0].sites.size == len(tiers[0].sites)
        rows, site_of_row = rows_of_sites(packed)
        self.row_of_site, self.site_of_row = fixed(FIRST_ROW + rows), fixed(np.maximum(site_of_row, 0))

        def coupling(number: int, free: FreeField) -> TierCoupling:
            tier, table, signed = tiers[number], tables[number], number == 0 and not space.is_vector
            start = free_start(tier.offsets, free, phases[0].rms, far=tier.far, signed=signed, averaged=not tier.width)
            sizes = Sizes(tier.width, _BOTTLENECK, _HEAD if tier.width else _FINAL_HEAD, int(wells or space.is_vector))
            shared = Conditioner(start, sizes, stack, symmetric=symmetric, heads=1, rng=rng)
            places = Places(table, shared, signed=signed, has_own=by_site or bool(space.walled_axes)) if table else None
            first_row = FIRST_ROW + sum(earlier.sites.size for earlier in packed[:number])
            kind = {"signed": signed, "wells": wells, "site_shape": space.site_shape}
            return TierCoupling(shared, places, packed[number], FIRST_ROW + rows, first_row, **kind)  # type: ignore[arg-type]

        self.phases = nnx.List(
            CoarseSites(coupling(0, f), zero_mode, None if symmetric else f.log_odds) for f in phases
        )
        self.later_tiers = nnx.List(coupling(number, phases[0]) for number in range(1, len(tiers)))

    @property
    def tiers(self) -> list[TierCoupling]:
        """All of them, with the coarse one of the first phase."""
        return [self.phases[0].tier, *self.later_tiers]

    @property
    def zero_mode(self) -> ZeroMode | None:  # type: ignore[override]
        return self.phases[0].zero_mode

    @property
    def _kind(self) -> str:
        return f"multiscale {self.tiers[0].conditioner.stack} {self.wells} {self.site_shape}"

    def _stored_layers(self) -> dict[str, nnx.Variable]:
        later = {f"tier{number}": tier.stored() for number, tier in enumerate(self.later_tiers, 1)}
        others = {
            f"phase{number}": phase.stored() | {"zero_mode": phase.zero_mode and phase.zero_mode.raw}
            for number, phase in enumerate(self.phases)
            if number
        }
        shares = {"phase_shares": self.phase_shares} if others else {}
        return self.phases[0].stored() | by_path(later | others) | shares

    def path_sample(self, key: PRNGKeyArray, count: int) -> PathSample:
        """Sample for the path gradient in one sweep, with no second pass through the inverse."""
        if self.wells:  # every site is a choice, so all that is learnt comes by the score function
            phi, log_q = jax.lax.stop_gradient(self).sample(key, count)
            return PathSample(phi, log_q, self.log_prob(phi))
        x, log_q, log_choice = self._draw(key, count, path=True)
        return PathSample(*self._to_field(x, log_q), log_choice)

    def phase_chances(self, phi: Float[Array, "batch *field"]) -> Float[Array, "phase batch"]:
        """Return the chance that each field, if this flow has drawn it, came from each phase."""
        coarse_sites = read_rows(self._from_field(phi), self.site_of_row[: self.tiers[0].count])
        return jax.nn.softmax(jnp.stack(self._joint_log_probs(coarse_sites)), axis=0)

    def _sample(self, key: PRNGKeyArray, count: int) -> tuple[Array, Float[Array, " batch"]]:
        return self._draw(key, count, path=False)[:2]

    def _draw(self, key: PRNGKeyArray, count: int, *, path: bool) -> tuple[Array, Array, Array]:
        """Return the sites, their log q, and log P of the sign."""
        coarse, dtype, on_a_site = self.tiers[0], self.scale.dtype, (2,) if self.wells else self.site_shape
        places_of_a_row = count * -(-max(on_a_site, default=1) // 2)  # each place of the stream gives two numbers

        def white(rows: slice) -> Array:
            shape = rows.stop - rows.start, *on_a_site, count
            return normal(self.backend, key, shape, dtype, skip=rows.start * places_of_a_row)

        z = white(slice(SIGN_ROW, coarse.span.stop))
        drawn = [phase.draw(z[0].reshape(-1, count)[0], z[1:], self.backend) for phase in self.phases]
        sites, log_q, log_choice = drawn[0]
        if len(drawn) > 1:
            luck = white(slice(ZERO_ROW, SIGN_ROW)).reshape(-1, count)[0]
            thresholds = jax.scipy.special.ndtri(jnp.cumsum(self.phase_shares[...])[:-1])
            choose = partial(_of_phase, (luck > thresholds[:, None]).sum(0))
            sites, log_q, log_choice = jax.tree.map(choose, *drawn)
        if path or len(drawn) > 1:
            log_q = (jax.lax.stop_gradient(self) if path else self)._coarse_log_prob(sites)

        x = jnp.zeros((self.tiers[-1].span.stop, *self.site_shape, count), dtype).at[coarse.span].set(sites)
        for tier in self.later_tiers:
            x, tier_log_q = tier.draw(x, white(tier.span), self.backend, path=path)
            log_q += tier_log_q
        return scaled_rows(self.backend, x, self.row_of_site[...], self.scale[...]), log_q, log_choice

    def _log_prob(self, x: Array) -> Float[Array, " batch"]:
        rows = as_rows(0.0, read_rows(x, self.site_of_row[...]))
        log_q = self._coarse_log_prob(rows[self.tiers[0].span])
        for tier in self.later_tiers:
            log_q += tier.invert(rows, self.backend)[1]
        return log_q

    def _coarse_log_prob(self, sites: Array) -> Array:
        return reduce(jnp.logaddexp, self._joint_log_probs(sites))

    def _joint_log_probs(self, sites: Array) -> list[Array]:
        """Return the log-density of each phase together with these coarse sites."""
        log_shares = jnp.log(self.phase_shares[...].astype(float))
        return [log_shares[number] + phase.log_prob(sites, self.backend) for number, phase in enumerate(self.phases)]


def _of_phase(phase: Array, *of_each: Array) -> Array:
    return jnp.select([phase == number for number in range(len(of_each))], of_each)
