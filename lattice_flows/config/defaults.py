"""The settings that suit a theory. The sizes of the flows and the learning rates were found by trial."""

import math
from typing import Any, NamedTuple

from lattice_flows.config.settings import FlowSettings, Settings
from lattice_flows.theory import Theory
from lattice_flows.theory.lattice import Shape

_FIELD_BYTES_PER_DRAW = 128  # about as much as the series take
_LAYER_SIZES = ("architecture", "bijection", "depth", "width", "layers")
"""The keys that fix the shapes of the weights, and so must be those of a model to start from."""
_BENDING_FAMILIES = {"spline", "mixture"}  # one of these bends in several places already, so it needs no stack
_LEARNING_RATE = 0.008
_ZERO_MODE_STEPS = 200  # enough to split the peak in two, before the layers can settle on one
_FORWARD_KL_STEPS = 2000
# By the number of dimensions. A stencil reaches three to four spacings far in two dimensions, and less far in more.
_MULTISCALE_NEIGHBOURS = {1: [4], 2: [32, 48], 3: [64], 4: [128]}
_MULTISCALE_SEPARATION = {1: [1], 2: [8, 4], 3: [4], 4: [4]}
_CHECKERBOARD_NEIGHBOURS = {1: [6], 2: [16], 3: [38], 4: [40]}  # whole shells of the other colour


class Parent(NamedTuple):
    """What the defaults need to know of a model to start from."""

    shape: Shape
    flow: FlowSettings

    @classmethod
    def of_stored(cls, config: dict[str, Any]) -> Parent:
        return cls(tuple(config["theory"]["shape"]), Settings.of_stored(config).flow)


def resolve(theory: Theory, settings: Settings, parent: Parent | None) -> Settings:
    """Fill every key that follows from the theory, and from the model to start from."""
    flow, train, even = settings.flow, settings.train, theory.symmetry.even
    if parent is not None:
        flow = flow.filled(_inherited(theory, settings, parent, even))
    flow = flow.filled({"architecture": "multiscale", "bijection": ["rational"], "symmetric": even, "zero_mode": True})
    if set(flow.bijection or ()) <= _BENDING_FAMILIES:
        flow = flow.filled({"depth": 1})
    is_checkerboard = flow.architecture == "checkerboard"
    flow = flow.filled({"layers": 12} | (_checkerboard(theory) if is_checkerboard else _multiscale(theory)))
    if flow.symmetric and not even and train.steps != 0:
        raise ValueError("flow.symmetric is true, but the action is not even in the field; leave that key out")
    if train.zero_mode_steps and not flow.zero_mode:
        raise ValueError("train.zero_mode_steps is set, but flow.zero_mode is false; change one of them")

    if train.ensemble:
        train = train.filled({"steps": _FORWARD_KL_STEPS})
    may_collapse = is_checkerboard and flow.zero_mode and parent is None and train.steps != 0
    is_delicate = parent is not None or is_checkerboard  # it is good already, or it is deep
    rate = _LEARNING_RATE / 2 if is_delicate else _LEARNING_RATE
    train = train.filled({"learning_rate": rate, "zero_mode_steps": _ZERO_MODE_STEPS if may_collapse else 0})
    thin = 2 ** max(math.ceil(math.log2(4 * theory.volume / _FIELD_BYTES_PER_DRAW)), 0)
    return settings.replace(flow=flow, train=train, sample=settings.sample.filled({"thin": thin}))


def _dimensions(theory: Theory) -> int:
    return max(sum(side > 1 for side in theory.shape), 1)


def _checkerboard(theory: Theory) -> dict[str, Any]:
    neighbours = _CHECKERBOARD_NEIGHBOURS[_dimensions(theory)]
    return {"depth": 2, "width": [16], "neighbours": neighbours, "separation": [1], "zero_mode_position": "latent"}


def _multiscale(theory: Theory) -> dict[str, Any]:
    return {
        "depth": 4 if _has_barrier(theory) else 3,
        "width": [8, 24, 32],  # the finest level has the most sites, and the simplest densities
        "neighbours": _MULTISCALE_NEIGHBOURS[_dimensions(theory)],
        "separation": _MULTISCALE_SEPARATION[_dimensions(theory)],
        "zero_mode_position": "field",
    }


def _has_barrier(theory: Theory) -> bool:
    """Whether a site has two clear wells even between neighbours that cancel: the barrier is then above ¼."""
    if (terms := theory.terms) is None:
        return False
    stiffness = 2 * len(theory.shape) * max(terms.links.values(), default=1.0)
    return terms.potential[2] + stiffness < -math.sqrt(abs(terms.potential[4]))


def _inherited(theory: Theory, settings: Settings, parent: Parent, even: bool) -> dict[str, Any]:
    """Return the flow's keys that come from the model to start from, or say why that model does not suit."""
    flow, name, as_it_is = parent.flow.to_dict(), settings.train.start_from, settings.train.steps == 0
    same_dimensions = len(parent.shape) == len(theory.shape)
    if not same_dimensions or (as_it_is and parent.shape != theory.shape):
        fix = "leave train.steps out to adapt it" if same_dimensions else "the dimensions must agree"
        shapes = f"{list(parent.shape)}, not {list(theory.shape)}"
        raise ValueError(f"train.start_from: {name} is for the lattice {shapes}; {fix}")
    for key in flow if as_it_is else _LAYER_SIZES:
        if getattr(settings.flow, key) not in (None, flow[key]):
            raise ValueError(
                f"flow.{key} is {getattr(settings.flow, key)}, but train.start_from: {name} has {flow[key]}; "
                "leave that key out"
            )
    return flow if as_it_is or even else flow | {"symmetric": False}


def training_steps(variance: float, *, cost: float) -> int:
    """Choose the length of training from var(log w) after the pilot; `cost` is one step's work, in sites drawn.

    The worse the flow, the longer it trains: up to 12,000 steps, or about 10⁹ sites drawn, which take one core four
    minutes. But it always takes 1,000 steps, however long those last.
    """
    affordable = min(1.2e9 / cost, 12_000)
    return 100 * round(max(min(4000 * variance, affordable), 1000) / 100)
