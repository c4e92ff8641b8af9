"""Making an ensemble of another program's fields. Everything is checked before JAX starts."""

import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lattice_flows.analysis.result import Analysis
from lattice_flows.config.own_code import NO_OWN_CODE, Function, OwnCode, with_couplings
from lattice_flows.config.reading import ConfigSource, parse, read_values
from lattice_flows.storage import Ensemble
from lattice_flows.storage.foreign import foreign_array
from lattice_flows.storage.layout import check_couplings, check_name, reserved_names
from lattice_flows.storage.pieces import ENSEMBLE
from lattice_flows.theory import Theory
from lattice_flows.theory.lattice import Shape, checked_shape, shape_text
from lattice_flows.workflow.job import Job
from lattice_flows.workflow.layouts import AxisOrder, ForeignFields, layout_of, possible_layouts


def import_fields(
    source: Any,
    theory: ConfigSource,
    *,
    out: str | Path | None = None,
    dataset: str | None = None,
    layout: str | None = None,
    discard: int = 0,
    observables: Mapping[str, Function] | None = None,
    progress: bool = True,
) -> Ensemble:
    """Return an ensemble of fields that another program made, with the verdict on whether they belong to the theory.

    `source` is an array, or a `.npy`, `.npz` or HDF5 file, of which `dataset` names one array. It is read as
    (draw, *lattice) or (chain, draw, *lattice), unless `layout` gives another order, such as "lattice,draw". `theory`
    is a theory or a configuration. The first `discard` draws of each chain are left out. Without `out`, the ensemble
    lives in a temporary file until you `save` it.
    """
    options = Options(dataset, layout, discard, OwnCode(None, observables or {}))
    with tempfile.TemporaryDirectory(prefix="lattice_flows_", ignore_cleanup_errors=True) as folder:
        path = Path(out).expanduser() if out else Path(folder) / ENSEMBLE
        import_into(path, source, theory, (), options, Job(progress))
        return Ensemble(path if out else path.open("rb"))  # the open file outlives its name


class Options(NamedTuple):
    dataset: str | None = None
    layout: str | None = None
    discard: int = 0
    own: OwnCode = NO_OWN_CODE


def import_into(
    out: Path,
    source: Any,
    config: ConfigSource,
    overrides: Iterable[str],
    options: Options,
    job: Job,
    start: Callable[[], int] = lambda: 0,
) -> Analysis:
    """Write the ensemble, and return its analysis. `start` starts JAX."""
    values, out = read_values(config, overrides), out.expanduser()
    if out.exists():
        raise FileExistsError(f"{out} exists already; remove it, or choose another name")
    if foreign := [text for text in overrides if not text.strip().lower().startswith("theory.")]:
        raise ValueError(f"{foreign[0]} is given, but an import takes only keys of [theory]")
    lattice, components = _stated_space(values.get("theory"))
    with ExitStack() as held:
        if isinstance(source, str | Path):
            suits = partial(possible_layouts, text=options.layout, lattice=lattice, components=components)
            path, scratch = Path(source).expanduser(), next(filter(Path.is_dir, out.absolute().parents))
            array = held.enter_context(foreign_array(path, options.dataset, lambda s: bool(suits(s)), scratch))
        elif np.dtype((array := source if hasattr(source, "dtype") else np.asarray(source)).dtype).kind not in "fiu":
            raise ValueError(f"the fields are {array.dtype}, not real numbers; give a complex field as two components")
        layout = layout_of(tuple(array.shape), options.layout, lattice, components)
        theory = _theory(values["theory"], layout, options.own)
        name = str(source) if isinstance(source, str | Path) else "the array"
        fields = ForeignFields(name, array, layout, theory.field_shape, options.discard)
        if options.discard < 0 or min(fields.size) < 1:
            raise ValueError(f"{name} has {layout.length('draw')} draws in a chain, and --discard is {options.discard}")
        own = {name: with_couplings(name, f, theory.values) for name, f in options.own.observables.items()}
        for name in own:
            check_name(name, reserved_names(theory))
        job.say(f"reading {fields.size[0]} chains of {fields.size[1]:,} draws on {shape_text(theory.shape)}")
        start()
        from lattice_flows.workflow.measuring import write_imported

        return write_imported(out, fields, theory, own, job)


def _stated_space(theory: Any) -> tuple[Shape | None, int]:
    """Return the lattice, if it is given, and the number of components."""
    if isinstance(theory, Theory):
        return theory.shape, theory.space.components
    if not isinstance(theory, Mapping) or not theory:
        raise ValueError("the fields' theory is not given; add its keys, as in theory.kappa=0.27 theory.lam=0.02")
    components = theory.get("components", 1)
    if not isinstance(components, int):
        raise ValueError(f"theory.components is {components!r}; give a whole number")
    return checked_shape(theory["shape"]) if "shape" in theory else None, components


def _theory(keys: Any, layout: AxisOrder, own: OwnCode) -> Theory:
    if not isinstance(keys, Theory):
        keys = {"shape": list(layout.sides("lattice")), **keys}
    theory = parse({"theory": keys}, own.action)[0]
    if theory.terms is None:
        check_couplings(theory)
    return theory
