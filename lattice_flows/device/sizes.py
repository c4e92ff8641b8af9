"""How much work a device gets at a time. None of this changes a flow's density.

A CPU is fastest on what stays near its cache, and its sizes are from timing. An accelerator needs far more to be busy,
and its sizes are untuned.
"""

import jax
import numpy as np

from lattice_flows.device.compiling import device_memory

SITES_IN_A_PIECE = 64
"""The most sites that one network evaluates at once; with the batch, their activations stay in a CPU's cache."""
SITES_IN_A_CALL = 2**21
"""What one device draws before the host gets a turn: about a tenth of a second on a CPU."""
CPU_TRAINING_BATCH = 32
"""An accelerator's larger batch takes no longer than this one on a CPU."""
_SAMPLING_BYTES, _TRAINING_BYTES = 256, 1024  # that are allowed for each site of each field
_SITES_IN_A_BATCH = 2**26  # on a GPU; more are no faster
_THREADS = 128  # that a GPU's kernel runs together
_LANES = 16  # of a CPU's widest registers; fewer fields take as long


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def busy_chains() -> int:
    """Return the number of chains that fills the vector lanes or the threads of all devices."""
    return jax.device_count() * (_LANES if _on_cpu() else _THREADS)


def sampling_batch(volume: int) -> int:
    """Return the proposals that one device makes at a time."""
    if _on_cpu():
        return int(np.clip(2**17 // volume, 64, 1024))  # half a megabyte of fields
    return int(np.clip(min(device_memory() // _SAMPLING_BYTES, _SITES_IN_A_BATCH) // volume, 1, 2**16))


def training_batch(volume: int) -> int:
    """Return the fields in one training step, over all devices. A small batch learns most from each field."""
    if _on_cpu():
        return max(CPU_TRAINING_BATCH // (1 if volume <= 2048 else 2), _LANES * jax.device_count())
    fitting = device_memory() // (_TRAINING_BYTES * volume)
    return jax.device_count() * int(np.clip(min(2**20 // volume // _THREADS * _THREADS or _THREADS, fitting), 16, 1024))


def kernels_fit(volume: int, *, for_gradients: bool) -> bool:
    """Whether a device has room for the fewest fields that its kernels work on. A GPU's take many at once."""
    return _on_cpu() or _THREADS * volume * (_TRAINING_BYTES if for_gradients else _SAMPLING_BYTES) < device_memory()


def trial_batch(volume: int) -> int:
    """Return the fields on which fused kernels are compared with plain JAX."""
    return 32 if _on_cpu() else int(np.clip(2**21 // volume, 16, 1024))


def steps_in_a_turn() -> int:
    """Return how many steps of a scan over the draws to compile as one. On an accelerator, each turn is a launch."""
    return 1 if _on_cpu() else 32


def round_cost(pieces: np.ndarray, sites: np.ndarray) -> np.ndarray:
    """Return the time of one turn of a flow's loop, over so many pieces of so many sites, in units of one site's.

    The turn itself costs as much as three sites. Several pieces make a batched matrix product, which costs one
    site more for each piece, and a fifth more for each site.
    """
    return 3 + np.where(pieces == 1, sites, pieces * (1 + 1.2 * sites))
