"""Whatever the flow, the chains give right values or an untrusted verdict."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lattice_flows as lf
import truth
from lattice_flows.sampling.moves.proposals import accept
from support import SMALL, THEORY, Gaussian, assert_agrees, command, untrained

FREE = lf.Phi4((3,), m2=2.0, lam=0.0)
EXACT = truth.reference()[(4, 4), -4.0, 8.0]


def analyzed(source, **keys):
    return lf.analyze(lf.sample(source, progress=False, **keys))


def without(values, *names):
    return {name: value for name, value in values.items() if name not in names}


def two_peaks(h):
    return lf.Phi4((8,), m2=-8.0, lam=1.0, h=h), truth.ring(8, lambda x: -8 * x**2 + x**4 - h * x)


def test_a_trained_flow_gives_the_exact_values(analysis):
    assert analysis.trusted
    assert analysis.diagnostics["algorithm"] == "flow"
    assert_agrees(analysis, EXACT, 0.005)
    assert_agrees(analysis.importance, without(EXACT, "log_z"), 0.005)


@pytest.mark.parametrize("algorithm", ["hmc", "mixed"])
def test_the_other_algorithms_give_them_too(model, algorithm):
    result = analyzed(model if algorithm == "mixed" else SMALL, algorithm=algorithm)
    assert result.trusted
    assert 0.6 < result.diagnostics["hmc_acceptance"] < 0.9
    assert_agrees(result, EXACT if algorithm == "mixed" else without(EXACT, "log_z"), 0.01)
    assert ("no importance weights" in (result["log_z"].reason or "")) == (algorithm == "hmc")


@pytest.mark.slow
def test_the_overrelaxation_and_repeated_cluster_updates_of_large_lattices_are_exact(monkeypatch):
    asked = set()
    for name in ("reflections", "overrelaxation"):
        path = f"lattice_flows.sampling.moves.{name}.cluster_sweeps"
        monkeypatch.setattr(path, lambda volume, name=name: asked.add((name, volume)) or 8)
    result = analyzed(lf.Phi4((7,), m2=-3.0, lam=1.5))
    assert result.trusted and asked == {("reflections", 7), ("overrelaxation", 7)}
    assert_agrees(result, without(truth.ring(7, lambda x: -3 * x**2 + 1.5 * x**4), "log_z", "magnetization"), 0.01)


@pytest.mark.parametrize(
    ("shape", "architecture"),
    [
        ((4, 4), "multiscale"),
        pytest.param((5, 5), "multiscale", marks=pytest.mark.slow),
        pytest.param((4, 6), "checkerboard", marks=pytest.mark.slow),
    ],
)
def test_the_free_theory_gives_the_exact_log_z(shape, architecture):
    steps = 0 if architecture == "multiscale" else 300
    keys = {} if architecture == "multiscale" else dict(layers=4, width=4, depth=1, zero_mode_steps=20)
    model = lf.train(lf.Phi4(shape, m2=1.0, lam=0.0), architecture=architecture, steps=steps, progress=False, **keys)
    result = analyzed(model)
    assert result.trusted
    assert result["log_z"].error < 0.002
    assert_agrees(result, truth.free(shape, 1.0), 0.07)


@pytest.mark.slow
def test_with_default_sampling_a_barely_trained_flow_gives_right_values():
    result = analyzed(untrained(SMALL, Gaussian((4, 4), 0.8)))
    assert (result.diagnostics["algorithm"], result.trusted) == ("mixed", True)
    assert_agrees(result, without(EXACT, "log_z"), 0.01)
    assert result["log_z"].reason or abs(truth.pull(result["log_z"], EXACT["log_z"])) < 4  # it barely has a bridge


def test_a_too_wide_proposal_is_corrected_by_the_proposal_ratio():
    result = analyzed(untrained(FREE, Gaussian((3,), 0.6)), algorithm="flow")
    assert result.trusted
    assert_agrees(result, without(truth.free((3,), 2.0), "binder"), 0.02)


def test_a_too_narrow_flow_is_helped_by_default_and_distrusted_alone():
    model = untrained(FREE, Gaussian((3,), 0.15))
    helped, alone = analyzed(model), analyzed(model, algorithm="flow")
    assert helped.trusted
    assert_agrees(helped, without(truth.free((3,), 2.0), "log_z", "binder"), 0.02)
    assert_agrees(helped, {"log_z": truth.free((3,), 2.0)["log_z"]}, 0.1)  # by the bridge to the HMC fields
    assert alone["log_z"].reason
    assert not alone.trusted


@pytest.mark.parametrize("h", [pytest.param(0.0, marks=pytest.mark.slow), 0.01])
def test_a_collapsed_flow_is_helped_by_default_and_distrusted_alone(h):
    theory, exact = two_peaks(h)
    model = untrained(theory, Gaussian((8,), 0.175, 1.98))
    helped, alone = analyzed(model), analyzed(model, algorithm="flow")
    assert alone.diagnostics["ess"] > 0.8
    assert "misses part of the distribution" in alone.problems[0]
    assert alone["log_z"].reason
    assert helped.trusted
    assert_agrees(helped, exact, 0.07)


@pytest.mark.slow
def test_a_tiny_field_in_the_two_peaked_phase_is_learnt():
    theory, exact = two_peaks(0.01)
    result = analyzed(lf.train(theory, steps=300, progress=False))
    assert result.trusted
    assert_agrees(result, exact, 0.03)


def test_a_stuck_chain_is_distrusted_and_gives_no_small_error():
    result = analyzed(untrained(SMALL, Gaussian((4, 4), 3.0)), algorithm="flow", draws=5000)
    assert not result.trusted
    assert any("stood still" in problem for problem in result.problems)
    assert result["phi2"].reason or result["phi2"].error > 0.01


class Faulty(Gaussian):
    """Where a field's first site is large, its density is not a number or zero."""

    def log_prob(self, phi):
        log_q = super().log_prob(phi)
        return jnp.where(phi[:, 0] > 0.3, jnp.where(phi[:, 1] > 0, jnp.nan, -jnp.inf), log_q)


def test_nonfinite_weights_are_rejected_and_counted_and_freeze_no_chain():
    model = untrained(FREE, Faulty((3,), 0.5))
    alone = lf.sample(model, algorithm="flow", draws=20_000, progress=False)
    result = lf.analyze(alone)
    assert alone.fields()[..., 0].max() <= 0.3
    assert result.diagnostics["nonfinite_proposals"] / 20_000 == pytest.approx(0.274, abs=0.015)
    assert result.diagnostics["longest_rejection"] < 100
    assert not result.trusted
    assert_agrees(analyzed(model), without(truth.free((3,), 2.0), "log_z", "binder"), 0.02)


def test_a_chain_without_a_finite_start_takes_the_first_finite_proposal():
    proposed = jnp.array([[-jnp.inf], [-1e30], [-jnp.inf]])
    assert accept(jax.random.key(0), jnp.array([-jnp.inf]), proposed).ravel().tolist() == [-1, 1, 1]


class Inconsistent(Gaussian):
    def sample(self, key, count):
        phi, log_q = super().sample(key, count)
        return phi, log_q + phi[:, 0]


def test_a_flow_whose_two_directions_disagree_is_refused():
    with pytest.raises(FloatingPointError, match="sample and log_prob differ"):
        lf.sample(untrained(FREE, Inconsistent((3,), 0.5)), progress=False)


@pytest.mark.slow
def test_a_custom_action_and_observable():
    def action(phi):
        return jnp.sum((jnp.roll(phi, 1) - phi) ** 2 - 2 * phi**2 + phi**6)

    model = lf.train(lf.CustomAction((6,), action, "phi^6"), steps=300, depth=2, progress=False)
    result = analyzed(model, observables={"first2": lambda phi: phi[0] ** 2})
    exact = truth.ring(6, lambda x: -2 * x**2 + x**6)
    assert (result.trusted, result.action) == (True, "phi^6")
    assert_agrees(result, exact | {"first2": exact["phi2"]}, 0.03)


def test_chains_on_different_devices_draw_different_streams(ensemble):
    weights = ensemble.read("diagnostics/log_weight")
    assert len(np.unique(weights)) == weights.size
    correlation = np.corrcoef(ensemble.observables["magnetization"]) - np.eye(ensemble.chains)
    assert abs(correlation).max() < 5 / weights.shape[1] ** 0.5


@pytest.mark.slow
def test_a_batch_too_large_for_the_device_is_made_smaller(monkeypatch):
    model = untrained(FREE, Gaussian((3,), 0.5))
    monkeypatch.setattr("lattice_flows.device.compiling.device_memory", lambda: 3_000_000)
    result = analyzed(model, algorithm="flow", batch=2**18)
    assert_agrees(result, without(truth.free((3,), 2.0), "binder"), 0.02)
    monkeypatch.setattr("lattice_flows.device.compiling.device_memory", lambda: 100)
    with pytest.raises(MemoryError, match=r"lower sample\.chains"):
        lf.sample(model, algorithm="flow", batch=32, progress=False)


@pytest.mark.slow
def test_a_flow_learns_from_an_ensemble_in_memory_or_in_a_file(ensemble, ensemble_file, tmp_path):
    keys = dict(steps=300, width=8, depth=2)
    model = lf.train(SMALL, ensemble=ensemble, progress=False, **keys)
    analysis = lf.analyze(lf.sample(model, algorithm="flow", progress=False))
    assert analysis.diagnostics["ess"] > 0.9
    assert_agrees(analysis, EXACT, 0.01)
    # Forward KL ends at log Z, where reverse KL would end at −log Z.
    assert model.history["loss"][-100:].mean() == pytest.approx(analysis["log_z"].mean, abs=0.05)
    assert model.history["ess"][-100:].mean() == pytest.approx(analysis.diagnostics["ess"], abs=0.03)
    words = "train.steps=300", "flow.width=8", "flow.depth=2", f"train.ensemble={ensemble_file}"
    command("train", *THEORY, *words, "--out", tmp_path)
    assert lf.load_model(tmp_path).fingerprint == model.fingerprint
    with pytest.raises(ValueError, match=r"no fields of the shape \[4, 6\]"):
        lf.train(lf.Phi4((4, 6), m2=-4.0, lam=8.0), ensemble=ensemble)
