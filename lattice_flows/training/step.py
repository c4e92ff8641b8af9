"""A few optimizer steps as one compiled, data-parallel call."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Float, PRNGKeyArray

from lattice_flows.training.losses import Loss
from lattice_flows.training.soap import SoapState, refresh_bases, scale_by_soap

BLOCK = 5
"""Steps in a call, and between refreshes of the optimizer's bases."""


class Weights(NamedTuple):
    """The trainable arrays of a model, and the optimizer's memory of them."""

    params: list[Array]
    optimizer: SoapState


class Stepper:
    """Trains the `nnx.Param`s of any model. Each device of the mesh draws its share of the batch."""

    def __init__(self, model: nnx.Module, loss: Loss, batch: int, mesh: Mesh) -> None:
        self._graph, params, self._fixed = nnx.split(model, nnx.Param, ...)
        self._params, self._tree = jax.tree.flatten(params)
        self.paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(params)]
        self._loss, self._share, self._axis = loss, -(-batch // mesh.size), mesh.axis_names[0]
        self._optimizer = scale_by_soap()
        sharded = jax.shard_map(
            self._block, mesh=mesh, in_specs=PartitionSpec(), out_specs=PartitionSpec(), check_vma=False
        )
        self._compiled = jax.jit(sharded)

    def initial(self) -> Weights:
        """Return the model's own weights, with a fresh optimizer."""
        return Weights(self._params, self._optimizer.init(self._params))

    def model(self, weights: Weights) -> Any:
        """Return a copy of the model with these weights."""
        return nnx.merge(self._graph, self._tree.unflatten(weights.params), self._fixed, copy=True)

    def advance(
        self, weights: Weights, key: PRNGKeyArray, first_step: int, rates: Float[Any, "step param"]
    ) -> tuple[Weights, Float[Array, "step batch"]]:
        """Take BLOCK steps with these learning rates; return the new weights and each sample's loss."""
        with jax.enable_x64(True):
            return self._compiled(weights, self._fixed, key, first_step, rates)

    def _block(
        self, weights: Weights, fixed: nnx.State, key: PRNGKeyArray, first_step: Array, rates: Array
    ) -> tuple[Weights, Array]:
        def objective(params: list[Array], key: PRNGKeyArray) -> tuple[Array, Array]:
            return self._loss(nnx.merge(self._graph, self._tree.unflatten(params), fixed), key, self._share)

        def step(weights: Weights, inputs: tuple[Array, Array]) -> tuple[Weights, Array]:
            index, rate = inputs
            stream = jax.random.fold_in(jax.random.fold_in(key, index), jax.lax.axis_index(self._axis))
            gradients, each = jax.grad(objective, has_aux=True)(weights.params, stream)
            gradients = jax.lax.pmean(gradients, self._axis)
            # A non-finite gradient skips the step. The bound keeps its square finite in the optimizer too.
            usable = optax.tree.norm(gradients) < 1e15
            steps, optimizer = self._optimizer.update([jnp.where(usable, g, 0) for g in gradients], weights.optimizer)
            params = [p - (usable * r).astype(p.dtype) * s for p, r, s in zip(weights.params, rate, steps, strict=True)]
            return Weights(params, optimizer), each

        weights, each = jax.lax.scan(step, weights, (first_step + jnp.arange(BLOCK), rates))
        each = jax.lax.all_gather(each, self._axis, axis=1, tiled=True)
        return weights._replace(optimizer=refresh_bases(weights.optimizer)), each
