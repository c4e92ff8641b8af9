"""The arrays of a flow."""

from collections.abc import Mapping

import jax
import numpy as np
from flax import nnx
from jax.typing import ArrayLike


class Fixed(nnx.Variable):
    """An array of a flow that is never trained."""


def fixed(value: ArrayLike) -> Fixed:
    """Return a table or a constant, in 32 bits."""
    return Fixed(_on_device(value))


def parameter(value: ArrayLike) -> nnx.Param:
    """Return a trainable array, in float32."""
    return nnx.Param(_on_device(np.asarray(value, np.float32)))


def variables_by_path(module: nnx.Module) -> dict[str, nnx.Variable]:
    """Return every weight and table of any module, by the attributes that lead to it."""
    nodes = nnx.iter_graph(module)
    return {"/".join(map(str, path)): node for path, node in nodes if isinstance(node, nnx.Variable)}


def get_arrays(module: nnx.Module) -> dict[str, np.ndarray]:
    """Return every weight and table by its path."""
    return {name: np.asarray(variable[...]) for name, variable in variables_by_path(module).items()}


def set_arrays(module: nnx.Module, arrays: Mapping[str, np.ndarray]) -> None:
    """Overwrite every weight and table with what `get_arrays` gave."""
    assign(variables_by_path(module), arrays)


def assign(variables: Mapping[str, nnx.Variable], arrays: Mapping[str, np.ndarray]) -> None:
    """Overwrite each variable with the array of its name."""
    if {name: v.shape for name, v in variables.items()} != {name: array.shape for name, array in arrays.items()}:
        raise ValueError("the stored weights do not fit the flow's settings")
    for name, variable in variables.items():
        variable.set_value(jax.device_put(arrays[name]))


def _on_device(value: ArrayLike) -> jax.Array:
    array = np.asarray(value)
    # jnp.asarray would compile a program for each shape, which adds a second to every start.
    return jax.device_put(array.astype({"f": np.float32, "i": np.int32, "b": np.bool_}[array.dtype.kind]))
