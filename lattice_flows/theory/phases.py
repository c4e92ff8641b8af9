"""The phases between which a theory may have a first-order transition."""

import math

from lattice_flows.theory.terms import Terms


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
