"""One table of checks for every layer on vectors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lattice_flows.bijections import CubicRational, LogisticMixtureCDF
from lattice_flows.flows import check_layer, vector
from lattice_flows.training import fit, forward_kl
from support import shaken

STACK, SMALL = ("rational", "affine"), {"hidden": (5, 6)}
LAYERS = {
    "elementwise": lambda: vector.Elementwise(2, ("cubic",)),
    "coupling": lambda: vector.Coupling([1, 0, 0, 1, 1], ("spline",), **SMALL),
    "autoregressive": lambda: vector.Autoregressive(4, STACK, order=[2, 0, 3, 1], **SMALL),
    "householder": lambda: vector.Householder(3),
    "radial": lambda: vector.Radial(4, ("sinh",), centre=0.3),
    "radial-1d": lambda: vector.Radial(1, STACK),
    "fourier-radial": lambda: vector.FourierRadial(STACK, modes=3),
    "network-radial": lambda: vector.NetworkRadial(3, STACK, **SMALL),
    "radial-coupling": lambda: vector.RadialCoupling([True, False, True], STACK, **SMALL),
    "real-nvp": lambda: vector.coupling_flow(3, layers=2, **SMALL),
    "several-centres": lambda: vector.Chain([vector.Radial(2, STACK, centre=c) for c in (-1, 0, 1)]),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", LAYERS)
def test_every_layer_passes_the_checks(name, dtype):
    layer = shaken(LAYERS[name](), dtype, 0.2)
    x = np.random.default_rng(0).normal(size=(64, layer.dim)).astype(dtype)
    assert check_layer(layer, x).round_trip < 1000 * np.finfo(dtype).eps


def test_the_checks_take_scalar_bijections():
    assert max(check_layer(LogisticMixtureCDF([0.0, 1.0], [-1.0, 1.0], [0.5, 1.0]), np.linspace(-30, 30, 50))) < 1e-7


class Broken(vector.Layer):
    def __init__(self, fault):
        self.dim, self.fault = 2, fault

    def transform(self, x, *, inverse):
        scale = 2.0 ** (-1 if inverse else 1)
        log_det = jnp.full(x.shape[1], (1 if self.fault == "log_det" else 2) * np.log(scale), x.dtype)
        hidden = jax.lax.stop_gradient(x[0]) - x[0] if self.fault == "gradient" else 0
        return scale * x + 0.1 * (self.fault == "round_trip"), log_det + hidden


@pytest.mark.parametrize("fault", ["round_trip", "log_det", "gradient"])
def test_the_checks_catch_each_fault(fault):
    with pytest.raises(AssertionError, match=f"Broken fails the {fault} check"):
        check_layer(Broken(fault), np.ones((3, 2)))


@pytest.mark.parametrize("name", ["radial", "fourier-radial", "network-radial"])
def test_radial_layers_are_finite_at_the_centre_and_accurate_near_it(name):
    layer = shaken(LAYERS[name](), size=0.2)
    layer.centre[...] = 0 * layer.centre[...]
    x = np.outer([0, 1e-30, 1e-12, 1e-6, 1e-3, 5e-3, 2e-2], np.linspace(1, 0.2, layer.dim)).astype(np.float32)

    def total(layer, x):
        (y, log_det), back = layer.forward(x), layer.inverse(x)
        return y.sum() + log_det.sum() + sum(part.sum() for part in back), (y, [log_det, back[1]])

    gradients, (y, log_dets) = jax.jit(jax.grad(total, (0, 1), has_aux=True))(layer, x)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    assert not y[0].any()
    with jax.enable_x64(True):
        exact = jax.jit(lambda layer, x: [layer.forward(x)[1], layer.inverse(x)[1]])(layer, x.astype(float))
    np.testing.assert_allclose(np.array(log_dets)[:, 2:], np.array(exact)[:, 2:], atol=1e-4)


def test_a_radial_layer_is_its_formula_and_can_be_drawn():
    layer = vector.FourierRadial(("rational",), modes=2, centre=[1, 2])
    layer.raw[...] = jnp.zeros((3, 5)).at[1, 3].set(1.0).at[2, 4].set(0.5)  # lam goes with sin 2φ, and gamma is ½
    h = CubicRational.from_raw([0.0, np.sin(2 * np.arctan2(4, 3))], [0.5])
    f = h.forward(2.5)[0] - h.forward(0.0)[0]
    np.testing.assert_allclose(layer.forward([[2.5, 4.0]])[0], [[1 + 0.6 * f, 2 + 0.8 * f]], rtol=1e-6)
    assert layer.plot().get_xlabel() == "φ"


def test_an_autoregressive_jacobian_is_triangular_in_its_order():
    layer, order = shaken(LAYERS["autoregressive"](), size=0.2), [2, 0, 3, 1]
    jacobian = jax.jit(jax.jacfwd(lambda x: layer.inverse(x[None])[0][0]))(jnp.ones(4))
    np.testing.assert_array_equal(np.asarray(jacobian)[order][:, order] != 0, np.tri(4))


def test_householder_is_a_rotation():
    matrix = np.asarray(vector.Householder(3).forward(np.eye(3))[0])
    np.testing.assert_allclose([*(matrix @ matrix.T - np.eye(3)).flat, np.linalg.det(matrix) - 1], 0, atol=1e-6)


class Constant(vector.Layer):
    dim = 1

    def transform(self, x, *, inverse):
        return x, jnp.full_like(x[0], 1.2345678)


def test_ten_thousand_float32_layers_do_not_drift():
    exact = 10_000 * float(np.float32(1.2345678))
    assert abs(np.full(10_000, 1.2345678, np.float32).cumsum()[-1] - exact) > 0.1  # as a plain sum does
    log_det = vector.Chain([Constant()] * 10_000).forward(np.ones((1, 1), np.float32))[1]
    assert log_det.dtype == np.float32
    assert abs(float(log_det[0]) - exact) <= np.spacing(np.float32(exact))


def test_real_nvp_learns_a_correlated_gaussian_from_samples():
    factor, rng = np.array([[1.0, 0.9], [0.0, 0.3]]), np.random.default_rng(0)
    data, fresh = rng.normal(size=(2, 20_000, 2)) @ factor
    flow, _ = fit(vector.coupling_flow(2, layers=2, hidden=(8,)), forward_kl(data), steps=400)
    assert -flow.log_prob(fresh).mean() == pytest.approx(np.log(2 * np.pi * np.e * 0.3), abs=0.03)
    x, log_q = flow.sample(jax.random.key(0), 20_000)
    np.testing.assert_allclose(np.cov(x.T), factor.T @ factor, atol=0.05)
    np.testing.assert_allclose(log_q, flow.log_prob(x), atol=1e-3)
