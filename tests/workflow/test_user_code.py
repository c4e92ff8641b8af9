"""Users' own functions and flows: what they read, what they return, and what they are called."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import lattice_flows as lf
from lattice_flows.training import fit, reverse_kl
from support import SMALL, Gaussian, assert_agrees, untrained


def sampled(source, **keys):
    return lf.sample(source, draws=8000, progress=False, **keys)


@pytest.mark.slow
def test_a_changed_variable_or_array_is_seen_by_the_next_call(tmp_path):
    source = np.array([1.0, -1.0, 0.5])  # in float64, as NumPy makes it

    def action(phi):
        return jnp.sum(stiffness * phi**2 / 2 - source * phi)

    theory, own = lf.CustomAction((3,), action, "independent sites"), {"moment": lambda phi: phi[0] ** power}
    stiffness, power = 1.0, 1
    jax.jit(action)(jnp.ones(3))  # JAX now knows the array in float32
    model = untrained(theory, Gaussian((3,), 1.5))
    first = sampled(model, observables=own, seed=1)
    assert_agrees(lf.analyze(first), {"moment": 1.0, "phi2": 1.75}, 0.05)

    source = source.copy()
    theory.action(np.ones((1, 3)))
    stiffness, power, source[:] = 4.0, 2, 0
    second = sampled(model, observables=own, seed=2)
    result = lf.analyze(second)
    assert (result.trusted, second.attrs["symmetric"]) == (True, True)
    assert_agrees(result, {"moment": 0.25, "phi2": 0.25}, 0.06)
    assert action(jnp.ones(3)) == 6  # and the user can still call it
    with pytest.raises(ValueError, match="actions of one name that differ"):
        lf.merge([first, second], tmp_path / "both.h5")


def test_a_loss_and_a_flow_see_changed_variables_too():
    class Shifted(Gaussian):
        def sample(self, key, count):
            phi, log_q = Gaussian(self.shape, 1.0).sample(key, count)
            return phi + self.mean[...] + shift, log_q

        def log_prob(self, phi):
            return -((phi - self.mean[...] - shift) ** 2).sum(1) / 2

    loss, flow = reverse_kl(lambda phi: ((phi - centre) ** 2).sum(1) / 2), Shifted((2,), 1.0)
    for centre, shift in [(0.5, 0.0), (1.0, 0.0), (1.0, 2.0)]:
        assert fit(flow, loss, steps=200, learning_rate=0.05)[0].mean[...] == pytest.approx(centre - shift, abs=0.01)


def test_a_flow_may_hold_random_streams():
    class WithDropout(Gaussian):
        def __init__(self):
            super().__init__((3,), 1.0)
            self.rngs = nnx.Rngs(0)
            self.dropout = nnx.Dropout(0.1, deterministic=True, rngs=self.rngs)

        def log_prob(self, phi):
            return super().log_prob(self.dropout(phi))

    theory = lf.Phi4((3,), m2=2.0, lam=0.0)
    model = lf.train(theory, flow=WithDropout(), steps=200, progress=False)
    assert_agrees(lf.analyze(sampled(model)), {"chi": 0.25}, 0.06)


@pytest.mark.slow
def test_a_stored_model_of_a_custom_action_can_be_started_from(tmp_path):
    theory = lf.CustomAction((2,), lambda phi: jnp.sum(phi**2 + phi**6), "phi^6")
    model = lf.train(theory, steps=0, depth=1, progress=False)
    model.save(tmp_path / "model.h5")
    for other in (theory, lf.Phi4((2,), m2=1.0, lam=1.0)):
        assert lf.train(other, start_from=tmp_path, steps=0, progress=False).fingerprint == model.fingerprint


def test_an_observable_that_is_sometimes_nan_harms_no_other(model):
    plain = lf.analyze(sampled(model))
    ensemble = sampled(model, observables={"log_m": lambda phi: jnp.log(phi.mean() + 0.3)})
    result = lf.analyze(ensemble)
    assert result.trusted
    assert {name: result[name].mean for name in plain} == pytest.approx({k: e.mean for k, e in plain.items()})
    faults = np.isnan(ensemble.observables["log_m"]).sum()
    assert result["log_m"].reason == f"log_m is not finite on {faults:,} of the draws"
    assert lf.estimate(ensemble, lambda o: o["log_m"] + o["chi"]).reason == result["log_m"].reason
    assert not lf.estimate(ensemble, "chi").reason


@pytest.mark.parametrize("name", ["chi", "phi", "accepted", "magnetization2", "log_z", "weight", "lam", "two words"])
def test_a_name_of_ours_is_refused(name, ensemble):
    with pytest.raises(ValueError, match=repr(name)):
        lf.sample(SMALL, observables={name: jnp.mean})
    if name != "lam":
        with pytest.raises(ValueError, match=repr(name)):
            lf.estimate(ensemble, "chi", **{name: lambda o: o["phi2"]})


@pytest.mark.parametrize(
    ("term", "reason", "has_position"),
    [
        (lambda phi: 0.3 * np.cos(np.pi * np.arange(4) / 2) * phi, "not invariant under translations", False),
        (lambda phi: (jnp.roll(phi, 1, 0) - phi) ** 2, "treats the longest axes differently", True),
    ],
)
@pytest.mark.slow
def test_no_correlation_length_is_given_where_it_has_no_meaning(term, reason, has_position):
    def action(phi):
        return jnp.sum(sum((jnp.roll(phi, 1, mu) - phi) ** 2 for mu in (0, 1)) + phi**2 + term(phi))

    result = lf.analyze(sampled(lf.CustomAction((4, 4), action, "uneven")))
    assert result.trusted
    assert reason in result["xi"].reason
    assert reason in result.correlators.reason
    assert np.isnan(result.correlators.effective_mass.mean).all()
    assert np.isfinite(result.correlators.position.mean).all() == has_position
