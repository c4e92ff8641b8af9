"""Layers that move vectors component by component, and rotations."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lattice_flows.bijections import StackSpec
from lattice_flows.flows.variables import parameter
from lattice_flows.flows.vector.base import (
    Families,
    Layer,
    Network,
    Seed,
    Split,
    Vectors,
    apply,
    starting_raw,
    total,
)
from lattice_flows.flows.vector.chain import VectorFlow


class Elementwise(Layer):
    """A learnt stack of scalar bijections for each component."""

    def __init__(self, dim: int, stack: Families, *, seed: Seed = 0) -> None:
        self.dim, self.stack = dim, StackSpec(stack)
        self.raw = parameter(starting_raw(self.stack, dim, np.random.default_rng(seed)))

    def transform(self, x: Vectors, *, inverse: bool) -> tuple[Vectors, Array]:
        return apply(self.stack, self.raw[...][..., None], x, inverse=inverse)


class Coupling(Layer):
    """Moves the components where `mask` is True, by stacks that a network makes from the others."""

    def __init__(
        self, mask: Sequence[bool], stack: Families, *, hidden: Sequence[int] = (32, 32), seed: Seed = 0
    ) -> None:
        self.dim, self.stack, self.split, rng = len(mask), StackSpec(stack), Split(mask), np.random.default_rng(seed)
        self.network = Network(self.split.frozen, hidden, starting_raw(self.stack, self.split.active, rng), rng)

    def transform(self, x: Vectors, *, inverse: bool) -> tuple[Vectors, Array]:
        active, frozen = self.split.apart(x)
        moved, log_det = apply(self.stack, self.network(frozen), active, inverse=inverse)
        return self.split.together(moved, frozen), log_det


class Autoregressive(Layer):
    """Moves each component given the results for those before it in `order` (Papamakarios et al., arXiv:1705.07057).

    `inverse`, and so `log_prob`, takes one pass of a masked network; `forward` takes `dim` passes.
    """

    def __init__(
        self,
        dim: int,
        stack: Families,
        *,
        hidden: Sequence[int] = (32, 32),
        order: Sequence[int] | None = None,
        seed: Seed = 0,
    ) -> None:
        order = range(dim) if order is None else order
        if sorted(order) != list(range(dim)):
            raise ValueError(f"order must list each of the components 0 to {dim - 1} once")
        self.dim, self.stack, rng, rank = dim, StackSpec(stack), np.random.default_rng(seed), np.argsort(order)
        start = starting_raw(self.stack, dim, rng)
        self.network = Network(dim, hidden, start, rng, ranks=(rank, np.tile(rank, len(start))))

    def transform(self, x: Vectors, *, inverse: bool) -> tuple[Vectors, Array]:
        if inverse:
            return apply(self.stack, self.network(x), x, inverse=True)

        def settle_one_more(_: int, state: tuple[Vectors, Array]) -> tuple[Vectors, Array]:
            return apply(self.stack, self.network(state[0]), x, inverse=False)

        return jax.lax.fori_loop(0, self.dim, settle_one_more, (x, jnp.zeros_like(x[0])))


class Householder(Layer):
    """A learnt orthogonal map: reflections x → x − 2 v (v·x)/(v·v). An even number makes a rotation."""

    def __init__(self, dim: int, *, reflections: int | None = None, seed: Seed = 0) -> None:
        self.dim, count = dim, dim + dim % 2 if reflections is None else reflections
        self.vectors = parameter(np.random.default_rng(seed).normal(size=(count, dim)))

    def transform(self, x: Vectors, *, inverse: bool) -> tuple[Vectors, Array]:
        def reflect(x: Vectors, v: Array) -> tuple[Vectors, None]:
            v = v.astype(x.dtype)[:, None]
            return x - v * (2 * total(v * x) / (v * v).sum()), None

        return jax.lax.scan(reflect, x, self.vectors[...], reverse=inverse)[0], jnp.zeros_like(x[0])


def coupling_flow(
    dim: int, *, layers: int = 8, stack: Families = ("affine",), hidden: Sequence[int] = (32, 32), seed: Seed = 0
) -> VectorFlow:
    """Coupling layers that move the even and the odd components in turn. With the default stack, this is Real NVP."""
    rng = np.random.default_rng(seed)
    masks = ([(k + layer) % 2 == 0 for k in range(dim)] for layer in range(layers))
    return VectorFlow([Coupling(mask, stack, hidden=hidden, seed=rng) for mask in masks])
