"""Arrays on all devices. One code path serves one device, many devices and many processes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

AXIS = "device"
SHARED = PartitionSpec()
"""Every device holds the whole array."""
SPLIT = PartitionSpec(AXIS)
"""Each device holds a part of the array's first axis."""


@contextmanager
def precise() -> Iterator[None]:
    """Turn on float64, and keep a GPU from multiplying float32 matrices in TF32."""
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        yield


def all_devices() -> Mesh:
    """Return every device of every process as a mesh, in which those of one process lie together."""
    return Mesh(np.array(sorted(jax.devices(), key=lambda device: device.process_index)), (AXIS,))


def place(tree: Any, spec: PartitionSpec) -> Any:
    """Put host arrays, which must be equal in all processes, on the devices."""
    sharding = NamedSharding(all_devices(), spec)

    def placed(leaf: Any) -> Any:
        if isinstance(leaf, float):  # it stays a Python number, which takes on the precision of what it meets
            return leaf
        if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(placed(jax.random.key_data(leaf)), impl=jax.random.key_impl(leaf))
        array = np.asarray(leaf)
        return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])

    with precise():
        return jax.tree.map(placed, tree)


def is_at_home(tree: Any) -> bool:
    """Whether JAX is not tracing, and these arrays all lie on a single device of the kind that it prefers."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    fresh = jax.numpy.add(0, 0)  # under `jit` even this is traced
    if jax.default_device.value is not None or any(isinstance(array, jax.core.Tracer) for array in (fresh, *arrays)):
        return False
    return all([device.platform for device in array.devices()] == [jax.default_backend()] for array in arrays)


def per_device(count: int) -> int:
    """Return each device's share of so many chains or samples, rounded up."""
    return -(-count // jax.device_count())


def share_out(tree: Any) -> Any:
    """Split arrays that begin with the chain over the devices. Where that leaves a gap, copies fill it."""

    def filled(array: np.ndarray) -> np.ndarray:
        slots = per_device(len(array)) * jax.device_count()
        return array[np.arange(slots) % len(array)]

    return place(jax.tree.map(filled, tree), SPLIT)


def live_chains(share: int, chains: int) -> jax.Array:
    """Inside a sharded call, return which of this device's chains are not such copies."""
    return share * jax.lax.axis_index(AXIS) + jax.numpy.arange(share) < chains


def shared_among_devices(function: Callable[[jax.Array], jax.Array], stack: jax.Array) -> jax.Array:
    """Apply a function to a stack that every device holds. Inside a sharded call, each does its part of the work."""
    if AXIS not in jax.sharding.get_abstract_mesh().manual_axes:
        return function(stack)
    share = -(-len(stack) // jax.lax.axis_size(AXIS))
    own = stack[(share * jax.lax.axis_index(AXIS) + np.arange(share)) % len(stack)]
    return jax.lax.all_gather(function(own), AXIS, tiled=True)[: len(stack)]


def to_host(tree: Any) -> Any:
    """Return whole NumPy arrays. Every process must call this together."""
    if jax.process_count() == 1:
        return jax.device_get(tree)
    with precise():
        return multihost_utils.process_allgather(tree, tiled=True)


def own_chains(chains: int) -> range:
    """Return those of so many chains that run on this process's devices."""
    earlier = sum(device.process_index < jax.process_index() for device in jax.devices())
    return range(chains)[earlier * per_device(chains) :][: jax.local_device_count() * per_device(chains)]


def own_rows(array: jax.Array) -> np.ndarray:
    """Return the part of a split array that lies on this process's devices. No other process is asked."""
    if array.is_fully_addressable:
        return np.asarray(array)
    shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start)
    return np.concatenate(jax.device_get([shard.data for shard in shards]))


def anywhere(*flags: bool) -> list[bool]:
    """Return whether each flag is set in any process. Every process must call this together."""
    return to_host(np.array([flags])).any(0).tolist()


def wait_for_all() -> None:
    """Return once every process has come here."""
    anywhere(False)
