"""What all figures share: symbols, markers that differ in print, and legends that hide nothing."""

import re
from typing import Any

from matplotlib.axes import Axes

_SYMBOLS = {
    "magnetization": "M",
    "abs_magnetization": "|M|",
    "magnetization2": "M^2",
    "magnetization4": "M^4",
    "phi2": r"\phi^2",
    "phi4": r"\phi^4",
    "phi6": r"\phi^6",
    "action_density": "S/V",
    "chi": r"\chi",
    "chi_abs": r"\chi_{|M|}",
    "binder": "U",
    "xi": r"\xi",
    "structure_factor": "F",
    "specific_heat": "C_V",
    "volume": "V",
    "m2": "m^2",
    "mu2": r"\mu^2",
    "kappa": r"\kappa",
    "lam": r"\lambda",
    "c6": "c_6",
    **{name: name for name in "Lgh"},
}
_MARKERS, _LINES = "os^Dv<>ph*", ("-", "--", "-.", ":")
_LEGEND_LETTERS = 52  # that fit across the usual axes


def symbol(text: str) -> str:
    """Return a name or a formula with our names as their symbols, in matplotlib's notation."""
    plain = re.sub(r"(?<=\d)x(?=\d)", "×", text).replace("$", r"\$").replace("**", "^")
    return re.sub(r"[A-Za-z_]\w*", lambda word: f"${_SYMBOLS[word[0]]}$" if word[0] in _SYMBOLS else word[0], plain)


def axes(ax: Axes | None, **labels: str) -> Axes:
    """Return the given axes or new ones, labelled."""
    if ax is None:
        import matplotlib.pyplot as plt  # here, so that a report starts no window system

        ax = plt.subplots(figsize=(5, 3.5), layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"ax takes matplotlib's axes, not {ax!r}; give every other choice by its keyword")
    ax.set(**labels)
    return ax


def style(number: int) -> dict[str, Any]:
    """Return the keywords of `errorbar` for one of several sets of points."""
    marker = {"marker": _MARKERS[number % len(_MARKERS)], "markersize": 4, "markerfacecolor": "white"}
    return marker | {"color": f"C{number % 10}", "linestyle": "none", "capsize": 2, "linewidth": 1}


def line(number: int) -> dict[str, Any]:
    """Return the keywords for one of several lines."""
    return {"color": f"C{number % 10}", "linestyle": _LINES[number % len(_LINES)], "linewidth": 1}


def legend(ax: Axes) -> Axes:
    """Add the legend in a strip of its own, above all that has been drawn."""
    labels = [re.sub(r"\\\w+|[${}^_]", "", label) for label in ax.get_legend_handles_labels()[1]]
    if labels:
        columns = max(_LEGEND_LETTERS // (max(map(len, labels)) + 7), 1)
        box = ax.legend(loc="upper center", ncols=columns, frameon=False, fontsize="small", columnspacing=1)
        share = min(box.get_window_extent().height / ax.bbox.height + 0.04, 0.7)
        # Room is claimed as if for a point. Fixed limits would not follow a change of the scale, or further data.
        ax.autoscale_view()
        ax.update_datalim([(ax.transAxes - ax.transData).transform((0.5, 0.95 / (1 - share)))], updatex=False)
        ax.autoscale_view()
    return ax
