"""The mean and error of a time series, in the forms in which people hold one."""

from typing import Any

import numpy as np

from lattice_flows.analysis.estimate import Estimate
from lattice_flows.analysis.table import mean_of

_CORRELATED_SIGMAS = 5  # at which rows count as correlated
_SAY_WHICH = "pass axis=0 if each column is a chain, or axis=1 if each row is"


def estimate_series(series: Any, *, axis: int | str | None = None) -> Estimate:
    """Return the mean of any time series, with its error and τ_int.

    It takes one chain, or several as (chain, draw), in NumPy, pandas, xarray or lists. `axis` is the number or the
    name of the axis along which the draws follow each other. Masked values are left out, and NaN may pad the end
    of a chain.
    """
    series, axis = _by_labels(series, axis)
    values = _numbers(series)
    long_axes = [k for k, length in enumerate(values.shape) if length != 1]
    if len(long_axes) > 2 or not values.size:
        raise ValueError(f"the series has the shape {values.shape}; give (draw,) or (chain, draw)")
    if axis is not None:
        values = np.moveaxis(values, axis, -1)
    elif len(long_axes) == 2:
        values = values.squeeze()
        _check_rows_are_chains(values)
    else:
        values = values.ravel()
    values = values.reshape(-1, values.shape[-1])

    order = np.argsort(np.ma.getmaskarray(values), axis=1, kind="stable") if np.ma.is_masked(values) else None
    chains = values.filled(np.nan) if order is None else np.take_along_axis(values.filled(np.nan), order, 1)
    present = np.isfinite(chains)
    if np.isinf(chains).any() or (present[:, 1:] > present[:, :-1]).any():
        raise ValueError(
            "give finite numbers; NaN may only pad the end of a chain, and a masked array leaves out others"
        )
    return mean_of(chains)


def _by_labels(series: Any, axis: int | str | None) -> tuple[Any, int | None]:
    """Find the axis of the draws from the labels of pandas or xarray."""
    if hasattr(series, "data_vars"):
        raise ValueError(f"the series is a whole dataset; pick one of {', '.join(map(str, series.data_vars))}")
    if getattr(getattr(series, "index", None), "nlevels", 1) > 1:
        series = series.squeeze()
        if series.ndim > 1:
            raise ValueError("the table has several columns; pick one")
        names = list(series.index.names)
        return series.unstack(_named_axis(names, axis, required=True)).to_numpy(), 1
    if hasattr(series, "columns") and len(series.columns) > 1 and axis is None:
        raise ValueError(f"the table has {len(series.columns)} columns; pick one, or {_SAY_WHICH}")
    return series, _named_axis(list(getattr(series, "dims", ())), axis, required=False)


def _named_axis(names: list[Any], axis: int | str | None, *, required: bool) -> int | None:
    if isinstance(axis, int):
        return axis
    if (axis or "draw") in names:
        return names.index(axis or "draw")
    if axis is None and len(names) == 2 and "chain" in names:
        return 1 - names.index("chain")
    if axis is not None or required:
        raise ValueError(f"the series has no axis {axis or 'draw'!r}; pass the axis of the draws, out of {names}")
    return None


def _numbers(series: Any) -> np.ma.MaskedArray:
    """Return real numbers, with chains of unequal length padded by masked ones."""
    if isinstance(series, list | tuple) and len(series) and np.ndim(series[0]) == 1:
        padded = np.ma.masked_all((len(series), max(map(len, series))))
        for row, chain in zip(padded, series, strict=True):
            row[: len(chain)] = _numbers(chain)
        return padded
    values = np.ma.asarray(series if isinstance(series, np.ndarray) else np.asarray(series))
    if np.iscomplexobj(values):
        raise ValueError("the series is complex; estimate its real and imaginary parts one at a time")
    return values.astype(float, copy=False)


def _check_rows_are_chains(values: np.ma.MaskedArray) -> None:
    """Chains are independent, so rows that resemble their neighbours are draws, and would get too small an error."""
    if len(values) <= _CORRELATED_SIGMAS**2:  # so few rows cannot show it, and would be no series either
        return
    delta = np.nan_to_num((values - np.ma.masked_invalid(values).mean()).filled(0), posinf=0, neginf=0)
    for lag in (1, 2):
        products = np.einsum("ij,ij->i", delta[:-lag], delta[lag:])
        along_rows = np.einsum("ij,ij->", delta[:, :-lag], delta[:, lag:])
        # Chains that share a trend resemble each other too, but then their own draws do so at least as much.
        suspect = len(delta) > delta.shape[1] or abs(products.sum()) > 2 * abs(along_rows)
        if suspect and abs(products.sum()) > _CORRELATED_SIGMAS * np.linalg.norm(products):
            raise ValueError(
                f"the rows of this {values.shape} series are correlated, so it does not look like (chain, draw); "
                f"{_SAY_WHICH}"
            )
