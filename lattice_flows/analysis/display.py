"""Results as text and as HTML."""

import math
from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING, Any

from lattice_flows.analysis.correlators import TUNNELLING
from lattice_flows.analysis.estimate import with_error
from lattice_flows.theory.lattice import shape_text

if TYPE_CHECKING:
    from lattice_flows.analysis.summary import Analysis

Rows = Sequence[Sequence[Any]]
_DIAGNOSTICS = {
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


def text_table(rows: Rows) -> str:
    """Align rows in columns."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(str(c).ljust(w) for c, w in zip(row, widths, strict=True)).rstrip() for row in rows)


def html_table(rows: Rows) -> str:
    """Return a table whose first row is its head."""
    lines = (
        "".join(f'<{tag} style="text-align:left">{escape(str(cell))}</{tag}>' for cell in row)
        for tag, row in zip(["th", *["td"] * len(rows)], rows, strict=False)
    )
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def _parts(analysis: Analysis) -> tuple[list[str], Rows, Rows, list[str]]:
    """Return the heading, the two tables, and the notes on what is unknown."""
    d, lattice = analysis.diagnostics, shape_text(analysis.theory["shape"])
    heading = [
        analysis.action,
        f"{lattice} lattice, {d['draws']:,} draws in {d['chains']} chains, algorithm {d['algorithm']}",
    ]
    weighted = any(not estimate.reason for estimate in analysis.importance.values())
    observables = [["observable", "mean(error)", "tau_int", "importance-weighted"][: 3 + weighted]]
    unknown: dict[str, list[str]] = {}
    for name, e in analysis.observables.items():
        tau = "" if e.reason or not e.tau_int_error else with_error(e.tau_int, e.tau_int_error)
        observables.append([name, str(e), tau, str(analysis.importance.get(name, ""))][: 3 + weighted])
        if e.reason:
            unknown.setdefault(e.reason, []).append(name)
    known = [[label, format(d[name], style)] for name, (label, style) in _DIAGNOSTICS.items() if math.isfinite(d[name])]
    notes = [f"No {', '.join(names)}: {reason}." for reason, names in unknown.items()]
    if widened := d["widened"]:
        notes.append(f"Sectors that the run seldom or never visits set the errors of {', '.join(widened)}.")
    notes += [TUNNELLING] * analysis.correlators.tunnelling
    return heading, observables, [["diagnostic", "value"], *known], notes


def _verdict(analysis: Analysis) -> str:
    return "Verdict: trusted." if analysis.trusted else "Verdict: NOT TRUSTED."


def analysis_text(analysis: Analysis) -> str:
    heading, observables, diagnostics, notes = _parts(analysis)
    verdict = [*notes, _verdict(analysis), *(f"- {problem}" for problem in analysis.problems)]
    return "\n\n".join(["\n".join(heading), text_table(observables), text_table(diagnostics), "\n".join(verdict)])


def analysis_html(analysis: Analysis) -> str:
    heading, observables, diagnostics, notes = _parts(analysis)
    colour = "#1a7f37" if analysis.trusted else "#cf222e"
    return (
        f'<div><p style="color:{colour}"><strong>{_verdict(analysis)}</strong></p>'
        + "".join(f'<p style="color:{colour}">{escape(problem)}</p>' for problem in analysis.problems)
        + f"<p><code>{escape(heading[0])}</code><br>{escape(heading[1])}</p>"
        + '<div style="display:flex;flex-wrap:wrap;gap:0 3em;align-items:start">'
        + f"{html_table(observables)}{html_table(diagnostics)}</div>"
        + "".join(f"<p>{escape(note)}</p>" for note in notes)
        + "</div>"
    )
