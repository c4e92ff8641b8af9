"""One table of checks for every family and for stacks of them."""

import dataclasses
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lattice_flows.bijections import (
    FAMILIES,
    Affine,
    CubicConjugation,
    CubicRational,
    SinhConjugation,
    Stack,
    StackSpec,
)

SPECS = {name: StackSpec((name,)) for name in FAMILIES} | {
    "mixed": StackSpec(("rational", "cubic", "sinh", "rational", "affine"))
}
EXAMPLES = [
    Affine(log_scale=0.3, shift=-1.0),
    CubicRational(gamma=0.5, sigma=0.8, lam=3.6),
    SinhConjugation(gamma=0.0, sigma=np.float64(1.1), delta=0.9, mu=0.3, nu=0),
    CubicConjugation(gamma=0.0, delta=np.array(1.2), a=1, b=0.5),
]
N = 512


@cache
def compiled(spec):
    def run(even, odd, x):
        def forward(even, odd, x):
            return spec.build(even, odd).forward(x)

        (y, log_dydx), pullback = jax.vjp(forward, even, odd, x)
        back, log_dxdy = spec.build(even, odd).inverse(y)
        cotangents = jnp.eye(2, dtype=x.dtype)[:, :, None] * jnp.ones_like(x)
        d_even, d_odd, d_x = jax.vmap(lambda pair: pullback(tuple(pair)))(cotangents)
        return {
            "y": y,
            "log_dydx": log_dydx,
            "back": back,
            "log_dxdy": log_dxdy,
            "d_even": d_even,  # the leading axis of each gradient is (y, log_dydx)
            "d_odd": d_odd,
            "d_x": d_x,
        }

    return jax.jit(run)


@dataclasses.dataclass
class Case:
    spec: StackSpec
    even: np.ndarray
    odd: np.ndarray
    x: np.ndarray

    @property
    def eps(self):
        return np.finfo(self.x.dtype).eps

    def run(self, **changes):
        case = dataclasses.replace(self, **changes)
        with jax.enable_x64(self.x.dtype == np.float64):
            return jax.device_get(compiled(self.spec)(case.even, case.odd, case.x))


@pytest.fixture(params=[(name, dtype) for name in SPECS for dtype in ("float32", "float64")], ids="-".join)
def case(request):
    name, dtype = request.param
    spec, rng = SPECS[name], np.random.default_rng(0)
    even, odd, x = (rng.normal(size=shape).astype(dtype) for shape in [(spec.n_even, N), (spec.n_odd, N), N])
    return Case(spec, even, odd, 2 * x)


def test_round_trip(case):
    out = case.run()
    assert {value.dtype for value in out.values()} == {case.x.dtype}
    assert np.std(out["y"] - case.x) > 0.3
    allowed = 32 * case.eps * (1 + np.abs(case.x) + (1 + np.abs(out["y"])) * np.exp(-out["log_dydx"]))
    assert np.all(np.abs(out["back"] - case.x) < allowed)
    assert np.all(np.abs(out["log_dxdy"] + out["log_dydx"]) < allowed * (1 + np.abs(out["d_x"][1])))


def test_log_derivative_matches_autodiff(case):
    out = case.run()
    np.testing.assert_allclose(np.log(out["d_x"][0]), out["log_dydx"], rtol=0, atol=128 * case.eps)


@pytest.mark.parametrize("case", [(name, "float64") for name in SPECS], indirect=True, ids="-".join)
@pytest.mark.parametrize("argument", ["even", "odd", "x"])
def test_gradients_match_finite_differences(case, argument):
    value = getattr(case, argument)
    direction = np.random.default_rng(1).normal(size=value.shape)
    up, down = (case.run(**{argument: value + step * direction}) for step in (1e-6, -1e-6))
    differences = [(up[key] - down[key]) / 2e-6 for key in ("y", "log_dydx")]
    gradient = (case.run()[f"d_{argument}"] * direction).reshape(2, -1, N).sum(axis=1)
    np.testing.assert_allclose(gradient, differences, rtol=1e-6, atol=1e-7)


def test_parity_is_exact(case):
    out, mirrored = case.run(), case.run(odd=-case.odd, x=-case.x)
    for key, sign in [("y", -1), ("back", -1), ("log_dydx", 1), ("log_dxdy", 1)]:
        np.testing.assert_array_equal(mirrored[key], sign * out[key])


def test_zeros_give_a_trainable_identity(case):
    out = case.run(even=0 * case.even, odd=0 * case.odd)
    # These two compute y from the knots and from log F, which are not small where x is.
    floor = 8 * case.eps * (case.spec.families in [("spline",), ("mixture",)])
    np.testing.assert_allclose(out["y"], case.x, rtol=8 * case.eps, atol=floor)
    np.testing.assert_allclose(out["log_dydx"], 0, atol=8 * case.eps + 4 * floor * (case.spec.families == ("mixture",)))
    sensitivity = np.concatenate([out["d_even"][0], out["d_odd"][0]]).std(axis=1)
    assert 0.1 < sensitivity.max() < 3


def test_extreme_raw_parameters_stay_finite(case):
    x = case.x * np.geomspace(1e-3, 1e6, N, dtype=case.x.dtype)
    out = case.run(even=50 * np.sign(case.even), odd=50 * np.sign(case.odd), x=x)
    assert all(np.isfinite(value).all() for value in out.values())
    assert np.all(out["d_x"][0] > 0)


@pytest.mark.parametrize("family", FAMILIES.values())
def test_raw_parameters_of_any_size_pass_validation(family):
    raw = np.array([-1e30, -1e6, -50, 0, 50, 1e6, 1e30], np.float32)
    family(**vars(family.from_raw([raw] * family.n_even, [raw] * family.n_odd)))


@pytest.mark.parametrize("bijection", [*EXAMPLES, Stack(EXAMPLES), Stack(())], ids=lambda b: type(b).__name__)
def test_input_sets_the_dtype(bijection):
    inputs = [(np.float32(1), "float32"), (np.float16(1), "float16"), (1.0, "float64"), (np.int32(1), "float64")]
    with jax.enable_x64(True):
        for x, dtype in inputs:
            for method in (bijection.forward, bijection.inverse):
                assert [out.dtype for out in jax.eval_shape(lambda: method(x))] == [dtype, dtype]  # noqa: B023


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_parameters_broadcast(spec):
    def forward(even, odd, x):
        return spec.build(even, odd).forward(x)

    arguments = [np.ones((3, 1))] * spec.n_even, [0.5] * spec.n_odd, np.arange(4.0)
    assert [out.shape for out in jax.eval_shape(forward, *arguments)] == [(3, 4), (3, 4)]
    gradient = jax.eval_shape(jax.grad(lambda even: sum(forward(even, *arguments[1:])).sum()), arguments[0])
    assert gradient[0].shape == (3, 1)


def test_affine_values():
    np.testing.assert_allclose(Affine(np.log(2), 1).forward(3), (7, np.log(2)), rtol=1e-6)
    np.testing.assert_allclose(Affine(np.log(2), 1).inverse(7), (3, -np.log(2)), rtol=1e-6)


def test_stack_applies_layers_in_order_and_nests():
    x = np.linspace(-3, 3, 7, dtype=np.float32)
    y, total = x, 0
    for layer in EXAMPLES:
        y, log_dydx = layer.forward(y)
        total += log_dydx
    nested = Stack((EXAMPLES[0], Stack(EXAMPLES[1:3]), EXAMPLES[3]))
    np.testing.assert_allclose(nested.forward(x), (y, total), atol=1e-6)


@pytest.mark.parametrize("lam", [-1 + 2.0**-24, 8 - 2.0**-21])
def test_long_stack_keeps_its_log_derivative_in_range(lam):
    _, log_dydx = Stack((CubicRational(0.0, 1.0, lam),) * 64).forward(np.float32(0))
    np.testing.assert_allclose(log_dydx, 64 * np.log1p(lam), rtol=1e-6)


def test_rational_stack_costs_one_logarithm_and_one_division_a_layer():
    spec = StackSpec(("rational",) * 5)
    run = jax.jit(lambda even, odd, x: spec.build(even, odd).forward(x))
    text = run.lower(np.ones((spec.n_even, 8)), np.ones((spec.n_odd, 8)), np.ones(8)).compile().as_text()
    assert text.count(" log(") == 1
    assert text.count(" divide(") == 5


def test_layers_of_a_stack_start_with_different_widths():
    spec = StackSpec(("affine", "rational", "rational", "rational"))
    stack = spec.build(np.zeros(spec.n_even), np.zeros(spec.n_odd))
    np.testing.assert_allclose([layer.sigma for layer in stack.layers[1:]], np.exp([0, 0.5, 1]), rtol=1e-6)


def test_bijections_are_immutable_pytrees():
    gradient = jax.grad(lambda stack: -stack.forward(1.0)[0])(Stack((CubicRational(0.0, 1.0, 2.0),)))
    np.testing.assert_allclose(jax.tree.leaves(gradient), [0, -1, -0.5], atol=1e-6)  # sigma < 0 is no error here
    with pytest.raises(dataclasses.FrozenInstanceError):
        gradient.layers[0].lam = 1.0
    assert {StackSpec(["sinh", "cubic"])} == {StackSpec(("sinh", "cubic"))}


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: CubicRational(0.0, 1.0, 8.0), ValueError, "lam is 8.*between -1 and 8"),
        (lambda: CubicRational(0.0, jnp.array([1.0, -2.0]), 0.0), ValueError, "sigma is -2"),
        (lambda: SinhConjugation(0.0, 0.0, 0.0, 0.0, 0.0), ValueError, "sigma is 0"),
        (lambda: CubicConjugation(0.0, 1.0, 1.0, -1.0), ValueError, "b is -1"),
        (lambda: Affine(np.nan, 0.0), ValueError, "log_scale is nan"),
        (lambda: CubicRational.from_raw([0.0], [0.0]), ValueError, "2 even and 1 odd"),
        (lambda: StackSpec(("affine",)).build(np.zeros(2), np.zeros(1)), ValueError, "got 2 and 1"),
        (lambda: StackSpec(("tanh",)), ValueError, "'tanh'; choose from .*rational"),
        (lambda: StackSpec("sinh"), TypeError, "tuple of names"),
        (lambda: Stack(("sinh",)), TypeError, "StackSpec"),
    ],
)
def test_errors_name_the_cause(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_a_stack_has_the_same_derivatives_on_a_large_array_as_on_its_parts():
    def total(lam, x):
        y, log_slope = Stack((CubicRational(gamma=0, sigma=1, lam=lam), CubicRational(1, 0.5, -0.5))).forward(x)
        return (y * y + log_slope).sum()

    def derivatives(x):
        return jax.grad(total, (0, 1))(2.0, x), jax.grad(jax.grad(total))(2.0, x)

    x = np.random.default_rng(0).normal(size=(4, 2**12))
    with jax.enable_x64(True):
        (dlam, dx), second = jax.jit(derivatives)(x)
        (dlams, dxs), seconds = jax.jit(jax.vmap(derivatives))(x)
        np.testing.assert_allclose([dlam, second], [dlams.sum(), seconds.sum()], rtol=1e-10)
    np.testing.assert_allclose(dx, dxs, rtol=1e-10)
