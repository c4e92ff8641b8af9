"""The names of the observables, and those that a user's own may not take."""

from collections.abc import Collection

from lattice_flows.theory.phi4 import COUPLINGS

MEASURED = ("magnetization", "phi2", "phi4", "action_density", "structure_factor", "schwinger_dyson")
"""Stored for every draw."""
BUILT_IN = (
    *("magnetization", "abs_magnetization", "phi2", "phi4", "action_density", "chi", "chi_abs", "binder", "xi"),
    *("structure_factor", "schwinger_dyson"),
)
"""Reported, in the order of printing."""
AUXILIARY = ("magnetization2", "magnetization4", "positive", "weight")
"""Averaged, but not reported."""
_IN_OUTPUTS = (
    *("log_z", "free_energy_density", "slice_power", "chain", "draw", "chain_length", "phi", "action"),
    *("log_weight", "target_log_weight", "accepted", "hmc_accepted"),
)


def is_reserved(name: str, theory_keys: Collection[str]) -> bool:
    """Whether an analysis or an export uses this name for something of ours, as it does the theory's couplings."""
    return name in (*BUILT_IN, *AUXILIARY, *_IN_OUTPUTS) or (name in (*COUPLINGS, "h") and name in theory_keys)


def check_name(name: str, taken: Collection[str], theory_keys: Collection[str] = ()) -> None:
    """Raise unless a user's quantity can have this name."""
    if not (isinstance(name, str) and name.isidentifier()):
        raise ValueError(f"{name!r} cannot name an observable; choose a name of letters, digits and underscores")
    if name in taken or is_reserved(name, theory_keys):
        raise ValueError(f"the name {name!r} is taken by a built-in or stored quantity; give yours another")
