"""The result of a fit, or of a study that rests on several runs."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from html import escape
from typing import Any

from lattice_flows.analysis.curves import Curve
from lattice_flows.analysis.display import Rows, html_table, text_table
from lattice_flows.analysis.estimate import Estimate, strict
from lattice_flows.analysis.table import unknown_observable
from lattice_flows.records import entry_names

_LEAST_CHANCE = 1e-3


class ByObservable(Mapping[str, Estimate]):
    """A base for results that read as a mapping of their estimates."""

    @property
    @abstractmethod
    def _estimates(self) -> Mapping[str, Estimate]: ...

    def __getitem__(self, name: str) -> Any:
        """Return an `Estimate`, or for an observable that is an array, a `Curve` of its entries."""
        if name in self._estimates:
            return self._estimates[name]
        if (entries := entry_names(name, self)) is None:
            raise unknown_observable(name, self)
        return Curve.of([self._estimates[entry] for entry in entries.flat], entries.shape)

    def __iter__(self) -> Iterator[str]:
        return iter(self._estimates)

    def __len__(self) -> int:
        return len(self._estimates)


@dataclass(frozen=True, repr=False, kw_only=True)
class Finding(ByObservable):
    """Estimates by name, with a verdict. `about` says what they are of, and `runs` names the folders behind them."""

    about: list[str]
    estimates: dict[str, Estimate]
    problems: list[str]
    runs: list[str]

    @property
    def _estimates(self) -> Mapping[str, Estimate]:
        return self.estimates

    @property
    def trusted(self) -> bool:
        """Whether there are no `problems`."""
        return not self.problems

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        return strict({name: getattr(self, name) for name in ("about", "estimates", "trusted", "problems", "runs")})

    def _tables(self) -> list[Rows]:
        return [[["quantity", "mean(error)"], *self.estimates.items()]]

    def _verdict(self) -> list[str]:
        return ["Verdict: trusted." if self.trusted else "Verdict: NOT TRUSTED.", *(f"- {p}" for p in self.problems)]

    def __repr__(self) -> str:
        return "\n\n".join(["\n".join(self.about), *map(text_table, self._tables()), "\n".join(self._verdict())])

    def _repr_html_(self) -> str:
        paragraphs = (f"<p>{escape(line)}</p>" for line in (*self._verdict(), *self.about))
        return "".join([*paragraphs, *map(html_table, self._tables())])


@dataclass(frozen=True, repr=False, kw_only=True)
class Fit(Finding):
    """Estimates from a fit, with its χ², its degrees of `freedom`, and the `chance` of so large a χ² (the p-value)."""

    chi2: float
    freedom: float
    chance: float

    @staticmethod
    def misfit(chance: float, advice: str) -> list[str]:
        """Return the problem that a fit has if it does not describe its data."""
        return [f"the fit is poor (p = {chance:.1g}): {advice}"] if chance < _LEAST_CHANCE else []

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | strict({name: getattr(self, name) for name in ("chi2", "freedom", "chance")})

    def _verdict(self) -> list[str]:
        goodness = f"chi^2 = {self.chi2:.1f} for {self.freedom:.3g} degrees of freedom, p = {self.chance:.2g}."
        return [goodness, *super()._verdict()]
