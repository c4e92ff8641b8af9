"""What the layers on vectors share."""

import itertools
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from lattice_flows.bijections import Stack, StackSpec
from lattice_flows.device.arrays import site_sum
from lattice_flows.flows.site import dense
from lattice_flows.flows.variables import fixed, parameter

Vectors = Float[Array, "dim batch"]
Families = Sequence[str]
Seed = int | np.random.Generator


class Layer(nnx.Module):
    """A bijection of vectors of length `dim`. Subclasses write `transform`, on one vector in each column."""

    dim: int

    def forward(self, x: Float[ArrayLike, "batch dim"]) -> tuple[Float[Array, "batch dim"], Float[Array, " batch"]]:
        """Return y and log |det dy/dx|."""
        return self._evaluate(x, inverse=False)

    def inverse(self, y: Float[ArrayLike, "batch dim"]) -> tuple[Float[Array, "batch dim"], Float[Array, " batch"]]:
        """Return x and log |det dx/dy|."""
        return self._evaluate(y, inverse=True)

    def transform(self, x: Vectors, *, inverse: bool) -> tuple[Vectors, Float[Array, " batch"]]:
        raise NotImplementedError

    def _evaluate(self, x: ArrayLike, *, inverse: bool) -> tuple[Array, Array]:
        x = jnp.asarray(x)
        if x.shape[1:] != (self.dim,):
            raise ValueError(f"{type(self).__name__} takes vectors as (batch, {self.dim}), not {x.shape}")
        return _on_rows(self, x, inverse)


@partial(jax.jit, static_argnums=2, inline=True)
def _on_rows(layer: Layer, x: Array, inverse: bool) -> tuple[Array, Array]:
    y, log_det = layer.transform(x.T.astype(jnp.result_type(x, jnp.float32)), inverse=inverse)
    return y.T, log_det


class Network(nnx.Module):
    """A multilayer perceptron on columns, whose output starts at `start`.

    With `ranks`, the rank of every input and of every output, an output sees only inputs of lower rank.
    """

    def __init__(
        self,
        inputs: int,
        hidden: Sequence[int],
        start: np.ndarray,
        rng: np.random.Generator,
        ranks: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> None:
        hidden = np.ravel(hidden).tolist()
        sizes = list(itertools.pairwise([inputs, *hidden, start.size]))
        matrices = [rng.normal(size=(new, old + 1)) * [*[max(old, 1) ** -0.5] * old, 0.5] for old, new in sizes[:-1]]
        matrices.append(np.column_stack([np.zeros(sizes[-1][::-1]), start.ravel()]))
        self.matrices, self.shape = nnx.List(map(parameter, matrices)), start.shape
        masks = []
        if ranks is not None:
            levels = [ranks[0], *(np.arange(size) % max(inputs - 1, 1) for size in hidden), ranks[1] - 1]
            masks = [new[:, None] >= np.append(old, -1) for old, new in itertools.pairwise(levels)]
        self.masks = nnx.List(fixed(mask) for mask in masks)

    def __call__(self, x: Vectors) -> Array:
        """Return an array of the shape of `start`, and then the batch."""
        for k, matrix in enumerate(self.matrices):
            weights = matrix[...] * self.masks[k][...] if self.masks else matrix[...]
            x = dense(weights, jax.nn.squareplus(x, 1) if k else x)
        return x.reshape(*self.shape, -1)


class Split(nnx.Module):
    """The components that a mask marks as active, and the frozen rest."""

    def __init__(self, mask: Sequence[bool]) -> None:
        active = np.asarray(mask)
        if active.ndim != 1 or not np.isin(active, (0, 1)).all() or not 0 < active.sum() < len(active):
            raise ValueError("mask must be a list that is True for some components, which move, and False for others")
        order = np.argsort(active == 0, kind="stable")
        self.active, self.frozen = int(active.sum()), int((active == 0).sum())
        self.order, self.back = (fixed(index) for index in (order, np.argsort(order)))

    def apart(self, x: Vectors) -> list[Vectors]:
        return jnp.split(x[self.order[...]], [self.active])

    def together(self, active: Vectors, frozen: Vectors) -> Vectors:
        return jnp.concatenate([active, frozen])[self.back[...]]


def starting_raw(stack: StackSpec, count: int, rng: np.random.Generator) -> Float[np.ndarray, "raw count"]:
    """Raw parameters near the identity, but all different, so that like maps learn different things."""
    return 0.03 * rng.normal(size=(stack.n_even + stack.n_odd, count))


def build(stack: StackSpec, raw: Array) -> Stack:
    """Return the stack, given its even and then its odd raw parameters along the leading axis."""
    rows = jnp.unstack(raw)
    return stack.build(rows[: stack.n_even], rows[stack.n_even :])


def apply(stack: StackSpec, raw: Array, x: Vectors, *, inverse: bool) -> tuple[Vectors, Float[Array, " batch"]]:
    """Move each component by its own stack."""
    y, log_slope = build(stack, raw).transform(x, inverse=inverse)
    return y, total(jnp.broadcast_to(log_slope, y.shape))


def total(x: Vectors) -> Float[Array, " batch"]:
    """Sum each column, in its own precision."""
    return site_sum(x).astype(x.dtype)
