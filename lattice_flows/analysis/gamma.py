"""The Γ-method (Wolff, arXiv:hep-lat/0306017) for many chains, which may be short and unequally long.

The variance of the mean of N draws is (Γ(0) + 2 Σ_{t=1…W} Γ(t))/N, where Γ(t) is the covariance of draws t apart, and
ρ(t) = Γ(t)/Γ(0). A short window W cuts off a part exp(−W/τ) of the sum, and a long one adds noise √(W/N). So W is the
first at which the noise outgrows what is cut off.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import chdtrc

from lattice_flows.analysis.estimate import Estimate

_S = 3.0  # Wolff's factor. His 1.5 cuts off too early where rejections add a slow tail.
_LOOK_AHEAD = 16  # lags beyond a window that must show nothing; an oscillating ρ passes through zero and returns
_CLEAR = 4.0  # standard deviations at which a ρ(t) is not noise
_DIRECT_LAGS = 64  # beyond this, an FFT is faster than dot products
_DISAGREEMENT = 1e-3  # the chance at which the scatter of the chains' means is no longer put down to luck


class Autocorrelation(NamedTuple):
    """The variance of a mean, the window over which it was summed, and ρ(t) up to there."""

    variance: float
    window: int
    rho: np.ndarray


def autocorrelation(delta: Float[np.ndarray, "chain draw"], lengths: np.ndarray) -> Autocorrelation:
    """Analyze deviations from the mean of all chains together, given as zero beyond each chain's length.

    Subtracting each chain's own mean instead would hide every mode that is slower than a chain.
    """
    total, longest = float(lengths.sum()), int(lengths.max())

    def pairs(count: int) -> np.ndarray:
        distinct, repeats = np.unique(lengths, return_counts=True)
        return repeats @ np.maximum(distinct[:, None] - np.arange(count, dtype=float), 0)

    def normalized(products: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return ρ(t), and where it stands clear of its noise, which Bartlett's formula gives."""
        counts = pairs(len(products))
        rho = products / counts * total / products[0]
        return rho, rho**2 * counts > _CLEAR**2 * (2 * np.cumsum(np.r_[1, 0, rho[1:-1]][: len(rho)] ** 2) - 1)

    def window(products: np.ndarray) -> int | None:
        rho, clear = normalized(products)
        # How long a series remembers shows in the size of ρ, whatever its sign.
        lags, tau = np.arange(1, len(rho)), 0.5 + np.cumsum(np.where(clear, abs(rho), rho)[1:])
        with np.errstate(all="ignore"):
            decay = np.where(tau > 0.5, _S / np.log((2 * tau + 1) / (2 * tau - 1)), 1e-9)
        settled = np.exp(-lags / decay) < decay / np.sqrt(lags * total)
        unseen = np.full(_LOOK_AHEAD, len(rho) < most)
        seen = np.cumsum(np.r_[clear, unseen])
        settled &= seen[lags + _LOOK_AHEAD] == seen[lags]
        return int(lags[settled.argmax()]) if settled.any() else None

    def lagged(lag: int) -> float:
        # One dot product over all chains end to end, less the pairs that straddle two of them.
        flat, n = delta.ravel(), delta.shape[1]
        return float(flat[: flat.size - lag] @ flat[lag:] - np.vdot(delta[:-1, n - lag :], delta[1:, :lag]))

    most = longest if len(lengths) > 1 else longest // 2  # a single chain cannot see beyond half its length
    products, last = np.array([lagged(0)]), None
    while last is None and len(products) < most:
        if len(products) < _DIRECT_LAGS:
            products = np.append(products, [lagged(t) for t in range(len(products), min(len(products) + 4, most))])
        else:
            size = 1 << (2 * longest - 1).bit_length()
            power = sum((abs(np.fft.rfft(rows, size)) ** 2).sum(0) for rows in np.array_split(delta, 8))
            products = np.fft.irfft(power, size)[:most]
        last = window(products)
    last = len(products) - 1 if last is None else last
    products, counts, taper = products[: last + 1], pairs(last + 1), np.ones(last + 1)
    rho, clear = normalized(products)
    if (clear & (rho < 0)).any():
        # The terms nearly cancel, and a sharp cut would leave the noise of the last ones. So they fade out.
        taper = np.clip(2 * (1 - np.arange(last + 1) / (last + 1)), 0, 1)
    # The denominator leaves out the pairs within the window, which removes the bias of the subtracted mean.
    variance = (2 * taper @ products - products[0]) / max(total**2 - 2 * taper @ counts + total, 1)
    if variance <= 0:
        variance = products[0] / (total * max(total - 1, 1))
    if len(lengths) > 1:
        # A slow mode of small amplitude can hide below the window's noise, yet show in the chains' means.
        between = float((delta.sum(1) ** 2 / lengths).sum()) / (total * (len(lengths) - 1))
        cut_short = last * products[0] < variance * total**2  # the window is below 2τ
        if chdtrc(len(lengths) - 1, (len(lengths) - 1) * between / variance) < _DISAGREEMENT or cut_short:
            variance = max(variance, between)
    return Autocorrelation(float(variance), last, rho)


def to_estimate(mean: float, result: Autocorrelation, variance: float, draws: float, points: float) -> Estimate:
    """Give a mean its error, and its τ_int from the variance of one draw and the number of draws."""
    tau = result.variance * draws / (2 * (variance + result.variance))
    return Estimate(mean, result.variance**0.5, tau, tau * min((4 * result.window + 2) / points, 1) ** 0.5)
