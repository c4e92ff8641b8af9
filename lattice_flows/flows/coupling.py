"""Coupling layers that draw each of their sites once, given sites drawn before."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Float

from lattice_flows.bijections import StackSpec
from lattice_flows.bijections.normal import LOG_SQRT_2PI
from lattice_flows.flows.base import log_normal, read_rows
from lattice_flows.flows.conditioner import Conditioner, Sizes, Weights
from lattice_flows.flows.masks import ABSENT
from lattice_flows.flows.tiers import Tier
from lattice_flows.flows.variables import fixed
from lattice_flows.theory.gaussian import FreeField
from lattice_flows.theory.lattice import site_index, site_sum

Rows = Float[Array, "row batch"]
ZERO_ROW, SIGN_ROW, FIRST_ROW = 0, 1, 2
"""A flow keeps its sites as rows in the order of drawing, after a row of zeros and a row for the peak's sign."""


class _Round(NamedTuple):
    weights: Weights
    rows: Array  # (piece, neighbour, site): where the stencils lie
    inputs: Array  # (piece, site, batch): what the bijections act on
    start: Array


class TierCoupling(nnx.Module):
    """The coupling layers of one tier, whose sites fill the rows from `start` on.

    With `signed`, the networks also see the sign row. With a width of 0, they see only the sum of the stencil.
    """

    def __init__(
        self,
        tier: Tier,
        row_of_site: np.ndarray,
        start: int,
        *,
        free: FreeField,
        signed: bool,
        sizes: Sizes,
        stack: StackSpec,
        symmetric: bool,
        rng: np.random.Generator,
    ) -> None:
        self.start, self.pooled = start, sizes.width == 0
        self.count = int((tier.sites != ABSENT).sum())
        self.tier = nnx.Dict({name: fixed(table) for name, table in tier._asdict().items()})
        rows = np.where(tier.stencil == ABSENT, ZERO_ROW, row_of_site[tier.stencil])
        linear, spread = _gaussian_conditionals(tier.offsets, free, signed)
        distance2 = (tier.offsets**2).sum(-1)
        reach = distance2[:, :1] / np.where(distance2 > 0, distance2, np.inf)
        reach = 0.6 * reach / np.maximum(np.linalg.norm(reach, axis=1, keepdims=True), 1)
        if signed:
            rows = np.pad(rows, ((0, 0), (0, 0), (1, 0), (0, 0)), constant_values=SIGN_ROW)
            reach = np.pad(reach, ((0, 0), (1, 0)), constant_values=0.3)
        if self.pooled:
            linear, reach = linear.sum(1, keepdims=True), reach[:, :1]
        self.rows = fixed(rows)
        self.conditioner = Conditioner(
            linear=linear, spread=spread, reach=reach, sizes=sizes, stack=stack, symmetric=symmetric, heads=1, rng=rng
        )

    @property
    def span(self) -> slice:
        """The rows that this tier fills, padding included."""
        return slice(self.start, self.start + self.tier["sites"].size)

    def draw(self, x: Rows, z: Rows, *, path: bool = False) -> tuple[Rows, Array]:
        """Fill this tier's rows of x with sites made from the noise z; return x and their log-density.

        With `path`, the log-density depends on the weights only through the sites.
        """

        def piece(weights: Weights, seen: Array, z: Array) -> tuple[Array, Array]:
            y, log_slope = self.conditioner.bijection(weights, seen).forward(z)
            if path:
                # One Newton step from z inverts the map at fixed weights, exactly to first order.
                frozen = self.conditioner.bijection(stop_gradient(weights), seen)
                z = z + (y - frozen.forward(z)[0]) * stop_gradient(jnp.exp(-log_slope))
                log_slope = frozen.forward(z)[1]
            return y, log_normal(z) - log_slope

        def step(x: Rows, table: _Round) -> tuple[Rows, Array]:
            y, log_q = self._round(jax.checkpoint(piece, prevent_cse=False) if path else piece, head, x, table)
            return jax.lax.dynamic_update_slice_in_dim(x, y, table.start, 0, allow_negative_indices=False), log_q

        head, tables = self._tables(z, together=False)
        x, log_q = jax.lax.scan(step, x, tables)
        return x, self._total(log_q)

    def invert(self, x: Rows, *, together: bool = False) -> tuple[Rows, Array]:
        """Return the noise behind this tier's sites, and their log-density given the earlier rows.

        `together` takes all rounds at once, which is faster for a small tier.
        """

        def piece(weights: Weights, seen: Array, y: Array) -> tuple[Array, Array]:
            z, log_slope = self.conditioner.bijection(weights, seen).inverse(y)
            return z, log_normal(z) + log_slope

        head, tables = self._tables(x[self.span], together=together)
        z, log_q = jax.lax.map(lambda table: self._round(piece, head, x, table), tables)
        return z.reshape(-1, x.shape[1]), self._total(log_q)

    def _tables(self, inputs: Rows, *, together: bool) -> tuple[Weights, _Round]:
        """Return the head's weights, and the tables of all rounds."""
        network, rows = self.tier["network"][...], self.rows[...]
        if together:
            network, rows = (table.reshape(1, -1, *table.shape[2:]) for table in (network, rows))
        weights = jax.tree.map(lambda w: w[network], self.conditioner.own_weights())
        starts = jnp.arange(self.start, self.span.stop, len(inputs) // len(rows), dtype=jnp.int32)
        return _first(self.conditioner.head_weights()), _Round(
            weights, rows, inputs.reshape(*network.shape, rows.shape[-1], -1), starts
        )

    def _round(self, piece: Callable, head: Weights, x: Rows, table: _Round) -> tuple[Rows, Rows]:
        """Apply `piece` to every piece of one round."""

        def apply(weights: Weights, rows: Array, inputs: Array) -> tuple[Array, Array]:
            seen = (
                reduce(jnp.add, map(partial(read_rows, x), rows))[None] / len(rows)
                if self.pooled
                else read_rows(x, rows)
            )
            return piece(weights | head, seen.reshape(len(seen), -1), inputs.ravel())

        arguments = table.weights, table.rows, table.inputs
        moved, log_q = jax.vmap(apply)(*arguments) if len(table.rows) > 1 else apply(*_first(arguments))
        return moved.reshape(-1, x.shape[1]), log_q.reshape(-1, x.shape[1])

    def _total(self, log_q: Array) -> Array:
        """Sum the log-densities of all sites but the padding."""
        sites = self.tier["sites"][...]
        if self.count < sites.size:
            log_q = jnp.where(sites.reshape(-1, 1) == ABSENT, 0, log_q.reshape(sites.size, -1))
        return site_sum(log_q) - self.count * LOG_SQRT_2PI


def _first(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[0], tree)


def _gaussian_conditionals(offsets: np.ndarray, free: FreeField, signed: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the free field's conditional mean, as weights on each stencil, and its conditional width."""
    covariance = free.covariance.ravel() / free.rms**2
    points = np.pad(offsets, ((0, 0), (0, 1), (0, 0)))  # the site itself comes last
    present = np.pad(offsets.any(-1), ((0, 0), (0, 1)), constant_values=True)
    joint = covariance[site_index(points[:, :, None] - points[:, None], free.shape)]
    if signed:
        joint = np.pad(joint, ((0, 0), (1, 0), (1, 0)), constant_values=free.mean / free.rms)
        joint[:, 0, 0] = 1
        present = np.pad(present, ((0, 0), (1, 0)), constant_values=True)
    joint = joint * (present[:, :, None] & present[:, None])
    seen, cross = joint[:, :-1, :-1], joint[:, :-1, -1]
    linear = np.linalg.solve(seen + 1e-12 * np.eye(seen.shape[1]), cross[..., None])[..., 0]
    return linear, np.sqrt(1 - (linear * cross).sum(1))
