"""What must be set before JAX starts."""

import gc
import json
import os
import platform
from collections.abc import Callable
from importlib.metadata import distribution, version
from pathlib import Path
from typing import Any

import psutil


def use_all_cores(cores: int | None = None) -> None:
    """Give JAX one CPU device for each core, and a private cache of compiled programs.

    Call it before anything uses JAX. Results are right without it, but a CPU then works at the speed of one core.
    Settings that you have given JAX yourself are kept.
    """
    import jax

    chosen = jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in os.environ.get("XLA_FLAGS", "")
    if cores is not None or not chosen:
        process = psutil.Process()
        usable = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count()
        try:
            jax.config.update("jax_num_cpu_devices", cores or usable)
        except RuntimeError as error:
            raise RuntimeError("JAX has started already; call use_all_cores() first, after a restart") from error
    if jax.config.values["jax_compilation_cache_dir"] is None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lattice_flows"
        try:
            cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError:  # compute nodes may have no home to write to, and the cache only saves time
            return
        # JAX runs whatever it finds there, so nobody else may write to it.
        if cache.stat().st_uid == os.getuid() and not cache.stat().st_mode & 0o022 and os.access(cache, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(cache))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)  # we have many below JAX's 1 s


def start_jax(device: str = "auto", cores: int | None = None, join: Callable[[], None] = lambda: None) -> int:
    """Start JAX for a command, on a device that is "auto", "cpu" or "gpu"; return this process's rank.

    `join` connects it to the job's other processes.
    """
    import jax

    use_all_cores(cores)
    if device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    join()
    if device == "gpu" and jax.default_backend() != "gpu":
        raise ValueError(
            "--device gpu was given, but JAX finds no GPU; install a cuda extra, and ask the scheduler for one"
        )
    return jax.process_index()


def forget_compiled_code() -> None:
    """Each compiled program keeps a few hundred memory mappings, and Linux allows a process about 65,000."""
    import jax

    jax.clear_caches()
    gc.collect()


def versions() -> dict[str, str]:
    """Return those of Python and of the packages that a result depends on, and our commit if it is known.

    An installer notes the commit when it installs from a git URL.
    """
    origin = json.loads(distribution("lattice_flows").read_text("direct_url.json") or "{}")
    commit = {"commit": origin["vcs_info"]["commit_id"]} if "vcs_info" in origin else {}
    packages = ("lattice_flows", "jax", "jaxlib", "flax", "optax", "numpy", "h5py")
    return {"python": platform.python_version()} | {name: version(name) for name in packages} | commit


def devices_in_use() -> dict[str, Any]:
    import jax

    return {"kind": jax.devices()[0].device_kind, "count": jax.device_count(), "processes": jax.process_count()}
