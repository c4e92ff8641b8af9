"""The phases between which a theory may have a first-order transition."""

import math
from dataclasses import replace

from lattice_flows.theory.gaussian import FreeField, fit_free_field, variational_free_energy
from lattice_flows.theory.phi4 import Phi4
from lattice_flows.theory.terms import Terms

_FIT_VOLUME = 64
_WIDENINGS, _HALVINGS = 8, 10  # of the range in which the coupling is sought


def phase_positions(terms: Terms) -> list[float]:
    """Return about how large the field is in each phase, the ordered one first. Most theories have just one.

    With a negative φ⁴ and a positive φ⁶, the potential has a well at 0 and an outer one. Fluctuations shift the φ²
    term, so we go by where the outer well lies when the two are equally deep, if it is not further out already.
    """
    square, quartic, sextic = (terms.potential.get(power, 0.0) for power in (2, 4, 6))
    if not quartic < 0 < sextic:
        return [0.0]
    outer = (-quartic + math.sqrt(max(quartic**2 - 3 * square * sextic, quartic**2 / 4))) / (3 * sextic)
    return [math.sqrt(outer), 0.0]


def gaussian_coexistence(theory: Phi4, key: str) -> tuple[float, float]:
    """Return the mass or kappa at which the best free field turns ordered, and that ordered field's mean.

    A small periodic lattice will do for so rough a guess.
    """
    small = [min(side, math.ceil(_FIT_VOLUME ** (1 / len(theory.shape)))) for side in theory.shape]
    theory = replace(theory, shape=tuple(small), boundary="periodic", h=theory.couplings.get("h", 0.0))

    def best_fit(x: float) -> FreeField:
        here = theory.with_values({key: coupling(x)})
        fits = [fit_free_field(here, position) for position in phase_positions(here.terms)]
        return min(fits, key=lambda fit: variational_free_energy(here, fit))

    def coupling(x: float) -> float:
        """The larger x, the less order."""
        given = theory.couplings[key]
        return given * math.exp(-x) if key == "kappa" else given + x * max(abs(given), 1)

    def is_ordered(x: float) -> bool:
        fit = best_fit(x)
        return abs(fit.mean) > fit.rms / 2

    low, high = -0.25, 0.25
    for _ in range(_WIDENINGS):
        if not is_ordered(low):
            low, high = 2 * low, low
        elif is_ordered(high):
            low, high = high, 2 * high
        else:
            break
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (middle, high) if is_ordered(middle) else (low, middle)
    return coupling(high), abs(best_fit(low).mean)
