"""Runs that every format stored, in `formats/`, open whole and go on; and a model file is as the manual says."""

import re
import shutil
from pathlib import Path

import h5py
import jax
import numpy as np
import pytest

import lattice_flows as lf
import truth
from lattice_flows.config.presets import pretrained
from lattice_flows.device.noise import normal_pair
from lattice_flows.flows import checkerboard, multiscale
from lattice_flows.storage.attributes import CheckpointAttributes
from lattice_flows.storage.files import load
from support import FORMATS, SMALL_MODEL, THEORY, arrays, assert_agrees, assert_same_file

EXACT = truth.reference()[(4, 4), -4.0, 8.0]


def stored(*patterns):
    """The runs that match, of which those with the checkerboard flow or a wider theory take long to compile."""
    folders = sorted(folder for pattern in patterns for folder in FORMATS.glob(f"*/{pattern}"))
    slow = {
        folder: [pytest.mark.slow] if folder.name.startswith(("checkerboard", "wider")) else [] for folder in folders
    }
    return [pytest.param(folder, id=f"{folder.parent.name}-{folder.name}", marks=slow[folder]) for folder in folders]


@pytest.mark.parametrize("folder", stored("*finished", "uneven", "wider"))
def test_a_model_gives_the_log_q_that_it_gave_and_saves_as_itself(folder, tmp_path):
    old, model = arrays(folder / "ensemble.h5"), lf.load_model(folder)
    model.save(tmp_path / "model.h5")
    copy, thin = lf.load_model(tmp_path), lf.load_ensemble(folder).attrs.thin
    # A chain's field has the weight of the last proposal that it accepted.
    accepted = old["diagnostics/accepted"]
    source = np.maximum.accumulate(np.where(accepted, np.arange(accepted.shape[1]), -1), axis=1)[:, ::thin]
    known = accepted[:, ::thin] if "diagnostics/hmc_accepted" in old else source >= 0
    phi, log_weight = old["fields/phi"][known], np.take_along_axis(old["diagnostics/log_weight"], source, 1)[known]
    assert len(phi) > 0
    for each in (model, copy):
        np.testing.assert_allclose(-model.theory.action(phi) - each.flow.log_prob(phi), log_weight, rtol=0, atol=1e-3)
        assert each.fingerprint == lf.load_ensemble(folder).attrs.model
        np.testing.assert_array_equal(each.history["loss"], old["diagnostics/training/loss"])
    assert lf.info(folder / "model.h5").facts["weights"] == lf.info(tmp_path / "model.h5").facts["weights"] > 100


@pytest.mark.parametrize(
    "folder", sorted(FORMATS.glob("*/*finished")), ids=lambda path: f"{path.parent.name}-{path.name}"
)
def test_an_ensemble_gives_the_numbers_that_it_gave(folder):
    old, ensemble = arrays(folder / "ensemble.h5"), lf.load_ensemble(folder)
    result = lf.analyze(ensemble)
    for name, estimate in result.items():
        assert estimate.mean == pytest.approx(old[f"estimates/{name}"][0], rel=1e-9, nan_ok=True), name
    for name in ("ess", "acceptance", "hmc_acceptance", "tail_index", "r_hat"):
        assert result.diagnostics[name] == pytest.approx(old[f"diagnostics/{name}"], nan_ok=True), name
    np.testing.assert_allclose(result.correlators.position, old["correlators/position"], rtol=1e-9)
    assert sorted(array.tobytes() for array in old.values()) == sorted(
        array.tobytes() for path, array in ensemble.content().arrays.items() if not path.endswith("_seconds")
    )


@pytest.mark.parametrize("folder", stored("*finished", "*sampling"))
def test_sampling_goes_on_from_the_stored_chains(folder, tmp_path):
    folder = shutil.copytree(folder, tmp_path / "run")
    before = lf.load_ensemble(folder).observables["phi2"]
    result = lf.run(folder / "config.toml", "sample.draws=1e5", out=folder, progress=False)
    assert result.trusted
    assert_agrees(result, {name: value for name, value in EXACT.items() if not result[name].reason}, 0.02)
    ensemble, old = lf.load_ensemble(folder), before.shape[1]
    phi2 = ensemble.observables["phi2"]
    np.testing.assert_array_equal(phi2[:, :old], before)
    np.testing.assert_allclose((ensemble.fields() ** 2).mean((2, 3)), phi2, rtol=1e-5)
    # The sums of the correlators hold the old draws and the new, each once.
    assert result.correlators.momentum.mean[0, 0] == pytest.approx(result["chi"].mean, rel=1e-5)
    if result.diagnostics.algorithm == "mixed":  # with a tuning that was lost, it would not be
        assert result.diagnostics.hmc_acceptance == pytest.approx(
            ensemble.read("diagnostics/hmc_accepted")[:, :old].mean(), abs=0.06
        )


@pytest.fixture
def with_its_noise(folder, monkeypatch):
    """These runs took only the first of each pair of random numbers. Their losses can be met only with those."""

    def normal(_, key, shape, dtype, skip=0):
        counters = skip + np.arange(np.prod(shape), dtype=np.uint32).reshape(shape)
        return normal_pair(jax.random.key_data(key), counters, dtype)[0]

    if folder.parent.name in ("1", "2"):
        monkeypatch.setattr(multiscale, "normal", normal)
        monkeypatch.setattr(checkerboard, "normal", normal)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.slow
@pytest.mark.parametrize("folder", stored("*training"))
def test_a_stopped_training_ends_as_it_would_have(folder, with_its_noise, tmp_path):
    whole = arrays(folder.with_name(folder.name.replace("training", "finished")) / "model.h5")
    folder = shutil.copytree(folder, tmp_path / "run")
    so_far = load(folder / "checkpoint.h5", CheckpointAttributes).read("trainer/history")[:, 0]
    result = lf.run(folder / "config.toml", "sample.draws=1e5", out=folder, progress=False)
    assert_agrees(result, {name: value for name, value in EXACT.items() if not result[name].reason}, 0.02)
    loss, done = lf.load_model(folder).history["loss"], len(so_far)
    np.testing.assert_array_equal(loss[:done], so_far)
    # Rounding differs between versions and grows from step to step, but an optimizer's lost memory would show at once.
    np.testing.assert_allclose(loss[done : done + 5], whole["diagnostics/training/loss"][done : done + 5], atol=2e-4)


def test_a_scan_goes_on_in_another_folder(tmp_path):
    folder = shutil.copytree(FORMATS / "1" / "scan", tmp_path / "scan")
    (first_row,), first_point = lf.load_scan(folder).rows, "4x4_m2=-4.0_lam=7.0/ensemble.h5"
    keys = (
        "theory.lam=[7,8]",
        "train.steps=400",
        "flow.width=8",
        "flow.depth=2",
        "sample.draws=512",
        "sample.chains=32",
    )
    lf.scan(*THEORY, *keys, out=folder, progress=False)
    first, second = lf.load_scan(folder).rows
    np.testing.assert_equal(first, first_row | {"c6": 0.0})
    assert_same_file(folder / first_point, FORMATS / "1" / "scan" / first_point)
    assert_agrees({name: lf.Estimate(second[name], second[f"{name}_error"]) for name in EXACT}, EXACT, 0.2)
    assert not list(folder.glob("*.original*"))


@pytest.mark.parametrize("table", ["stencil", "network"])
def test_weights_that_learnt_with_another_plan_are_refused(table, tmp_path):
    path = shutil.copy(FORMATS / "1" / "uneven" / "model.h5", tmp_path)
    with h5py.File(path, "r+") as file:
        stored_table = file[f"weights/tiers/1/tier/{table}"]
        stored_table[...] = np.flip(stored_table[()], 2 if table == "stencil" else 0)
    with pytest.raises(ValueError, match="another plan of sites"):
        lf.load_model(path)


def test_a_model_has_no_table_of_the_lattices_size():
    path = pretrained()["phi4-128"]
    assert max(array.size for array in arrays(path).values() if array.dtype.kind != "f") < 128


@pytest.mark.parametrize("path", [SMALL_MODEL, *pretrained().values()], ids=lambda path: path.stem)
def test_every_array_of_a_model_is_in_the_manual(path):
    page = (Path(__file__).parents[2] / "docs" / "files.md").read_text(encoding="utf-8")
    section = page[page.index("## `model.h5`") : page.index("## `checkpoint.h5`")]
    listed = re.findall(r"`/([^`]+)`", section)
    patterns = [re.sub(r"\{(.*?)\}", lambda m: f"({m[1].replace(',', '|')})", p) for p in listed]
    patterns = [p.replace("PART", r"(tier\d+|layers)").replace("...", ".*") for p in patterns]
    assert [name for name in arrays(path) if not any(re.fullmatch(p, name) for p in patterns)] == []
