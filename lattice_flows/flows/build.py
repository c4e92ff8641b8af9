"""A lattice flow from its settings, and a flow as plain arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from lattice_flows.bijections import StackSpec
from lattice_flows.flows.base import Flow
from lattice_flows.flows.checkerboard import Checkerboard
from lattice_flows.flows.multiscale import Multiscale, plan_tiers
from lattice_flows.flows.tiers import Tier
from lattice_flows.theory.gaussian import FreeField


def build_flow(
    free: FreeField,
    *,
    seed: int,
    architecture: str,
    bijection: Sequence[str],
    depth: int,
    symmetric: bool,
    zero_mode: bool,
    zero_mode_position: str,
    width: Sequence[int],
    neighbours: Sequence[int],
    separation: Sequence[int],
    layers: int,
    arrays: Mapping[str, np.ndarray] | None = None,
) -> Flow:
    """Return an untrained flow that starts near the free field, or the flow that `arrays` were taken from.

    The keywords are the keys of a configuration's [flow] section.
    """
    # Every layer ends in an affine map, so stacking more of those adds nothing.
    families = [bijection[k % len(bijection)] for k in range(max(depth, len(bijection)))]
    common: dict[str, Any] = {
        "stack": StackSpec(tuple(families if set(families) != {"affine"} else ())),
        "symmetric": symmetric,
        "zero_mode": zero_mode_position if zero_mode else None,
        "rng": np.random.default_rng(seed),
    }
    flow: Flow
    if architecture == Checkerboard.architecture:
        flow = Checkerboard(free, layers=layers, neighbours=neighbours[0], width=width[0], **common)
    elif arrays is None:
        tiers, widths = plan_tiers(free.shape, neighbours=neighbours, separation=separation, width=width)
        flow = Multiscale(free, tiers, widths, **common)
    else:
        # The stored masks are used as they are, so a model does not depend on how masks are chosen.
        prefixes = [f"tiers/{k}" for k in range(sum(name.endswith("/tier/sites") for name in arrays))]
        tiers = [Tier(*(arrays[f"{prefix}/tier/{table}"] for table in Tier._fields)) for prefix in prefixes]
        widths = [arrays[f"{prefix}/conditioner/own/taps"].shape[1] - 1 for prefix in prefixes]
        flow = Multiscale(free, tiers, widths, **common)
    if arrays is not None:
        set_arrays(flow, arrays)
    return flow


def get_arrays(module: nnx.Module) -> dict[str, np.ndarray]:
    """Return every weight and table by its path."""
    return {name: np.asarray(variable[...]) for name, variable in _variables(module).items()}


def set_arrays(module: nnx.Module, arrays: Mapping[str, np.ndarray]) -> None:
    """Overwrite every weight and table with what `get_arrays` gave."""
    variables = _variables(module)
    if {name: v.shape for name, v in variables.items()} != {name: a.shape for name, a in arrays.items()}:
        raise ValueError("the stored weights do not fit the flow's settings")
    for name, variable in variables.items():
        variable.set_value(jax.device_put(arrays[name]))


def _variables(module: nnx.Module) -> dict[str, nnx.Variable]:
    nodes = nnx.iter_graph(module)
    return {"/".join(map(str, path)): node for path, node in nodes if isinstance(node, nnx.Variable)}
