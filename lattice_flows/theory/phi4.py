"""The φ⁴ action in its three conventions."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from lattice_flows.theory.base import Theory
from lattice_flows.theory.lattice import batch_last, site_sum

CONVENTIONS = {
    ("m2", "lam"): "sum_mu (phi(x+mu) - phi(x))^2 + m2 phi^2 + lam phi^4",
    ("mu2", "g"): "1/2 sum_mu (phi(x+mu) - phi(x))^2 + 1/2 mu2 phi^2 + g/4 phi^4",
    ("kappa", "lam"): "-2 kappa sum_mu phi(x) phi(x+mu) + (1 - 2 lam) phi^2 + lam phi^4",
}
COUPLINGS = ("m2", "mu2", "kappa", "lam", "g")


class Coefficients(NamedTuple):
    """S = Σ_x [kinetic Σ_μ (φ(x+μ) − φ(x))² + quadratic φ² + quartic φ⁴ − field φ], in any convention."""

    kinetic: float
    quadratic: float
    quartic: float
    field: float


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
    h: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in {**self.couplings, "h": self.h}.items():
            if not math.isfinite(value):
                raise ValueError(f"theory.{name} is {value}; give a finite number")
            object.__setattr__(self, name, float(value))
        if tuple(self.couplings) not in CONVENTIONS:
            given = " and ".join(f"theory.{name}" for name in self.couplings) or "no coupling"
            raise ValueError(f"{given} given, which is no convention; give m2 and lam, mu2 and g, or kappa and lam")
        (mass_name, mass), (quartic_name, quartic) = self.couplings.items()
        if self.coefficients.kinetic <= 0:
            raise ValueError(f"theory.kappa is {mass:g}; make it positive")
        if quartic < 0:
            raise ValueError(
                f"theory.{quartic_name} is {quartic:g}, so the action has no lower bound; make it positive"
            )
        if quartic == 0 and self.coefficients.quadratic <= 0:
            fix = f"kappa less than {0.5 / len(self.shape):g}" if mass_name == "kappa" else f"{mass_name} positive"
            raise ValueError(
                f"theory.{quartic_name} is 0 and theory.{mass_name} is {mass:g}, so the action does not bound "
                f"the field; make {quartic_name} positive or {fix}"
            )

    @property
    def couplings(self) -> dict[str, float]:
        """The two couplings that were given."""
        return {name: getattr(self, name) for name in COUPLINGS if getattr(self, name) is not None}

    @property
    def coefficients(self) -> Coefficients:
        """The action's coefficients, for the field of this convention."""
        mass, quartic = self.couplings.values()
        if self.mu2 is not None:
            return Coefficients(0.5, mass / 2, quartic / 4, self.h)
        if self.kappa is not None:
            return Coefficients(mass, 1 - 2 * quartic - 2 * len(self.shape) * mass, quartic, self.h)
        return Coefficients(1.0, mass, quartic, self.h)

    def action(self, phi: Any) -> Any:
        if phi.shape[1:] != self.shape:
            raise ValueError(f"the action takes fields of shape (batch, *{self.shape}), not {phi.shape}")
        return _action(self.coefficients, phi)

    def action_pytree(self) -> Callable[[Any], Any]:
        from jax.tree_util import Partial

        return Partial(_action, self.coefficients)  # the couplings are data, so one compilation serves a whole scan

    @property
    def symmetric(self) -> bool:
        return self.h == 0

    @property
    def homogeneous(self) -> bool:
        return True

    @property
    def isotropic(self) -> bool:
        return True

    @property
    def formula(self) -> str:
        values = ", ".join(f"{name} = {value!r}" for name, value in self.to_dict().items() if name != "shape")
        terms = CONVENTIONS[tuple(self.couplings)] + (" - h phi" if self.h else "")  # type: ignore[index]
        return f"S = sum_x [{terms}], {values}"

    def to_dict(self) -> dict[str, Any]:
        return {"shape": list(self.shape), **self.couplings, **({"h": self.h} if self.h else {})}


def _action(c: Coefficients, phi: Any) -> Any:
    xp, f = phi.__array_namespace__(), batch_last(phi)
    gradient = sum((xp.roll(f, 1, axis=mu) - f) ** 2 for mu in range(f.ndim - 1))
    return site_sum(c.kinetic * gradient + f * (f * (c.quadratic + c.quartic * f * f) - c.field))
