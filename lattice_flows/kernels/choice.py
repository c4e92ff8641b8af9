"""Choosing between fused kernels and plain JAX."""

import hashlib
import os
import time
import warnings
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from typing import Any

import jax
import numpy as np

from lattice_flows.device.remembering import remembered
from lattice_flows.kernels.backend import Backend
from lattice_flows.kernels.program import Unsupported

Work = Callable[[Backend | None], Any]
"""A jitted computation, by fused kernels or with None in plain JAX. It returns arrays that both must agree on."""
_TOLERANCE = 1e-3  # relative to an array's root mean square; rounding stays a hundred times below it
_verdicts: dict[str, bool] = {}


@cache
def backend_here() -> Backend | None:
    """Return the back end for JAX's devices, if there is one."""
    if jax.default_backend() == "cpu":
        from lattice_flows.kernels.cpu import Cpu

        return Cpu.here()
    if jax.local_devices()[0].device_kind.startswith("NVIDIA"):
        from lattice_flows.kernels.gpu import Gpu

        return Gpu()
    return None


def backend_for_sums() -> Backend | None:
    """Return the back end for actions and measurements. Each theory has its own, so no trial can stand for them all."""
    backend = backend_here()
    return backend if backend and backend.is_tested else None


def better_backend(kind_of_work: str, work: Work) -> Backend | None:
    """Return this device's back end if it does the work as plain JAX does, and sooner. The answer is remembered."""
    if (backend := backend_here()) is None:
        return None
    name = name_on_this_device("trial", kind_of_work)
    if name not in _verdicts:
        try:
            _verdicts[name] = remembered(name, lambda: bytes([passes_trial(backend, work)])) == bytes([True])
        except Exception as error:  # hardware that we have not seen can fail in any way, and perhaps only today
            warnings.warn(f"fused kernels fail on this device, so plain JAX is used: {error}", stacklevel=2)
            _verdicts[name] = False
    return backend if _verdicts[name] else None


def name_on_this_device(*parts: str) -> str:
    """Return a name for what was found out here, which changes with the hardware and with the code that runs on it."""
    versions = map(_version, ("lattice_flows", "jaxlib", "llvmlite"))
    circumstances = *parts, backend_here(), jax.local_devices()[0].device_kind, os.environ.get("XLA_FLAGS"), *versions
    return f"{parts[0]}_{hashlib.sha256(repr(circumstances).encode()).hexdigest()[:32]}"


_version = cache(version)


def passes_trial(backend: Backend, work: Work) -> bool:
    """A back end that our own tests run on need only be able to write the kernels. Any other must prove itself.

    It raises if the kernels are wrong.
    """
    try:
        if backend.is_tested:
            jax.eval_shape(lambda: work(backend))
            return True
        fused, fused_seconds = _timed(work, backend)
    except Unsupported:
        return False
    plain, plain_seconds = _timed(work, None)
    if not all(map(_agree, fused, plain, strict=True)):
        raise FloatingPointError("they give other results")
    return fused_seconds < plain_seconds


def _timed(work: Work, backend: Backend | None) -> tuple[list[np.ndarray], float]:
    results, times = jax.device_get(jax.tree.leaves(work(backend))), []
    for _ in range(3):
        start = time.perf_counter()
        jax.block_until_ready(work(backend))
        times.append(time.perf_counter() - start)
    return results, min(times)


def _agree(fused: np.ndarray, plain: np.ndarray) -> bool:
    return bool(np.linalg.norm(fused - plain) <= _TOLERANCE * np.linalg.norm(plain))
