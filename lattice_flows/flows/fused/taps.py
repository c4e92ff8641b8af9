"""The products with a stencil network's matrix T: forwards, backwards, and for its own gradient.

Kernels read T as `taps[network, neighbour, feature]`, and a site's stencil as rows of x from `stencils[site]`.
The far neighbours and F are one more such pair, with a single feature.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from lattice_flows.device.arrays import read_rows
from lattice_flows.kernels.backend import Backend
from lattice_flows.kernels.numbers import Number, constants, each, over_lanes
from lattice_flows.kernels.program import Kernel, Memory, Numbers

_PRODUCTS_IN_A_TURN = 48  # of the loop over a stencil; so many hide the cost of the loop itself
_SHARE_FOR_SUMS = 5 / 8  # of the registers; with more, the compiler keeps some sums in memory
_SUMS_AT_ONCE = 4  # an addition takes so long that fewer sums would wait for each other
_TILE = 6  # the longest side of a part of T's gradient that is summed in the registers


class Pieces(NamedTuple):
    """Runs of sites that share a network. Inputs and outputs have a row for each site of each piece, with padding."""

    stencil: Int[Array, "piece site neighbour"]  # rows of x
    network: Int[Array, " piece"]
    filled: Int[Array, " piece"]  # the number of its sites that are no padding


class Stencil(NamedTuple):
    """One site's stencil and its T, inside a kernel."""

    kernel: Kernel
    stencils: Memory
    site: Number
    taps: Memory
    network: Number

    def product(self, x: Memory, features: int) -> np.ndarray:
        """Return T x, a block of features at a time. It ends in the axis of the components, if x has one."""
        components = math.prod(x.entry_shape)
        blocks = min(math.ceil(features * components / (_SHARE_FOR_SUMS * self.kernel.registers)), features)
        ends = np.linspace(0, features, blocks + 1).round().astype(int).tolist()

        def add_neighbour(block: slice, neighbour: Any, sums: Any) -> Numbers:
            """If there are several sums of each feature, they take turns."""
            terms: Any = np.outer(
                self.taps[self.network, neighbour, block], x[self.stencils[self.site, neighbour]]
            ).ravel()
            return [*sums[len(terms) :], *map(self.kernel.place, np.add(sums[: len(terms)], terms))]

        product: list[Number] = []
        for low, high in itertools.pairwise(ends):
            size = (high - low) * components
            zeros = list(constants([0] * size * (math.ceil(_SUMS_AT_ONCE / size) if features == 1 else 1), np.float32))
            sums = self._loop(partial(add_neighbour, slice(low, high)), size, zeros)
            product += list(np.reshape(sums, (-1, size)).sum(0))
        return np.array(product, object).reshape(features, *x.entry_shape)

    def pass_back(self, d_product: np.ndarray, d_x: Memory) -> None:
        """Add Tᵀ d_product to the neighbours' derivatives."""
        slopes = each(self.kernel.place, d_product)

        def to_neighbour(neighbour: Any, _: Numbers) -> None:
            taps = self.taps[self.network, neighbour, : len(slopes)]
            d_x.add(self.stencils[self.site, neighbour], (slopes.T * taps).sum(-1))

        self._loop(to_neighbour, slopes.size, [])

    def _loop(self, body: Callable[[Any, Numbers], Any], products: int, carried: Numbers) -> Any:
        """Loop over the neighbours, each of which needs so many products, with several in each turn."""
        (neighbours,), together = self.stencils.entry_shape, min(math.ceil(_PRODUCTS_IN_A_TURN / products), 16)
        turns = neighbours // together if neighbours >= 2 * together else 0

        def turn(n: Number, carried: Numbers) -> Numbers:
            for k in range(together):
                carried = body(n * together + k, carried)
            return carried

        carried = self.kernel.loop(turns, turn, carried) if turns else carried
        for neighbour in range(turns * together, neighbours):
            carried = body(neighbour, carried)
        return carried


def gradient_of_taps(
    backend: Backend, pieces: Pieces, x: Array, d_product: Float[Array, "row feature batch"], networks: int
) -> Float[Array, "network neighbour feature"]:
    """Return, for each network, the sum of stencil ⊗ d_product over its sites, any components and the batch."""
    (count, length, neighbours), features = pieces.stencil.shape, d_product.shape[1]
    if backend.trusts_xla:  # such a back end leaves zeros in the padding's d_product
        x = x.reshape(len(x), -1)
        by_piece = d_product.reshape(count, length, features, -1)
        sums = jnp.einsum("psnb,psfb->pnf", read_rows(x, pieces.stencil), by_piece, precision="highest")
        return jax.ops.segment_sum(sums, pieces.network, networks)
    parts = jnp.stack([pieces.network, np.arange(count, dtype=np.int32) * length, pieces.filled], 1)
    (d_taps,) = backend.launch(
        _add_products,
        [count],
        shared={"parts": parts, "stencils": pieces.stencil.reshape(-1, neighbours)},
        read={"x": x, "d_product": d_product},
        summed={"d_taps": jnp.zeros((networks, neighbours + _TILE, features + _TILE), x.dtype)},
    )
    return d_taps[:, :neighbours, :features]


def gradient_of_bias(pieces: Pieces, d_product: Float[Array, "row feature batch"], networks: int) -> Array:
    """Return, for each network, the sum of d_product. No kernel has written that of the padding."""
    count, length, _ = pieces.stencil.shape
    is_site = np.arange(length)[:, None] < pieces.filled[:, None, None]
    of_pieces = jnp.where(is_site, d_product.sum(-1).reshape(count, length, -1), 0).sum(1)
    return jax.ops.segment_sum(of_pieces, pieces.network, networks)


def _add_products(
    kernel: Kernel, *, parts: Memory, stencils: Memory, x: Memory, d_product: Memory, d_taps: Memory
) -> None:
    """Work on one tile of T at a time. One that juts out repeats the edge, and that part is cut off later."""
    network, first, count = parts[kernel.part]
    (neighbours,), (features, *components) = stencils.entry_shape, d_product.entry_shape
    # The registers must hold the tile, one of its sides and two more numbers.
    rows = min(4 if kernel.registers > 16 or features == 1 else 3, neighbours)
    tiles_across = math.ceil(features / np.clip((kernel.registers - 2) // rows - 1, 1, _TILE))
    columns = math.ceil(features / tiles_across)

    def one_tile(row: Number, column: Number) -> None:
        def one_site(n: Number, sums: Any) -> Any:
            for component in np.ndindex(*components):
                seen = [x[stencils[first + n, (row + k).at_most(neighbours - 1)], *component] for k in range(rows)]
                slopes = [d_product[first + n, (column + k).at_most(features - 1), *component] for k in range(columns)]
                sums = list(map(kernel.place, np.add(sums, np.outer(slopes, seen).ravel())))
            return sums

        sums = kernel.loop(count, one_site, list(constants([0] * (rows * columns), np.float32)))
        for (k, j), total in zip(np.ndindex(columns, rows), sums, strict=True):
            d_taps.add((network, row + j, column + k), over_lanes(total))

    def one_row_of_tiles(n: Number, _: Numbers) -> None:
        kernel.loop(tiles_across, lambda k, _: one_tile(n * rows, k * columns))

    kernel.loop(math.ceil(neighbours / rows), one_row_of_tiles)
