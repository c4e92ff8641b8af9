"""A flow's weights seen from both sides, and the check that its two directions agree."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from lattice_flows.sampling.parallel import (
    QUICK_COMPILE,
    SHARED,
    SPLIT,
    Packed,
    all_devices,
    device_key,
    place,
    precise,
    stream,
    to_host,
)
from lattice_flows.sampling.sampler import Block, Sampler
from lattice_flows.theory import Theory
from lattice_flows.theory.gaussian import FreeField

_CHAINS, _THERMALIZATION, _THIN = 16, 160, 2
_MAX_MISMATCH = 0.02


class Audit(NamedTuple):
    """Log-weights of the flow's own proposals, and of HMC chains that know nothing of it, as (chain, draw).

    Only the second kind can reveal a region that the flow misses.
    """

    log_weight: np.ndarray
    target_log_weight: np.ndarray


def audit(
    theory: Theory,
    model: Any,
    free: FreeField,
    seed: int,
    saved: Mapping[str, np.ndarray],
    pause: Callable[[Callable[[], dict[str, np.ndarray]]], None],
) -> Audit:
    """Weigh a thousand fields from each side; fewer on large lattices.

    `pause` is called now and then with a function that returns arrays, from which `saved` goes on if not empty.
    """
    draws, key = _THIN * int(np.clip(2**19 // theory.volume, 16, 64)), stream(seed, "audit")
    settings = {"chains": _CHAINS, "batch": 1, "thermalization": _THERMALIZATION, "thin": _THIN}
    sampler = Sampler(theory, None, algorithm="hmc", free=free, key=key, observables=None, **settings)
    problem, weighed = Packed.of((theory.action_pytree(), model)), list(saved.get("weighed", []))

    def export(block: Block) -> dict[str, np.ndarray]:
        return sampler.export(block.state) | {"next_draw": np.array(block.stop), "weighed": np.array(weighed)}

    for block in sampler.blocks(sampler.restore(saved or None), int(saved.get("next_draw", -_THERMALIZATION)), draws):
        for phi in block.series["fields/phi"].swapaxes(0, 1):
            weighed.append(_weigh(problem, key, len(weighed), phi))
        pause(partial(export, block))
    own, _, target = np.stack(weighed, axis=-1)
    return Audit(np.where(np.isfinite(own), own, -np.inf), np.where(np.isfinite(target), target, np.inf))


def check_consistency(theory: Theory, model: Any) -> None:
    """Raise unless `sample` and `log_prob` give the same density on the devices in use."""
    problem = Packed.of((theory.action_pytree(), model))
    _, mismatch, _ = _weigh(problem, stream(0, "audit"), 0, np.zeros((_CHAINS, *theory.shape), np.float32))
    typical = np.median(np.where(np.isnan(mismatch), np.inf, abs(mismatch)))
    if typical > _MAX_MISMATCH:
        raise FloatingPointError(
            f"the flow's sample and log_prob differ by {typical:.2g} in log q on {jax.local_devices()[0].device_kind}, "
            "so its draws would be wrong; train anew, or set sample.algorithm=hmc"
        )


def _weigh(problem: Packed, key: np.ndarray, index: int, phi: np.ndarray) -> np.ndarray:
    mesh = all_devices()
    padded = place(phi[np.arange(-(-len(phi) // mesh.size) * mesh.size) % len(phi)], SPLIT)
    with precise():
        return np.array(to_host(_weights(mesh, problem, key, index, padded)))[:, : len(phi)]


@partial(jax.jit, static_argnums=0, compiler_options=QUICK_COMPILE)
def _weights(mesh: Mesh, problem: Packed, raw_key: Array, index: Array, given: Array) -> tuple[Array, Array, Array]:
    """Return the log-weights of fresh proposals, their log_prob less their log q, and the given fields' log-weights."""

    def local(problem: Packed, raw_key: Array, index: Array, given: Array) -> tuple[Array, Array, Array]:
        action, model = problem.unpack()
        phi, log_q = model.sample(device_key(raw_key, 0, index), len(given))
        both = jax.numpy.concatenate([phi.astype(given.dtype), given])
        log_p, log_prob = -action(both.astype(float)).reshape(2, -1), model.log_prob(both).reshape(2, -1)
        return log_p[0] - log_q, log_prob[0] - log_q, log_p[1] - log_prob[1]

    specs = (SHARED, SHARED, SHARED, SPLIT)
    return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=SPLIT, check_vma=False)(
        problem, raw_key, index, given
    )
