"""What a run starts from if it is not told: a shipped model, the free field, or no flow at all."""

import shutil

import pytest

import lattice_flows as lf
import truth
from lattice_flows.config.defaults import resolve
from lattice_flows.config.lengths import adapting_steps
from lattice_flows.config.settings import Settings, validated
from lattice_flows.workflow.run import Run
from support import FORMATS, assert_agrees


def planned(folder, *words, stage="run"):
    return Run("phi4-32", " ".join(words).split(), folder, stage).tasks


@pytest.mark.parametrize(
    ("words", "start", "steps"),
    [
        ("", "phi4-32", 0),
        ("train.steps=300", "phi4-32", 300),
        ("theory.lam=4.3 theory.h=0.01", "phi4-32", None),
        ("theory.mu2=-1.27 theory.g=1 theory.shape=[30,35]", "phi4-32", None),
        ("theory.kappa=0.271 theory.lam=0.022 theory.shape=[96,96]", "hopping-64", None),
        ("theory.shape=[300,300]", "phi4-256", None),
        ("theory.kappa=0.19 theory.lam=1.1 theory.shape=[24,24,24]", "hopping-3d-32", None),
        ("theory.m2=-30 theory.lam=50", "ising-limit-32", None),
        ("theory.lam=0.5", None, None),
        ("theory.m2=1 theory.lam=0", None, None),
        ("theory.shape=[4,64]", None, None),
        ("theory.shape=[500]", None, None),
        ("flow.bijection=sinh", None, None),
        ("train.start_from=None", "none", None),
        ("sample.algorithm=hmc", None, None),
    ],
)
def test_the_start_suits_the_theory(tmp_path, words, start, steps):
    train = planned(tmp_path, words).settings.train
    assert (train.start_from, train.steps) == (start, steps)


def test_no_flow_is_trained_where_none_would_do_unless_it_is_asked_for(tmp_path):
    large = "theory.shape=[1024,512] sample.draws=100"
    assert not planned(tmp_path, large).trains
    assert planned(tmp_path, large).settings.sample.algorithm == "hmc"
    assert planned(tmp_path, large, "train.steps=5").trains
    assert planned(tmp_path, large, stage="train").settings.sample.algorithm == "auto"


def test_adapting_takes_longer_from_further_off_and_for_more_draws():
    def steps(variance=0.1, draws=10**5, is_new_lattice=False):
        return adapting_steps(variance, volume=1024, draws=draws, is_new_lattice=is_new_lattice)

    assert steps() < min(steps(variance=30), steps(draws=10**6), steps(is_new_lattice=True))
    assert steps(variance=float("inf")) <= steps(draws=10**9) <= 12_000


def test_a_folder_keeps_the_defaults_that_it_began_with(tmp_path):
    folder = shutil.copytree(FORMATS / "1" / "uneven", tmp_path / "run")
    stored = lf.load_ensemble(folder).attrs.config
    kept = ("architecture", "bijection", "symmetric", "zero_mode_position")
    config = stored | {"flow": {key: stored["flow"][key] for key in kept}}
    assert Run(config, (), folder).tasks.settings.flow.to_dict() == stored["flow"]
    with pytest.raises(ValueError, match=r"flow\.far is unset there and \[8\] here"):
        Run(config, ["flow.far=8"], folder)


@pytest.mark.slow
def test_a_theory_alone_adapts_a_shipped_model_and_its_record_repeats_the_run(tmp_path):
    theory = {"shape": [8, 8], "m2": -4.0, "lam": 6.008}
    result = lf.run({"theory": theory}, out=tmp_path / "first", progress=False)
    assert (result.trusted, lf.info(tmp_path / "first").facts["train"]["start_from"]) == (True, "phi4-20")
    assert result.diagnostics.ess > 0.98
    assert_agrees(result, truth.reference()[(8, 8), -4.0, 6.008], 0.02)
    again = lf.run(tmp_path / "first" / "config.toml", out=tmp_path / "second", progress=False)
    assert again["chi"] == result["chi"]


def test_asking_for_zero_mode_steps_keeps_the_zero_mode_near_the_ising_limit():
    theory = lf.Phi4((8, 8), m2=-40.0, lam=79.0)
    assert resolve(theory, Settings(), None).flow.wells
    flow = resolve(theory, validated(Settings, {"train": {"zero_mode_steps": 100}}), None).flow
    assert flow.zero_mode and not flow.wells
