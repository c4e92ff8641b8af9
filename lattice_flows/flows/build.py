"""A lattice flow from its settings."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lattice_flows.bijections import StackSpec
from lattice_flows.flows.base import Flow
from lattice_flows.flows.checkerboard import Checkerboard
from lattice_flows.flows.halves import plan_halves
from lattice_flows.flows.multiscale import Multiscale
from lattice_flows.flows.plan import MAX_NETWORKS, ByLevel, plan_tiers
from lattice_flows.theory.gaussian import FreeField
from lattice_flows.theory.space import Space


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
    width: ByLevel,
    neighbours: ByLevel,
    separation: ByLevel,
    layers: int,
    far: ByLevel = (0,),
    wells: bool = False,
    final_sites: str = "mean",
    boundary: Sequence[str] = (),
    by_site: bool = False,
    networks: int = MAX_NETWORKS,
    phases: int = 1,
    phase_starts: Sequence[FreeField] = (),
) -> Flow:
    """Return an untrained flow that starts near the free field. The keywords are those of [flow], and the seed.

    With several phases, `phase_starts` are their free fields.
    """
    families = [bijection[k % len(bijection)] for k in range(max(depth, len(bijection)))]
    if set(families) == {"affine"}:  # a site function ends in an affine map, so more of those add nothing
        families = []
    common: dict[str, Any] = {
        "stack": StackSpec(families),
        "symmetric": symmetric,
        "zero_mode": zero_mode_position if zero_mode else None,
        "rng": np.random.default_rng(seed),
    }
    if architecture == "checkerboard":
        assert isinstance(neighbours[0], int) and isinstance(width[0], int)
        return Checkerboard(free, plan_halves(free.shape, neighbours[0]), layers=layers, width=width[0], **common)
    tiers = plan_tiers(
        free.shape,
        neighbours=neighbours,
        far=far,
        separation=separation,
        width=width,
        final=final_sites,
        networks=networks,
    )
    space = Space(free.shape, free.components, tuple(boundary))
    return Multiscale(phase_starts or [free] * phases, space, tiers, wells=wells, by_site=by_site, **common)
