"""Figures of finite-size scaling: each ensemble's own value as a point, and the reweighted curve as a band."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from lattice_flows.analysis.crossings import Points
from lattice_flows.analysis.multihistogram import Reweighted
from lattice_flows.analysis.quantities import Quantity, title_of
from lattice_flows.analysis.style import axes, legend, style, symbol
from lattice_flows.theory.lattice import shape_text

_COUPLINGS = 48  # at which a band is evaluated


def curves(
    lattices: Sequence[tuple[str, Points, Reweighted | None]], quantity: Quantity, along: str, ax: Axes | None
) -> Axes:
    """Draw each lattice with its label. Without its ensembles, lines join its points."""
    ax = axes(ax, xlabel=symbol(along), ylabel=symbol(title_of(quantity)))
    for number, (label, points, lattice) in enumerate(lattices):
        joined: dict[str, Any] = {} if lattice else {"linestyle": "-"}
        ax.errorbar(points.x, points.y, points.error, **(style(number) | joined), label=symbol(label))
        if lattice:
            _bands(ax, lattice, quantity, number)
    ax.locator_params(axis="x", nbins=5)
    return legend(ax)


def collapse(
    lattices: Sequence[Reweighted], quantity: Quantity, critical: float, nu: float, exponent: float, ax: Axes | None
) -> Axes:
    """Draw the quantity over L to the `exponent`, against the scaled distance from the `critical` coupling."""
    along, divided = symbol(lattices[0].along), f" $L^{{{-exponent:.4g}}}$" if exponent else ""
    marked = along[:-1] + r"_\mathrm{c}$" if along.endswith("$") and "_" not in along else f"critical {along}"
    xlabel = rf"({along} $-$ {marked}) $L^{{1/\nu}}$"
    ax = axes(ax, xlabel=xlabel, ylabel=symbol(title_of(quantity)) + divided)
    for number, lattice in enumerate(lattices):
        side, x = max(lattice.shape), np.array([part.coupling for part in lattice.parts])
        scales, (mean, error) = (side ** (1 / nu), side**-exponent), lattice.of_each(quantity)
        label = symbol(shape_text(lattice.shape))
        ax.errorbar((x - critical) * scales[0], mean * scales[1], error * scales[1], **style(number), label=label)
        _bands(ax, lattice, quantity, number, critical, scales)
    ax.locator_params(axis="x", nbins=5)
    return legend(ax)


def _bands(
    ax: Axes, lattice: Reweighted, quantity: Quantity, number: int, origin: float = 0, scales: Sequence[float] = (1, 1)
) -> None:
    for low, high in lattice.ranges:
        couplings = np.linspace(low, high, _COUPLINGS)
        x = (couplings - origin) * scales[0]
        (mean, error) = scales[1] * np.array(lattice.curve(quantity, list(couplings)))
        ax.fill_between(x, mean - error, mean + error, color=style(number)["color"], alpha=0.3, linewidth=0)
        ax.plot(x, mean, color=style(number)["color"], linewidth=0.8)
