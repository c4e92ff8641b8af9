import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from lattice_flows.training import fit, forward_kl, reverse_kl
from lattice_flows.training.loop import Trainer
from lattice_flows.training.soap import refresh_bases, scale_by_soap
from support import Gaussian

START = Gaussian((3,), 1.0)


def action(phi):
    return jnp.sum((phi - 0.7) ** 2, 1) / (2 * 0.4**2)


def moments(flow):
    return [float(flow.mean[...]), float(np.exp(flow.log_width[...]))]


def trainer(loss=None, **keys):
    return Trainer(START, loss or reverse_kl(action), **dict(steps=300, batch=64, learning_rate=0.03) | keys)


def finished(trainer):
    while not trainer.done:
        trainer.advance()
    return trainer


def test_reverse_kl_finds_the_target_and_leaves_the_original_alone():
    flow, history = fit(START, reverse_kl(action), steps=300, batch=64, learning_rate=0.03)
    np.testing.assert_allclose(moments(flow), [0.7, 0.4], atol=1e-3)
    assert history["loss"][-1] == pytest.approx(-1.5 * np.log(2 * np.pi * 0.16), abs=1e-3)
    assert history["ess"][0] < 0.3 < 0.999 < history["ess"][-1]
    assert moments(START) == [0, 1]


def test_forward_kl_finds_the_samples():
    samples = np.random.default_rng(0).normal(0.7, 0.4, (4000, 3))
    flow, _ = fit(START, forward_kl(samples), steps=400, learning_rate=0.03)
    np.testing.assert_allclose(moments(flow), [samples.mean(), samples.std()], atol=0.01)


def test_forward_kl_can_show_a_sample_in_every_translation():
    class Recorder:
        def log_prob(self, x):
            self.seen = x
            return x.sum((1, 2))

    model, field = Recorder(), np.arange(6.0).reshape(2, 3)
    forward_kl(field[None], translate=True)(model, jax.random.key(0), 200)
    expected = {tuple(np.roll(field, shift, (0, 1)).flat) for shift in np.ndindex(2, 3)}
    assert set(map(tuple, np.reshape(model.seen, (200, 6)).tolist())) == expected


def test_an_action_that_sums_over_the_batch_is_refused():
    for loss in (reverse_kl(jnp.sum), forward_kl(np.ones((5, 3)), action=jnp.sum)):
        with pytest.raises(ValueError, match="one number for each sample"):
            trainer(loss)


def test_a_restored_trainer_goes_on_bit_for_bit_and_an_open_length_repeats():
    whole, first = finished(trainer(steps=1000)), trainer(steps=lambda variance: 1000)
    for _ in range(7):
        first.advance()
    second = trainer(steps=lambda variance: 1000)
    second.restore(first.export())
    np.testing.assert_equal(finished(second).export(), whole.export())


def test_first_steps_move_only_the_named_parameters():
    early = trainer(first=["mean"], first_steps=20)
    for _ in range(4):
        early.advance()
    assert moments(early.model)[0] > 0.05
    assert moments(early.model)[1] == 1


def test_a_step_with_a_nonfinite_gradient_is_skipped():
    def sometimes_nan(model, key, count):
        total, each = reverse_kl(action)(model, key, count)
        return total * jnp.where(jax.random.uniform(jax.random.fold_in(key, 1)) < 0.1, jnp.nan, 1), each

    np.testing.assert_allclose(moments(finished(trainer(Partial(sometimes_nan))).model), [0.7, 0.4], atol=1e-3)


def test_a_failure_to_find_eigenvectors_is_no_divergence(monkeypatch):
    gradient = [jnp.arange(6.0).reshape(2, 3)]
    _, state = scale_by_soap().update(gradient, scale_by_soap().init(gradient))
    monkeypatch.setattr("jax.lax.linalg.eigh", lambda matrix, **_: (jnp.nan * matrix, None))
    np.testing.assert_allclose(*(scale_by_soap().update(gradient, s)[0] for s in (refresh_bases(state), state)))


def test_a_diverged_training_goes_back_to_sound_weights():
    wild = finished(trainer(steps=1000, learning_rate=20.0))
    assert wild.export()["setbacks"] > 0
    np.testing.assert_allclose(moments(wild.model), [0.7, 0.4], atol=0.02)


def test_a_loss_that_is_never_finite_ends_in_an_error():
    with pytest.raises(FloatingPointError, match="diverged"):
        finished(trainer(reverse_kl(lambda phi: jnp.nan * phi.sum(1))))
