"""A few optimizer steps as one compiled, data-parallel call."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Float

from lattice_flows.sampling.parallel import (
    AXIS,
    QUICK_COMPILE,
    SHARED,
    Packed,
    all_devices,
    compile_to_fit,
    device_key,
    named,
    place,
    precise,
)
from lattice_flows.training.losses import Loss
from lattice_flows.training.soap import SoapState, refresh_bases, scale_by_soap

BLOCK = 5
"""Steps in a call, and between refreshes of the optimizer's bases."""


class Weights(NamedTuple):
    """The trainable arrays of a model, and the optimizer's memory of them."""

    params: list[Array]
    optimizer: SoapState


class Stepper:
    """Trains the `nnx.Param`s of any model. Each device draws its share of the batch. Creating it compiles."""

    def __init__(self, model: nnx.Module, loss: Loss, batch: int, key: np.ndarray) -> None:
        parts: Any = nnx.split(model, nnx.Param, ...)
        self._graph, params, self._fixed = parts
        leaves, self._tree = jax.tree.flatten(params)
        self.paths, self._key = list(named(params)), key
        self.initial: Weights = place(Weights(leaves, scale_by_soap().init(leaves)), SHARED)
        self._problem, mesh = Packed.of((self._graph, self._tree, self._fixed, loss), source=model), all_devices()
        arguments = self._problem, self.initial, key, np.array(0), np.zeros((BLOCK, len(leaves)))
        wanted = -(-batch // mesh.size)
        self._run, share = compile_to_fit(
            lambda share: _sharded.lower(mesh, share, *arguments), wanted, "use a smaller lattice"
        )
        self.batch = batch if share == wanted else share * mesh.size
        """The batch asked for, or the smaller one that fits."""

    def model(self, weights: Weights) -> Any:
        """Return a copy of the model with these weights."""
        params = [jax.device_put(np.asarray(param)) for param in weights.params]
        return nnx.merge(self._graph, jax.tree.unflatten(self._tree, params), self._fixed, copy=True)

    def advance(
        self, weights: Weights, first_step: int, rates: Float[np.ndarray, "step param"]
    ) -> tuple[Weights, Float[np.ndarray, "step batch"]]:
        """Take BLOCK steps with these learning rates; return the new weights and each sample's loss."""
        with precise():
            weights, each = self._run(self._problem, weights, self._key, np.array(first_step), rates)
        return weights, np.asarray(each, float)


@partial(jax.jit, static_argnums=(0, 1), compiler_options=QUICK_COMPILE)
def _sharded(mesh: Mesh, share: int, *arguments: Any) -> tuple[Weights, Array]:
    return jax.shard_map(partial(_block, share), mesh=mesh, in_specs=SHARED, out_specs=SHARED, check_vma=False)(
        *arguments
    )


def _block(
    share: int, problem: Packed, weights: Weights, raw_key: Array, first_step: Array, rates: Array
) -> tuple[Weights, Array]:
    graph, tree, fixed, loss = problem.unpack()

    def objective(params: list[Array], index: Array) -> tuple[Array, Array]:
        return loss(nnx.merge(graph, tree.unflatten(params), fixed, copy=True), device_key(raw_key, index), share)

    def step(weights: Weights, inputs: tuple[Array, Array]) -> tuple[Weights, Array]:
        index, rate = inputs
        gradients, each = jax.grad(objective, has_aux=True)(weights.params, index)
        gradients = jax.lax.pmean(gradients, AXIS)
        # A non-finite gradient skips the step. The bound keeps its square finite in the optimizer too.
        usable = optax.tree.norm(gradients) < 1e15
        steps, optimizer = scale_by_soap().update([jnp.where(usable, g, 0) for g in gradients], weights.optimizer)
        params = [p - (usable * r).astype(p.dtype) * s for p, r, s in zip(weights.params, rate, steps, strict=True)]
        return Weights(params, optimizer), each

    weights, each = jax.lax.scan(step, weights, (first_step + jnp.arange(BLOCK), rates))
    each = jax.lax.all_gather(each, AXIS, axis=1, tiled=True)
    return weights._replace(optimizer=refresh_bases(weights.optimizer)), each
