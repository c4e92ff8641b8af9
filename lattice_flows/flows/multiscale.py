"""The coarse-to-fine flow."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from lattice_flows.bijections import StackSpec
from lattice_flows.flows import noise
from lattice_flows.flows.base import Flow, PathSample, log_prior, read_rows
from lattice_flows.flows.conditioner import Sizes
from lattice_flows.flows.coupling import FIRST_ROW, SIGN_ROW, TierCoupling
from lattice_flows.flows.masks import ABSENT, Step, final_step, level_steps
from lattice_flows.flows.tiers import Tier, check_partition, pack
from lattice_flows.flows.variables import fixed, parameter
from lattice_flows.flows.zero_mode import ZeroMode
from lattice_flows.theory.gaussian import FreeField
from lattice_flows.theory.lattice import Shape

_COARSE_SITES = 32
_BOTTLENECK, _HEAD, _FINAL_HEAD = 2, 6, 4


class Multiscale(Flow):
    """Draws a few distant sites, then those between them, and so on, each site once, at O(V) cost.

    The first few sites, the coarse tier, also see a random sign, and their density is the mixture over its two
    values. So each component can be one peak of a two-peaked theory, with no gap to stretch over. The
    zero-mode bijection acts on the coarse tier too, and every finer site sees its result.

    `tiers` come from `plan_tiers`, with the width of each one's networks.
    """

    architecture = "multiscale"

    def __init__(
        self,
        free: FreeField,
        tiers: Sequence[Tier],
        widths: Sequence[int],
        *,
        stack: StackSpec,
        symmetric: bool,
        zero_mode: str | None,
        rng: np.random.Generator,
    ) -> None:
        self.shape, self.symmetric = free.shape, symmetric
        check_partition(list(tiers), int(np.prod(free.shape)))
        sites = np.concatenate([tier.sites.ravel() for tier in tiers])
        row_of_site = FIRST_ROW + np.argsort(sites, kind="stable")[(sites == ABSENT).sum() :]
        starts = FIRST_ROW + np.cumsum([0, *(tier.sites.size for tier in tiers)])
        self.scale = fixed(free.rms)
        self.row_of_site = fixed(row_of_site)
        self.site_of_row = fixed(np.maximum(sites, 0))
        self.log_odds = fixed(np.zeros((1, 1))) if symmetric else parameter(np.full((1, 1), free.log_odds))
        self.zero_mode = ZeroMode(zero_mode, ("rational", "rational")) if zero_mode else None
        self.tiers = nnx.List(
            TierCoupling(
                tier,
                row_of_site,
                int(starts[k]),
                free=free,
                signed=k == 0,
                sizes=Sizes(width, _BOTTLENECK, _HEAD if width else _FINAL_HEAD),
                stack=stack,
                symmetric=symmetric,
                rng=rng,
            )
            for k, (tier, width) in enumerate(zip(tiers, widths, strict=True))
        )

    def path_sample(self, key: PRNGKeyArray, count: int) -> PathSample:
        """Sample for the path gradient in one sweep, with no second pass through the inverse."""
        x, log_q, sign = self._draw(key, count, path=True)
        return PathSample(*self._to_field(x, log_q), self._log_choice(sign))

    def _sample(self, key: PRNGKeyArray, count: int) -> tuple[Float[Array, "site batch"], Float[Array, " batch"]]:
        return self._draw(key, count, path=False)[:2]

    def _draw(self, key: PRNGKeyArray, count: int, *, path: bool) -> tuple[Array, Array, Array]:
        coarse, dtype = self.tiers[0], self.scale.dtype

        def white(rows: slice) -> Array:
            return noise.normal(key, (rows.stop - rows.start, count), dtype, skip=rows.start * count)

        z = white(slice(SIGN_ROW, coarse.span.stop))
        threshold = jax.scipy.special.ndtri(jax.nn.sigmoid(self.log_odds[0, 0])) if not self.symmetric else 0
        sign, z = jnp.where(z[0] < threshold, 1, -1).astype(dtype), z[1:]

        moved, log_det = self._move_zero_mode("latent", z)
        rows, log_q = coarse.draw(_with_sign(sign, jnp.zeros_like(z)), moved)
        sites, field_log_det = self._move_zero_mode("field", rows[FIRST_ROW:])
        if path:
            log_q = jax.lax.stop_gradient(self)._coarse_log_prob(sites)
        else:
            log_q += log_prior(z) - log_prior(moved) - log_det - field_log_det + self._log_choice(sign)
            log_q = jnp.logaddexp(log_q, self._component_log_prob(sites, -sign))

        x = jnp.zeros((self.tiers[-1].span.stop, count), dtype).at[coarse.span].set(sites)
        for tier in self.tiers[1:]:
            x, tier_log_q = tier.draw(x, white(tier.span), path=path)
            log_q += tier_log_q
        return read_rows(x, self.row_of_site[...]), log_q, sign

    def _log_prob(self, x: Float[Array, "site batch"]) -> Float[Array, " batch"]:
        rows = _with_sign(jnp.zeros_like(x[0]), read_rows(x, self.site_of_row[...]))
        return sum((tier.invert(rows)[1] for tier in self.tiers[1:]), self._coarse_log_prob(rows[self.tiers[0].span]))

    def _coarse_log_prob(self, sites: Array) -> Array:
        signs = jnp.repeat(jnp.array([1, -1], sites.dtype), sites.shape[1])
        return jnp.logaddexp(*jnp.split(self._component_log_prob(jnp.tile(sites, 2), signs), 2))

    def _component_log_prob(self, sites: Array, sign: Array) -> Array:
        """Return the joint log-density of a sign and the coarse sites."""
        sites, field_log_det = self._move_zero_mode("field", sites, inverse=True)
        moved, log_q = self.tiers[0].invert(_with_sign(sign, sites), together=True)
        if self.zero_mode is not None and self.zero_mode.position == "latent":
            z, log_det = self.zero_mode.inverse(moved)
            log_q += log_prior(z) - log_prior(moved) + log_det
        return log_q + field_log_det + self._log_choice(sign)

    def _log_choice(self, sign: Array) -> Array:
        return jax.nn.log_sigmoid(sign * self.log_odds[0, 0].astype(float))


def _with_sign(sign: Array, sites: Array) -> Array:
    return jnp.concatenate([jnp.zeros_like(sign)[None], sign[None], sites])


def plan_tiers(
    shape: Shape, *, neighbours: Sequence[int], separation: Sequence[int], width: Sequence[int]
) -> tuple[list[Tier], list[int]]:
    """Return the tiers of a lattice in the order of drawing, and the width of each.

    The settings are listed by level, finest first, and the last entry serves all coarser levels.
    """

    def at(values: Sequence[int], level: int) -> int:
        return values[min(level, len(values) - 1)]

    counts = {
        level: sum(len(step.sites) for step in steps) for level, steps in level_steps(shape, lambda _: (1, 1)).items()
    }
    drawn = dict(zip(counts, itertools.accumulate(counts.values()), strict=True))
    first = min(level for level, total in drawn.items() if total <= _COARSE_SITES)
    depth = max(map(len, (neighbours, separation, width))) - 1

    def tier_of(level: int) -> int | None:
        return None if level >= first else min(level, depth)

    def settings(level: int) -> tuple[int, int]:
        if level >= first:
            return max(drawn[first] - 1, 1), _COARSE_SITES**2
        most = drawn[min(level, depth)] - 1
        return min(at(neighbours, level), most), at(separation, level)

    tiers, widths = [], []
    for kind, levels in itertools.groupby(level_steps(shape, settings).items(), lambda item: tier_of(item[0])):
        steps: list[Step] = [step for _, steps in levels for step in steps]
        if steps:
            tiers.append(pack(steps))
            widths.append(width[-1] if kind is None else at(width, kind))
    final = final_step(shape)
    return ([*tiers, pack([final])], [*widths, 0]) if len(final.sites) else (tiers, widths)
