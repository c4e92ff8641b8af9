"""A sweep of a site function over many sites, as one operation that JAX can differentiate in reverse."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from lattice_flows.bijections import StackSpec
from lattice_flows.device.arrays import site_sum
from lattice_flows.flows.fused.sites import Backward, Forward, Layout, SiteFunction
from lattice_flows.flows.fused.taps import Pieces, gradient_of_bias, gradient_of_taps
from lattice_flows.flows.site import SiteWeights
from lattice_flows.kernels.backend import Backend, Blank

SiteRows = Float[Array, "row *component batch"]
_ALIGNMENT = 4  # a GPU loads so many weights at once


class Sweep(NamedTuple):
    """How a site function is to be applied."""

    backend: Backend
    stack: StackSpec
    function: SiteFunction
    for_gradient: SiteFunction  # it has the same values
    steps: tuple[int, ...]  # the number of pieces in each
    into_row: int | None = None  # if given, the outputs fill x from this row on, and later steps see them

    def __call__(
        self, weights: SiteWeights, pieces: list[Pieces], x: SiteRows, inputs: SiteRows
    ) -> tuple[SiteRows, Array]:
        """Return the outputs, or x with them in it, and the sum of the function's second result.

        The stencil's weights begin with the network, and the head's with one head or with the network. The pieces
        are listed with their near neighbours, and again with any far ones.
        """
        taps, far, near = weights.stencil.taps, weights.stencil.far, pieces[0].stencil.shape[2]
        has_bias, components = taps.shape[2] > near, math.prod(x.shape[1:-1])
        bias = taps[..., near:] if has_bias else jnp.zeros((*taps.shape[:2], components), taps.dtype)
        biases = weights.stencil._replace(taps=bias, far=None if far is None else far[..., -components:])
        leaves, tree = jax.tree.flatten(weights._replace(stencil=biases))
        others = [jnp.broadcast_to(leaf.reshape(len(leaf), -1), (len(taps), leaf[0].size)) for leaf in leaves]
        layout = Layout(tree, tuple(leaf.shape[1:] for leaf in leaves), has_bias, has_far=far is not None)
        matrices = [taps[..., :near].mT] + ([] if far is None else [far[..., :-components].mT])
        return _sweep(self, layout, _Arrays(matrices, jnp.concatenate(others, 1), x, inputs), pieces)


class _Arrays(NamedTuple):
    """All that a sweep has a derivative for."""

    taps: list[Float[Array, "network neighbour feature"]]  # T, and F if there is one
    others: Float[Array, "network weight"]
    x: SiteRows
    inputs: SiteRows


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _sweep(sweep: Sweep, layout: Layout, arrays: _Arrays, pieces: list[Pieces]) -> tuple[SiteRows, Array]:
    steps, shared = _tables(sweep, arrays, pieces)
    x, inputs = arrays.x, arrays.inputs
    read, changed = ({"x": x}, {"outputs": jnp.zeros_like(inputs)}) if sweep.into_row is None else ({}, {"x": x})
    outputs, totals = sweep.backend.launch(
        Forward(sweep.function, sweep.stack, layout, is_single=sum(steps) == len(inputs)),
        steps,
        shared=shared,
        read=read | {"inputs": inputs},
        changed=changed | {"totals": jnp.zeros((sum(steps), x.shape[-1]), x.dtype)},
    )
    return outputs, site_sum(totals)


def _sweep_and_remember(sweep: Sweep, layout: Layout, arrays: _Arrays, pieces: list[Pieces]) -> tuple[Any, Any]:
    outputs, total = _sweep(sweep, layout, arrays, pieces)
    return (outputs, total), (arrays if sweep.into_row is None else arrays._replace(x=outputs), pieces)


def _sweep_back(
    sweep: Sweep, layout: Layout, remembered: Any, d_results: tuple[SiteRows, Array]
) -> tuple[_Arrays, None]:
    (arrays, pieces), (d_outputs, d_total) = remembered, d_results
    steps, shared = _tables(sweep, arrays, pieces)
    x, inputs, (networks, weights) = arrays.x, arrays.inputs, arrays.others.shape
    read = {"x": x, "inputs": inputs, "d_total": d_total[None].astype(x.dtype)}
    blanks = [Blank((len(inputs), taps.shape[2], *x.shape[1:]), x.dtype) for taps in arrays.taps]
    d_x, d_inputs, d_others, *d_products = sweep.backend.launch(
        Backward(sweep.for_gradient, sweep.stack, layout, is_single=sum(steps) == len(inputs)),
        steps[::-1],
        shared=shared | {"parts": shared["parts"][::-1]},
        read=read | ({"d_outputs": d_outputs} if sweep.into_row is None else {}),
        changed={
            "d_x": jnp.zeros_like(x) if sweep.into_row is None else d_outputs,
            "d_inputs": jnp.zeros_like(inputs),
            "d_others": jnp.zeros((networks, weights - layout.products, x.shape[-1]), x.dtype),
            **dict(zip(("d_product", "d_far_product"), blanks, strict=False)),
        },
    )
    pairs = zip(pieces, d_products, strict=True)
    d_taps = [gradient_of_taps(sweep.backend, table, x, d_product, networks) for table, d_product in pairs]
    d_bias = gradient_of_bias(pieces[0], d_products[0], networks) if layout.has_bias else jnp.zeros((networks, 0))
    d_biases = jnp.pad(d_bias.astype(x.dtype), ((0, 0), (0, layout.products - d_bias.shape[1])))
    return _Arrays(d_taps, jnp.concatenate([d_biases, d_others.sum(2)], 1), d_x, d_inputs), None


_sweep.defvjp(_sweep_and_remember, _sweep_back)


def _tables(sweep: Sweep, arrays: _Arrays, near_and_far: list[Pieces]) -> tuple[list[int], dict[str, Array]]:
    """Cut the pieces into parts. Return the number of parts in each step, and the arrays that all fields share."""
    pieces = near_and_far[0]
    count, length, _ = pieces.stencil.shape
    size = sweep.backend.sites_in_a_part(max(sweep.steps) * length, arrays.x.shape[-1])
    skipped = np.arange(0, length, size, dtype=np.int32)
    first = np.arange(count, dtype=np.int32)[:, None] * length + skipped
    sites = jnp.clip(pieces.filled[:, None] - skipped, 0, size)
    columns = jnp.broadcast_arrays(pieces.network[:, None], first, sites, first + (sweep.into_row or 0))
    shared = {"parts": jnp.stack(columns, -1).reshape(-1, len(columns)), "others": _aligned(arrays.others)}
    for prefix, table, taps in zip(("", "far_"), near_and_far, arrays.taps, strict=False):
        shared[prefix + "stencils"] = table.stencil.reshape(count * length, -1)
        shared[prefix + "taps"] = _aligned(taps) if taps.shape[2] > 1 else taps
    return [step * len(skipped) for step in sweep.steps], shared


def _aligned(weights: Array) -> Array:
    return jnp.pad(weights, [(0, 0)] * (weights.ndim - 1) + [(0, -weights.shape[-1] % _ALIGNMENT)])
