"""The standard observables as functions of means, and the user's own."""

import math
import warnings
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lattice_flows.analysis.audit import Audit
from lattice_flows.analysis.estimate import Estimate
from lattice_flows.analysis.rare import Sector, Sectors
from lattice_flows.analysis.table import Columns, Formula, Means, Result, Table, bin_size
from lattice_flows.analysis.weights import Weights
from lattice_flows.storage import Ensemble, load_ensemble
from lattice_flows.storage.layout import LOG_WEIGHT, slabs
from lattice_flows.theory import Theory
from lattice_flows.theory.names import AUXILIARY, BUILT_IN, check_name

Source = Ensemble | str | Path
More = Callable[[Columns], Columns]
_SLAB = 2**18
_LINEAR_ROOT = 10  # errors from zero, beyond which a square root is as good as linear
NOT_HOMOGENEOUS = "the action is not invariant under translations, so no correlator depends on distance alone"
NOT_ISOTROPIC = "the action treats the longest axes differently, and only their average is measured"
_UNCHECKED = "this file of format 1 does not say whether its action is invariant under translations; sample again"


class UntrustedWarning(UserWarning):
    """Numbers were taken from an ensemble whose verdict is not to trust it."""


def opened(source: Source) -> Ensemble:
    """Open an ensemble for a result that carries no verdict of its own."""
    ensemble = load_ensemble(source)
    if problems := ensemble.attrs.get("analysis", {}).get("diagnostics", {}).get("problems"):
        warnings.warn(f"{ensemble.name} is not trusted: {problems[0]}", UntrustedWarning, stacklevel=3)
    return ensemble


class Quantities(NamedTuple):
    """The standard observables of one theory: how they follow from what is measured on each field."""

    shape: tuple[int, ...]
    symmetric: bool
    field: float  # h, where the action is known to be even but for −h Σφ
    no_distances: str | None  # why xi and the correlators along an axis have no meaning, if they have none

    @classmethod
    def of(cls, source: Ensemble | Theory) -> Quantities:
        if isinstance(source, Theory):
            values = source.to_dict()
            facts = {name: getattr(source, name) for name in ("symmetric", "homogeneous", "isotropic")}
        else:
            values, facts = source.attrs["theory"], source.attrs
        reason = None
        if "name" in values and "homogeneous" not in facts:
            reason = _UNCHECKED
        elif "name" in values:
            reason = NOT_HOMOGENEOUS if not facts["homogeneous"] else NOT_ISOTROPIC if not facts["isotropic"] else None
        return cls(tuple(values["shape"]), facts["symmetric"], values.get("h", 0.0), reason)

    def columns(self, measured: Columns, more: More = lambda _: {}) -> dict[str, np.ndarray]:
        """Return all that is averaged over the draws, with the further columns that `more` makes of the plain ones."""
        m = measured["magnetization"].astype(float, copy=False)
        plain = {"magnetization": m, **measured, "abs_magnetization": abs(m), "positive": m > 0}
        plain |= {"magnetization2": m * m, "magnetization4": (m * m) ** 2}
        if not self.field:
            return plain | dict(more(plain))
        mean = self.mean_over_signs(m)
        odd = [name for name in ("action_density", "schwinger_dyson") if name in plain]
        summed = {"magnetization": mean} | {name: plain[name] + self.field * (m - mean) for name in odd}
        return plain | summed | dict(more(plain))

    def mean_over_signs(self, m: np.ndarray) -> np.ndarray:
        """Average M over φ and −φ with their exact weights, so that the lesser peak counts even if never visited."""
        return m * np.tanh(self.field * math.prod(self.shape) * m) if self.field else m

    def formulas(self) -> dict[str, Formula]:
        """Return the observables that are not plain means."""
        volume, side = math.prod(self.shape), max(self.shape)

        def xi(o: Mapping[str, float]) -> float:
            if side == 1 or self.no_distances:
                return math.nan
            chi = volume * (o["magnetization2"] - (0 if self.symmetric else o["magnetization"] ** 2))
            return np.sqrt(chi / o["structure_factor"] - 1) / (2 * np.sin(np.pi / side))

        return {
            "chi": lambda o: volume * o["magnetization2"],
            "chi_abs": lambda o: volume * (o["magnetization2"] - o["abs_magnetization"] ** 2),
            "binder": lambda o: 1 - o["magnetization4"] / (3 * o["magnetization2"] ** 2),
            "xi": xi,
        }

    def standard(self, table: Table) -> dict[str, Result]:
        """Return every observable of a table, in the order of printing."""
        derived = self.formulas()
        first = [name for name in BUILT_IN if name in derived or name in table.names]
        own = [name for name in table.names if name not in {*first, *AUXILIARY}]
        results = {name: table.analyze(derived.get(name, name)) for name in first + own}
        results["xi"] = Result(Estimate.unknown(self.no_distances)) if self.no_distances else _as_root(results["xi"])
        return results


def _as_root(result: Result) -> Result:
    """Near zero a square root is steeper below its value than above, so there its error is 4σ's reach down, over 4."""
    mean, error = result.estimate.mean, result.estimate.error
    if not mean < _LINEAR_ROOT * error:
        return result
    factor = max((mean - math.sqrt(max(mean**2 - 8 * mean * error, 0))) / (4 * error), 1)
    return result._replace(estimate=replace(result.estimate, error=factor * error), scatter=factor * result.scatter)


def prepared(sectors: Mapping[str, Sector], quantities: Quantities, more: More = lambda _: {}) -> Sectors:
    """Give rare sectors the columns that a table of the draws has."""
    with np.errstate(all="ignore"):
        return [sector._replace(columns=quantities.columns(sector.columns, more)) for sector in sectors.values()]


def rare_sectors(ensemble: Ensemble) -> dict[str, Sector]:
    """Return the rare sectors as the ensemble's algorithm meets them."""
    log_z = Weights.of([next(ensemble.slabs(LOG_WEIGHT))]).log_mean if ensemble.flow_alone else None
    return Audit.of(ensemble).sectors(log_z)


def read_slabs(ensemble: Ensemble, group: str, *extra: str) -> Iterator[dict[str, np.ndarray]]:
    """Yield a group's series in slabs, and any further series by their full path."""
    paths = ensemble.series_paths(group) | {path: path for path in extra}
    shape = ensemble.shapes[paths["magnetization"]]
    for slab in slabs(shape, bin_size(shape), _SLAB):
        yield {name: ensemble.read(path, np.s_[:, slab]) for name, path in paths.items()}


def chain_table(ensemble: Ensemble, more: More = lambda _: {}) -> Table:
    """Return the chains' observables, with further columns made from them."""
    quantities = Quantities.of(ensemble)
    columns = (quantities.columns(slab, more) for slab in read_slabs(ensemble, "observables"))
    rare = prepared(rare_sectors(ensemble), quantities, more)
    return Table(columns, bin_size(ensemble.shapes[LOG_WEIGHT]), rare)


def estimate(ensemble: Source, formula: Formula | str, **columns: Callable[[Columns], np.ndarray]) -> Estimate:
    """Return any function of the observables' means, with an error that respects all correlations.

    The function gets a mapping: `lambda o: o["phi4"] / o["phi2"] ** 2`. It holds every stored observable,
    `abs_magnetization`, `magnetization2`, `magnetization4`, `chi`, `chi_abs`, `binder` and `xi`. Each keyword adds
    a quantity that is computed draw by draw before averaging: `s2=lambda o: o["action_density"] ** 2`.
    """
    ensemble = opened(ensemble)
    for name in columns:
        check_name(name, ensemble.observables)

    def more(slab: Columns) -> Columns:
        found = {name: function(slab) for name, function in columns.items()}
        for name, values in found.items():
            if np.shape(values) != slab["magnetization"].shape:
                raise ValueError(f"{name} must give one finite number for every draw")
        return found

    table, derived = chain_table(ensemble, more), Quantities.of(ensemble).formulas()
    if faulty := table.nonfinite.keys() & columns:
        raise ValueError(f"{faulty.pop()} must give one finite number for every draw")

    def function(means: Mapping[str, float]) -> float:
        known = Means(ChainMap({name: f(means) for name, f in derived.items()}, means))  # type: ignore[arg-type]
        return known[formula] if isinstance(formula, str) else formula(known)

    return table.estimate(function)
