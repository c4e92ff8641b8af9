"""The standard observables as functions of means, and the user's own."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lattice_flows.analysis.estimate import Estimate
from lattice_flows.analysis.table import WEIGHT, Columns, Formula, Table, bin_size
from lattice_flows.storage import Ensemble, load_ensemble
from lattice_flows.storage.layout import FIELDS, is_series, slabs

Source = Ensemble | str | Path
_SLAB = 2**18
BUILT_IN = (
    *("magnetization", "abs_magnetization", "phi2", "phi4", "action_density", "chi", "chi_abs", "binder", "xi"),
    *("structure_factor", "schwinger_dyson"),
)


class UntrustedWarning(UserWarning):
    """Numbers were taken from an ensemble whose verdict is not to trust it."""


def opened(source: Source) -> Ensemble:
    """Open an ensemble for a result that carries no verdict of its own."""
    ensemble = load_ensemble(source)
    if problems := ensemble.attrs.get("analysis", {}).get("diagnostics", {}).get("problems"):
        warnings.warn(f"{ensemble.name} is not trusted: {problems[0]}", UntrustedWarning, stacklevel=3)
    return ensemble


def formulas(shape: tuple[int, ...], *, symmetric: bool) -> dict[str, Formula]:
    """Return the observables that are not plain means."""
    volume, side = math.prod(shape), max(shape)

    def xi(o: Mapping[str, float]) -> float:
        chi = volume * (o["magnetization2"] - (0 if symmetric else o["magnetization"] ** 2))
        return np.sqrt(chi / o["structure_factor"] - 1) / (2 * np.sin(np.pi / side)) if side > 1 else math.nan

    return {
        "chi": lambda o: volume * o["magnetization2"],
        "chi_abs": lambda o: volume * (o["magnetization2"] - o["abs_magnetization"] ** 2),
        "binder": lambda o: 1 - o["magnetization4"] / (3 * o["magnetization2"] ** 2),
        "xi": xi,
    }


def standard(table: Table, shape: tuple[int, ...], *, symmetric: bool) -> dict[str, tuple[Estimate, np.ndarray]]:
    """Return every observable of a table with its autocorrelation function, in the order of printing."""
    derived = formulas(shape, symmetric=symmetric)
    first = [name for name in BUILT_IN if name in derived or name in table.names]
    hidden = {*first, "magnetization2", "magnetization4", "positive", WEIGHT}
    return {
        name: table.analyze(derived.get(name, name)) for name in first + [n for n in table.names if n not in hidden]
    }


def read_slabs(ensemble: Ensemble, group: str, *extra: str) -> Iterator[dict[str, np.ndarray]]:
    """Yield a group's series in slabs, with the powers of M, and any further series by their full path."""
    paths = [path for path in ensemble.shapes if path.startswith(f"{group}/") and is_series(path)]
    shape = ensemble.shapes[paths[0]]
    for slab in slabs(shape, bin_size(shape), _SLAB):
        columns = {path.split("/", 1)[1]: ensemble.read(path, np.s_[:, slab]) for path in paths}
        m = columns["magnetization"].astype(float, copy=False)
        columns |= {"abs_magnetization": abs(m), "magnetization2": m * m, "magnetization4": (m * m) ** 2}
        yield columns | {"positive": m > 0} | {path: ensemble.read(path, np.s_[:, slab]) for path in extra}


def chain_table(ensemble: Ensemble, more: Callable[[Columns], Columns] = lambda _: {}) -> Table:
    """Return the chains' observables, with further columns made from them."""
    columns = (slab | dict(more(slab)) for slab in read_slabs(ensemble, "observables"))
    return Table(columns, bin_size(ensemble.shapes["diagnostics/accepted"]))


def estimate(ensemble: Source, formula: Formula | str, **columns: Callable[[Columns], np.ndarray]) -> Estimate:
    """Return any function of the observables' means, with an error that respects all correlations.

    The function gets a mapping: `lambda o: o["phi4"] / o["phi2"] ** 2`. It holds every stored observable,
    `abs_magnetization`, `magnetization2`, `magnetization4`, `chi`, `chi_abs`, `binder` and `xi`. Each keyword adds
    a quantity that is computed draw by draw before averaging: `s2=lambda o: o["action_density"] ** 2`.
    """
    ensemble = opened(ensemble)
    table = chain_table(
        ensemble, lambda slab: {k: _finite(f(slab), slab["magnetization"], k) for k, f in columns.items()}
    )
    derived = formulas(ensemble.shape, symmetric=ensemble.attrs["symmetric"])

    def function(means: Mapping[str, float]) -> float:
        known = {name: f(means) for name, f in derived.items()} | dict(means)
        return known[formula] if isinstance(formula, str) else formula(known)

    return table.estimate(function)


def measure(
    ensemble: Source, observable: Callable[[np.ndarray], Any], combine: Callable[..., float] | None = None
) -> Estimate:
    """Return the mean of a function of one field, over the stored fields.

    If the function returns several numbers, `combine` takes their means and returns the quantity wanted.
    """
    ensemble = opened(ensemble)
    ensemble.fields(np.s_[:0])
    shape = ensemble.shapes[FIELDS]

    def columns(slab: slice) -> Columns:
        phi = ensemble.fields(np.s_[:, slab]).astype(float)
        marker = phi.reshape(*phi.shape[:2], -1)[..., 0]
        found = np.array([np.ravel(observable(field)) for field in phi[np.isfinite(marker)]], float)
        if combine is None and found.shape[1] != 1:
            raise ValueError(f"the observable returns {found.shape[1]} numbers; return one, or pass `combine`")
        values = np.full((*marker.shape, found.shape[1]), np.nan)
        values[np.isfinite(marker)] = found
        return {str(k): _finite(values[..., k], marker, "the observable") for k in range(found.shape[1])}

    table = Table(map(columns, slabs(shape, bin_size(shape))), bin_size(shape))
    return table.estimate(lambda means: combine(*means.values()) if combine else means["0"])


def _finite(values: np.ndarray, marker: np.ndarray, name: str) -> np.ndarray:
    """A table drops draws that are not finite, which is right only where `marker` shows that a chain has ended."""
    if np.shape(values) != marker.shape or not np.isfinite(values)[np.isfinite(marker)].all():
        raise ValueError(f"{name} must give one finite number for every draw")
    return values
