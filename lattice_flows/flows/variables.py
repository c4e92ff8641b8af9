"""The arrays of a flow."""

import jax
import numpy as np
from flax import nnx
from jax.typing import ArrayLike


class Fixed(nnx.Variable):
    """An array that is stored with a flow but never trained."""


def fixed(value: ArrayLike) -> Fixed:
    """Return a table or a constant, in 32 bits."""
    return Fixed(_on_device(value))


def parameter(value: ArrayLike) -> nnx.Param:
    """Return a trainable array, in float32."""
    return nnx.Param(_on_device(np.asarray(value, np.float32)))


def _on_device(value: ArrayLike) -> jax.Array:
    array = np.asarray(value)
    # jnp.asarray would compile a program for each shape, which adds a second to every start.
    return jax.device_put(array.astype({"f": np.float32, "i": np.int32, "b": np.bool_}[array.dtype.kind]))
