"""All that finite-size scaling says of a scan, as the command `scaling` prints it."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from lattice_flows.analysis.critical import CriticalPoint
from lattice_flows.analysis.display import Rows, html_table, text_table
from lattice_flows.analysis.estimate import strict
from lattice_flows.analysis.scaling import Feature, Scan, feature_table

CROSSED, PEAKING = ("binder", "xi/L"), ("chi_abs", "specific_heat")


@dataclass(frozen=True, repr=False)
class Study:
    """The features of each quantity, and for each value of the other couplings a fit, or why there is none."""

    along: str
    crossings: dict[str, list[Feature]]
    peaks: dict[str, list[Feature]]
    fits: list[tuple[dict[str, Any], CriticalPoint | str]]

    @classmethod
    def of(
        cls,
        scan: Scan,
        along: str | None = None,
        cross: Sequence[str] = (),
        peak: Sequence[str] = (),
        omega: float | None = None,
    ) -> Study:
        def fit(fixed: dict[str, Any]) -> CriticalPoint | str:
            try:
                return scan.critical_point(along, omega=omega, **fixed)
            except ValueError as error:
                return str(error)

        groups = scan.fixed_values(along)
        crossings = {name: scan.crossings(name, along) for name in cross or possible(scan, CROSSED, along)}
        peaks = {name: scan.peaks(name, along) for name in peak or possible(scan, PEAKING, along)}
        return cls(along or scan.couplings[0], crossings, peaks, [(fixed, fit(fixed)) for fixed in groups])

    def to_dict(self) -> dict[str, Any]:
        kinds = {"crossings": self.crossings, "peaks": self.peaks}
        features = {
            kind: {name: [f._asdict() for f in of] for name, of in found.items()} for kind, found in kinds.items()
        }
        fits = [
            {"fixed": fixed} | ({"reason": fit} if isinstance(fit, str) else fit.to_dict()) for fixed, fit in self.fits
        ]
        return strict({"along": self.along, **features, "fits": fits})

    def _tables(self) -> list[Rows]:
        kinds = {"crossings of": self.crossings, "peaks of": self.peaks}
        titled = {f"{kind} {name}": features for kind, found in kinds.items() for name, features in found.items()}
        return [feature_table(title, self.along, features) for title, features in titled.items() if features]

    def _parts(self) -> list[CriticalPoint | str]:
        parts: list[CriticalPoint | str] = []
        for fixed, fit in self.fits:
            parts += [", ".join(f"{key} = {value}" for key, value in fixed.items())] * bool(fixed)
            parts.append(f"No fit of the critical point: {fit}." if isinstance(fit, str) else fit)
        return parts or ["No point of the scan is trusted."]

    def __repr__(self) -> str:
        return "\n\n".join([*map(text_table, self._tables()), *map(str, self._parts())])

    def _repr_html_(self) -> str:
        parts = (f"<p>{escape(part)}</p>" if isinstance(part, str) else part._repr_html_() for part in self._parts())
        return "".join([*map(html_table, self._tables()), *parts])


def possible(scan: Scan, quantities: Sequence[str], along: str | None) -> list[str]:
    """Return those of the usual quantities that this scan has."""
    return [quantity for quantity in quantities if scan.has(quantity, along)]
