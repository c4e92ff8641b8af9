"""Two-point functions, from the sums that every chain keeps while it samples."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lattice_flows.analysis.audit import Audit
from lattice_flows.analysis.observables import NOT_ISOTROPIC, Quantities, Source, opened, rare_sectors
from lattice_flows.storage import Ensemble
from lattice_flows.storage.layout import SUMS
from lattice_flows.theory.lattice import longest_axes

_MIN_CHAINS, _MAX_BLOCKS = 8, 64
_TWO_PEAKS = 0.62  # a Binder cumulant above that of any critical point, which is at most 0.611
TUNNELLING = (
    "In this broken phase the effective mass tends to the tunnelling gap between the two vacua, not to the mass of "
    "the particle."
)
Sums = dict[str, np.ndarray]


class Curve(NamedTuple):
    """Means and their one-sigma errors. Both are NaN where there is no estimate."""

    mean: np.ndarray
    error: np.ndarray


@dataclass(frozen=True)
class Correlators:
    """G(x) = ⟨φ(0) φ(x)⟩, less ⟨M⟩² where the action is not even, and what follows from it.

    `position` is G(x) and `momentum` is Σ_x G(x) exp(i p·x), both in the lattice's shape and in FFT order.
    `zero_momentum` is C(t), the sum of G over a slice at distance t along the longest axes, and `effective_mass` is
    arcosh[(C(t−1) + C(t+1))/2C(t)], for t = 0 … L − 1. If those two cannot be estimated, `reason` says why.
    `tunnelling` marks a broken phase, where the effective mass tends to the tunnelling gap between the two vacua, and
    not to the mass of the particle.
    """

    position: Curve
    momentum: Curve
    zero_momentum: Curve
    effective_mass: Curve
    reason: str | None = None
    tunnelling: bool = False

    def curves(self) -> dict[str, Curve]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Curve)}


def correlators(ensemble: Source) -> Correlators:
    """Return the two-point functions, with jackknife errors over the chains. No stored field is needed."""
    return from_sums(opened(ensemble))


def from_sums(ensemble: Ensemble) -> Correlators:
    shape, side, quantities = ensemble.shape, max(ensemble.shape), Quantities.of(ensemble)
    whole, line = (Curve(np.full(size, np.nan), np.full(size, np.nan)) for size in (shape, (side,)))
    if quantities.no_distances not in (None, NOT_ISOTROPIC):
        return Correlators(whole, whole, line, line, quantities.no_distances)
    if ensemble.chains < _MIN_CHAINS:
        reason = f"their errors need {_MIN_CHAINS} chains; raise sample.chains, or merge runs"
        return Correlators(whole, whole, line, line, reason)
    starts = np.linspace(0, ensemble.chains, min(ensemble.chains, _MAX_BLOCKS), endpoint=False).astype(int)
    chains = {name: ensemble.read(f"{SUMS}/{name}") for name in ("slice_power", "mode_power", "mode_count")}
    chains |= {"draws": ensemble.lengths, "magnetization": np.zeros(ensemble.chains)}
    if not quantities.symmetric:
        series = map(quantities.mean_over_signs, ensemble.slabs("observables/magnetization"))
        chains["magnetization"] = np.sum([np.nansum(m, 1) for m in series], 0)
    blocks = {name: np.add.reduceat(values, starts) for name, values in chains.items()}
    totals, audit = {name: values.sum(0) for name, values in blocks.items()}, Audit.of(ensemble)
    shifted = list(_with_rare_visits(ensemble, audit, quantities, totals))

    def slice_power(sums: Sums) -> np.ndarray:
        power = sums["slice_power"] / sums["draws"]
        power[0] -= ensemble.volume * (sums["magnetization"] / sums["draws"]) ** 2
        return power

    def position(sums: Sums) -> np.ndarray:
        power = sums["mode_power"] / sums["mode_count"]
        power.flat[0] = slice_power(sums)[0]  # measured on every draw, as ⟨M⟩ is, so that the difference is precise
        return np.fft.irfftn(power, shape, range(len(shape)))

    def zero_momentum(sums: Sums) -> np.ndarray:
        return np.fft.irfft(slice_power(sums), side)

    def effective_mass(sums: Sums) -> np.ndarray:
        c = zero_momentum(sums)
        return np.arccosh(np.where(c > 0, (np.roll(c, 1) + np.roll(c, -1)) / (2 * c), np.nan))

    with np.errstate(all="ignore"):
        functions = position, lambda sums: np.fft.fftn(position(sums)).real, zero_momentum, effective_mass
        *curves, mass = (_jackknife(function, totals, blocks, shifted) for function in functions)
    # Once C(t) drowns in noise, or the mass is hardly told from zero, its error is far from Gaussian.
    clear = (curves[2].mean > 5 * curves[2].error) & (mass.mean > 4 * mass.error)
    if quantities.no_distances:
        return Correlators(curves[0], curves[1], line, line, quantities.no_distances)
    masses = Curve(*np.where(clear, mass, np.nan))
    return Correlators(curves[0], curves[1], curves[2], masses, tunnelling=_tunnels(ensemble, audit, quantities))


def _with_rare_visits(ensemble: Ensemble, audit: Audit, quantities: Quantities, totals: Sums) -> Iterator[Sums]:
    """Yield the sums as they would be if each rare sector's share were off by as much as it may be."""
    for kind, sector in rare_sectors(ensemble).items():
        if (path := f"excursions/{kind}/slice_power") not in audit.arrays:
            continue
        doubt, m = sector.error(1.0, ensemble.draws), quantities.mean_over_signs(sector.columns["magnetization"])
        change = doubt * (audit.arrays[path].mean(0) - totals["slice_power"] / ensemble.draws)
        modes = totals["mode_power"].copy()
        for axis in longest_axes(ensemble.shape):
            steps = np.arange(modes.shape[axis])
            along = tuple(steps if other == axis else 0 for other in range(modes.ndim))
            modes[along] += totals["mode_count"] * change[np.minimum(steps, ensemble.shape[axis] - steps)]
        moved = 0 if quantities.symmetric else np.average(m, weights=sector.share) * ensemble.draws
        yield totals | {
            "slice_power": totals["slice_power"] + ensemble.draws * change,
            "mode_power": modes,
            "magnetization": totals["magnetization"] + doubt * (moved - totals["magnetization"]),
        }


def _tunnels(ensemble: Ensemble, audit: Audit, quantities: Quantities) -> bool:
    """Whether the lattice or a slice of it has two peaks, and the step between them leads the correlator."""
    m = next(ensemble.slabs("observables/magnetization"))
    m = m[np.isfinite(m)]
    moments = [(np.mean(m * m), np.mean((m * m) ** 2))]
    moments += [audit.arrays["slice_moments"].mean(0)] if audit.crosses_barriers else []
    between = abs(m).mean() ** 2 - quantities.mean_over_signs(m).mean() ** 2
    return bool(between > abs(m).var() and any(1 - m4 / (3 * m2**2) > _TWO_PEAKS for m2, m4 in moments))


def _jackknife(function: Callable[[Sums], np.ndarray], totals: Sums, blocks: Sums, shifted: list[Sums]) -> Curve:
    mean, count = function(totals), len(blocks["draws"])
    squares = sum((function({k: totals[k] - v[n] for k, v in blocks.items()}) - mean) ** 2 for n in range(count))
    unseen = sum((function(sums) - mean) ** 2 for sums in shifted)
    return Curve(mean, np.asarray(np.maximum(squares * (count - 1) / count, unseen)) ** 0.5)
