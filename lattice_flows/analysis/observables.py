"""Estimates of a theory's observables from an ensemble, and of the user's own functions of them."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lattice_flows.analysis.estimate import Estimate
from lattice_flows.analysis.rare import Sector
from lattice_flows.analysis.reference import sectors_of_run
from lattice_flows.analysis.source import Source, opened
from lattice_flows.analysis.sums import blocks_of
from lattice_flows.analysis.table import WEIGHT, Formula, Result, Table, bin_size, unknown_observable
from lattice_flows.records import entry_names
from lattice_flows.storage import Ensemble
from lattice_flows.storage.layout import LOG_WEIGHT, OBSERVABLES, check_name, reserved_names, slabs
from lattice_flows.theory.observables import Columns, Derived, Observables

More = Callable[[Columns], Columns]
"""Makes further columns from the plain ones."""
_SLAB_ENTRIES = 2**16  # of each of a dozen columns, which then stay in the processor's cache
_LINEAR_ROOT = 10  # errors from zero, beyond which a square root is as good as linear


def draws_in_a_point(ensemble: Ensemble) -> int:
    return bin_size(ensemble.shapes[LOG_WEIGHT], len(ensemble.observables))


def read_slabs(ensemble: Ensemble, group: str, *extra: str) -> Iterator[dict[str, np.ndarray]]:
    """Yield a group's series in slabs, and any further series by their full path."""
    paths = ensemble.series_paths(group) | {path: path for path in extra}
    for slab in slabs(ensemble.shapes[LOG_WEIGHT], draws_in_a_point(ensemble), _SLAB_ENTRIES):
        yield {name: ensemble.read(path, np.s_[:, slab]) for name, path in paths.items()}


def with_all_columns(rare: Mapping[str, Sector], definitions: Observables, more: More = lambda _: {}) -> list[Sector]:
    """Give rare sectors the columns that a table of the draws has."""
    with np.errstate(all="ignore"):
        return [sector._replace(columns=definitions.columns(sector.columns, more)) for sector in rare.values()]


def chain_table(ensemble: Ensemble, more: More = lambda _: {}) -> Table:
    """Return the chains' observables, with further columns made from them."""
    columns = (ensemble.definitions.columns(slab, more) for slab in read_slabs(ensemble, OBSERVABLES))
    rare = with_all_columns(sectors_of_run(ensemble), ensemble.definitions, more)
    return Table(columns, draws_in_a_point(ensemble), rare, blocks_of(ensemble))


def standard_results(table: Table, definitions: Observables) -> dict[str, Result]:
    """Return the standard observables that a table allows, in the order of printing, and then the user's own."""
    derived, results = {entry.name: entry for entry in definitions.derived}, {}
    own = [name for name in table.names if name not in (*definitions.names, WEIGHT)]
    for name in definitions.reported + own:
        if name in derived:
            results[name] = _derived_result(table, derived[name], definitions)
        elif name in table.names:
            results[name] = table.analyze(name)
    return results


def _derived_result(table: Table, entry: Derived, definitions: Observables) -> Result:
    if reason := entry.why_none(definitions):
        return Result(Estimate.unknown(reason))
    try:
        result = table.analyze(lambda means: WithDerived(means, definitions)[entry.name])
    except _NotMeasured:
        return Result(Estimate.unknown("it needs a measurement that these draws do not have"))
    return _as_root(result) if entry.is_square_root else result


def _as_root(result: Result) -> Result:
    """Near zero a square root is steeper below its value than above, so there its error is 4σ's reach down, over 4."""
    mean, error = result.estimate.mean, result.estimate.error
    if not mean < _LINEAR_ROOT * error:
        return result
    error_of_square = 2 * mean * error
    lowest = math.sqrt(max(mean**2 - 4 * error_of_square, 0))
    factor = max((mean - lowest) / (4 * error), 1)
    return result._replace(estimate=replace(result.estimate, error=factor * error), scatter=factor * result.scatter)


def estimate(ensemble: Source, formula: Formula | str, **columns: Callable[[Columns], np.ndarray]) -> Any:
    """Return any function of the observables' means, with an error that respects all correlations.

    The function gets a mapping: `lambda o: o["phi4"] / o["phi2"] ** 2`. It holds every stored observable,
    `abs_magnetization`, `magnetization2`, `magnetization4`, `chi`, `chi_abs`, `binder` and `xi`. Each keyword adds
    a quantity that is computed draw by draw before averaging: `s2=lambda o: o["action_density"] ** 2`.

    One number gives an `Estimate`, and an array a `Curve`.
    """
    ensemble = opened(ensemble)
    for name in columns:  # these never stand beside the couplings in an export
        check_name(name, {*ensemble.observables, *reserved_names(ensemble.theory)} - ensemble.theory.couplings.keys())

    def more(slab: Columns) -> Columns:
        found = {name: function(slab) for name, function in columns.items()}
        for name, values in found.items():
            if np.shape(values) != slab["magnetization"].shape:
                raise ValueError(f"{name} must give one finite number for every draw")
        return found

    table = chain_table(ensemble, more)
    if faulty := table.nonfinite.keys() & columns:
        raise ValueError(f"{faulty.pop()} must give one finite number for every draw")
    function = (lambda known: known[formula]) if isinstance(formula, str) else formula
    return table.estimates(lambda means: function(WithDerived(means, ensemble.definitions)))


class _NotMeasured(KeyError):
    """A standard observable was asked of draws that are older than it."""


class WithDerived(Mapping[str, float]):
    """A table's means, and the derived observables, which are computed as they are asked for."""

    def __init__(self, means: Mapping[str, float], definitions: Observables) -> None:
        self._means, self._definitions = means, definitions
        self._derived = {entry.name: entry for entry in definitions.derived}

    def __getitem__(self, name: str) -> Any:
        if entry := self._derived.get(name):
            return math.nan if entry.why_none(self._definitions) else entry.of_means(self, self._definitions)
        if name in self._definitions.names and name not in self._means:
            raise _NotMeasured(f"these draws have no {name}")
        if name in self._means:
            return self._means[name]
        if (entries := entry_names(name, self._means)) is None:
            raise unknown_observable(name, self)
        return np.vectorize(self._means.__getitem__, [float])(entries)

    def __iter__(self) -> Iterator[str]:
        return iter([*self._means, *self._derived])

    def __len__(self) -> int:
        return len(self._means) + len(self._derived)
