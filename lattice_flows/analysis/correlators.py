"""Two-point functions, from the sums that every chain keeps while it samples."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lattice_flows.analysis.observables import Source, opened
from lattice_flows.storage import Ensemble
from lattice_flows.storage.layout import SUMS

_MIN_CHAINS, _MAX_BLOCKS = 8, 64


class Curve(NamedTuple):
    """Means and their one-sigma errors. Both are NaN where there is no estimate."""

    mean: np.ndarray
    error: np.ndarray


@dataclass(frozen=True)
class Correlators:
    """G(x) = ⟨φ(0) φ(x)⟩, less ⟨M⟩² where the action is not even, and what follows from it.

    `position` is G(x) and `momentum` is Σ_x G(x) exp(i p·x), both in the lattice's shape and in FFT order.
    `zero_momentum` is C(t), the sum of G over a slice at distance t along the longest axes, and `effective_mass` is
    arcosh[(C(t−1) + C(t+1))/2C(t)], for t = 0 … L − 1. If nothing can be estimated, `reason` says why.
    """

    position: Curve
    momentum: Curve
    zero_momentum: Curve
    effective_mass: Curve
    reason: str | None = None

    def curves(self) -> dict[str, Curve]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Curve)}


def correlators(ensemble: Source) -> Correlators:
    """Return the two-point functions, with jackknife errors over the chains. No stored field is needed."""
    return from_sums(opened(ensemble))


def from_sums(ensemble: Ensemble) -> Correlators:
    shape, side = ensemble.shape, max(ensemble.shape)
    if ensemble.chains < _MIN_CHAINS:
        whole, line = (Curve(np.full(size, np.nan), np.full(size, np.nan)) for size in (shape, (side,)))
        reason = f"their errors need {_MIN_CHAINS} chains; raise sample.chains, or merge runs"
        return Correlators(whole, whole, line, line, reason)
    starts = np.linspace(0, ensemble.chains, min(ensemble.chains, _MAX_BLOCKS), endpoint=False).astype(int)
    chains = {name: ensemble.read(f"{SUMS}/{name}") for name in ("slice_power", "mode_power", "mode_count")}
    chains |= {"draws": ensemble.lengths, "magnetization": np.zeros(ensemble.chains)}
    if not ensemble.attrs["symmetric"]:
        chains["magnetization"] = np.sum([np.nansum(m, 1) for m in ensemble.slabs("observables/magnetization")], 0)
    blocks = {name: np.add.reduceat(values, starts) for name, values in chains.items()}

    def slice_power(sums: dict[str, np.ndarray]) -> np.ndarray:
        power = sums["slice_power"] / sums["draws"]
        power[0] -= ensemble.volume * (sums["magnetization"] / sums["draws"]) ** 2
        return power

    def position(sums: dict[str, np.ndarray]) -> np.ndarray:
        power = sums["mode_power"] / sums["mode_count"]
        power.flat[0] = slice_power(sums)[0]  # measured on every draw, as ⟨M⟩ is, so that the difference is precise
        return np.fft.irfftn(power, shape, range(len(shape)))

    def zero_momentum(sums: dict[str, np.ndarray]) -> np.ndarray:
        return np.fft.irfft(slice_power(sums), side)

    def effective_mass(sums: dict[str, np.ndarray]) -> np.ndarray:
        c = zero_momentum(sums)
        return np.arccosh(np.where(c > 0, (np.roll(c, 1) + np.roll(c, -1)) / (2 * c), np.nan))

    with np.errstate(all="ignore"):
        functions = position, lambda sums: np.fft.fftn(position(sums)).real, zero_momentum, effective_mass
        *curves, mass = (_jackknife(function, blocks) for function in functions)
    # Once C(t) drowns in noise, or the mass is hardly told from zero, its error is far from Gaussian.
    clear = (curves[2].mean > 5 * curves[2].error) & (mass.mean > 4 * mass.error)
    return Correlators(curves[0], curves[1], curves[2], Curve(*np.where(clear, mass, np.nan)))


def _jackknife(function: Callable[[dict[str, np.ndarray]], np.ndarray], blocks: dict[str, np.ndarray]) -> Curve:
    totals, count = {name: values.sum(0) for name, values in blocks.items()}, len(blocks["draws"])
    mean = function(totals)
    squares = sum((function({k: totals[k] - v[n] for k, v in blocks.items()}) - mean) ** 2 for n in range(count))
    return Curve(mean, np.sqrt(squares * (count - 1) / count))
