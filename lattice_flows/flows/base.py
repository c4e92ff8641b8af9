"""The contract of a lattice flow."""

import math
from functools import cache, partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from lattice_flows.bijections.normal import LOG_SQRT_2PI
from lattice_flows.device.arrays import batch_first, batch_last, site_sum
from lattice_flows.device.mesh import anywhere, is_at_home
from lattice_flows.device.sizes import kernels_fit, trial_batch
from lattice_flows.device.user_code import holds_user_code
from lattice_flows.flows.site import log_normal
from lattice_flows.flows.variables import Fixed, variables_by_path
from lattice_flows.flows.zero_mode import ZeroMode
from lattice_flows.kernels.backend import Backend
from lattice_flows.kernels.choice import better_backend
from lattice_flows.theory.lattice import Shape


class PathSample(NamedTuple):
    """Fields and their log q, arranged for the path gradient (arXiv:2207.08219).

    `log_q` depends on the weights only through `phi`. `log_choice` is the log-probability of any discrete
    choice behind the fields, which no path can carry.
    """

    phi: Float[Array, "batch *lattice"]
    log_q: Float[Array, " batch"]
    log_choice: Float[Array, " batch"] | float = 0.0


class Flow(nnx.Module):
    """A density q on lattice fields that can be sampled and evaluated.

    Subclasses work on φ/scale laid out as (site, batch), or as (site, component, batch). Log-densities are float64
    wherever JAX has 64-bit types turned on, as it has inside training and sampling.
    """

    shape: Shape
    site_shape: Shape = ()
    plan_digest: str
    scale: Fixed
    zero_mode: ZeroMode | None
    backend: Backend | None = None
    is_settled: bool = False  # whether `using` has chosen the back end

    def sample(self, key: PRNGKeyArray, count: int) -> tuple[Float[Array, "batch *lattice"], Float[Array, " batch"]]:
        """Draw `count` independent fields, and return them with their log q."""
        return self._for_call(key)._fields(key, count)

    def log_prob(self, phi: Float[Array, "batch *lattice"]) -> Float[Array, " batch"]:
        """Return log q of any fields."""
        return self._for_call(phi)._density(phi)

    def using(self, backend: Backend | None) -> Self:
        """Return a copy that runs by these fused kernels, or with None in plain JAX."""
        copy = jax.tree.map(lambda leaf: leaf, self)
        copy.backend, copy.is_settled = backend, True
        return copy

    def best_backend(self, *, for_gradients: bool = False) -> Backend | None:
        """Return the back end to run it by on this device. Its first use there is a trial against plain JAX."""
        volume = math.prod(self.shape + self.site_shape)
        if self.scale.dtype != np.float32 or not kernels_fit(volume, for_gradients=for_gradients):
            return None
        count, flows = trial_batch(volume), cache(self.using)
        work = _trial_gradient if for_gradients else _trial_draws
        kind_of_work = f"{self._kind}, {for_gradients=}, about 2^{volume.bit_length()} sites"
        return better_backend(kind_of_work, lambda backend: work(flows(backend), count))

    def _for_call(self, argument: Any) -> Self:
        """Inside a user's own `jit`, `grad` or `vmap` it stays plain JAX, which allows every transformation."""
        if self.is_settled or not is_at_home((self, argument)):
            return self
        return self.using(self.best_backend())

    @partial(jax.jit, static_argnames="count", inline=True)
    def _fields(self, key: PRNGKeyArray, count: int) -> tuple[Array, Array]:
        return self._to_field(*self._sample(key, count))

    @partial(jax.jit, inline=True)
    def _density(self, phi: Array) -> Array:
        return self._log_prob(self._from_field(phi)) - self._log_scale()

    @property
    def _kind(self) -> str:
        """What sets its kernels apart from another flow's, but for their sizes."""
        raise NotImplementedError

    def stored(self) -> dict[str, nnx.Variable]:
        """Return all that a file holds of the flow, by its names there. Checkpoints rely on the weights' order."""
        zero_mode = {"zero_mode": self.zero_mode.raw} if self.zero_mode else {}
        return {"scale": self.scale, **self._stored_layers(), **zero_mode}

    def _stored_layers(self) -> dict[str, nnx.Variable]:
        raise NotImplementedError

    def _sample(self, key: PRNGKeyArray, count: int) -> tuple[Float[Array, "site batch"], Float[Array, " batch"]]:
        """Return φ itself, and the log-density of φ/scale."""
        raise NotImplementedError

    def _log_prob(self, x: Float[Array, "site batch"]) -> Float[Array, " batch"]:
        raise NotImplementedError

    def _from_field(self, phi: Array) -> Array:
        phi = jnp.asarray(phi, dtype=self.scale.dtype)
        if phi.shape[1:] != self.shape + self.site_shape:
            raise ValueError(
                f"log_prob takes fields of shape (batch, *{self.shape + self.site_shape}), not {phi.shape}"
            )
        return batch_last(phi).reshape(-1, *self.site_shape, len(phi)) / self.scale[...]

    def _to_field(self, phi: Array, log_q: Array) -> tuple[Array, Array]:
        return batch_first(phi.reshape(*self.shape, *self.site_shape, -1)), log_q - self._log_scale()

    def _log_scale(self) -> Array:
        return math.prod(self.shape + self.site_shape) * jnp.log(self.scale[...].astype(float))


@partial(jax.jit, static_argnums=1)
def _trial_draws(flow: Flow, count: int) -> tuple[Array, Array, Array]:
    phi, log_q = flow.sample(jax.random.key(0), count)
    return phi, log_q, flow.log_prob(phi)


@partial(jax.jit, static_argnums=1)
def _trial_gradient(flow: Flow, count: int) -> Array:
    """The gradient of a loss that no flow is trained on, since at a minimum it would be all rounding."""
    structure, weights, *tables = nnx.split(flow, nnx.Param, ...)

    def loss(weights: Any) -> Array:
        drawn = path_sample(nnx.merge(structure, weights, *tables), jax.random.key(0), count)
        return drawn.log_q.sum() + jnp.sum((drawn.phi / flow.scale[...]) ** 2)

    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(jax.grad(loss)(weights))])


def accelerated[T](model: T, *, for_gradients: bool = False) -> T:
    """Return one of our flows as it runs best on all processes' devices. Any other model runs in plain JAX."""
    if not isinstance(model, Flow) or model.is_settled or holds_user_code(model):
        return model
    backend = model.best_backend(for_gradients=for_gradients)
    return model.using(None if anywhere(backend is None)[0] else backend)


def path_sample(model: Any, key: PRNGKeyArray, count: int) -> PathSample:
    """Sample any model with `sample` and `log_prob` for the path gradient, by its own faster way if it has one."""
    if hasattr(model, "path_sample"):
        return model.path_sample(key, count)
    phi, _ = model.sample(key, count)
    return PathSample(phi, jax.lax.stop_gradient(model).log_prob(phi))


def trained_variables(model: nnx.Module) -> dict[str, nnx.Variable]:
    """Return the parameters of any model by name. Those of our own flows come in their order in a checkpoint."""
    variables = model.stored() if isinstance(model, Flow) else variables_by_path(model)
    return {name: variable for name, variable in variables.items() if isinstance(variable, nnx.Param)}


def log_prior(z: Float[Array, "site batch"]) -> Float[Array, " batch"]:
    """Return the log-density of white noise."""
    return site_sum(log_normal(z)) - math.prod(z.shape[:-1]) * LOG_SQRT_2PI
