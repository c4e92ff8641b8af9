"""Composition of scalar bijections."""

from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lattice_flows.bijections.base import Bijection, pytree
from lattice_flows.bijections.families.affine import Affine

_PRODUCT_BITS = 126  # normal float32 numbers span 2^±126
_LARGE = 2**13  # entries of an array beside which a branch costs little


@pytree
@dataclass(frozen=True, eq=False)
class Stack(Bijection):
    """y = hₙ(… h₁(x)) for layers (h₁, …, hₙ); the identity if there are none.

    The slopes of algebraic layers are multiplied, and share one logarithm, for as long as the product cannot
    leave the range of float32.
    """

    layers: tuple[Bijection, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", tuple(self.layers))
        for layer in self.layers:
            if not isinstance(layer, Bijection):
                raise TypeError(f"a Stack holds Bijection instances, not {layer!r}; StackSpec builds one from names")

    def transform(self, x: Array, *, inverse: bool) -> tuple[Array, Array]:
        logs: list[Array] = []
        products: list[Array] = []
        free_bits = 0
        for layer in reversed(self.layers) if inverse else self.layers:
            x, slope = _apart(layer, x, inverse)
            if layer.slope_bits is None:
                logs.append(slope)
            elif layer.slope_bits <= free_bits:
                products[-1] *= slope
                free_bits -= layer.slope_bits
            else:
                products.append(slope)
                free_bits = _PRODUCT_BITS - layer.slope_bits
        logs.extend(jnp.log(product) for product in products)
        return x, reduce(jnp.add, logs) if logs else jnp.zeros_like(x)


def _apart(layer: Bijection, x: Array, inverse: bool) -> tuple[Array, Array]:
    """Keep a CPU's compiler from fusing layers: it would recompute the whole stack for each parameter's gradient."""
    if isinstance(layer, Affine) or jax.default_backend() != "cpu":
        return layer.transform(x, inverse=inverse)
    layer, x = jax.lax.optimization_barrier(_walled((layer, x)) if x.size >= _LARGE else (layer, x))
    return jax.lax.optimization_barrier(layer.transform(x, inverse=inverse))


@jax.custom_jvp
def _walled(tree: Any) -> Any:
    """The identity, with a branch in its derivative. Unlike a barrier, that outlasts a plain `jax.jit`."""
    return tree


@_walled.defjvp
def _walled_jvp(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    always = jax.lax.optimization_barrier(True)
    return primals[0], jax.lax.cond(always, lambda t: t, partial(jax.tree.map, jnp.zeros_like), tangents[0])
