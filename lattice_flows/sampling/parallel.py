"""One code path for one device, many devices and many processes."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PRNGKeyArray

from lattice_flows.sampling.limits import memory_limit
from lattice_flows.theory.user_code import holds_user_code

AXIS = "device"
SHARED, SPLIT = PartitionSpec(), PartitionSpec(AXIS)
_PURPOSES = ("training", "sampling", "audit")

# Unless this pass is off, a CPU's compiler drops the barriers between a stack's layers, which halve a gradient's cost.
QUICK_COMPILE: dict[str, Any] = {"xla_disable_hlo_passes": "cse_barrier_expander"}


@contextmanager
def precise() -> Iterator[None]:
    """Turn on float64, and keep a GPU from multiplying float32 matrices in TF32."""
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        yield


def all_devices() -> Mesh:
    """Return every device of every process as a mesh."""
    return Mesh(np.array(jax.devices()), (AXIS,))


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


def share_out(tree: Any) -> Any:
    """Split arrays that begin with the chain over the devices. Where that leaves a gap, copies fill it."""
    devices = jax.device_count()
    return place(jax.tree.map(lambda a: a[np.arange(-(-len(a) // devices) * devices) % len(a)], tree), SPLIT)


def live_chains(share: int, chains: int) -> jax.Array:
    """Inside a sharded call, return which of this device's chains are not such copies."""
    return share * jax.lax.axis_index(AXIS) + jax.numpy.arange(share) < chains


def on_chains(function: Callable[..., Any], problem: Packed, raw_key: np.ndarray, label: int, *arrays: Any) -> Any:
    """Compile and call function(objects, key, *arrays), where the arrays and the results begin with the chain."""
    with precise():
        results = to_host(_run_on_chains(function, all_devices(), problem, raw_key, label, share_out(arrays)))
    return jax.tree.map(lambda result: result[: len(arrays[0])], results)


@partial(jax.jit, static_argnums=(0, 1), compiler_options=QUICK_COMPILE)
def _run_on_chains(function: Callable[..., Any], mesh: Mesh, *arguments: Any) -> Any:
    def local(problem: Packed, raw_key: jax.Array, label: jax.Array, arrays: Any) -> Any:
        return function(problem.unpack(), device_key(raw_key, 0, label), *arrays)

    specs = (SHARED, SHARED, SHARED, SPLIT)
    return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=SPLIT, check_vma=False)(*arguments)


def to_host(tree: Any) -> Any:
    """Return whole NumPy arrays. Every process must call this together."""
    if jax.process_count() == 1:
        return jax.device_get(tree)
    with precise():
        return multihost_utils.process_allgather(tree, tiled=True)


def anywhere(*flags: bool) -> list[bool]:
    """Return whether each flag is set in any process. Every process must call this together."""
    return to_host(np.array([flags])).any(0).tolist()


def named(tree: Any) -> dict[str, Any]:
    """Return a tree's leaves by their paths."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def from_named(like: Any, leaves: Mapping[str, Any]) -> Any:
    """Return the tree that `named` took apart, given one of the same structure."""
    return jax.tree.unflatten(jax.tree.structure(like), [leaves[name] for name in named(like)])


def stream(seed: int, purpose: str) -> np.ndarray:
    """Return the raw key of a seed's random stream for one purpose."""
    return np.random.SeedSequence(seed, spawn_key=[_PURPOSES.index(purpose)]).generate_state(2)


def device_key(raw: jax.Array, *labels: Any) -> PRNGKeyArray:
    """Inside a sharded call, return this device's own key for the labels."""
    key = jax.random.wrap_key_data(raw, impl="threefry2x32")
    for label in (jax.lax.axis_index(AXIS), *labels):
        key = jax.random.fold_in(key, jax.numpy.asarray(label).astype(np.uint32))
    return key


def device_memory() -> int:
    """Return the bytes that one device may use."""
    stats = jax.local_devices()[0].memory_stats()
    return stats["bytes_limit"] if stats else memory_limit() // jax.local_device_count()


def compile_to_fit(lower: Callable[[int], jax.stages.Lowered], size: int, fix: str) -> tuple[jax.stages.Compiled, int]:
    """Compile for `size`, halved until the program fits a device's memory; return it and the size used."""
    while True:
        with precise():
            compiled = lower(size).compile()
        stats: Any = compiled.memory_analysis()
        need = stats.temp_size_in_bytes + stats.argument_size_in_bytes + 2 * stats.output_size_in_bytes
        excess = float(to_host(np.array([need / (0.8 * device_memory())])).max())
        if excess <= 1:
            return compiled, size
        if size == 1:
            raise MemoryError(f"a device has {device_memory() / 1e9:.2g} GB and needs {need / 1e9:.2g} GB; {fix}")
        size = max(size >> math.ceil(math.log2(excess)), 1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """Any objects as a flat list of arrays, which a compiled call takes far faster than a tree of modules."""

    arrays: list[Any]
    others: tuple[Any, ...] = field(metadata={"static": True})
    tree: Any = field(metadata={"static": True})
    occasion: object = field(metadata={"static": True})  # if unique, no code that was traced before is reused

    @classmethod
    def of(cls, objects: Any, *, source: Any = None) -> Packed:
        """Pack the objects, and put their arrays on every device. `source` is what they were split from, if any."""
        leaves, tree = jax.tree.flatten(objects)
        data = [isinstance(leaf, jax.Array | np.ndarray | float) for leaf in leaves]
        arrays = [leaf if is_data else None for leaf, is_data in zip(leaves, data, strict=True)]
        others = tuple(None if is_data else leaf for leaf, is_data in zip(leaves, data, strict=True))
        return cls(place(arrays, SHARED), others, tree, object() if holds_user_code((objects, source)) else None)

    def unpack(self) -> Any:
        return self.tree.unflatten(a if b is None else b for a, b in zip(self.arrays, self.others, strict=True))
