"""The Γ-method (Wolff, arXiv:hep-lat/0306017) for many chains, which may be short and unequally long.

The variance of the mean of N draws is (Γ(0) + 2 Σ_{t=1…W} Γ(t))/N, where Γ(t) is the covariance of draws t apart, and
ρ(t) = Γ(t)/Γ(0). A short window W cuts off a part exp(−W/τ) of the sum, and a long one adds noise √(W/N). So W is the
first at which the noise outgrows what is cut off.
"""

from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float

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
    products = _products_in_window(delta, lengths)
    total, window = float(lengths.sum()), len(products) - 1
    rho, clear = _normalized(products, lengths)
    taper = np.ones(len(products))
    if (clear & (rho < 0)).any():
        # The terms nearly cancel, and a sharp cut would leave the noise of the last ones. So they fade out.
        taper = np.clip(2 * (1 - np.arange(len(products)) / len(products)), 0, 1)
    # The denominator leaves out the pairs within the window, which removes the bias of the subtracted mean.
    pairs_outside = total**2 - 2 * taper @ _pairs(lengths, len(products)) + total
    variance = (2 * taper @ products - products[0]) / max(pairs_outside, 1)
    if variance <= 0:
        variance = products[0] / (total * max(total - 1, 1))
    if (freedom := len(lengths) - 1) > 0:
        # A slow mode of small amplitude can hide below the window's noise, yet show in the chains' means.
        between = float((delta.sum(1) ** 2 / lengths).sum()) / (total * freedom)
        cut_short = window * products[0] < variance * total**2  # the window is below 2τ
        if scipy.special.chdtrc(freedom, freedom * between / variance) < _DISAGREEMENT or cut_short:
            variance = max(variance, between)
    return Autocorrelation(float(variance), window, rho)


def _products_in_window(delta: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return Σ δ(n) δ(n + t) for t = 0 … W. Most windows are short, so the lags are computed only as needed."""
    longest = int(lengths.max())
    most = longest if len(lengths) > 1 else longest // 2  # a single chain cannot see beyond half its length
    products, window = np.array([_lagged(delta, 0)]), None
    while window is None and len(products) < most:
        if len(products) < _DIRECT_LAGS:
            next_lags = range(len(products), min(len(products) + 4, most))
            products = np.append(products, [_lagged(delta, lag) for lag in next_lags])
        else:
            size = 1 << (2 * longest - 1).bit_length()
            parts = np.array_split(delta, 8)  # of the chains, to bound the memory
            products = np.fft.irfft(sum((abs(np.fft.rfft(rows, size)) ** 2).sum(0) for rows in parts), size)[:most]
        window = _window(products, lengths, more_to_come=len(products) < most)
    return products if window is None else products[: window + 1]


def _lagged(delta: np.ndarray, lag: int) -> float:
    """One dot product over all chains end to end, less the pairs that straddle two of them."""
    flat, draws = delta.ravel(), delta.shape[1]
    return float(flat[: flat.size - lag] @ flat[lag:] - np.vdot(delta[:-1, draws - lag :], delta[1:, :lag]))


def _pairs(lengths: np.ndarray, lags: int) -> np.ndarray:
    """Return the number of pairs of draws at each lag."""
    distinct, repeats = np.unique(lengths, return_counts=True)
    return repeats @ np.maximum(distinct[:, None] - np.arange(lags, dtype=float), 0)


def _normalized(products: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return ρ(t), and where it stands clear of its noise. By Bartlett, var ρ(t) = (1 + 2 Σ_{0<s<t} ρ(s)²)/pairs."""
    pairs = _pairs(lengths, len(products))
    rho = products / pairs * float(lengths.sum()) / products[0]
    earlier = np.cumsum(np.r_[0, 0, rho[1:-1]][: len(rho)] ** 2)
    return rho, rho**2 > _CLEAR**2 * (1 + 2 * earlier) / pairs


def _window(products: np.ndarray, lengths: np.ndarray, *, more_to_come: bool) -> int | None:
    """Return the first W with exp(−W/τ) < τ/√(W N), after which ρ shows nothing; or None if there is none yet.

    τ is S times the decay time of an exponential ρ with the τ_int found up to W.
    """
    rho, clear = _normalized(products, lengths)
    lags = np.arange(1, len(rho))
    tau_int = 0.5 + np.cumsum(np.where(clear, abs(rho), rho)[1:])  # memory shows in the size of ρ, whatever its sign
    with np.errstate(all="ignore"):
        tau = np.where(tau_int > 0.5, _S / np.log((2 * tau_int + 1) / (2 * tau_int - 1)), 1e-9)
    settled = np.exp(-lags / tau) < tau / np.sqrt(lags * float(lengths.sum()))
    clear_so_far = np.cumsum(np.r_[clear, np.full(_LOOK_AHEAD, more_to_come)])  # lags not yet computed may be clear
    settled &= clear_so_far[lags + _LOOK_AHEAD] == clear_so_far[lags]
    return int(lags[settled.argmax()]) if settled.any() else None


def to_estimate(mean: float, result: Autocorrelation, variance: float, draws: float, points: float) -> Estimate:
    """Give a mean its error, and its τ_int from the variance of one draw and the number of draws."""
    tau = result.variance * draws / (2 * (variance + result.variance))
    return Estimate(mean, result.variance**0.5, tau, tau * min((4 * result.window + 2) / points, 1) ** 0.5)
