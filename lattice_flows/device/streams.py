"""Random streams that follow from the seed, the device, and labels such as the place in a run."""

from typing import Any, Literal, get_args

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from lattice_flows.device.mesh import AXIS

Purpose = Literal["training", "sampling", "audit", "phases"]


def stream(seed: int, purpose: Purpose) -> np.ndarray:
    """Return the raw key of a seed's random stream for one purpose."""
    return np.random.SeedSequence(seed, spawn_key=[get_args(Purpose).index(purpose)]).generate_state(2)


def device_key(raw: jax.Array, *labels: Any) -> PRNGKeyArray:
    """Inside a sharded call, return this device's own key for the labels."""
    key = jax.random.wrap_key_data(raw, impl="threefry2x32")
    for label in (jax.lax.axis_index(AXIS), *labels):
        key = jax.random.fold_in(key, jax.numpy.asarray(label).astype(np.uint32))
    return key
