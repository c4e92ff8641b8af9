"""Layers in sequence, and the flow that they make of white noise."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from lattice_flows.flows.base import log_prior
from lattice_flows.flows.vector.base import Layer, Vectors


class Chain(Layer):
    """Applies layers in order. Consecutive ones of one kind and size are stacked, and compile as one loop.

    The log-determinant is a compensated sum, so it does not drift with depth even where JAX has no float64.
    """

    def __init__(self, layers: Sequence[Layer]) -> None:
        if len({layer.dim for layer in layers}) != 1:
            raise ValueError("a chain takes at least one layer, and all must have one dim")
        flat = map(jax.tree.flatten, layers)
        runs = itertools.groupby(flat, lambda pair: (pair[1], [np.shape(leaf) for leaf in pair[0]]))
        self.dim, self.runs = layers[0].dim, nnx.List[Any]()
        self.lengths: tuple[int, ...] = ()
        for (tree, _), run in runs:
            members = [leaves for leaves, _ in run]
            self.runs.append(jax.tree.unflatten(tree, [jnp.asarray(np.stack(a)) for a in zip(*members, strict=True)]))
            self.lengths += (len(members),)

    @property
    def layers(self) -> Iterator[Layer]:
        """A copy of each layer."""
        for run, length in zip(self.runs, self.lengths, strict=True):
            yield from (jax.tree.map(lambda leaf, k=k: leaf[k], run) for k in range(length))

    def transform(self, x: Vectors, *, inverse: bool) -> tuple[Vectors, Array]:
        def step(carry: tuple[Array, Array, Array], layer: Layer) -> tuple[tuple[Array, Array, Array], None]:
            x, total, lost = carry
            x, log_det = layer.transform(x, inverse=inverse)
            term = log_det + lost
            new = total + term
            return (x, new, jax.lax.stop_gradient(term - (new - total))), None

        carry = x, jnp.zeros_like(x[0], float), jnp.zeros_like(x[0], float)
        for run, length in list(zip(self.runs, self.lengths, strict=True))[:: -1 if inverse else 1]:
            carry = jax.lax.scan(step, carry, run, length, reverse=inverse)[0]
        return carry[:2]


class VectorFlow(Chain):
    """The distribution of standard normal noise after the layers."""

    def sample(self, key: PRNGKeyArray, count: int) -> tuple[Float[Array, "batch dim"], Float[Array, " batch"]]:
        """Draw `count` independent vectors, and return them with their log q."""
        z = jax.random.normal(key, (count, self.dim), jnp.result_type(jnp.float32, *jax.tree.leaves(self)))
        x, log_det = self.forward(z)
        return x, log_prior(z.T) - log_det

    def log_prob(self, x: Float[Array, "batch dim"]) -> Float[Array, " batch"]:
        """Return log q of any vectors."""
        z, log_det = self.inverse(x)
        return log_prior(z.T) + log_det
