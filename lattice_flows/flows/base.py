"""The contract of a lattice flow."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from lattice_flows.bijections.normal import LOG_SQRT_2PI
from lattice_flows.device.arrays import batch_first, batch_last, site_sum
from lattice_flows.flows.site import log_normal
from lattice_flows.flows.variables import Fixed, variables_by_path
from lattice_flows.flows.zero_mode import ZeroMode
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

    Subclasses work on φ/scale laid out as (site, batch). Log-densities are float64 wherever JAX has 64-bit types
    turned on, as it has inside training and sampling.
    """

    shape: Shape
    plan_digest: str
    scale: Fixed
    zero_mode: ZeroMode | None

    @partial(jax.jit, static_argnames="count", inline=True)
    def sample(self, key: PRNGKeyArray, count: int) -> tuple[Float[Array, "batch *lattice"], Float[Array, " batch"]]:
        """Draw `count` independent fields, and return them with their log q."""
        return self._to_field(*self._sample(key, count))

    @partial(jax.jit, inline=True)
    def log_prob(self, phi: Float[Array, "batch *lattice"]) -> Float[Array, " batch"]:
        """Return log q of any fields."""
        phi = jnp.asarray(phi, dtype=self.scale.dtype)
        if phi.shape[1:] != self.shape:
            raise ValueError(f"log_prob takes fields of shape (batch, *{self.shape}), not {phi.shape}")
        x = batch_last(phi).reshape(-1, len(phi)) / self.scale[...]
        return self._log_prob(x) - self._log_scale()

    def stored(self) -> dict[str, nnx.Variable]:
        """Return all that a file holds of the flow, by its names there. Checkpoints rely on the weights' order."""
        zero_mode = {"zero_mode": self.zero_mode.raw} if self.zero_mode else {}
        return {"scale": self.scale, **self._stored_layers(), **zero_mode}

    def _stored_layers(self) -> dict[str, nnx.Variable]:
        raise NotImplementedError

    def _sample(self, key: PRNGKeyArray, count: int) -> tuple[Float[Array, "site batch"], Float[Array, " batch"]]:
        raise NotImplementedError

    def _log_prob(self, x: Float[Array, "site batch"]) -> Float[Array, " batch"]:
        raise NotImplementedError

    def _move_zero_mode(self, position: str, x: Array, *, inverse: bool = False) -> tuple[Array, Array | float]:
        """Apply the zero-mode bijection if it sits at this position; return the fields and the log-determinant."""
        if self.zero_mode is None or self.zero_mode.position != position:
            return x, 0.0
        return self.zero_mode.inverse(x) if inverse else self.zero_mode.forward(x)

    def _to_field(self, x: Array, log_q: Array) -> tuple[Array, Array]:
        return batch_first((x * self.scale[...]).reshape(*self.shape, -1)), log_q - self._log_scale()

    def _log_scale(self) -> Array:
        return math.prod(self.shape) * jnp.log(self.scale[...].astype(float))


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
    return site_sum(log_normal(z)) - len(z) * LOG_SQRT_2PI
