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
from threadpoolctl import ThreadpoolController

from lattice_flows.device.compiling import compile_to_fit, jitted
from lattice_flows.device.mesh import AXIS, SHARED, all_devices, per_device, place, precise
from lattice_flows.device.streams import device_key
from lattice_flows.device.trees import Packed
from lattice_flows.flows.base import accelerated, trained_variables
from lattice_flows.training.losses import Loss
from lattice_flows.training.soap import SoapState, refresh_bases, scale_by_soap

STEPS_IN_A_CALL = 5
_SLOWER_REFRESH = (20, 40, 120)  # calls; the eigenvectors of the optimizer's bases cost more than five steps
_MAX_GRADIENT = 1e15  # its square must be finite in float32


class Learnt(NamedTuple):
    """The parameters of a model, in the order of `trained_variables`, and the optimizer's memory of them."""

    params: list[Array]
    optimizer: SoapState


class Stepper:
    """Trains the `nnx.Param`s of any model. Each device draws its share of the batch. Creating it compiles."""

    def __init__(self, model: nnx.Module, loss: Loss, batch: int, key: np.ndarray) -> None:
        variables = trained_variables(model)
        params = [variable.get_value() for variable in variables.values()]
        self.names, self._key, self._parts = list(variables), key, nnx.split(model)
        self.initial: Learnt = place(Learnt(params, scale_by_soap().init(params)), SHARED)
        self._problem = Packed.of((nnx.split(accelerated(model, for_gradients=True)), loss), source=model)
        rates = np.zeros((STEPS_IN_A_CALL, len(params)))

        def lower(share: int) -> jax.stages.Lowered:
            return jitted(_on_devices).lower(all_devices(), share, self._problem, self.initial, key, np.array(0), rates)

        self._run, share = compile_to_fit(lower, per_device(batch), "use a smaller lattice")
        self.batch = batch if share == per_device(batch) else share * jax.device_count()
        """The batch asked for, or the smaller one that fits."""
        self._libraries = ThreadpoolController()  # compiling has loaded LAPACK

    def model(self, learnt: Learnt) -> Any:
        """Return a copy of the model with these parameters."""
        return _with_params(self._parts, [jax.device_put(np.asarray(param)) for param in learnt.params])

    def advance(
        self, learnt: Learnt, first_step: int, rates: Float[np.ndarray, "step param"]
    ) -> tuple[Learnt, Float[np.ndarray, "step batch"]]:
        """Take a few steps with these learning rates; return their result and each sample's loss."""
        # Each core has a device's thread already. LAPACK's own would wait for those, and make training 7 times slower
        # on a busy machine.
        with precise(), self._libraries.limit(limits=1, user_api="blas"):
            result = self._run(self._problem, learnt, self._key, np.array(first_step), rates)
            learnt, losses = jax.block_until_ready(result)
        return learnt, np.asarray(losses, float)


def _with_params(parts: tuple[Any, ...], params: list[Array]) -> Any:
    model = nnx.merge(*parts, copy=True)
    for variable, value in zip(trained_variables(model).values(), params, strict=True):
        variable.set_value(value)
    return model


def _on_devices(mesh: Mesh, share: int, *arguments: Any) -> tuple[Learnt, Array]:
    steps = partial(_on_one_device, share)
    return jax.shard_map(steps, mesh=mesh, in_specs=SHARED, out_specs=SHARED, check_vma=False)(*arguments)


def _on_one_device(
    share: int, problem: Packed, learnt: Learnt, raw_key: Array, first_step: Array, rates: Array
) -> tuple[Learnt, Array]:
    parts, loss = problem.unpack()

    def objective(params: list[Array], number: Array) -> tuple[Array, Array]:
        return loss(_with_params(parts, params), device_key(raw_key, number), share)

    def step(learnt: Learnt, inputs: tuple[Array, Array]) -> tuple[Learnt, Array]:
        number, rate_of_each = inputs
        gradients, losses = jax.grad(objective, has_aux=True)(learnt.params, number)
        gradients = jax.lax.pmean(gradients, AXIS)
        usable = optax.tree.norm(gradients) < _MAX_GRADIENT  # a NaN fails this too, and the step is skipped
        changes, optimizer = scale_by_soap().update([jnp.where(usable, g, 0) for g in gradients], learnt.optimizer)
        params = [
            param - (usable * rate).astype(param.dtype) * change
            for param, rate, change in zip(learnt.params, rate_of_each, changes, strict=True)
        ]
        return Learnt(params, optimizer), losses

    learnt, losses = jax.lax.scan(step, learnt, (first_step + jnp.arange(STEPS_IN_A_CALL), rates))
    losses = jax.lax.all_gather(losses, AXIS, axis=1, tiled=True)
    optimizer = jax.lax.cond(
        _is_due(first_step // STEPS_IN_A_CALL + 1), refresh_bases, lambda old: old, learnt.optimizer
    )
    return learnt._replace(optimizer=optimizer), losses


def _is_due(calls: Array) -> Array:
    """Whether to refresh the bases: at first after each call, and then as they settle after every 2nd, 4th and 8th."""
    return calls % (1 << (calls >= jnp.array(_SLOWER_REFRESH)).sum()) == 0
