"""Where each array lies in a file. The page on files describes them all."""

import math
from collections.abc import Collection, Iterator
from typing import Any

from lattice_flows.records import by_path
from lattice_flows.sampling.results import Draws
from lattice_flows.theory import Theory
from lattice_flows.theory.observables import Observables

# In models and checkpoints
WEIGHTS, CONSTANTS = "weights", "constants"
TRAINER, AUDIT_SO_FAR = "trainer", "audit"
# In models and ensembles
AUDIT, HISTORY, ZERO_MODE_MAP = "diagnostics/audit", "diagnostics/training", "diagnostics/zero_mode"
# In ensembles
OBSERVABLES, PROPOSALS, FIELDS = "observables", "proposals", "fields/phi"
LOG_WEIGHT, TARGET_LOG_WEIGHT = "diagnostics/log_weight", "diagnostics/target_log_weight"
ACCEPTED, HMC_ACCEPTED = "diagnostics/accepted", "diagnostics/hmc_accepted"
LENGTHS, STATE, SUMS = "diagnostics/chain_length", "state", "state/sums"
LAST_FIELDS, SNAPSHOTS = "state/phi", "state/sums/snapshots"
SLICE_TOTALS, BIN_DRAWS = "state/sums/slice_totals", "state/sums/bin_draws"
SUMMED_DRAWS = "state/sums/draws"
"""Only where the other sums are not of whole chains: the draws in each of their stretches."""
ESTIMATES, CORRELATORS, PROFILES, DIAGNOSTICS = "estimates", "correlators", "profiles", "diagnostics"
AUTOCORRELATION, TIMES = "diagnostics/autocorrelation", "diagnostics/autocorrelation_time"
IDENTITIES = "diagnostics/identities"
AXES = ("chain", "draw")
"""The labels beside the observables and the proposals."""
OWN_PREFIX = "own_"
"""Before the name of a user's observable that took a name of ours, as format 1 allowed."""

_SERIES = Draws(OBSERVABLES, PROPOSALS, LOG_WEIGHT, ACCEPTED, HMC_ACCEPTED, TARGET_LOG_WEIGHT, FIELDS)  # type: ignore[arg-type]
_IN_OUTPUTS = ("log_z", "free_energy_density", "slice_power", "weight", "chain_length", "action")
"""Names in analyses and exports that are neither an observable's nor a series'."""
SCAN_DIAGNOSTICS = ("draws", "ess", "acceptance", "effective_samples", "training_seconds", "sampling_seconds")
_IN_SCANS = ("volume", "trusted", "problems", "boundary", "kinetic")
_SLAB_ENTRIES = 2**22  # 32 MB in float64


def series_by_path(draws: Draws) -> dict[str, Any]:
    """Return the series by their paths in a file."""
    return by_path(dict(zip(_SERIES, draws, strict=True)))


def is_series(path: str) -> bool:
    """Whether the array at this path begins with (chain, draw)."""
    group, _, name = path.partition("/")
    return name not in AXES if group in (OBSERVABLES, PROPOSALS) else path in _SERIES


def slabs(shape: tuple[int, ...], multiple: int = 1, size: int = _SLAB_ENTRIES) -> Iterator[slice]:
    """Cut the draw axis of an array into pieces of about `size` entries, each a multiple of so many draws."""
    step = max(size // (shape[0] * math.prod(shape[2:]) * multiple), 1) * multiple
    return (slice(start, min(start + step, shape[1])) for start in range(0, shape[1], step))


def reserved_names(theory: Theory) -> set[str]:
    """Return the names that an analysis or an export uses for something of ours, as it does the couplings."""
    series = Draws._fields[2:]  # those that are no group
    couplings = theory.couplings.keys() & theory.to_dict().keys()
    return {*Observables(theory).names, *series, *AXES, *_IN_OUTPUTS, *couplings, *theory.labels}


def check_couplings(theory: Theory) -> None:
    """Raise if a custom action's coupling would share a column of a table with something else."""
    taken = {*Observables(theory).names, *Draws._fields, *AXES, *_IN_OUTPUTS, *SCAN_DIAGNOSTICS, *_IN_SCANS}
    for key in theory.values:
        if key in taken or key.endswith(("_error", "_values")):
            raise ValueError(f"the coupling {key!r} has the name of a column of the results; give it another")


def check_name(name: str, taken: Collection[str]) -> None:
    """Raise unless a user's quantity can have this name."""
    if not (isinstance(name, str) and name.isidentifier()):
        raise ValueError(f"{name!r} cannot name an observable; choose a name of letters, digits and underscores")
    if name in taken:
        raise ValueError(f"the name {name!r} is taken by a built-in or stored quantity; give yours another")
