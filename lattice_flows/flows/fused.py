"""A site function applied to many sites by a fused kernel, and the kernel of its gradient.

For each site, the kernel gathers the stencil and multiplies it with T in a loop. It then runs the very site function
that plain JAX runs, on that product and with the unit matrix in the place of T. Written out, T would make the code
several times as long.

The gradient's kernel goes through the sites backwards, and computes each again. It leaves the gradient of T to one
matrix product over all sites, and adds up those of the other weights itself.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from lattice_flows.bijections import StackSpec
from lattice_flows.device.arrays import read_rows, site_sum
from lattice_flows.flows.site import SiteWeights
from lattice_flows.kernels.backend import Backend
from lattice_flows.kernels.numbers import Number, constant, constants, over_lanes
from lattice_flows.kernels.program import Kernel, Memory, Numbers
from lattice_flows.kernels.unrolling import apply

Rows = Float[Array, "row batch"]
SiteFunction = Callable[[StackSpec, SiteWeights, Array, Array], tuple[Array, Array]]
_TILE = 6
_ALIGNMENT = 4  # a GPU loads so many weights at once
_PRODUCTS_IN_A_TURN = 48  # of the loop over a stencil; so many hide the cost of the loop itself


class Pieces(NamedTuple):
    """Runs of sites that share a network. Inputs and outputs have a row for each site of each piece, with padding."""

    stencil: Int[Array, "piece site neighbour"]  # rows of x
    network: Int[Array, " piece"]
    count: Int[Array, " piece"]  # of its sites that are no padding


class Sweep(NamedTuple):
    """How a site function is to be applied."""

    backend: Backend
    stack: StackSpec
    function: SiteFunction
    for_gradient: SiteFunction  # it has the same values
    steps: tuple[int, ...]  # the number of pieces in each
    into_row: int | None = None  # if given, the outputs fill x from this row on, and later steps see them

    def __call__(self, weights: SiteWeights, pieces: Pieces, x: Rows, inputs: Rows) -> tuple[Rows, Array]:
        """Return the outputs, or x with them in it, and the sum of the function's second result.

        The stencil's weights begin with the network, and the head's with one head or with the network.
        """
        taps, neighbours = weights.stencil.taps, pieces.stencil.shape[2]
        has_bias = taps.shape[2] > neighbours
        bias = taps[..., neighbours:] if has_bias else jnp.zeros_like(taps[..., :1])
        leaves, tree = jax.tree.flatten(weights._replace(stencil=weights.stencil._replace(taps=bias)))
        others = [jnp.broadcast_to(leaf.reshape(len(leaf), -1), (len(taps), leaf[0].size)) for leaf in leaves]
        layout = _Layout(tree, tuple(leaf.shape[1:] for leaf in leaves), has_bias)
        return _sweep(self, layout, taps[..., :neighbours].mT, jnp.concatenate(others, 1), pieces, x, inputs)


class _Layout(NamedTuple):
    """How a network's weights but T lie in one row. T's bias comes first, in the place of T."""

    tree: Any
    shapes: tuple[tuple[int, ...], ...]
    has_bias: bool

    @property
    def features(self) -> int:
        """The rows of T."""
        return self.shapes[0][0]

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    def unpacked(self, row: Array) -> SiteWeights:
        weights = self.tree.unflatten(map(jnp.reshape, jnp.split(row, np.cumsum(self.sizes)[:-1]), self.shapes))
        bias = weights.stencil.taps
        taps = jnp.concatenate([np.eye(len(bias), dtype=bias.dtype), bias], 1)
        return weights._replace(stencil=weights.stencil._replace(taps=taps))


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _sweep(
    sweep: Sweep, layout: _Layout, taps: Array, others: Array, pieces: Pieces, x: Rows, inputs: Rows
) -> tuple[Rows, Array]:
    steps, shared = _tables(sweep, taps, others, pieces, x.shape[1])
    in_place, totals = sweep.into_row is not None, jnp.zeros((sum(steps), x.shape[1]), x.dtype)
    read, changed = ({}, {"x": x}) if in_place else ({"x": x}, {"outputs": jnp.zeros_like(inputs)})
    body = _Forward(sweep.function, sweep.stack, layout, sum(steps) == len(inputs))
    outputs, totals = sweep.backend.launch(
        body, steps, shared=shared, read=read | {"inputs": inputs}, changed=changed | {"totals": totals}
    )
    return outputs, site_sum(totals)


def _remembering(sweep: Sweep, layout: _Layout, *arrays: Any) -> tuple[tuple[Rows, Array], tuple]:
    taps, others, pieces, x, inputs = arrays
    outputs, total = _sweep(sweep, layout, *arrays)
    return (outputs, total), (taps, others, pieces, x if sweep.into_row is None else outputs, inputs)


def _gradients(sweep: Sweep, layout: _Layout, remembered: tuple, given: tuple[Rows, Array]) -> tuple:
    """A name that begins with d is the derivative of the loss with respect to what follows."""
    (taps, others, pieces, x, inputs), (d_outputs, d_total) = remembered, given
    batch, features = x.shape[1], taps.shape[2]
    steps, shared = _tables(sweep, taps, others, pieces, batch, backwards=True)
    in_place = sweep.into_row is not None
    read = {"x": x, "inputs": inputs, "d_total": d_total[None].astype(x.dtype)}
    d_x, d_inputs, d_product, d_others = sweep.backend.launch(
        _Backward(sweep.for_gradient, sweep.stack, layout, sum(steps) == len(inputs)),
        steps,
        shared=shared,
        read=read if in_place else read | {"d_outputs": d_outputs},
        changed={
            "d_x": d_outputs if in_place else jnp.zeros_like(x),
            "d_inputs": jnp.zeros_like(inputs),
            "d_product": jnp.zeros((len(inputs), features, batch), x.dtype),
            "d_others": jnp.zeros((len(others), others.shape[1] - features, batch), x.dtype),
        },
    )
    d_taps, d_bias = _outer_products(sweep.backend, pieces, x, d_product, len(taps))
    d_others = jnp.concatenate([d_bias, d_others.sum(2)], 1)
    return d_taps, d_others, None, d_x, d_inputs


_sweep.defvjp(_remembering, _gradients)


def _outer_products(backend: Backend, pieces: Pieces, x: Rows, d_product: Array, networks: int) -> tuple[Array, Array]:
    """Return the gradients of T and of its bias: the sums of d_product ⊗ stencil and of d_product for each network."""
    (count, length, neighbours), features = pieces.stencil.shape, d_product.shape[1]
    by_piece = d_product.reshape(count, length, features, -1)
    of_networks = partial(jax.ops.segment_sum, segment_ids=pieces.network, num_segments=networks)
    d_bias = of_networks(by_piece.sum((1, 3)))
    if backend.trusts_xla:
        seen = read_rows(x, pieces.stencil)
        return of_networks(jnp.einsum("psnb,psfb->pnf", seen, by_piece, precision="highest")), d_bias
    first = np.arange(count, dtype=np.int32) * length
    shared = {
        "parts": jnp.stack([pieces.network, first, pieces.count], 1),
        "stencils": pieces.stencil.reshape(-1, neighbours),
    }
    room = jnp.zeros((networks, neighbours + _TILE, features + _TILE), x.dtype)
    (d_taps,) = backend.launch(
        _add_products, [count], shared=shared, read={"x": x, "d_product": d_product}, summed={"d_taps": room}
    )
    return d_taps[:, :neighbours, :features], d_bias


def _add_products(
    kernel: Kernel, *, parts: Memory, stencils: Memory, x: Memory, d_product: Memory, d_taps: Memory
) -> None:
    """Work on one tile of T at a time, whose sums stay in the registers. A tile that juts out repeats the edge."""
    (network, first, count), (neighbours,), (features,) = (
        parts[kernel.part],
        stencils.entry_shape,
        d_product.entry_shape,
    )
    rows = min(4 if kernel.registers > 16 else 3, neighbours)
    columns = math.ceil(features / math.ceil(features / min((kernel.registers - 2) // rows - 1, _TILE)))

    def one_tile(row: Number, column: Number) -> None:
        def one_site(n: Number, sums: Numbers) -> Numbers:
            seen = [x[stencils[first + n, (row + k).at_most(neighbours - 1)]] for k in range(rows)]
            slopes = [d_product[first + n, (column + k).at_most(features - 1)] for k in range(columns)]
            return np.add(sums, np.outer(slopes, seen).ravel())

        sums = kernel.loop(count, one_site, constants([0] * (rows * columns), np.float32))
        for (k, j), total in zip(np.ndindex(columns, rows), sums, strict=True):
            d_taps.add((network, row + j, column + k), over_lanes(total))

    def one_row(n: Number, _: Numbers) -> None:
        kernel.loop(math.ceil(features / columns), lambda k, _: one_tile(n * rows, k * columns))

    kernel.loop(math.ceil(neighbours / rows), one_row)


def _tables(
    sweep: Sweep, taps: Array, others: Array, pieces: Pieces, batch: int, *, backwards: bool = False
) -> tuple[list[int], dict[str, Array]]:
    """Cut the pieces into parts. Return the number of parts in each step, and the arrays that all fields share."""
    length = pieces.stencil.shape[1]
    size = sweep.backend.sites_in_a_part(max(sweep.steps) * length, batch)
    skipped = np.arange(0, length, size, dtype=np.int32)
    first = np.arange(len(pieces.count), dtype=np.int32)[:, None] * length + skipped
    count = jnp.clip(pieces.count[:, None] - skipped, 0, size)
    columns = jnp.broadcast_arrays(pieces.network[:, None], first, count, first + (sweep.into_row or 0))
    parts, steps = jnp.stack(columns, -1).reshape(-1, 4), [step * len(skipped) for step in sweep.steps]
    order = slice(None, None, -1 if backwards else 1)
    stencils = pieces.stencil.reshape(-1, pieces.stencil.shape[2])
    taps, others = (jnp.pad(w, [(0, 0)] * (w.ndim - 1) + [(0, -w.shape[-1] % _ALIGNMENT)]) for w in (taps, others))
    return steps[order], {"parts": parts[order], "stencils": stencils, "taps": taps, "others": others}


@dataclass(frozen=True)
class _Body:
    function: SiteFunction
    stack: StackSpec
    layout: _Layout
    is_single: bool  # whether a part has at most one site; a compiler that knows it makes no loop

    def at_one_site(self, others: Array, product: Array, given: Array) -> tuple[Array, Array]:
        output, term = self.function(self.stack, self.layout.unpacked(others), product[:, None], given[None])
        return output[0], term[0]

    def weights(self, others: Memory, network: Number) -> np.ndarray:
        row = others[network, : sum(self.layout.sizes)]
        if not self.layout.has_bias:
            row[: self.layout.features] = constant(0, row[0].dtype)
        return row


class _Forward(_Body):
    def __call__(
        self, kernel: Kernel, *, parts: Memory, stencils: Memory, taps: Memory, others: Memory, x: Memory,
        inputs: Memory, totals: Memory, outputs: Memory | None = None,
    ) -> None:  # fmt: skip
        network, first, count, first_output = parts[kernel.part]

        def one_site(n: Number, total: Numbers) -> Numbers:
            product = _convolved(kernel, taps, network, self.layout.features, lambda k: x[stencils[first + n, k]])
            output, term = apply(kernel, self.at_one_site, self.weights(others, network), product, inputs[first + n])
            (outputs or x)[first_output + n] = output
            return [total[0] + term[()]]

        (totals[kernel.part],) = kernel.loop(
            count.at_most(1) if self.is_single else count, one_site, [constant(0, np.float32)]
        )


class _Backward(_Body):
    def __call__(
        self, kernel: Kernel, *, parts: Memory, stencils: Memory, taps: Memory, others: Memory, x: Memory,
        inputs: Memory, d_total: Memory, d_x: Memory, d_inputs: Memory, d_product: Memory, d_others: Memory,
        d_outputs: Memory | None = None,
    ) -> None:  # fmt: skip
        network, first, count, first_output = parts[kernel.part]

        def pulled_back(point: tuple[Array, ...], d_results: tuple[Array, Array]) -> tuple[Array, ...]:
            return jax.vjp(self.at_one_site, *point)[1](d_results)

        def one_site(n: Number, _: Numbers) -> None:
            site, d_output = first + n, (d_outputs or d_x)[first_output + n]
            product = _convolved(kernel, taps, network, self.layout.features, lambda k: x[stencils[site, k]])
            point = self.weights(others, network), product, inputs[site]
            d_weights, d_seen, d_inputs[site] = apply(kernel, pulled_back, point, (d_output, d_total[0]))
            # The bias enters as the product does, but only as a weight: a path gradient tells the two apart.
            d_product[site] = d_weights[: len(product)]
            d_others.add(network, d_weights[len(product) :])
            if d_outputs is None:  # what stood in this row before was overwritten
                d_x[first_output + n] = constant(0, np.float32)
            d_seen = list(map(kernel.place, d_seen))

            def pass_back(neighbour: Number | int, _: Numbers) -> None:
                d_x.add(stencils[site, neighbour], sum(taps[network, neighbour, : len(d_seen)] * d_seen))

            _over_stencil(kernel, taps.entry_shape[0], len(d_seen), pass_back, [])

        kernel.loop(count.at_most(1) if self.is_single else count, one_site)


def _convolved(
    kernel: Kernel, taps: Memory, network: Number, features: int, seen: Callable[[Any], Number]
) -> np.ndarray:
    """Return T x, a block of rows at a time, so that the sums stay in the registers."""
    neighbours = taps.entry_shape[0]
    blocks = -(-features // (kernel.registers - 3))  # three hold the neighbour and its weights
    product: list[Number] = []
    for low, high in itertools.pairwise(np.linspace(0, features, blocks + 1).round().astype(int).tolist()):

        def add_neighbour(neighbour: Any, sums: Numbers, rows: slice = slice(low, high)) -> Numbers:
            value = seen(neighbour)
            return [
                kernel.place(old + tap * value) for old, tap in zip(sums, taps[network, neighbour, rows], strict=True)
            ]

        product += _over_stencil(
            kernel, neighbours, high - low, add_neighbour, list(constants([0] * (high - low), "f4"))
        )
    return np.array(product, object)


def _over_stencil(kernel: Kernel, neighbours: int, products: int, body: Callable[..., Any], carried: Numbers) -> Any:
    """Loop over the neighbours, each of which needs so many products, with several in each turn."""
    together = -(-_PRODUCTS_IN_A_TURN // products)
    turns = neighbours // together if neighbours >= 2 * together else 0

    def turn(n: Number, carried: Numbers) -> Numbers:
        for k in range(together):
            carried = body(n * together + k, carried)
        return carried

    carried = kernel.loop(turns, turn, carried) if turns else carried
    for neighbour in range(turns * together, neighbours):
        carried = body(neighbour, carried)
    return carried
