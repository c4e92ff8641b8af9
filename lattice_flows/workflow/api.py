"""Training and sampling from Python, with no files to manage."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from flax import nnx

from lattice_flows.config import defaults
from lattice_flows.config.defaults import Parent
from lattice_flows.config.settings import FlowSettings, Settings, validated
from lattice_flows.config.starts import with_shipped_start
from lattice_flows.storage import Ensemble
from lattice_flows.storage.layout import check_name, reserved_names
from lattice_flows.storage.pieces import ENSEMBLE
from lattice_flows.theory import Theory
from lattice_flows.workflow.job import Job
from lattice_flows.workflow.model import Model, load_parent
from lattice_flows.workflow.resources import check_resources
from lattice_flows.workflow.sample import Sampling
from lattice_flows.workflow.tasks import training_ensemble
from lattice_flows.workflow.train import train_model


def train(
    theory: Theory,
    *,
    seed: int = 0,
    start_from: Model | str | Path | None = None,
    ensemble: Ensemble | str | Path | None = None,
    flow: nnx.Module | None = None,
    progress: bool = True,
    **keys: Any,
) -> Model:
    """Train a flow for a theory. `keys` are those of a configuration's [flow] and [train], such as `steps`.

    `start_from` is a model, its file or a preset's name; by default a shipped model if one suits, and with "none" no
    model. `ensemble`, or its file, has fields to learn from by forward KL. `flow` is a module of your own with `sample`
    and `log_prob`, to train in place of a built-in one.
    """
    if not isinstance(theory, Theory):
        raise TypeError(f"train takes a theory, such as Phi4((20, 20), m2=-4.0, lam=4.807), not {theory!r}")
    of_flow = {key: keys.pop(key) for key in list(keys) if key in FlowSettings.model_fields}
    if flow is not None and (of_flow or start_from is not None):
        raise ValueError(f"a flow of your own takes no {next(iter(of_flow), 'start_from')}")
    name = start_from and ("a model in memory" if isinstance(start_from, Model) else str(start_from))
    data = None if ensemble is None else training_ensemble(theory, ensemble)
    keys |= {"start_from": name, "ensemble": data and data.name}
    settings = validated(Settings, {"seed": seed, "flow": of_flow, "train": keys})
    settings = with_shipped_start(theory, settings) if flow is None else settings
    start_from = start_from if isinstance(start_from, Model) else settings.train.parent
    parent = start_from if isinstance(start_from, Model | None) else load_parent(start_from, theory)
    settings = defaults.resolve(
        theory, settings, Parent.of_stored(parent.settings.with_theory(parent.theory)) if parent else None
    )
    if flow is not None:
        settings = settings.replace(flow=FlowSettings())
    check_resources(theory, settings, Path(), new_draws=0)
    return train_model(theory, settings, Job(progress), parent=parent, flow=flow, ensemble=data)


def sample(
    source: Model | Theory,
    *,
    seed: int = 0,
    observables: Mapping[str, Callable[[Any], Any]] | None = None,
    progress: bool = True,
    **keys: Any,
) -> Ensemble:
    """Sample with a trained model, or a bare theory with HMC. `keys` are those of [sample], such as `draws`.

    `observables` are further functions of one field, written with jax.numpy, to measure on every draw. The ensemble
    lives in a temporary file until you `save` it.
    """
    if not isinstance(source, Model | Theory):
        raise TypeError(f"sample takes a Model or a theory, not {source!r}; load_model reads a file or a preset")
    theory, model = (source.theory, source) if isinstance(source, Model) else (source, None)
    given = validated(Settings, {"seed": seed, "sample": keys})
    if model is None and given.sample.chosen and given.sample.chosen.uses_flow:
        raise ValueError(f"the algorithm {given.sample.algorithm!r} needs a model; pass the result of train(theory)")
    for name in observables or {}:
        check_name(name, reserved_names(theory))
    given = defaults.resolve(theory, given, None)
    settings = (model.settings if model else given).replace(seed=given.seed, sample=given.sample)
    with tempfile.TemporaryDirectory(prefix="lattice_flows_", ignore_cleanup_errors=True) as folder:
        check_resources(theory, settings, Path(folder), new_draws=settings.sample.draws)
        Sampling(Path(folder), theory, model, Job(progress), observables or {}).run(settings)
        return Ensemble((Path(folder) / ENSEMBLE).open("rb"))  # the open file outlives its name
