"""The settings that suit a theory. The sizes of the flows and the learning rates were found by trial."""

import math
from typing import Any, NamedTuple

from lattice_flows.config.settings import FlowSettings, Settings
from lattice_flows.theory import Theory
from lattice_flows.theory.lattice import Shape, unit_offsets
from lattice_flows.theory.phases import phase_positions
from lattice_flows.theory.space import checked_boundary

_FIELD_BYTES_PER_DRAW = 128  # about as much as the series take
_LAYER_SIZES = ("architecture", "bijection", "depth", "wells", "width", "layers")
"""The keys that fix the shapes of the weights, and so must be those of a model to start from."""
_FOR_THE_SPACE = ("final_sites", "boundary", "by_site", "phases")
"""The keys that follow from the theory, whatever model the flow starts from."""
_BENDING_FAMILIES = {"spline", "mixture"}  # one of these bends in several places already, so it needs no stack
_LEARNING_RATE = 0.008
_ZERO_MODE_STEPS = 200  # enough to split the peak in two, before the layers can settle on one
_FORWARD_KL_STEPS = 2000
_DEEP_BARRIER = 1.25  # from here on, a site's well is better drawn as a choice
_SIZE_KEYS = ("neighbours", "far", "width", "separation")
_SIZES: dict[tuple[int, float], tuple[Any, ...]] = {
    (1, math.inf): ([4], None, [8, 24, 32], [1]),
    (2, 2**11): ([16, 20], [12, 20], [8, 14], [[8, 4], [16, 4]]),
    (2, 2**15): ([16, 20, 32], [12, 20, 32], [9, 19, 34], [[8, 4], [16, 4]]),
    (2, math.inf): ([[20, 12], [32, 24], 40], [[24, 0], [32, 24], 40], [[24, 6], [48, 32], 64], [[8, 4], [16, 4]]),
    (3, 2**10): ([20], [76, 44], [9], [[8, 4], 4]),
    (3, math.inf): ([40, 32], [[216, 152], 288], [[32, 16], 24], [[8, 4]]),
    (4, math.inf): ([40, 32], [280, 224], [12, 8], [[8, 4], 4]),
}
"""By the dimensions and the greatest volume. The more sites, the less error each may have, and the more it may cost.

In two dimensions the near neighbours' non-linear effects matter most, and in more the far ones.
"""
_UNEVEN_NETWORKS = {1: 100, 2: 100, 3: 200, 4: 200}
"""Halving a side that is no power of two leaves unequal gaps. With a network for each, all would learn slowly."""
_WINDOW_SIZES = {"neighbours": [16, 28], "far": [12, 228], "width": [9, 24]}
_WINDOW_CHAINS = {"chains": 64, "thermalization": 160}
_HOPELESS_VOLUME = {1: math.inf, 2: 2**19, 3: 2**18, 4: 2**17}  # where our best flows have an ESS of a few percent
_CHECKERBOARD_NEIGHBOURS = {1: [6], 2: [16], 3: [38], 4: [40]}  # whole shells of the other colour


class Parent(NamedTuple):
    """What the defaults need to know of a model to start from."""

    shape: Shape
    flow: FlowSettings
    components: int

    @classmethod
    def of_stored(cls, config: dict[str, Any]) -> Parent:
        theory = config["theory"]
        return cls(tuple(theory["shape"]), Settings.of_stored(config).flow, theory.get("components", 1))


def resolve(theory: Theory, settings: Settings, parent: Parent | None) -> Settings:
    """Fill every key that follows from the theory, and from the model to start from."""
    flow, train, symmetry = settings.flow, settings.train, theory.symmetry
    even, is_as_it_is = symmetry.even, parent is not None and train.steps == 0
    if parent is not None:
        flow = flow.filled(_inherited(theory, settings, parent, even))
    flow = flow.filled({"architecture": "multiscale", "bijection": ["rational"], "symmetric": even})
    is_open = flow.depth is flow.zero_mode is flow.zero_mode_position is None and not train.zero_mode_steps
    if flow.architecture == "multiscale" and is_open and has_deep_wells(theory):
        flow = flow.filled({"wells": True})
    flow = flow.filled({"zero_mode": not flow.wells})
    if set(flow.bijection or ()) <= _BENDING_FAMILIES:
        flow = flow.filled({"depth": 1})
    is_checkerboard = flow.architecture == "checkerboard"
    flow = flow.filled({"layers": 12} | (_checkerboard(theory) if is_checkerboard else _multiscale(theory, flow)))
    if not is_checkerboard and not is_as_it_is:
        flow = flow.filled(_for_the_space(theory, flow, homogeneous=bool(symmetry.homogeneous)))
        if not settings.flow.neighbours and any(side.bit_count() > 1 for side in theory.shape):
            flow = flow.filled({"networks": _UNEVEN_NETWORKS[_dimensions(theory)]})
    if flow.boundary:
        flow = flow.replace(boundary=list(checked_boundary(flow.boundary, theory.shape, "flow.boundary")))
    _check_architecture(theory, flow)
    if flow.symmetric and not even and train.steps != 0:
        raise ValueError("flow.symmetric is true, but the action is not even in the field; leave that key out")
    if train.zero_mode_steps and not flow.zero_mode:
        raise ValueError("train.zero_mode_steps is set, but flow.zero_mode is false; change one of them")

    if train.ensemble:
        train = train.filled({"steps": _FORWARD_KL_STEPS})
    may_collapse = is_checkerboard and flow.zero_mode and parent is None and train.steps != 0
    # It is good already, or it is deep; or its few coarse sites get so noisy a gradient that their shape can run away.
    is_delicate = parent is not None or is_checkerboard or _dimensions(theory) == 4
    rate = _LEARNING_RATE / 2 if is_delicate else _LEARNING_RATE
    train = train.filled({"learning_rate": rate, "zero_mode_steps": _ZERO_MODE_STEPS if may_collapse else 0})
    thin = 2 ** max(math.ceil(math.log2(4 * theory.size / _FIELD_BYTES_PER_DRAW)), 0)
    return settings.replace(flow=flow, train=train, sample=settings.sample.filled({"thin": thin}))


def for_windows(theory: Theory, settings: Settings) -> Settings:
    """Resolve the keys for umbrella windows. To hold M, the coarse levels must see all that has been drawn."""
    sizes = _WINDOW_SIZES if _dimensions(theory) == 2 and not settings.flow.neighbours else {}
    flow = settings.flow.filled({"symmetric": False, "wells": False, "phases": 1} | sizes)
    if flow.symmetric or flow.phases != 1 or flow.architecture == "checkerboard":
        raise ValueError(
            "a window's flow is multiscale, with one phase and no symmetry; leave those keys of [flow] out"
        )
    train, sample = settings.train.filled({"learning_rate": 0.005}), settings.sample.filled(_WINDOW_CHAINS)
    return resolve(theory, settings.replace(flow=flow, train=train, sample=sample), None)


def _dimensions(theory: Theory) -> int:
    return max(sum(side > 1 for side in theory.shape), 1)


def _checkerboard(theory: Theory) -> dict[str, Any]:
    neighbours = _CHECKERBOARD_NEIGHBOURS[_dimensions(theory)]
    return {"depth": 2, "width": [16], "neighbours": neighbours, "separation": [1], "zero_mode_position": "latent"}


def usual_sizes(theory: Theory) -> dict[str, Any]:
    """Return the keys that size a multiscale flow."""
    fitting = (sizes for (d, most), sizes in _SIZES.items() if d == _dimensions(theory) and theory.volume <= most)
    return dict(zip(_SIZE_KEYS, next(fitting), strict=True))


def _multiscale(theory: Theory, flow: FlowSettings) -> dict[str, Any]:
    """A list of neighbours that is given is the whole stencil, unless far ones are given too."""
    sizes = usual_sizes(theory) | ({"far": None} if flow.neighbours else {})
    return sizes | {"depth": 4 if _barrier(theory) > 0.25 else 3, "zero_mode_position": "field"}


def _for_the_space(theory: Theory, flow: FlowSettings, *, homogeneous: bool) -> dict[str, Any]:
    """Return the keys that only some theories need. The others leave them out."""
    terms, space = theory.terms, theory.space
    boundary = None if space.is_periodic else list(space.boundary)
    if terms is None:
        links, by_site, phases = dict.fromkeys(unit_offsets(space.shape), 1.0), not homogeneous, 1
    else:
        links = {offset: weight for offset, weight in terms.links_on(space.shape).items() if weight}
        by_site = bool(terms.varying or (space.twisted_axes and not terms.is_even))
        phases = len(phase_positions(terms))

    axes_differ = len(set(links.values())) > 1 or len(links) < len(unit_offsets(space.shape))
    sites_differ = by_site or boundary or flow.by_site or flow.boundary
    final_sites = "weighted" if axes_differ or sites_differ else None
    if any(sum(map(abs, offset)) > 1 for offset in links):
        final_sites = "none"
    keys = {"final_sites": final_sites, "boundary": boundary, "by_site": by_site or None}
    return keys | {"phases": phases if phases > 1 else None}


def _check_architecture(theory: Theory, flow: FlowSettings) -> None:
    if flow.architecture == "checkerboard":
        for key in ("wells", "far", "width", "neighbours", "networks", *_FOR_THE_SPACE):
            value = getattr(flow, key)
            if not isinstance(value[0], int) if key in ("width", "neighbours") else value:
                raise ValueError(f"flow.{key} is {value}, which only the multiscale architecture takes")
    if theory.space.is_vector and (flow.wells or flow.architecture == "checkerboard"):
        key = "flow.wells" if flow.wells else "the checkerboard architecture"
        raise ValueError(f"theory.components is {theory.space.components}, but {key} is for a field of one")
    if flow.final_sites in (None, "mean") and (flow.by_site or flow.boundary):
        raise ValueError('flow.final_sites is "mean", which suits only a periodic flow; leave that key out')
    if flow.wells and flow.zero_mode and flow.zero_mode_position == "latent":
        raise ValueError("flow.wells is true, so the zero-mode bijection cannot be latent; change one of them")


def has_deep_wells(theory: Theory) -> bool:
    return not theory.space.is_vector and _barrier(theory) > _DEEP_BARRIER


def _barrier(theory: Theory) -> float:
    """Return the action between a site's two wells, where its neighbours cancel; 0 if it has one, or we cannot tell."""
    if (terms := theory.terms) is None or terms.potential[4] <= 0:
        return 0.0
    stiffness = 2 * sum(terms.links.values()) if terms.links else 2.0
    return min(terms.potential[2] + stiffness, 0) ** 2 / (4 * terms.potential[4])


def is_too_large_for_a_flow(theory: Theory) -> bool:
    return theory.size >= _HOPELESS_VOLUME[_dimensions(theory)]


def _inherited(theory: Theory, settings: Settings, parent: Parent, even: bool) -> dict[str, Any]:
    """Return the flow's keys that come from the model to start from, or say why that model does not suit."""
    flow, name, as_it_is = parent.flow.to_dict(), settings.train.start_from, settings.train.steps == 0
    same_dimensions = len(parent.shape) == len(theory.shape)
    if not same_dimensions or (as_it_is and parent.shape != theory.shape):
        fix = "leave train.steps out to adapt it" if same_dimensions else "the dimensions must agree"
        shapes = f"{list(parent.shape)}, not {list(theory.shape)}"
        raise ValueError(f"train.start_from: {name} is for the lattice {shapes}; {fix}")
    ours = theory.space.components
    if ours != parent.components and (as_it_is or 1 in (ours, parent.components)):
        raise ValueError(f"train.start_from: {name} is for {parent.components} components, not {ours}")
    for key in FlowSettings.model_fields if as_it_is else _LAYER_SIZES:
        given = getattr(settings.flow, key)
        if given is not None and (given or None) != (flow.get(key) or None):
            raise ValueError(
                f"flow.{key} is {given}, but train.start_from: {name} has {flow.get(key, 'none')}; leave that key out"
            )
    if as_it_is:
        return flow
    kept = {key: value for key, value in flow.items() if key not in _FOR_THE_SPACE}
    return kept if even else kept | {"symmetric": False}
