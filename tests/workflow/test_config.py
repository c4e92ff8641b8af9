import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lattice_flows import Phi4
from lattice_flows.config import defaults
from lattice_flows.config.presets import presets
from lattice_flows.config.reading import parse, read_values
from lattice_flows.config.settings import KEYS
from lattice_flows.workflow.config_file import write_config
from lattice_flows.workflow.run import Run
from support import SMALL_MODEL, command

CLEAN = '[theory]\nshape = [8, 8]\nm2 = -4.0\nlam = 6.0\n[flow]\nbijection = "sinh"\n[sample]\ndraws = 100000\n'


@pytest.mark.parametrize(
    ("text", "overrides"),
    [
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), []),
        (CLEAN.replace(".0", "").replace("100000", "1e5"), []),
        (CLEAN.upper().rstrip(), []),
        (CLEAN.replace("sinh", "cubic"), ["Flow.Bijection=SINH", "sample.draws = 1e5", "theory.shape=(8,8)"]),
        ("", ["theory.shape=[8, 8]", "theory.m2=-4", "theory.lam=6.", "flow.bijection=[sinh]"]),
    ],
)
def test_a_configuration_as_people_type_it(tmp_path, text, overrides):
    path = tmp_path / "my config.toml"
    path.write_bytes(text.encode())
    assert parse(read_values(path, overrides)) == parse(tomllib.loads(CLEAN))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("theory.lamda=1", r"theory\.lamda is not a key.*theory\.lam\?"),
        ("train.draws=5", r"did you mean sample\.draws"),
        ("train.lr=5", r"did you mean train\.learning_rate"),
        ("L=16", r"did you mean theory\.shape\?"),
        ("theory.Nt=16", r"did you mean theory\.shape\?"),
        ("lambda=1.1", r"did you mean theory\.lam\?"),
        ("kappa=0.2", r"did you mean theory\.kappa\?"),
        ("batch=5", r"did you mean train\.batch or sample\.batch\?"),
        ("theory.mass=1", r"; \[theory\] has shape, m2"),
        ("theory.m=1", r"; \[theory\] has shape, m2"),
        ("sample.steps=5", r"did you mean sample\.draws\?"),
        ("sample.size=5", r"; \[sample\] has"),
        ("train.batch_size=5", r"did you mean train\.batch\?"),
        ("beta=1", "; there are seed and the sections theory"),
        ("model.size=1", "; there are seed and the sections theory"),
        ("sample.algorithm=wolff", "; choose from auto"),
        ("theory.kappa=0.2", "no convention"),
        ("sampel.draws=5", "did you mean sample"),
        ("flow.bijection=sihn", "did you mean sinh"),
        ("theory.g=1", "no convention"),
        ("theory.lam=nan", r"theory\.lam is nan"),
        ("theory.lam=-1", "no lower bound"),
        ("theory.lam=4,8", "decimal point"),
        ("theory.lam=[4,5]", "use `scan`"),
        ("theory.shape=[8,0]", "at least 1"),
        ("theory.shape=8", r"such as \[20, 20\]"),
        ("sample.draws=2.5", r"sample\.draws is 2\.5"),
        ("sample.draws=true", "give a number"),
        ("sample.draws=1e12", "less than or equal"),
        ("sample.draws=1e9 sample.thin=1 theory.shape=[256,256]", "GB are free"),
        ("sample.chains=60000 theory.shape=[2048,2048]", "GB of memory"),
        ("seed", "KEY=VALUE"),
        ("theory.h=0.1 flow.symmetric=true", "not even in the field"),
        ("train.start_from=phi4-21", "nearest preset is phi4-20"),
        ("train.start_from=SMALL train.steps=0", r"is for the lattice \[4, 4\]"),
        ("train.start_from=SMALL theory.shape=[4,4,4]", "dimensions must agree"),
        ("train.start_from=SMALL flow.depth=7", r"flow\.depth is 7"),
        ("flow.width=[[8,4,2]]", r"flow\.width is .* a pair for its early and late sites"),
        ("flow.width=[0]", r"flow\.width is 0; it must be greater"),
        ("flow.architecture=checkerboard flow.far=8", "only the multiscale"),
        ("flow.architecture=checkerboard flow.width=[[8,4]]", "only the multiscale"),
        ("flow.wells=true flow.zero_mode=true flow.zero_mode_position=latent", "cannot be latent"),
        ("train.start_from=SMALL flow.wells=true", r"flow\.wells is True"),
        ("train.ensemble=SMALL", "not a lattice_flows ensemble"),
    ],
)
def test_bad_input_is_refused_before_any_work(tmp_path, overrides, message):
    words = [word.replace("SMALL", str(SMALL_MODEL)) for word in overrides.split()]
    with pytest.raises((ValueError, OSError, MemoryError), match=message):
        Run("phi4-20", words, tmp_path / "run")
    assert not any(tmp_path.iterdir())


def test_two_couplings_on_the_command_line_replace_another_convention():
    theory = parse(read_values("phi4-20", ["theory.kappa=0.27", "theory.lam=0.02"]))[0]
    assert theory.to_dict() == {"shape": [20, 20], "kappa": 0.27, "lam": 0.02}


def test_the_command_refuses_in_one_line(tmp_path):
    out, errors = command("run", "phi4-20", "theory.lamda=1", "--out", tmp_path, status=2)
    assert (out, errors) == ("", "error: theory.lamda is not a key of the configuration; did you mean theory.lam?\n")
    hidden = {"JAX_PLATFORMS": "cpu"}
    assert "finds no GPU" in command("run", "phi4-20", "--device", "GPU", "--out", tmp_path, status=2, env=hidden)[1]


values = st.recursive(
    st.one_of(st.integers(), st.floats(), st.booleans(), st.text(max_size=6)), lambda v: st.lists(v, max_size=3)
)


@given(st.lists(st.tuples(st.sampled_from([*KEYS, "theory", "flow.x.y"]), values), max_size=3))
def test_any_override_is_taken_or_refused_in_one_line(overrides):
    try:
        theory, _ = parse(read_values("phi4-20", [f"{key}={value}" for key, value in overrides]))
    except ValueError as error:
        assert "\n" not in str(error)
    else:
        assert theory.terms.potential[4] >= 0


@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=4),
    st.floats(1e-6, 100),
    st.floats(-1, 1),
    st.sampled_from(["multiscale", "checkerboard"]),
)
def test_a_resolved_configuration_reads_back_as_itself(tmp_path_factory, shape, lam, h, architecture):
    folder = tmp_path_factory.getbasetemp()
    theory, settings = parse({"theory": dict(shape=shape, m2=-1, lam=lam, h=h), "flow": {"architecture": architecture}})
    settings = defaults.resolve(theory, settings, None)
    write_config(folder, theory, settings)
    assert parse(read_values(folder / "config.toml")) == (Phi4(shape, m2=-1, lam=lam, h=h), settings)


def test_a_users_own_config_toml_in_the_folder_is_kept(tmp_path):
    (tmp_path / "config.toml").write_text(CLEAN)
    write_config(tmp_path, *parse(read_values(tmp_path / "config.toml")))
    assert (tmp_path / "config.original.toml").read_text() == CLEAN


@pytest.mark.parametrize("name", presets())
def test_every_preset_ships_a_model_of_its_theory(tmp_path, name):
    from lattice_flows import info

    run, model = Run(name, [], tmp_path), info(name).facts
    assert (model["action"], tuple(model["shape"])) == (run.theory.formula, run.theory.shape)
    assert run.tasks.settings.flow.architecture == model["flow"]["architecture"]
    assert Run(name, [f"train.start_from={name}", "train.steps=0"], tmp_path).tasks.settings.train.steps == 0
