"""Losses: (model, key, count) -> (a scalar to differentiate, each sample's loss). They are pytrees."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jaxtyping import Float, PRNGKeyArray

from lattice_flows.device.user_code import wrapped
from lattice_flows.flows.base import path_sample
from lattice_flows.theory import Action

Loss = Callable[[Any, PRNGKeyArray, int], tuple[Array, Array]]


def reverse_kl(action: Action) -> Loss:
    """KL(q ‖ p) for p ∝ exp(−action), by path gradients. Each sample's loss is S + log q, that is −log w."""
    return Partial(_reverse_kl, _as_pytree(action))


def _reverse_kl(action: Action, model: Any, key: PRNGKeyArray, count: int) -> tuple[Array, Array]:
    phi, log_q, log_choice = path_sample(model, key, count)
    each = _of_each(action, phi) + log_q
    # A discrete choice has no path, so its part of the gradient is the score function's, with the mean as baseline.
    return jnp.mean(each + jax.lax.stop_gradient(each - each.mean()) * log_choice), each


def forward_kl(samples: Float[Any, "sample *event"], *, action: Action | None = None, translate: bool = False) -> Loss:
    """KL(p ‖ q) up to a constant, from samples of p. Each sample's loss is −log q, or given the action, log w.

    With `translate`, every sample is rolled by a random distance along each axis. Where p is invariant under that,
    as on a periodic lattice, it keeps the model from learning the samples by heart.
    """
    samples = jnp.asarray(samples, jnp.float32)
    if samples.ndim < 2 or not len(samples) or not jnp.isfinite(samples).all():
        raise ValueError(f"give finite samples as (sample, dim) or (sample, *lattice); these are {samples.shape}")
    return Partial(_forward_kl, samples, action and _as_pytree(action), translate)


def _forward_kl(
    samples: Array, action: Action | None, translate: bool, model: Any, key: PRNGKeyArray, count: int
) -> tuple[Array, Array]:
    pick_key, shift_key = jax.random.split(key)
    x = samples[jax.random.randint(pick_key, (count,), 0, len(samples))]
    if translate:
        shifts = jax.random.randint(shift_key, (count, x.ndim - 1), 0, jnp.array(x.shape[1:]))
        x = jax.vmap(partial(jnp.roll, axis=range(x.ndim - 1)))(x, shifts)
    each = -model.log_prob(x) - (_of_each(action, x) if action else 0)
    return each.mean(), each


def _as_pytree(action: Action) -> Action:
    if not callable(action):
        raise TypeError(f"the action must be a function of a batch, not a {type(action).__name__}")
    return action if isinstance(action, Partial) else wrapped(action)


def _of_each(action: Action, x: Array) -> Array:
    values = action(x)
    if jnp.shape(values) != x.shape[:1]:
        raise ValueError(f"the action must give one number for each sample: {x.shape} gave {jnp.shape(values)}")
    return values
