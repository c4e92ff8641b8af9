"""The φ⁴ action: its three conventions, and the further terms that may be added to any of them."""

import math
from collections.abc import Callable, Collection
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, NamedTuple

from lattice_flows.theory.base import Action, Symmetry, Theory
from lattice_flows.theory.lattice import Shape, unit_offsets
from lattice_flows.theory.terms import Terms


class Convention(NamedTuple):
    """Two couplings, the action of one site in words, and how it reads as a (∇φ)² + b φ² + c φ⁴."""

    keys: tuple[str, str]
    text: str
    coefficients: Callable[[float, float, int], tuple[float, float, float]]  # (couplings, dimensions) -> a, b, c


CONVENTIONS = (
    Convention(
        ("m2", "lam"),
        "sum_mu (phi(x+mu) - phi(x))^2 + m2 phi^2 + lam phi^4",
        lambda m2, lam, d: (1.0, m2, lam),
    ),
    Convention(
        ("mu2", "g"),
        "1/2 sum_mu (phi(x+mu) - phi(x))^2 + 1/2 mu2 phi^2 + g/4 phi^4",
        lambda mu2, g, d: (0.5, mu2 / 2, g / 4),
    ),
    Convention(
        ("kappa", "lam"),
        "-2 kappa sum_mu phi(x) phi(x+mu) + (1 - 2 lam) phi^2 + lam phi^4",
        lambda kappa, lam, d: (kappa, 1 - 2 * lam - 2 * d * kappa, lam),
    ),
)


class FurtherTerm(NamedTuple):
    """What a coupling adds to the action of one site: in words, and for a coupling of 1 on a given lattice."""

    text: str
    terms: Callable[[Shape], Terms]


def further(text: str, terms: Callable[[Shape], Terms]) -> Any:
    """Declare a keyword of `Phi4` that is 0 by default. It is then a key of [theory] too."""
    return field(default=0.0, metadata={"term": FurtherTerm(text, terms)})


@dataclass(frozen=True)
class Phi4(Theory):
    """φ⁴ theory. The couplings given choose the convention: (m2, lam), (mu2, g) or (kappa, lam).

    An external field `h` adds −h φ per site.
    """

    _: KW_ONLY
    m2: float | None = None
    mu2: float | None = None
    kappa: float | None = None
    lam: float | None = None
    g: float | None = None
    h: float = further("- h phi", lambda shape: Terms(potential={1: -1.0}))

    def __post_init__(self) -> None:
        super().__post_init__()
        for key, value in self.couplings.items():
            if not math.isfinite(value):
                raise ValueError(f"theory.{key} is {value}; give a finite number")
            object.__setattr__(self, key, float(value))
        given = [key for key in self.couplings if key not in FURTHER_TERMS]
        if convention_of(given) is None:
            named = " and ".join(f"theory.{key}" for key in given) or "no coupling"
            raise ValueError(f"{named} given, which is no convention; give m2 and lam, mu2 and g, or kappa and lam")
        if self.kappa is not None and self.kappa <= 0:
            raise ValueError(f"theory.kappa is {self.kappa:g}; make it positive")
        if not self.terms.bounds_the_field(self.shape):
            raise ValueError(self._why_unbounded())

    def _why_unbounded(self) -> str:
        mass_key, quartic_key = self.convention.keys
        mass, quartic = self.couplings[mass_key], self.couplings[quartic_key]
        if quartic < 0:
            return f"theory.{quartic_key} is {quartic:g}, so the action has no lower bound; make it positive"
        if not self._main_terms().bounds_the_field(self.shape):
            fix = f"{mass_key} positive" if self.kappa is None else f"kappa less than {0.5 / len(self.shape):g}"
            return (
                f"theory.{quartic_key} is 0 and theory.{mass_key} is {mass:g}, so the action does not bound "
                f"the field; make {quartic_key} positive or {fix}"
            )
        added = " and ".join(f"theory.{key} = {value:g}" for key, value in self._further_couplings.items())
        return f"with {added} the action has no lower bound; its highest power must be even, and count positive"

    @property
    def couplings(self) -> dict[str, float]:
        """The two of the convention, and those of all further terms, which may be 0."""
        return {key: getattr(self, key) for key in COUPLINGS if getattr(self, key) is not None}

    @property
    def _further_couplings(self) -> dict[str, float]:
        return {key: self.couplings[key] for key in FURTHER_TERMS if self.couplings[key]}

    @property
    def convention(self) -> Convention:
        found = convention_of(self.couplings)
        assert found is not None
        return found

    @property
    def terms(self) -> Terms:
        terms = self._main_terms()
        for key, value in self._further_couplings.items():
            terms = terms.plus(FURTHER_TERMS[key].terms(self.shape), times=value)
        return terms

    def _main_terms(self) -> Terms:
        mass, quartic = (self.couplings[key] for key in self.convention.keys)
        a, b, c = self.convention.coefficients(mass, quartic, len(self.shape))
        return Terms(dict.fromkeys(unit_offsets(self.shape), a), {2: b, 4: c})

    @property
    def symmetry(self) -> Symmetry:
        return Symmetry(even=not self.terms.odd(), homogeneous=True, isotropic=self.terms.is_isotropic(self.shape))

    @property
    def formula(self) -> str:
        values = ", ".join(f"{key} = {value!r}" for key, value in self.to_dict().items() if key != "shape")
        return f"{formula_of(self.to_dict())}, {values}"

    def to_dict(self) -> dict[str, Any]:
        main = {key: self.couplings[key] for key in self.convention.keys}
        return {"shape": list(self.shape), **main, **self._further_couplings}

    def action(self, phi: Any) -> Any:
        if phi.shape[1:] != self.field_shape:
            raise ValueError(f"the action takes fields of shape (batch, *{self.field_shape}), not {phi.shape}")
        return self.terms.action(phi)

    def action_pytree(self) -> Action:
        from jax.tree_util import Partial  # here, so that analysis does not wait for JAX

        return Partial(Terms.action, self.terms)


COUPLINGS = tuple(entry.name for entry in fields(Phi4) if entry.kw_only)
"""Every key of [theory] but the shape."""
FURTHER_TERMS: dict[str, FurtherTerm] = {entry.name: entry.metadata["term"] for entry in fields(Phi4) if entry.metadata}


def convention_of(keys: Collection[str]) -> Convention | None:
    """Return the convention whose two couplings are among the keys, with no other convention's beside them."""
    given = {key for key in keys if key in COUPLINGS and key not in FURTHER_TERMS}
    return next((convention for convention in CONVENTIONS if given == set(convention.keys)), None)


def formula_of(keys: Collection[str]) -> str:
    """Write the action that has these couplings, without their values."""
    convention = convention_of(keys)
    parts = [convention.text if convention else "...", *(term.text for k, term in FURTHER_TERMS.items() if k in keys)]
    return f"S = sum_x [{' '.join(parts)}]"
