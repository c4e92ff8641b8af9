"""Whether chains move, and whether they agree."""

import math
from collections.abc import Iterable

import numpy as np
import scipy
from jaxtyping import Float

_LATE, _SPIKE_SIGMAS = 12, 7  # in τ_int; and for the largest of many thousand lags
_MAX_RANKED = 2**17  # sorting is slow, so longer chains are thinned to about this many values in all


def longest_run(slabs: Iterable[np.ndarray]) -> int:
    """Return the longest run of True along any chain, given consecutive (chain, draw) slabs."""
    longest, open_run = 0, np.zeros((1, 1), np.int32)
    for slab in slabs:
        position = np.arange(1, slab.shape[1] + 1, dtype=np.int32)
        runs = position - np.maximum.accumulate(np.where(slab, -open_run, position), axis=1)
        longest, open_run = max(longest, int(runs.max())), runs[:, -1:]
    return longest


def r_hat(series: Float[np.ndarray, "chain draw"]) -> float:
    """Rank-normalized split R̂ (Vehtari et al., arXiv:1903.08008): the larger of its bulk and folded forms."""
    series = series[:, : int(np.isfinite(series).sum(1).min())]
    series = series[:, :: max(min(series.size // _MAX_RANKED, series.shape[1] // 256), 1)]
    half = series.shape[1] // 2
    if half < 2:
        return math.nan
    split = np.concatenate([series[:, :half], series[:, -half:]])

    def ranked(values: np.ndarray) -> float:
        _, kind, ties = np.unique(values, return_inverse=True, return_counts=True)
        ranks = np.cumsum(ties) - (ties - 1) / 2  # equal values share their mean rank
        scores = scipy.special.ndtri((ranks - 3 / 8) / (values.size + 1 / 4))  # Blom's
        z = scores[kind].reshape(values.shape)
        within = z.var(1, ddof=1).mean()
        return math.sqrt((half - 1) / half + z.mean(1).var(ddof=1) / within) if within > 1e-20 else math.inf

    return max(ranked(split), ranked(abs(split - np.median(split))))


def late_memory(series: Float[np.ndarray, "chain draw"], tau: float) -> int:
    """Return a lag far beyond `tau` at which draws clearly resemble each other, or 0 if there is none.

    Chains that were written in turn into one series show so, at the lag of their number.
    """
    series = series[:, : int(np.isfinite(series).sum(1).min())]
    delta = np.clip((series - series.mean()) / series.std(), -3, 3)  # or two outliers could make one
    delta, length = delta - delta.mean(), series.shape[1]
    products = np.fft.irfft((abs(np.fft.rfft(delta, 2 * length)) ** 2).sum(0))[: length // 4]
    first = math.ceil(_LATE * tau)
    if first >= len(products):
        return 0
    rho = products / products[0]
    noise = math.sqrt((2 * (rho[:first] ** 2).sum() - 1) / series.size)  # by Bartlett's formula
    return first + int(rho[first:].argmax()) if rho[first:].max() > _SPIKE_SIGMAS * noise else 0


def early_drift(series: Float[np.ndarray, "chain draw"], tau: float) -> float:
    """Return by how many σ the start of the chains differs from their later half; `tau` is in points."""
    length = int(np.isfinite(series).sum(1).min())
    late = series[:, length // 2 : length]
    if length < 8 or not late.std() > 0:
        return math.nan

    def pull(count: int) -> float:
        variance = late.var() * (min(2 * tau / count, 1) / len(series) + 2 * tau / late.size)
        return abs(series[:, :count].mean() - late.mean()) / math.sqrt(variance)

    # Several lengths, since a transient may be short and strong or long and weak. Each holds enough draws
    # for its mean to be nearly normal.
    fewest = min(math.ceil(64 / len(series)), length // 2)
    return max(pull(max(length // share, fewest)) for share in (2, 8, 32, 128))
