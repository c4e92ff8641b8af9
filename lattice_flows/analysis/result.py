"""The result of an analysis, and how it shows itself."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np

from lattice_flows.analysis.correlators import Correlators
from lattice_flows.analysis.diagnostics import Diagnostics
from lattice_flows.analysis.display import Rows, html_table, text_table
from lattice_flows.analysis.estimate import Estimate, strict, with_error
from lattice_flows.analysis.finding import ByObservable
from lattice_flows.analysis.profiles import Profiles
from lattice_flows.theory.lattice import shape_text

_SHOWN = {  # diagnostics, with their labels and formats
    "ess": ("ESS", ".2%"),
    "target_ess": ("ESS on reference fields", ".1%"),
    "acceptance": ("acceptance", ".1%"),
    "hmc_acceptance": ("HMC acceptance", ".1%"),
    "longest_rejection": ("longest rejection run", ","),
    "tail_index": ("tail index of the weights", ".2f"),
    "r_hat": ("R-hat", ".4f"),
    "effective_samples": ("effective samples", ",.0f"),
    "sampling_seconds": ("sampling seconds", ".2f"),
    "training_seconds": ("training seconds", ".1f"),
}
_TUNNELLING = (
    "In this broken phase the effective mass tends to the tunnelling gap between the two vacua, not to the mass of "
    "the particle."
)


@dataclass(frozen=True, repr=False, kw_only=True)
class Analysis(ByObservable):
    """Observables with errors, diagnostics and a verdict. It is a mapping of its `observables`.

    `importance` holds the same observables from the weighted proposals instead of the chains. The lags of
    `autocorrelation` are `lag_draws` draws each.
    """

    theory: dict[str, Any]
    action: str
    observables: dict[str, Estimate]
    importance: dict[str, Estimate]
    diagnostics: Diagnostics
    autocorrelation: dict[str, np.ndarray]
    lag_draws: int
    correlators: Correlators
    profiles: Profiles

    @property
    def _estimates(self) -> Mapping[str, Estimate]:
        return self.observables

    @property
    def trusted(self) -> bool:
        """Whether there are no `problems`."""
        return self.diagnostics.trusted

    @property
    def problems(self) -> list[str]:
        """Every reason to distrust the estimates, with what to do about it."""
        return self.diagnostics.problems

    def to_dict(self) -> dict[str, Any]:
        """Return what `analyze --json` prints."""
        parts = {name: getattr(self, name) for name in ("theory", "action", "observables", "importance", "diagnostics")}
        return strict(parts | {"correlators": _along_time(self.correlators)})

    def __repr__(self) -> str:
        heading = f"{self.action}\n{self._sizes()}"
        ending = "\n".join([*self._notes(), self._verdict(), *(f"- {problem}" for problem in self.problems)])
        return "\n\n".join([heading, text_table(self._observable_rows()), text_table(self._diagnostic_rows()), ending])

    def _repr_html_(self) -> str:
        colour = "#1a7f37" if self.trusted else "#cf222e"
        return (
            f'<div><p style="color:{colour}"><strong>{self._verdict()}</strong></p>'
            + "".join(f'<p style="color:{colour}">{escape(problem)}</p>' for problem in self.problems)
            + f"<p><code>{escape(self.action)}</code><br>{escape(self._sizes())}</p>"
            + '<div style="display:flex;flex-wrap:wrap;gap:0 3em;align-items:start">'
            + f"{html_table(self._observable_rows())}{html_table(self._diagnostic_rows())}</div>"
            + "".join(f"<p>{escape(note)}</p>" for note in self._notes())
            + "</div>"
        )

    def _verdict(self) -> str:
        return "Verdict: trusted." if self.trusted else "Verdict: NOT TRUSTED."

    def _sizes(self) -> str:
        d, lattice = self.diagnostics, shape_text(self.theory["shape"])
        kept = f"{d.kept_fields:,} fields kept"
        return f"{lattice} lattice, {d.draws:,} draws in {d.chains} chains, {kept}, algorithm {d.algorithm}"

    def _observable_rows(self) -> Rows:
        rows = [["observable", "mean(error)", "tau_int", "importance-weighted"]]
        for name, e in self.observables.items():
            tau = "" if e.reason or not e.tau_int_error > 0 else with_error(e.tau_int, e.tau_int_error)
            rows.append([name, str(e), tau, str(self.importance.get(name, ""))])
        any_weighted = any(not estimate.reason for estimate in self.importance.values())
        return rows if any_weighted else [row[:-1] for row in rows]

    def _diagnostic_rows(self) -> Rows:
        values = ((label, self.diagnostics[name], style) for name, (label, style) in _SHOWN.items())
        return [["diagnostic", "value"], *([label, format(x, style)] for label, x, style in values if math.isfinite(x))]

    def _notes(self) -> list[str]:
        """Say what is unknown, and what else a reader of the tables must know."""
        unknown: dict[str, list[str]] = {}
        for name, estimate in self.observables.items():
            if estimate.reason:
                unknown.setdefault(estimate.reason, []).append(name)
        notes = [f"No {', '.join(names)}: {reason}." for reason, names in unknown.items()]
        if widened := self.diagnostics.widened:
            notes.append(f"Sectors that the run seldom or never visits set the errors of {', '.join(widened)}.")
        return [*notes, _TUNNELLING] if self.correlators.tunnelling else notes


def _along_time(found: Correlators) -> dict[str, Any]:
    curves = {name: getattr(found, name)._asdict() for name in ("zero_momentum", "effective_mass")}
    parts = {name: _along_time(part) for name, part in found.parts.items()}
    return curves | {"reason": found.reason, "tunnelling": found.tunnelling} | parts
