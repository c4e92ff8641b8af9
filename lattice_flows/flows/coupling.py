"""The coupling layers of one tier: a loop that applies the site function to each of its sites once."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from lattice_flows.bijections.normal import LOG_SQRT_2PI
from lattice_flows.device.arrays import read_rows, site_sum
from lattice_flows.flows import radial_site, site, wells
from lattice_flows.flows.conditioner import Conditioner
from lattice_flows.flows.fused.sweep import SiteRows, Sweep
from lattice_flows.flows.fused.taps import Pieces
from lattice_flows.flows.packing import Rounds
from lattice_flows.flows.places import Places
from lattice_flows.flows.site import HeadWeights, SiteWeights, StencilWeights
from lattice_flows.flows.stencils import ABSENT
from lattice_flows.flows.variables import fixed
from lattice_flows.kernels.backend import Backend
from lattice_flows.theory.lattice import Shape

ZERO_ROW, SIGN_ROW, FIRST_ROW = 0, 1, 2
"""A flow keeps its sites as rows in the order of drawing, after a row of zeros and a row for the peak's sign."""


class _Round(NamedTuple):
    weights: StencilWeights  # of each piece's network
    rows: Array  # (piece, neighbour, site): where the stencils lie
    inputs: Array  # (piece, site, …, batch): the noise to draw from, or the values to invert
    start: Array  # the first row that it fills


class TierCoupling(nnx.Module):
    """A tier whose sites fill the rows from `start` on. With `signed`, every stencil begins with the sign's row.

    Networks of width 0 see only the mean of their stencil. With `places`, those stand for the networks in `rounds`.
    """

    def __init__(
        self,
        conditioner: Conditioner,
        places: Places | None,
        rounds: Rounds,
        row_of_site: np.ndarray,
        start: int,
        *,
        signed: bool,
        wells: bool,
        site_shape: Shape,
    ) -> None:
        self.conditioner, self.start, self.signed, self.steps = conditioner, start, signed, rounds.steps
        self.places, self.wells, self.site_shape = places, wells, site_shape
        rows = np.append(row_of_site, ZERO_ROW).astype(np.int32)[rounds.stencil]  # ABSENT is the last
        if signed:
            rows = np.pad(rows, ((0, 0), (0, 0), (0, 0), (1, 0)), constant_values=SIGN_ROW)
        near, far = np.split(rows, [rows.shape[-1] - conditioner.far_neighbours], axis=-1)
        self.rows, self.far_rows, self.network = fixed(near), fixed(far), fixed(rounds.network)
        self.is_padding = fixed(rounds.sites.reshape(-1, 1) == ABSENT)
        self.count = int((rounds.sites != ABSENT).sum())

    @property
    def span(self) -> slice:
        """The rows that this tier fills, padding included."""
        return slice(self.start, self.start + self.is_padding.size)

    @property
    def _site_function(self) -> Any:
        """The module that holds it."""
        return wells if self.wells else radial_site if self.site_shape else site

    def stored(self) -> dict[str, nnx.Variable]:
        return self.conditioner.stored() | (self.places.stored() if self.places else {})

    def draw(self, x: SiteRows, z: SiteRows, backend: Backend | None, *, path: bool = False) -> tuple[SiteRows, Array]:
        """Fill this tier's rows of x with sites made from the noise z; return x and their log-density.

        With `path`, the log-density depends on the weights only through the sites.
        """
        draw = self._site_function.draw
        differentiated = self._site_function.draw_for_path_gradient if path else draw
        if backend:
            sweep = Sweep(backend, self.conditioner.stack, draw, differentiated, self.steps, self.start)
            return self._fused(sweep, x, z)
        function: Callable = partial(differentiated, self.conditioner.stack)
        if path:  # computing a site's features again is quicker than storing them for the gradient
            function = jax.checkpoint(function, prevent_cse=False)
        head = _first(self.conditioner.head_weights())

        def fill(x: SiteRows, one: _Round) -> tuple[SiteRows, Array]:
            y, log_q = self._apply(function, head, x, one)
            return jax.lax.dynamic_update_slice_in_dim(x, y, one.start, 0, allow_negative_indices=False), log_q

        x, log_q = jax.lax.scan(fill, x, self._rounds(z, together=False))
        return x, self._total(log_q)

    def invert(self, x: SiteRows, backend: Backend | None, *, together: bool = False) -> tuple[SiteRows, Array]:
        """Return the noise behind this tier's sites, and their log-density given the earlier rows.

        `together` takes all rounds at once, which is faster for a small tier.
        """
        invert = self._site_function.invert
        if backend:
            sweep = Sweep(backend, self.conditioner.stack, invert, invert, (sum(self.steps),))
            return self._fused(sweep, x, x[self.span])
        function, head = partial(invert, self.conditioner.stack), _first(self.conditioner.head_weights())
        rounds = self._rounds(x[self.span], together=together)
        z, log_q = jax.lax.map(lambda one: self._apply(function, head, x, one), rounds)
        return z.reshape(-1, *x.shape[1:]), self._total(log_q)

    def _stencil_weights(self) -> StencilWeights:
        """With several components, each has a bias. Only the first is not zero, as an external field acts on that."""
        weights = self.places.stencil_weights(self.conditioner) if self.places else self.conditioner.stencil_weights()
        widened = partial(jnp.pad, pad_width=((0, 0), (0, 0), (0, math.prod(self.site_shape) - 1)))
        taps = weights.taps if self.conditioner.symmetric else widened(weights.taps)
        return weights._replace(taps=taps, far=None if weights.far is None else widened(weights.far))

    def _fused(self, sweep: Sweep, x: SiteRows, inputs: SiteRows) -> tuple[SiteRows, Array]:
        weights = SiteWeights(self._stencil_weights(), self.conditioner.head_weights())
        tables = [rows[...] for rows in (self.rows, self.far_rows) if rows.size]
        stencils = [rows.reshape(-1, *rows.shape[2:]) for rows in tables]
        if not self.conditioner.width:  # the tap on the neighbours' mean is shared among them
            taps, neighbours = weights.stencil.taps, self.rows.shape[3]
            taps = jnp.concatenate([jnp.repeat(taps[..., :1] / neighbours, neighbours, 2), taps[..., 1:]], 2)
            weights = weights._replace(stencil=weights.stencil._replace(taps=taps))
        count = (~self.is_padding[...]).reshape(stencils[0].shape[:2]).sum(1, dtype=jnp.int32)
        pieces = [Pieces(stencil, self.network[...].ravel(), count) for stencil in stencils]
        outputs, log_q = sweep(weights, pieces, x, inputs)
        return outputs, log_q - self._log_norm

    def _rounds(self, inputs: SiteRows, *, together: bool) -> _Round:
        """Return all rounds, along a leading axis."""
        network, rows = self.network[...], jnp.concatenate([self.rows[...], self.far_rows[...]], 3).swapaxes(2, 3)
        if together:
            network, rows = (table.reshape(1, -1, *table.shape[2:]) for table in (network, rows))
        weights = jax.tree.map(lambda of_networks: of_networks[network], self._stencil_weights())
        starts = jnp.arange(self.start, self.span.stop, len(inputs) // len(rows), dtype=jnp.int32)
        return _Round(weights, rows, inputs.reshape(*network.shape, rows.shape[-1], *inputs.shape[1:]), starts)

    def _apply(self, function: Callable, head: HeadWeights, x: SiteRows, one: _Round) -> tuple[SiteRows, SiteRows]:
        """Apply a site function to every piece of one round."""

        def to_piece(weights: StencilWeights, rows: Array, inputs: Array) -> tuple[Array, Array]:
            if self.conditioner.width:
                seen = read_rows(x, rows)
            else:  # added one by one, the rows are never stored
                seen = reduce(jnp.add, (read_rows(x, row) for row in rows))[None] / len(rows)
            moved, log_q = function(SiteWeights(weights, head), _with_batch(seen, 1), _with_batch(inputs, 0))
            return jnp.moveaxis(moved.reshape(*self.site_shape, len(inputs), -1), -2, 0), log_q

        pieces = one.weights, one.rows, one.inputs
        moved, log_q = jax.vmap(to_piece)(*pieces) if len(one.rows) > 1 else to_piece(*_first(pieces))
        return moved.reshape(-1, *x.shape[1:]), log_q.reshape(-1, x.shape[-1])

    @property
    def _log_norm(self) -> float:
        return self.count * math.prod(self.site_shape) * LOG_SQRT_2PI

    def _total(self, log_q: Array) -> Array:
        """Sum the log-densities of all sites but the padding."""
        rows = self.is_padding.size
        if self.count < rows:
            log_q = jnp.where(self.is_padding[...], 0, log_q.reshape(rows, -1))
        return site_sum(log_q) - self._log_norm


def _with_batch(array: Array, site_axis: int) -> Array:
    """Join the sites' axis with the batch, which is the last."""
    array = jnp.moveaxis(array, site_axis, -2)
    return array.reshape(*array.shape[:-2], -1)


def _first(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[0], tree)
