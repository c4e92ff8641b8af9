"""The audit: reference chains that know nothing of the flow, excursions from them, and the flow's weights of both.

The weights of a flow's own proposals cannot reveal what it misses. Those of the reference chains' fields can, and
the excursions reach what is too rare for those chains too. `analysis.audit` reads the result.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PRNGKeyArray

from lattice_flows.sampling.excursions import Scout
from lattice_flows.sampling.parallel import Packed, on_chains, stream
from lattice_flows.sampling.sampler import Block, Sampler
from lattice_flows.sampling.state import Observables, Target
from lattice_flows.theory import Theory
from lattice_flows.theory.landscape import Landscape
from lattice_flows.theory.lattice import longest_axes

Arrays = dict[str, np.ndarray]
Pause = Callable[[Callable[[], Arrays]], None]
"""Called now and then with a function that returns the arrays from which an audit can go on."""

_EXCURSION_STRIDE = 16  # draws between the fields that excursions start from
_COMMON = 0.05  # a sector with a larger share shows in the reference chains, and needs no excursions
_MAX_MISMATCH = 0.02


def _sizes(volume: int) -> tuple[int, int, int]:
    """Return the chains, the draws of each, and their thermalization, which near a critical point grows slowly."""
    chains = 32 if volume <= 2**12 else 16
    return chains, int(np.clip(2**21 // (chains * volume), 16, 128)), round(160 * max(volume / 2**12, 1) ** 0.2)


def audit(
    theory: Theory,
    model: Any,
    landscape: Landscape,
    seed: int,
    saved: Mapping[str, np.ndarray],
    pause: Pause,
    observables: Observables | None = None,
) -> Arrays:
    """Return the audit's arrays, which all begin with the chain. Without a model, the weights are NaN.

    `saved` is empty, or what `pause` was offered in an earlier call.
    """
    (chains, draws, thermalization), key = _sizes(theory.volume), stream(seed, "audit")
    settings = {"chains": chains, "batch": 1, "thermalization": thermalization, "thin": 1}
    sampler = Sampler(theory, None, algorithm="hmc", landscape=landscape, key=key, observables=observables, **settings)
    problem, scout = Packed.of((Target.of(theory, observables), model)), None
    found: dict[str, list[np.ndarray]] = defaultdict(list)
    found |= {name.removeprefix("found/"): list(rows) for name, rows in saved.items() if name.startswith("found/")}

    def note(prefix: str, values: Arrays) -> None:
        for name, value in values.items():
            found[prefix + name].append(value)

    def export(block: Block) -> Arrays:
        so_far = {f"found/{name}": np.array(rows) for name, rows in found.items()}
        return sampler.export(block.state) | so_far | {"next_draw": np.array(block.stop)}

    for block in sampler.blocks(sampler.restore(saved or None), int(saved.get("next_draw", -thermalization)), draws):
        for number, phi in enumerate(block.series["fields/phi"].swapaxes(0, 1), block.first):
            own, _, values = on_chains(_weigh, problem, key, number, phi)
            del values["slice_power"]
            note("", values | {"log_weight": own} | _slice_moments(phi))
            if number % _EXCURSION_STRIDE == 0:
                scout = scout or Scout(theory, landscape.terrain, sampler.tuning(block.state), key)
                for kind, (moved, log_share) in scout.excursions(phi, number).items():
                    values = on_chains(_weigh, problem, key, number, moved.astype(np.float32))[2]
                    note(f"excursions/{kind}/", values | {"log_share": log_share})
        pause(partial(export, block))
    arrays = _condensed({name: np.stack(rows, 1) for name, rows in found.items()})
    return arrays | {"start": landscape.starts(chains), "signature": theory.signature[None]}


def check_consistency(theory: Theory, model: Any) -> None:
    """Raise unless `sample` and `log_prob` give the same density on the devices in use."""
    blank = np.zeros((_sizes(theory.volume)[0], *theory.shape), np.float32)
    mismatch = on_chains(_weigh, Packed.of((Target.of(theory, None), model)), stream(0, "audit"), 0, blank)[1]
    typical = np.median(np.where(np.isnan(mismatch), np.inf, abs(mismatch)))
    if typical > _MAX_MISMATCH:
        raise FloatingPointError(
            f"the flow's sample and log_prob differ by {typical:.2g} in log q on {jax.local_devices()[0].device_kind}, "
            "so its draws would be wrong; train anew, or set sample.algorithm=hmc"
        )


def _weigh(objects: tuple[Target, Any], key: PRNGKeyArray, given: Array) -> tuple[Array, Array, dict[str, Array]]:
    """Return the log-weights of fresh proposals, their log_prob less their log q, and the given fields' values."""
    target, model = objects
    fields = target.chains(given)
    values = {"slice_power": fields.values.pop("slice_power")}
    values |= {f"observables/{name}": value for name, value in fields.values.items()}
    if model is None:
        nothing = jnp.full(len(given), jnp.nan)
        return nothing, nothing, values | {"target_log_weight": nothing}
    phi, log_q = model.sample(key, len(given))
    own_log_prob, log_prob = model.log_prob(jnp.concatenate([phi.astype(given.dtype), given])).reshape(2, -1)
    own, theirs = -target.action(phi.astype(float)) - log_q, fields.log_weight - log_prob
    values["target_log_weight"] = jnp.where(jnp.isfinite(theirs), theirs, jnp.inf)
    return jnp.where(jnp.isfinite(own), own, -jnp.inf), own_log_prob - log_q, values


def _slice_moments(phi: np.ndarray) -> Arrays:
    """Return the second and fourth moments of the mean over a slice, whose ratio shows whether it has two peaks."""
    means = np.moveaxis(phi, 1 + longest_axes(phi.shape[1:])[0], 1).reshape(len(phi), max(phi.shape[1:]), -1).mean(2)
    return {"slice_moments": np.stack([(means.astype(float) ** n).mean(1) for n in (2, 4)], 1)}


def _condensed(arrays: Arrays) -> Arrays:
    """Drop the excursions into common sectors, and average what is only needed on average."""
    arrays["slice_moments"] = arrays["slice_moments"].mean(1)
    for prefix in [name.removesuffix("log_share") for name in arrays if name.endswith("log_share")]:
        share = np.exp(np.minimum(arrays[f"{prefix}log_share"], 50))
        if 0 < share.mean() < _COMMON:
            power = np.nan_to_num(arrays[f"{prefix}slice_power"])
            arrays[f"{prefix}slice_power"] = np.tensordot(share / share.sum(), power)[None]
        else:
            arrays = {name: array for name, array in arrays.items() if not name.startswith(prefix)}
    return arrays
