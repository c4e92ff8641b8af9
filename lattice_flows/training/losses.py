"""Losses: (model, key, count) -> (a scalar to differentiate, each sample's loss)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PRNGKeyArray

from lattice_flows.flows.base import path_sample

Loss = Callable[[Any, PRNGKeyArray, int], tuple[Array, Array]]


def reverse_kl(action: Callable[[Array], Array], alpha: float = 0.0) -> Loss:
    """KL(q ‖ p) for p ∝ exp(−action), by path gradients. Each sample's loss is S + log q, that is −log w."""

    def loss(model: Any, key: PRNGKeyArray, count: int) -> tuple[Array, Array]:
        phi, log_q, log_choice = path_sample(model, key, count)
        each = action(phi) + log_q
        advantage = jax.lax.stop_gradient(each - each.mean())
        spread = jnp.sqrt(jnp.mean(advantage**2))
        share = jax.nn.softmax(-alpha * advantage / jnp.maximum(1, spread))
        return jnp.sum(share * (each + advantage * log_choice)), each

    return loss
