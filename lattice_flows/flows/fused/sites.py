"""The kernels that apply a site function, and that pull a derivative back through it.

A part is a row of the table `parts`: a network, the first of some consecutive sites, their number, and the row of the
first one's output. Without `outputs`, those rows lie in x itself.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lattice_flows.bijections import StackSpec
from lattice_flows.flows.fused.taps import Stencil
from lattice_flows.flows.site import SiteWeights
from lattice_flows.kernels.numbers import Number, constant
from lattice_flows.kernels.program import Kernel, Memory, Numbers
from lattice_flows.kernels.unrolling import apply

SiteFunction = Callable[[StackSpec, SiteWeights, Array, Array], tuple[Array, Array]]
_ZERO = constant(0, np.float32)


class Layout(NamedTuple):
    """How all of a network's weights but T and F lie in one row of `others`. Their biases come first, in their place.

    The *product* is T x, followed by F x′ if there are far neighbours.
    """

    tree: Any
    shapes: tuple[tuple[int, ...], ...]
    has_bias: bool
    has_far: bool

    @property
    def features(self) -> int:
        """The rows of T."""
        return self.shapes[0][0]

    @property
    def biases(self) -> int:
        """The entries of T's bias, which has a column for each component."""
        return math.prod(self.shapes[0])

    @property
    def products(self) -> int:
        return self.biases + self.has_far * self.shapes[0][1]

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    def unpacked(self, row: Array) -> SiteWeights:
        """Return weights whose T and F pass the product on as it is, and add their biases."""

        def passing(bias: Array | None) -> Any:
            return None if bias is None else jnp.concatenate([np.eye(len(bias), dtype=row.dtype), bias], 1)

        leaves = jnp.split(row, np.cumsum(self.sizes)[:-1])
        stencil, head = self.tree.unflatten(map(jnp.reshape, leaves, self.shapes, strict=True))
        return SiteWeights(stencil._replace(taps=passing(stencil.taps), far=passing(stencil.far)), head)


@dataclass(frozen=True)
class _SiteKernel:
    function: SiteFunction
    stack: StackSpec
    layout: Layout
    is_single: bool  # whether a part has at most one site; a compiler that knows it makes no loop

    def _at_one_site(self, others: Array, product: Array, given: Array) -> tuple[Array, Array]:
        output, term = self.function(self.stack, self.layout.unpacked(others), product[..., None], given[..., None])
        return output[..., 0], term[0]

    def _far(self, memory: Any, near: Stencil) -> Stencil:
        return near._replace(stencils=memory.far_stencils, taps=memory.far_taps)

    def _arguments(self, memory: Any, stencil: Stencil) -> tuple[Any, ...]:
        """Return those of `_at_one_site`."""
        layout = self.layout
        others = memory.others[stencil.network, : sum(layout.sizes)]
        others[layout.biases if layout.has_bias else 0 : layout.products] = _ZERO
        far = [self._far(memory, stencil).product(memory.x, 1)] if layout.has_far else []
        return others, np.concatenate([stencil.product(memory.x, layout.features), *far]), memory.inputs[stencil.site]

    def _loop(self, kernel: Kernel, memory: Any, body: Callable[..., Any], start: Numbers = ()) -> Any:
        """Call body(stencil, row of the output, carried) for each site of the part."""
        network, first, count, first_output = memory.parts[kernel.part]

        def one_site(n: Number, carried: Numbers) -> Any:
            return body(Stencil(kernel, memory.stencils, first + n, memory.taps, network), first_output + n, carried)

        return kernel.loop(count.at_most(1) if self.is_single else count, one_site, start)


class Forward(_SiteKernel):
    def __call__(self, kernel: Kernel, **memories: Memory) -> None:
        memory, outputs = SimpleNamespace(**memories), memories.get("outputs", memories["x"])

        def one_site(stencil: Stencil, row: Number, total: Numbers) -> Numbers:
            outputs[row], term = apply(kernel, self._at_one_site, *self._arguments(memory, stencil))
            return [total[0] + term[()]]

        (memory.totals[kernel.part],) = self._loop(kernel, memory, one_site, [_ZERO])


class Backward(_SiteKernel):
    """It computes each site again, which is quicker than to store its features."""

    def __call__(self, kernel: Kernel, **memories: Memory) -> None:
        memory, d_outputs = SimpleNamespace(**memories), memories.get("d_outputs", memories["d_x"])

        def pulled_back(arguments: tuple[Array, ...], d_results: tuple[Array, Array]) -> tuple[Array, ...]:
            return jax.vjp(self._at_one_site, *arguments)[1](d_results)

        def one_site(stencil: Stencil, row: Number, _: Numbers) -> None:
            d_results, features = (d_outputs[row], memory.d_total[0]), self.layout.features
            d_others, d_product, d_input = apply(kernel, pulled_back, self._arguments(memory, stencil), d_results)
            memory.d_inputs[stencil.site] = d_input
            # A path gradient holds some uses of the weights fixed. So T's gradient follows its bias, not the product.
            d_biases = d_others[: self.layout.products].reshape(d_product.shape)
            memory.d_product[stencil.site] = d_biases[:features]
            memory.d_others.add(stencil.network, d_others[self.layout.products :])
            if d_outputs is memory.d_x:  # what stood in this row before was overwritten
                memory.d_x[row] = _ZERO
            stencil.pass_back(d_product[:features], memory.d_x)
            if self.layout.has_far:
                memory.d_far_product[stencil.site] = d_biases[features:]
                self._far(memory, stencil).pass_back(d_product[features:], memory.d_x)

        self._loop(kernel, memory, one_site)
