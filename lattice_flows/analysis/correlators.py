"""Two-point functions, from the sums that every chain keeps while it samples."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lattice_flows.analysis.blocks import MIN_BLOCKS, Blocks, Starts, regrouped
from lattice_flows.analysis.curves import Curve, jackknife
from lattice_flows.analysis.reference import sectors_of_run
from lattice_flows.analysis.source import Source, opened
from lattice_flows.analysis.sums import TOO_FEW_BLOCKS, StoredSums, blocks_of, series_in_blocks, slice_power_in_blocks
from lattice_flows.storage import Ensemble
from lattice_flows.storage.layout import OBSERVABLES, SNAPSHOTS, SUMS
from lattice_flows.theory.observables import Columns
from lattice_flows.theory.snapshots import LONGITUDINAL_MEAN, LONGITUDINAL_POWER
from lattice_flows.theory.space import Space

_TWO_PEAKS = 0.62  # a Binder cumulant above that of any critical point, which is at most 0.611


class _Totals(NamedTuple):
    """Sums over draws: of all together, or along a leading axis, of each block."""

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
    """Return the two-point functions, with jackknife errors over blocks of draws. No stored field is needed."""
    ensemble = opened(ensemble)
    return from_sums(ensemble, blocks_of(ensemble))


class _InBlocks(NamedTuple):
    of_draws: tuple[str, Starts]
    sums: _Totals


def from_sums(ensemble: Ensemble, blocks: Blocks) -> Correlators:
    """The slices' power is known in many small blocks, and that of all modes in a few large ones."""
    space, symmetry, stored = ensemble.theory.space, ensemble.definitions.symmetry, StoredSums(ensemble, blocks)
    small_starts, of_slices = slice_power_in_blocks(ensemble, blocks)
    whole, line = Curve.unknown(space.shape), Curve.unknown((max(space.shape),))
    if reason := symmetry.why_no_correlators or (TOO_FEW_BLOCKS if len(small_starts) < MIN_BLOCKS else None):
        return Correlators(whole, whole, line, line, reason)

    magnetization = np.zeros(len(blocks.starts))
    if not symmetry.even:
        magnetization = series_in_blocks((_mean_magnetization(ensemble, slab) for slab in _moments(ensemble)), blocks)

    def in_blocks(starts: Starts, *power: np.ndarray) -> _InBlocks:
        draws = np.diff(starts, append=ensemble.draws)
        sums = _Totals(*power, draws, regrouped(magnetization, blocks.starts, starts))  # type: ignore[arg-type, call-arg]
        return _InBlocks((blocks.source, starts), sums)

    nothing = np.zeros(len(small_starts))
    small = in_blocks(small_starts, of_slices, nothing, nothing)
    large = in_blocks(stored.starts, *(stored.read(f"{SUMS}/{name}") for name in _Totals._fields[:3]))
    visits = list(_rare_visits(ensemble, _Totals(*(sums.sum(0) for sums in large.sums))))

    def of(large: _InBlocks, small: _InBlocks) -> Correlators:
        in_space = _in_space(space, large, visits) if len(stored.starts) >= MIN_BLOCKS else (whole, whole)
        if symmetry.why_no_length:
            return Correlators(*in_space, line, line, symmetry.why_no_length)
        return Correlators(*in_space, *_along_time(space, small, visits))

    def of_part(power: np.ndarray, mean: np.ndarray) -> Correlators:
        if len(stored.starts) < MIN_BLOCKS:
            return Correlators(whole, whole, line, line, TOO_FEW_BLOCKS)
        return of(*[large._replace(sums=_of_modes(space, power, large.sums.mode_count, mean))] * 2)

    found = of(large, small)
    if f"{SNAPSHOTS}/{LONGITUDINAL_POWER}" in ensemble.shapes:
        along, mean = (stored.read(f"{SNAPSHOTS}/{name}") for name in (LONGITUDINAL_POWER, LONGITUDINAL_MEAN))
        across = (large.sums.mode_power - along) / (space.components - 1)
        return replace(found, longitudinal=of_part(along, mean), transverse=of_part(across, 0 * mean))
    return replace(found, tunnelling=not (space.is_vector or space.twisted_axes or found.reason) and _tunnels(ensemble))


class _Visit(NamedTuple):
    """How the means of one draw would change if a rare sector's share were off by as much as it may be."""

    slice_power: np.ndarray
    magnetization: float


def _curve(
    function: Callable[[_Totals], np.ndarray], blocks: _InBlocks, shifted: list[_Totals], *, at_once: bool = False
) -> Curve:
    with np.errstate(all="ignore"):
        keys = {"of_draws": blocks.of_draws, "at_once": at_once}
        return jackknife(lambda sums: function(_Totals(*sums)), blocks.sums, shifted, **keys)  # type: ignore[arg-type]


def _connected_power(space: Space, sums: _Totals) -> np.ndarray:
    """Return the slices' mean power, less that of the mean field."""
    power = sums.slice_power / np.expand_dims(sums.draws, -1)
    power[..., 0] -= space.volume * (sums.magnetization / sums.draws) ** 2
    return power


def _in_space(space: Space, blocks: _InBlocks, visits: list[_Visit]) -> tuple[Curve, Curve]:
    """Return G(x) and its Fourier transform."""
    phases, totals = np.exp(1j * space.twist()), _Totals(*(sums.sum(0) for sums in blocks.sums))

    def position(sums: _Totals) -> np.ndarray:
        power = sums.mode_power / sums.mode_count
        if space.twisted_axes:
            return (np.fft.ifftn(power) * phases).real
        power.flat[0] = _connected_power(space, sums)[0]  # measured on every draw, as ⟨M⟩ is, and so precise
        return np.fft.irfftn(power, space.shape, range(len(space.shape)))

    def momentum(sums: _Totals) -> np.ndarray:
        return np.fft.fftn(position(sums) / phases).real

    shifted = [_with_shifted_modes(space, _shifted(totals, visit), visit) for visit in visits]
    return _curve(position, blocks, shifted), _curve(momentum, blocks, shifted)


def _along_time(space: Space, blocks: _InBlocks, visits: list[_Visit]) -> tuple[Curve, Curve]:
    """Return C(t) and the effective mass."""
    time, side, totals = space.time_axes[0], max(space.shape), _Totals(*(sums.sum(0) for sums in blocks.sums))

    def zero_momentum(sums: _Totals) -> np.ndarray:
        power = _connected_power(space, sums)[..., _measured_mode(space, time, np.arange(side))]
        return (np.fft.ifft(power) * np.exp(1j * space.twist([time]).ravel())).real

    def effective_mass(sums: _Totals) -> np.ndarray:
        c, beyond = zero_momentum(sums), -1 if time in space.twisted_axes else 1
        wider = np.concatenate([beyond * c[..., -1:], c, beyond * c[..., :1]], -1)
        return np.arccosh(np.where(c > 0, (wider[..., 2:] + wider[..., :-2]) / (2 * c), np.nan))

    shifted = [_shifted(totals, visit) for visit in visits]
    c, mass = (_curve(function, blocks, shifted, at_once=True) for function in (zero_momentum, effective_mass))
    # Once C(t) drowns in noise, or the mass is hardly told from zero, its error is far from Gaussian. So even a value
    # 4σ off must leave C(t) and the mass positive.
    clear = (c.mean > 5 * c.error) & (mass.mean > 4 * mass.error)
    return c, Curve(*np.where(clear, mass, np.nan)).carrying(mass.fluctuations)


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


def _shifted(totals: _Totals, visit: _Visit) -> _Totals:
    return totals._replace(
        slice_power=totals.slice_power + totals.draws * visit.slice_power,
        magnetization=totals.magnetization + totals.draws * visit.magnetization,
    )


def _with_shifted_modes(space: Space, totals: _Totals, visit: _Visit) -> _Totals:
    modes = totals.mode_power.copy()
    for axis in space.time_axes:  # the slices' momenta are those along these axes
        steps = np.arange(modes.shape[axis])
        modes[_along(axis, steps, modes.ndim)] += (
            totals.mode_count * visit.slice_power[_measured_mode(space, axis, steps)]
        )
    return totals._replace(mode_power=modes)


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
