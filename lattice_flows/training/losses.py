"""Losses: (model, key, count) -> (a scalar to differentiate, each sample's loss). They are pytrees."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jaxtyping import Float, PRNGKeyArray

from lattice_flows.flows.base import path_sample

Loss = Callable[[Any, PRNGKeyArray, int], tuple[Array, Array]]


def reverse_kl(action: Callable[[Array], Array]) -> Loss:
    """KL(q ‖ p) for p ∝ exp(−action), by path gradients. Each sample's loss is S + log q, that is −log w."""
    return Partial(_reverse_kl, action if isinstance(action, Partial) else Partial(action))


def _reverse_kl(action: Callable[[Array], Array], model: Any, key: PRNGKeyArray, count: int) -> tuple[Array, Array]:
    phi, log_q, log_choice = path_sample(model, key, count)
    each = action(phi) + log_q
    return jnp.mean(each + jax.lax.stop_gradient(each - each.mean()) * log_choice), each


def forward_kl(samples: Float[Any, "sample *event"]) -> Loss:
    """KL(p ‖ q) up to a constant, from samples of p. Each sample's loss is −log q."""
    return Partial(_forward_kl, jnp.asarray(samples, jnp.float32))


def _forward_kl(samples: Array, model: Any, key: PRNGKeyArray, count: int) -> tuple[Array, Array]:
    each = -model.log_prob(samples[jax.random.randint(key, (count,), 0, len(samples))])
    return each.mean(), each
