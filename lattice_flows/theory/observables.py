"""A theory's observables. Sampling, storage and analysis all read them from the table `STANDARD`.

    fields ──Measured──▶ a number for each draw ──Drawwise──▶ further such numbers ──mean──▶ Derived

Where the action has odd terms, a chain may never see the lesser of two peaks. So we average each field φ with −φ at
their exact weights: the mirror image counts with the share (1 + tanh S_odd)/2, where S_odd is the odd part of S(φ).
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from lattice_flows.theory.base import Symmetry, Theory
from lattice_flows.theory.measurements import FieldBatch, magnetization, magnetization2, structure_factor
from lattice_flows.theory.phi4 import VARYING_PARTS
from lattice_flows.theory.terms import Terms

Columns = Mapping[str, np.ndarray]
"""Numbers for each draw, by name."""


@dataclass(frozen=True)
class Averaged:
    """An observable that has a value on each draw."""

    name: str
    _: KW_ONLY
    slow: bool = False  # the slowest of these sets the number of effective samples
    reported: bool = True


@dataclass(frozen=True)
class Measured(Averaged):
    """Computed from each field while sampling, and stored. `of_fields` must take NumPy and JAX arrays alike.

    Only the action and the virial may depend on the couplings, since reweighting knows how those change.
    """

    of_fields: Callable[[FieldBatch], Any]
    odd_part: Callable[[Columns, Terms], np.ndarray] | None = None  # None if it is even in the field
    exact_mean: float | None = None  # for each component, if an identity fixes it; it then tests the chains


@dataclass(frozen=True)
class Drawwise(Averaged):
    """Computed in the analysis, from what was measured on the same draw."""

    of_draw: Callable[[Columns], np.ndarray]
    with_mirror_image: bool = True  # false for what describes the chains, and not the theory


@dataclass(frozen=True)
class Derived:
    """A function of the others' means, and of other such functions."""

    name: str
    of_means: Callable[[Mapping[str, float], Observables], float]
    _: KW_ONLY
    is_square_root: bool = False  # its error is then far from Gaussian near zero
    why_none: Callable[[Observables], str | None] = lambda _: None


def moment_name(power: int) -> str:
    """Return the name of Σφⁿ/V."""
    return "magnetization" if power == 1 else f"phi{power}"


def odd_density(o: Columns, terms: Terms) -> Any:
    """Return the odd part of some terms for each site, on average, from what was measured."""
    odd = terms.odd()
    varying = sum(o[VARYING_PARTS[power]] for power in odd.varying)
    return sum(value * o[moment_name(power)] for power, value in odd.potential.items()) + varying


def _own_value(name: str) -> Callable[[Columns, Terms], np.ndarray]:
    return lambda o, terms: o[name]


@cache  # compiled code is reused only for the very same functions
def _moment(power: int, *, slow: bool = False) -> Measured:
    odd_part = _own_value(moment_name(power)) if power % 2 else None
    return Measured(moment_name(power), lambda batch: batch.mean(batch.power(power)), odd_part=odd_part, slow=slow)


@cache
def _part(name: str) -> Measured:
    odd_part = _own_value(name) if name == VARYING_PARTS[1] else None
    return Measured(name, lambda batch: batch.parts[name] / batch.volume, odd_part=odd_part, reported=False)


def _why_no_length(of: Observables) -> str | None:
    if of.symmetry.homogeneous and of.theory.space.twisted_axes:
        return "an antiperiodic field has no mode of zero momentum; see the effective mass"
    return of.symmetry.why_no_length


def _correlation_length(o: Mapping[str, float], of: Observables) -> float:
    """The second-moment length, from the connected correlator at the two lowest momenta."""
    side = max(of.theory.shape)
    if side == 1:
        return math.nan
    connected = o["magnetization2"] - (0 if of.symmetry.even else o["magnetization"] ** 2)
    return np.sqrt(of.theory.volume * connected / o["structure_factor"] - 1) / (2 * np.sin(np.pi / side))


STANDARD: tuple[Measured | Drawwise | Derived, ...] = (  # in the order of printing
    Measured("magnetization", lambda b: magnetization(b.phi, b.space)[0], odd_part=_own_value("magnetization")),
    Drawwise("magnetization2", lambda o: o["magnetization"] ** 2, reported=False),
    Drawwise("abs_magnetization", lambda o: abs(o["magnetization"]), slow=True),
    Drawwise("magnetization4", lambda o: o["magnetization2"] ** 2, reported=False),
    Drawwise("positive", lambda o: o["magnetization"] > 0, reported=False, with_mirror_image=False),
    _moment(2, slow=True),
    _moment(4),
    Measured("action_density", lambda batch: batch.action / batch.volume, odd_part=odd_density, slow=True),
    Derived("chi", lambda o, of: of.theory.volume * o["magnetization2"]),
    Derived("chi_abs", lambda o, of: of.theory.volume * (o["magnetization2"] - o["abs_magnetization"] ** 2)),
    Derived("binder", lambda o, of: 1 - o["magnetization4"] / (3 * o["magnetization2"] ** 2)),
    Derived("xi", _correlation_length, is_square_root=True, why_none=_why_no_length),
    Measured("structure_factor", lambda batch: structure_factor(batch.phi, batch.space)),
    Measured(
        "schwinger_dyson",
        lambda batch: batch.virial / batch.volume,
        odd_part=lambda o, terms: odd_density(o, terms.virial()),
        exact_mean=1.0,
    ),
)
_OF_VECTORS = {  # M is then a vector, of which `magnetization` is the first component
    "magnetization2": Measured("magnetization2", lambda b: magnetization2(b.phi, b.space), reported=False),
    "abs_magnetization": Drawwise("abs_magnetization", lambda o: np.sqrt(o["magnetization2"]), slow=True),
}


class Observables:
    """Those of one theory: the standard ones, and what reweighting needs of its action besides."""

    def __init__(self, theory: Theory) -> None:
        self.theory: Theory = theory
        self._terms = theory.terms or Terms()
        standard = {entry.name for entry in STANDARD}
        moments = [_moment(power) for power in sorted(self._terms.potential) if moment_name(power) not in standard]
        entries = [_OF_VECTORS.get(entry.name, entry) if theory.space.is_vector else entry for entry in STANDARD]
        entries += [*moments, *map(_part, theory.part_names)]
        self.names = [entry.name for entry in entries]
        self._drawwise = [entry for entry in entries if isinstance(entry, Drawwise)]
        self.measured = [entry for entry in entries if isinstance(entry, Measured)]
        self.derived = [entry for entry in entries if isinstance(entry, Derived)]
        self.slow = [entry.name for entry in entries if isinstance(entry, Averaged) and entry.slow]
        self.odd_moments = [moment_name(power) for power in sorted({1, *self._terms.odd().potential})]
        self.odd_moments += [VARYING_PARTS[power] for power in self._terms.odd().varying]
        self.reported = [entry.name for entry in entries if isinstance(entry, Derived) or entry.reported]

    @cached_property
    def symmetry(self) -> Symmetry:
        return self.theory.symmetry

    @property
    def has_length(self) -> bool:
        """Whether `xi` has a meaning."""
        return _why_no_length(self) is None

    def columns(self, measured: Columns, more: Callable[[Columns], Columns] = lambda _: {}) -> dict[str, np.ndarray]:
        """Return all that is averaged over the draws, with the further columns that `more` makes of the plain ones.

        The magnetization comes first. Whatever needs a measurement that `measured` lacks is left out.
        """
        plain = dict(measured)
        plain = {"magnetization": plain.pop("magnetization").astype(float, copy=False)} | plain
        plain |= self.drawwise(plain)
        return self.signs_averaged(plain) | dict(more(plain))

    def drawwise(self, measured: Columns) -> dict[str, np.ndarray]:
        """Return those `Drawwise` observables that follow from these measurements."""
        found: dict[str, np.ndarray] = {}
        for entry in self._drawwise:
            try:
                found[entry.name] = entry.of_draw({**measured, **found})
            except KeyError as missing:
                if missing.args[0] not in self.names:  # otherwise these draws only lack that measurement
                    raise
        return found

    def signs_averaged(self, plain: Columns) -> dict[str, np.ndarray]:
        """Return all the columns, averaged over φ and −φ if the action is known to have odd terms."""
        return dict(plain) if self._terms.is_even else {**plain, **self.over_both_signs(plain)}

    def over_both_signs(self, plain: Columns) -> dict[str, np.ndarray]:
        """Return the standard columns that φ → −φ may change, averaged over the two."""
        odd = {e.name: e.odd_part(plain, self._terms) for e in self.measured if e.odd_part and e.name in plain}
        mirrored = {name: plain[name] - 2 * part for name, part in odd.items()}
        drawwise = self.drawwise({**plain, **mirrored})
        mirrored |= {e.name: drawwise[e.name] for e in self._drawwise if e.with_mirror_image and e.name in plain}
        share = (1 + np.tanh(self.theory.volume * odd_density(plain, self._terms))) / 2
        return {
            name: plain[name] + share * np.subtract(image, plain[name], dtype=float) for name, image in mirrored.items()
        }
