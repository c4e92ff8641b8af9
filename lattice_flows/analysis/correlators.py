"""Two-point functions, from the sums that every chain keeps while it samples."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lattice_flows.analysis.reference import sectors_of_run
from lattice_flows.analysis.source import Source, opened
from lattice_flows.storage import Ensemble
from lattice_flows.storage.layout import OBSERVABLES, SUMS
from lattice_flows.theory.lattice import longest_axes
from lattice_flows.theory.observables import Columns

_MIN_CHAINS = 8  # for a jackknife over them
_MAX_BLOCKS = 64  # of chains; each costs a Fourier transform, and more would hardly improve the error
_TWO_PEAKS = 0.62  # a Binder cumulant above that of any critical point, which is at most 0.611


class _Totals(NamedTuple):
    """Sums over draws: of all chains together, or along a leading axis, of each block of chains."""

    slice_power: np.ndarray
    mode_power: np.ndarray
    mode_count: np.ndarray
    draws: np.ndarray
    magnetization: np.ndarray  # 0 where the action is even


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
    shape, side, symmetry = ensemble.shape, max(ensemble.shape), ensemble.definitions.symmetry
    whole, line = (Curve(np.full(size, np.nan), np.full(size, np.nan)) for size in (shape, (side,)))
    if symmetry.why_no_correlators:
        return Correlators(whole, whole, line, line, symmetry.why_no_correlators)
    if ensemble.chains < _MIN_CHAINS:
        reason = f"their errors need {_MIN_CHAINS} chains; raise sample.chains, or merge runs"
        return Correlators(whole, whole, line, line, reason)

    def slice_power(sums: _Totals) -> np.ndarray:
        power = sums.slice_power / sums.draws
        power[0] -= ensemble.volume * (sums.magnetization / sums.draws) ** 2
        return power

    def position(sums: _Totals) -> np.ndarray:
        power = sums.mode_power / sums.mode_count
        power.flat[0] = slice_power(sums)[0]  # measured on every draw, as ⟨M⟩ is, so that the difference is precise
        return np.fft.irfftn(power, shape, range(len(shape)))

    def momentum(sums: _Totals) -> np.ndarray:
        return np.fft.fftn(position(sums)).real

    def zero_momentum(sums: _Totals) -> np.ndarray:
        return np.fft.irfft(slice_power(sums), side)

    def effective_mass(sums: _Totals) -> np.ndarray:
        c = zero_momentum(sums)
        return np.arccosh(np.where(c > 0, (np.roll(c, 1) + np.roll(c, -1)) / (2 * c), np.nan))

    blocks = _blocks(ensemble)
    totals = _Totals(*(sums.sum(0) for sums in blocks))
    shifted = list(_with_rare_visits(ensemble, totals))
    with np.errstate(all="ignore"):
        g, g_of_p, c, mass = (
            _jackknife(function, totals, blocks, shifted)
            for function in (position, momentum, zero_momentum, effective_mass)
        )
    if symmetry.why_no_length:
        return Correlators(g, g_of_p, line, line, symmetry.why_no_length)
    # Once C(t) drowns in noise, or the mass is hardly told from zero, its error is far from Gaussian. So even a value
    # 4σ off must leave C(t) and the mass positive.
    clear = (c.mean > 5 * c.error) & (mass.mean > 4 * mass.error)
    return Correlators(g, g_of_p, c, Curve(*np.where(clear, mass, np.nan)), tunnelling=_tunnels(ensemble))


def _blocks(ensemble: Ensemble) -> _Totals:
    magnetization = np.zeros(ensemble.chains)
    if not ensemble.definitions.symmetry.even:
        for measured in _moments(ensemble):
            magnetization += np.nansum(_mean_magnetization(ensemble, measured), 1)
    sums = (ensemble.read(f"{SUMS}/{name}") for name in ("slice_power", "mode_power", "mode_count"))
    first_chains = np.linspace(0, ensemble.chains, min(ensemble.chains, _MAX_BLOCKS), endpoint=False).astype(int)
    return _Totals(*(np.add.reduceat(values, first_chains) for values in (*sums, ensemble.lengths, magnetization)))


def _moments(ensemble: Ensemble) -> Iterator[Columns]:
    """Yield, in slabs, all that `_mean_magnetization` needs."""
    names = ensemble.definitions.odd_moments
    for slabs in zip(*(ensemble.slabs(f"{OBSERVABLES}/{name}") for name in names), strict=True):
        yield dict(zip(names, slabs, strict=True))


def _mean_magnetization(ensemble: Ensemble, measured: Columns) -> np.ndarray:
    """Return each draw's M as it counts towards ⟨M⟩: averaged over the field's two signs, if their odds are known."""
    return ensemble.definitions.signs_averaged(measured)["magnetization"]


def _with_rare_visits(ensemble: Ensemble, totals: _Totals) -> Iterator[_Totals]:
    """Yield the sums as they would be if each rare sector's share were off by as much as it may be."""
    for kind, sector in sectors_of_run(ensemble).items():
        if kind not in ensemble.audit.excursions:
            continue
        doubt, rare_power = sector.error(1.0, ensemble.draws), ensemble.audit.excursions[kind].slice_power.mean(0)
        change = doubt * (rare_power - totals.slice_power / ensemble.draws)
        modes = totals.mode_power.copy()
        for axis in longest_axes(ensemble.shape):  # the slices' momenta are those along these axes
            steps = np.arange(modes.shape[axis])
            along = tuple(steps if other == axis else 0 for other in range(modes.ndim))
            modes[along] += totals.mode_count * change[np.minimum(steps, ensemble.shape[axis] - steps)]
        rare_m = 0.0
        if not ensemble.definitions.symmetry.even:
            rare_m = np.average(_mean_magnetization(ensemble, sector.columns), weights=sector.share)
        yield totals._replace(
            slice_power=totals.slice_power + ensemble.draws * change,
            mode_power=modes,
            magnetization=totals.magnetization + doubt * (ensemble.draws * rare_m - totals.magnetization),
        )


def _tunnels(ensemble: Ensemble) -> bool:
    """Whether the lattice or a slice of it has two peaks, and the step between them leads the correlator."""
    measured = next(_moments(ensemble))
    m = measured["magnetization"]
    moments = [(np.nanmean(m * m), np.nanmean((m * m) ** 2))]
    if ensemble.audit.slice_moments is not None:
        moments.append(ensemble.audit.slice_moments.mean(0))
    has_two_peaks = any(1 - m4 / (3 * m2**2) > _TWO_PEAKS for m2, m4 in moments)
    variance_between_peaks = np.nanmean(abs(m)) ** 2 - np.nanmean(_mean_magnetization(ensemble, measured)) ** 2
    return bool(has_two_peaks and variance_between_peaks > np.nanvar(abs(m)))


def _jackknife(
    function: Callable[[_Totals], np.ndarray], totals: _Totals, blocks: _Totals, shifted: list[_Totals]
) -> Curve:
    """Leave out each block in turn. No error is smaller than what the `shifted` sums make of it."""
    mean, count = function(totals), len(blocks.draws)
    without_one = (
        _Totals(*(total - of_blocks[n] for total, of_blocks in zip(totals, blocks, strict=True))) for n in range(count)
    )
    variance = sum((function(sums) - mean) ** 2 for sums in without_one) * (count - 1) / count
    unseen = sum((function(sums) - mean) ** 2 for sums in shifted)
    return Curve(mean, np.asarray(np.maximum(variance, unseen)) ** 0.5)
