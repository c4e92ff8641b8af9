"""Two-point functions, from the sums that every chain keeps while it samples."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lattice_flows.analysis.curves import MIN_CHAINS, TOO_FEW_CHAINS, Curve, in_blocks, jackknife
from lattice_flows.analysis.reference import sectors_of_run
from lattice_flows.analysis.source import Source, opened
from lattice_flows.storage import Ensemble
from lattice_flows.storage.layout import OBSERVABLES, SNAPSHOTS, SUMS
from lattice_flows.theory.observables import Columns
from lattice_flows.theory.snapshots import LONGITUDINAL_MEAN, LONGITUDINAL_POWER
from lattice_flows.theory.space import Space

_TWO_PEAKS = 0.62  # a Binder cumulant above that of any critical point, which is at most 0.611


class _Totals(NamedTuple):
    """Sums over draws: of all chains together, or along a leading axis, of each block of chains."""

    slice_power: np.ndarray
    mode_power: np.ndarray
    mode_count: np.ndarray
    draws: np.ndarray
    magnetization: np.ndarray  # 0 where the action is even


@dataclass(frozen=True)
class Correlators:
    """G(x) = ⟨φ(0) φ(x)⟩, less ⟨M⟩² where the action is not even, and what follows from it.

    `position` is G(x) and `momentum` is Σ_x G(x) exp(i p·x), both in the lattice's shape and in FFT order.
    `zero_momentum` is C(t), the sum of G over a slice at distance t along the time axes, and `effective_mass` is
    arcosh[(C(t−1) + C(t+1))/2C(t)], for t = 0 … L − 1. If those two cannot be estimated, `reason` says why.
    `tunnelling` marks a broken phase, where the effective mass tends to the tunnelling gap between the two vacua, and
    not to the mass of the particle.

    Along an antiperiodic axis, entry k of `momentum` is at (2k + 1) π/L, and a slice is projected on π/L. With several
    components, G is ⟨φ(0)·φ(x)⟩. `longitudinal` is then of the component along the external field, or without one
    along each configuration's M, and `transverse` is of one of the others.
    """

    position: Curve
    momentum: Curve
    zero_momentum: Curve
    effective_mass: Curve
    reason: str | None = None
    tunnelling: bool = False
    longitudinal: Correlators | None = None
    transverse: Correlators | None = None

    @property
    def parts(self) -> dict[str, Correlators]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Correlators)}

    def curves(self) -> dict[str, Curve]:
        """Return all by their paths, such as "transverse/momentum"."""
        own = {name: value for name, value in vars(self).items() if isinstance(value, Curve)}
        return own | {f"{part}/{name}": c for part, of in self.parts.items() for name, c in of.curves().items()}


def correlators(ensemble: Source) -> Correlators:
    """Return the two-point functions, with jackknife errors over the chains. No stored field is needed."""
    return from_sums(opened(ensemble))


def from_sums(ensemble: Ensemble) -> Correlators:
    space, symmetry = ensemble.theory.space, ensemble.definitions.symmetry
    whole, line = Curve.unknown(space.shape), Curve.unknown((max(space.shape),))
    if reason := symmetry.why_no_correlators or (TOO_FEW_CHAINS if ensemble.chains < MIN_CHAINS else None):
        return Correlators(whole, whole, line, line, reason)

    blocks = _blocks(ensemble)
    visits = list(_rare_visits(ensemble, _Totals(*(sums.sum(0) for sums in blocks))))

    def of(blocks: _Totals) -> Correlators:
        found = _correlators(space, blocks, visits)
        if symmetry.why_no_length:
            return replace(found, zero_momentum=line, effective_mass=line, reason=symmetry.why_no_length)
        return found

    found = of(blocks)
    if f"{SNAPSHOTS}/{LONGITUDINAL_POWER}" in ensemble.shapes:
        along, mean = (in_blocks(ensemble.read(f"{SNAPSHOTS}/{n}")) for n in (LONGITUDINAL_POWER, LONGITUDINAL_MEAN))
        across = (blocks.mode_power - along) / (space.components - 1)
        longitudinal = of(_of_modes(space, along, blocks.mode_count, mean))
        return replace(
            found, longitudinal=longitudinal, transverse=of(_of_modes(space, across, blocks.mode_count, 0 * mean))
        )
    return replace(found, tunnelling=not (space.is_vector or space.twisted_axes or found.reason) and _tunnels(ensemble))


class _Visit(NamedTuple):
    """How the means of one draw would change if a rare sector's share were off by as much as it may be."""

    slice_power: np.ndarray
    magnetization: float


def _correlators(space: Space, blocks: _Totals, visits: list[_Visit]) -> Correlators:
    time, side, phases = space.time_axes[0], max(space.shape), np.exp(1j * space.twist())

    def slice_power(sums: _Totals) -> np.ndarray:
        power = sums.slice_power / sums.draws
        power[0] -= space.volume * (sums.magnetization / sums.draws) ** 2
        return power

    def position(sums: _Totals) -> np.ndarray:
        power = sums.mode_power / sums.mode_count
        if space.twisted_axes:
            return (np.fft.ifftn(power) * phases).real
        power.flat[0] = slice_power(sums)[0]  # measured on every draw, as ⟨M⟩ is, so that the difference is precise
        return np.fft.irfftn(power, space.shape, range(len(space.shape)))

    def momentum(sums: _Totals) -> np.ndarray:
        return np.fft.fftn(position(sums) / phases).real

    def zero_momentum(sums: _Totals) -> np.ndarray:
        power = slice_power(sums)[_measured_mode(space, time, np.arange(side))]
        return (np.fft.ifft(power) * np.exp(1j * space.twist([time]).ravel())).real

    def effective_mass(sums: _Totals) -> np.ndarray:
        c, beyond = zero_momentum(sums), -1 if time in space.twisted_axes else 1
        wider = np.r_[beyond * c[-1], c, beyond * c[0]]
        return np.arccosh(np.where(c > 0, (wider[2:] + wider[:-2]) / (2 * c), np.nan))

    def curve(function: Callable[[_Totals], np.ndarray]) -> Curve:
        with np.errstate(all="ignore"):
            return jackknife(lambda sums: function(_Totals(*sums)), blocks, shifted)

    shifted = [_shifted(space, _Totals(*(sums.sum(0) for sums in blocks)), visit) for visit in visits]
    g, g_of_p, c, mass = map(curve, (position, momentum, zero_momentum, effective_mass))
    # Once C(t) drowns in noise, or the mass is hardly told from zero, its error is far from Gaussian. So even a value
    # 4σ off must leave C(t) and the mass positive.
    clear = (c.mean > 5 * c.error) & (mass.mean > 4 * mass.error)
    return Correlators(g, g_of_p, c, Curve(*np.where(clear, mass, np.nan)))


def _measured_mode(space: Space, axis: int, modes: np.ndarray) -> np.ndarray:
    """Return that one of each mode and its opposite for which the slices' power is measured."""
    return np.minimum(modes, space.shape[axis] - modes - (axis in space.twisted_axes))


def _along(axis: int, modes: np.ndarray, dimensions: int) -> tuple[np.ndarray | int, ...]:
    return tuple(modes if other == axis else 0 for other in range(dimensions))


def _of_modes(space: Space, power: np.ndarray, count: np.ndarray, magnetization: np.ndarray) -> _Totals:
    """Return blocks whose slices are measured only when their modes are."""
    modes = np.arange(max(space.shape) // 2 + 1)
    slices = np.mean([power[:, *_along(axis, modes, len(space.shape))] for axis in space.time_axes], 0)
    return _Totals(slices, power, count, count, magnetization)


def _blocks(ensemble: Ensemble) -> _Totals:
    magnetization = np.zeros(ensemble.chains)
    if not ensemble.definitions.symmetry.even:
        for measured in _moments(ensemble):
            magnetization += np.nansum(_mean_magnetization(ensemble, measured), 1)
    sums = (ensemble.read(f"{SUMS}/{name}") for name in ("slice_power", "mode_power", "mode_count"))
    return _Totals(*map(in_blocks, (*sums, ensemble.lengths, magnetization)))


def _moments(ensemble: Ensemble) -> Iterator[Columns]:
    """Yield, in slabs, all that `_mean_magnetization` needs."""
    names = ensemble.definitions.odd_moments
    for slabs in zip(*(ensemble.slabs(f"{OBSERVABLES}/{name}") for name in names), strict=True):
        yield dict(zip(names, slabs, strict=True))


def _mean_magnetization(ensemble: Ensemble, measured: Columns) -> np.ndarray:
    """Return each draw's M as it counts towards ⟨M⟩: averaged over the field's two signs, if their odds are known."""
    return ensemble.definitions.signs_averaged(measured)["magnetization"]


def _rare_visits(ensemble: Ensemble, totals: _Totals) -> Iterator[_Visit]:
    for kind, sector in sectors_of_run(ensemble).items():
        if kind in ensemble.audit.excursions:
            doubt, rare_m = sector.error(1.0, ensemble.draws), 0.0
            if not ensemble.definitions.symmetry.even:
                rare_m = np.average(_mean_magnetization(ensemble, sector.columns), weights=sector.share)
            change = ensemble.audit.excursions[kind].slice_power.mean(0) - totals.slice_power / totals.draws
            yield _Visit(doubt * change, doubt * (rare_m - float(totals.magnetization / totals.draws)))


def _shifted(space: Space, totals: _Totals, visit: _Visit) -> _Totals:
    modes = totals.mode_power.copy()
    for axis in space.time_axes:  # the slices' momenta are those along these axes
        steps = np.arange(modes.shape[axis])
        modes[_along(axis, steps, modes.ndim)] += (
            totals.mode_count * visit.slice_power[_measured_mode(space, axis, steps)]
        )
    return totals._replace(
        slice_power=totals.slice_power + totals.draws * visit.slice_power,
        mode_power=modes,
        magnetization=totals.magnetization + totals.draws * visit.magnetization,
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
