"""Compiling for all devices, within their memory."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from lattice_flows.device.memory import memory_limit
from lattice_flows.device.mesh import SHARED, SPLIT, all_devices, precise, share_out, to_host
from lattice_flows.device.streams import device_key
from lattice_flows.device.trees import Packed

KEEP_BARRIERS: dict[str, Any] = {"xla_disable_hlo_passes": "cse_barrier_expander"}
"""Without this, a CPU's compiler drops the barriers between a stack's layers, which halve a gradient's cost."""
_USABLE_SHARE = 0.8  # of a device's memory; the rest is for the allocator and for what earlier calls hold


def device_memory() -> int:
    """Return the bytes that one device may use."""
    stats = jax.local_devices()[0].memory_stats()
    return stats["bytes_limit"] if stats else memory_limit() // jax.local_device_count()


@cache
def jitted(function: Callable[..., Any]) -> Any:
    """Jit a function whose first two arguments are static. A GPU's compiler fails on any barrier that is kept."""
    options = KEEP_BARRIERS if jax.default_backend() == "cpu" else None
    return jax.jit(function, static_argnums=(0, 1), compiler_options=options)


def compile_to_fit(lower: Callable[[int], jax.stages.Lowered], size: int, fix: str) -> tuple[jax.stages.Compiled, int]:
    """Compile for `size`, halved until the program fits a device's memory; return it and the size used."""
    while True:
        with precise():
            compiled = lower(size).compile()
        stats: Any = compiled.memory_analysis()
        # One call's output is still held while the next one's is made.
        need = stats.temp_size_in_bytes + stats.argument_size_in_bytes + 2 * stats.output_size_in_bytes
        excess = float(to_host(np.array([need / (_USABLE_SHARE * device_memory())])).max())  # in the worst process
        if excess <= 1:
            return compiled, size
        if size == 1:
            raise MemoryError(f"a device has {device_memory() / 1e9:.2g} GB and needs {need / 1e9:.2g} GB; {fix}")
        size = max(size >> math.ceil(math.log2(excess)), 1)


def on_chains(function: Callable[..., Any], problem: Packed, raw_key: np.ndarray, label: int, *arrays: Any) -> Any:
    """Compile and call function(objects, key, *arrays), where the arrays and the results begin with the chain."""
    with precise():
        results = to_host(jitted(_run_on_chains)(function, all_devices(), problem, raw_key, label, share_out(arrays)))
    return jax.tree.map(lambda result: result[: len(arrays[0])], results)


def _run_on_chains(function: Callable[..., Any], mesh: Mesh, *arguments: Any) -> Any:
    def on_one_device(problem: Packed, raw_key: jax.Array, label: jax.Array, arrays: Any) -> Any:
        # A sampler's keys have the number of devices in the place of this 0, so the two never meet.
        return function(problem.unpack(), device_key(raw_key, 0, label), *arrays)

    specs = (SHARED, SHARED, SHARED, SPLIT)
    return jax.shard_map(on_one_device, mesh=mesh, in_specs=specs, out_specs=SPLIT, check_vma=False)(*arguments)
