"""The shipped model that a run starts from, if its configuration does not say.

Up to the field's normalization, φ⁴ theory has two couplings: κ and λ of the hopping convention. A model suits a theory
if both are about as far from being ordered, and it suits the better, the more alike their λ and their lattices are.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from lattice_flows.config.defaults import has_deep_wells, usual_sizes
from lattice_flows.config.presets import presets, pretrained
from lattice_flows.config.reading import read_values
from lattice_flows.config.settings import Settings
from lattice_flows.storage.attributes import ModelAttributes
from lattice_flows.storage.files import Reader
from lattice_flows.theory import Phi4, Theory

_LEAST_SIDE = 8  # a smaller lattice has too few levels in common with any model, and learns quickly by itself
_ALIKE_ORDER = 1.3  # the greatest ratio of two theories' `order`; further off, the free field is the better start


class _Couplings(NamedTuple):
    kappa: float
    lam: float

    @classmethod
    def of(cls, theory: Phi4) -> _Couplings:
        """With φ = χ √(κ/a), the action a (∇φ)² + b φ² + c φ⁴ has λ = c κ²/a² and 1 − 2λ − 2dκ = b κ/a."""
        terms = theory.terms
        a, b, c = max(terms.links.values()), terms.potential[2], terms.potential[4]
        linear, quadratic = 2 * len(theory.shape) + b / a, 2 * c / a**2
        kappa = 2 / (linear + math.sqrt(linear**2 + 4 * quadratic))
        return cls(kappa, quadratic * kappa**2 / 2)

    @property
    def lone_variance(self) -> float:
        """⟨χ²⟩ of a site without links."""
        chi2 = np.linspace(0, 4, 400) ** 2
        return float(np.average(chi2, weights=np.exp(-chi2 - self.lam * (chi2 - 1) ** 2)))

    @property
    def order(self) -> float:
        """Mean-field theory is critical where this is 1/(4d)."""
        return self.kappa * self.lone_variance


def with_shipped_start(theory: Theory, given: Settings) -> Settings:
    """Fill `train.start_from` if a shipped model suits, and the user has not said what the flow is to be."""
    train = given.train
    if given.flow.to_dict() or train.start_from or train.ensemble or train.steps == 0 or train.zero_mode_steps:
        return given
    own = next((name for name, other in _shipped().items() if other == theory), None)
    if own:
        return given.replace(train=train.replace(start_from=own, steps=train.steps if train.to_dict() else 0))
    distances = {name: _distance(theory, other) for name, other in _shipped().items()}
    near = sorted((name for name in distances if distances[name] < math.inf), key=distances.__getitem__)
    suitable = (name for name in near if _width(name) == usual_sizes(theory)["width"])
    return given.replace(train=train.replace(start_from=next(suitable, None)))


def _distance(theory: Theory, shipped: Phi4) -> float:
    if not isinstance(theory, Phi4) or len(theory.shape) != len(shipped.shape) or min(theory.shape) < _LEAST_SIDE:
        return math.inf
    if theory.labels or set(theory.terms.potential) - {1, 2, 4} or has_deep_wells(theory) != has_deep_wells(shipped):
        return math.inf
    ours, theirs = _Couplings.of(theory), _Couplings.of(shipped)
    in_order = abs(math.log(ours.order / theirs.order))
    if in_order > math.log(_ALIKE_ORDER):
        return math.inf
    # The weights, found by trial, say how much further training each difference costs.
    in_lattice = np.abs(np.log2(np.divide(theory.shape, shipped.shape))).mean()
    return float(in_lattice + 4 * in_order + abs(math.sqrt(ours.lam) - math.sqrt(theirs.lam)))


@cache
def _shipped() -> dict[str, Phi4]:
    """Return the theory of each preset that is nothing but a theory and its model."""
    values = {name: read_values(path) for name, path in presets().items() if name in pretrained()}
    return {name: Phi4(**keys["theory"]) for name, keys in values.items() if keys.keys() == {"theory"}}


@cache
def _width(name: str) -> Any:
    with Reader(pretrained()[name], ModelAttributes) as reader:
        return reader.attrs.config["flow"]["width"]
