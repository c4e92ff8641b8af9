"""The φ⁴ action: its three conventions, and what may be added to any of them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lattice_flows.theory.base import Action, Symmetry, Theory
from lattice_flows.theory.kinetic import checked_kinetic
from lattice_flows.theory.lattice import Offset, Shape, longest_axes
from lattice_flows.theory.site_values import CouplingValue, as_text, checked_coupling, checked_number, plain
from lattice_flows.theory.space import DIRICHLET, OPEN, PERIODIC, Space, checked_boundary, checked_components
from lattice_flows.theory.terms import Terms

_USUAL_LINKS, _GIVEN_LINKS = "sum_mu (phi(x+mu) - phi(x))^2", "sum_links weight (phi(x+offset) - phi(x))^2"
BY_SITE = ("h", "m2", "mu2")
"""The couplings that may have a value for each site."""
SETTINGS = ("components", "boundary", "kinetic")
"""The keys of [theory] that are neither the shape nor couplings."""
VARYING_PARTS = {1: "site_field_term", 2: "site_mass_term"}
"""The names of the terms that vary by site, for each power of φ."""


class Convention(NamedTuple):
    """Two couplings, the action of one site in words, and how it reads as a (∇φ)² + b φ² + c φ⁴."""

    keys: tuple[str, str]
    text: str
    coefficients: Callable[[Any, float, int], tuple[float, Any, float]]  # (couplings, dimensions) -> a, b, c


CONVENTIONS = (
    Convention(
        ("m2", "lam"),
        f"{_USUAL_LINKS} + m2 phi^2 + lam phi^4",
        lambda m2, lam, d: (1.0, m2, lam),
    ),
    Convention(
        ("mu2", "g"),
        f"1/2 {_USUAL_LINKS} + 1/2 mu2 phi^2 + g/4 phi^4",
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


@dataclass(frozen=True, eq=False, repr=False)
class Phi4(Theory):
    """φ⁴ theory. The couplings given choose the convention: (m2, lam), (mu2, g) or (kappa, lam).

    `h` adds −h φ on each site, and `c6` adds c6 φ⁶. `h`, `m2` and `mu2` may be arrays of the lattice's shape.
    With N `components`, φ² is φ·φ and `h` acts on the first. `boundary` is "periodic", "antiperiodic", "open" or
    "dirichlet", for all axes or for each. `kinetic` lists links, as in [{"offset": [1, 0], "weight": 1.5}], that take
    the place of the usual ones.
    """

    _: KW_ONLY
    m2: CouplingValue | None = None
    mu2: CouplingValue | None = None
    kappa: float | None = None
    lam: float | None = None
    g: float | None = None
    h: CouplingValue = further("- h phi", lambda shape: Terms(potential={1: -1.0}))  # noqa: RUF009
    c6: float = further("+ c6 phi^6", lambda shape: Terms(potential={6: 1.0}))
    components: int = 1
    boundary: str | Sequence[str] = PERIODIC
    kinetic: Sequence[Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        checked: dict[str, Any] = {
            key: checked_coupling(key, value, self.shape) if key in BY_SITE else checked_number(key, value)
            for key, value in self.values.items()
        }
        checked["components"] = checked_components(self.components, self.shape)
        checked["boundary"] = checked_boundary(self.boundary, self.shape)
        checked["kinetic"] = None if self.kinetic is None else checked_kinetic(self.kinetic, self.shape)
        vars(self).update(checked)
        given = [key for key in self.values if key not in FURTHER_TERMS]
        if convention_of(given) is None:
            named = " and ".join(f"theory.{key}" for key in given) or "no coupling"
            raise ValueError(f"{named} given, which is no convention; give m2 and lam, mu2 and g, or kappa and lam")
        if self.kappa is not None and self.kappa <= 0:
            raise ValueError(f"theory.kappa is {self.kappa:g}; make it positive")
        if self.kappa is not None and self.kinetic:
            raise ValueError("theory.kinetic does not go with theory.kappa; give m2 and lam, or mu2 and g")
        if not self.terms.bounds_the_field(self.space):
            raise ValueError(self._why_unbounded())

    def _why_unbounded(self) -> str:
        mass_key, quartic_key = self.convention.keys
        mass, quartic = self.values[mass_key], self.values[quartic_key]
        higher = {key: value for key, value in self._further_values.items() if key != "h"}
        if higher:
            added = " and ".join(f"theory.{key} = {value:g}" for key, value in higher.items())
            return f"with {added} the action has no lower bound; its highest power must be even, and count positive"
        if quartic < 0:
            return f"theory.{quartic_key} is {quartic:g}, so the action has no lower bound; make it positive"
        if any(link.weight < 0 for link in self.kinetic or ()):
            return (
                f"the negative weights of theory.kinetic leave the action with no lower bound; make {quartic_key} "
                f"positive, or {mass_key} larger"
            )
        fix = f"{mass_key} positive" if self.kappa is None else f"kappa less than {0.5 / len(self.shape):g}"
        return (
            f"theory.{quartic_key} is 0 and theory.{mass_key} is {'as low as ' * bool(np.ndim(mass))}{np.min(mass):g}, "
            f"so the action does not bound the field; make {quartic_key} positive or {fix}"
        )

    @property
    def values(self) -> dict[str, CouplingValue]:
        """The two of the convention, and those of all further terms, which may be 0."""
        return {key: getattr(self, key) for key in COUPLINGS if getattr(self, key) is not None}

    @property
    def _further_values(self) -> dict[str, CouplingValue]:
        return {key: self.values[key] for key in FURTHER_TERMS if np.any(self.values[key])}

    @property
    def _stated_values(self) -> dict[str, CouplingValue]:
        return {key: self.values[key] for key in self.convention.keys} | self._further_values

    @property
    def convention(self) -> Convention:
        found = convention_of(self.values)
        assert found is not None
        return found

    @cached_property
    def space(self) -> Space:
        """Correlators are measured along the last of the longest axes, and along any others that are just like it."""
        boundary, last = tuple(self.boundary), longest_axes(self.shape)[-1]
        if self.kappa is not None:  # its φ² is all on the sites, so an end loses nothing but the hopping term
            boundary = tuple(DIRICHLET if kind == OPEN else kind for kind in boundary)
        alike = [mu for mu in longest_axes(self.shape) if boundary[mu] == boundary[last]]
        alike = [mu for mu in alike if self.terms.treats_alike(mu, last)]
        return Space(self.shape, self.components, boundary, tuple(alike))

    @cached_property
    def terms(self) -> Terms:
        mass, quartic = (self.values[key] for key in self.convention.keys)
        a, b, c = self.convention.coefficients(mass, quartic, len(self.shape))  # type: ignore[arg-type]
        terms = Terms({offset: a * weight for offset, weight in self._links().items()}, {2: b, 4: c})
        for key, value in self._further_values.items():
            terms = terms.plus(FURTHER_TERMS[key].terms(self.shape), times=value)  # type: ignore[arg-type]
        means = {power: float(np.mean(value)) for power, value in terms.potential.items()}
        return Terms(
            terms.links, means, {n: value - means[n] for n, value in terms.potential.items() if np.ndim(value)}
        )

    def _links(self) -> dict[Offset, float]:
        """A periodic side of 1 has no next site."""
        if self.kinetic:
            return dict(self.kinetic)
        along = zip(np.eye(len(self.shape), dtype=int).tolist(), self.shape, self.boundary, strict=True)
        return {tuple(step): 1.0 for step, side, kind in along if side > 1 or kind != PERIODIC}

    @property
    def part_terms(self) -> dict[str, Terms]:
        """Those that no moment of the field measures: each given link, and what varies by site."""
        links = {link_name(link.offset): Terms({link.offset: 1.0}) for link in self.kinetic or ()}
        return links | {VARYING_PARTS[n]: Terms(varying={n: values}) for n, values in self.terms.varying.items()}

    @property
    def part_names(self) -> list[str]:
        return list(self.part_terms)

    def parts(self) -> dict[str, Action]:
        return {name: terms.as_pytree(self.space) for name, terms in self.part_terms.items()}

    @property
    def symmetry(self) -> Symmetry:
        """Across an antiperiodic boundary, a translation changes the field's sign too."""
        even = self.terms.is_even
        is_uniform = not self.terms.varying and not self.space.walled_axes
        return Symmetry(even, homogeneous=is_uniform and (even or self.space.is_periodic), isotropic=True)

    @property
    def labels(self) -> dict[str, str]:
        boundary = dict.fromkeys(self.boundary) if len(set(self.boundary)) == 1 else self.boundary
        links = (f"{list(offset)}: {weight!r}" for offset, weight in self.kinetic or ())
        given = {"boundary": "" if self.space.is_periodic else " ".join(boundary), "kinetic": "; ".join(links)}
        return super().labels | {key: text for key, text in given.items() if text}

    @cached_property
    def formula(self) -> str:
        values = {key: as_text(value) for key, value in self._stated_values.items()}
        values |= {key: text for key, text in self.labels.items() if key in SETTINGS}
        return ", ".join([formula_of(values), *(f"{key} = {text}" for key, text in values.items())])

    def to_dict(self) -> dict[str, Any]:
        settings = {
            "components": self.components,
            "boundary": list(self.boundary),
            "kinetic": [{"offset": list(offset), "weight": weight} for offset, weight in self.kinetic or ()],
        }
        given = {key: value for key, value in settings.items() if key in self.labels}
        return {"shape": list(self.shape), **{key: plain(value) for key, value in self._stated_values.items()}, **given}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Phi4) and (self.shape, self.formula) == (other.shape, other.formula)

    def __hash__(self) -> int:
        return hash((self.shape, self.formula))

    def __repr__(self) -> str:
        shown = {key: as_text(self.values[key]) if key in self.values else repr(v) for key, v in self.to_dict().items()}
        return f"Phi4({', '.join(f'{key}={text}' for key, text in (shown | {'shape': str(self.shape)}).items())})"

    def with_values(self, values: Mapping[str, Any]) -> Phi4:
        return replace(self, **values)

    def first_component(self) -> Phi4:
        return replace(self, components=1)

    def action(self, phi: Any) -> Any:
        if phi.shape[1:] != self.field_shape:
            raise ValueError(f"the action takes fields of shape (batch, *{self.field_shape}), not {phi.shape}")
        return self.terms.action(phi, self.space)

    def action_pytree(self) -> Action:
        return self.terms.as_pytree(self.space)


COUPLINGS = tuple(entry.name for entry in fields(Phi4) if entry.kw_only and entry.name not in SETTINGS)
FURTHER_TERMS: dict[str, FurtherTerm] = {entry.name: entry.metadata["term"] for entry in fields(Phi4) if entry.metadata}


def link_name(offset: Offset) -> str:
    """Name the mean of (φ(x + offset) − φ(x))², as in link_1_m2 for the offset (1, −2)."""
    return "_".join(["link", *map(str, offset)]).replace("-", "m")


def convention_of(keys: Collection[str]) -> Convention | None:
    """Return the convention whose two couplings are among the keys, with no other convention's beside them."""
    given = {key for key in keys if key in COUPLINGS and key not in FURTHER_TERMS}
    return next((convention for convention in CONVENTIONS if given == set(convention.keys)), None)


def formula_of(keys: Collection[str]) -> str:
    """Write the action that has these keys, without their values."""
    convention = convention_of(keys)
    parts = [convention.text if convention else "...", *(term.text for k, term in FURTHER_TERMS.items() if k in keys)]
    text = " ".join(parts)
    return f"S = sum_x [{text.replace(_USUAL_LINKS, _GIVEN_LINKS) if 'kinetic' in keys else text}]"
