"""Values and derivatives against arbitrary-precision arithmetic.

bijections.csv holds the defining formulas evaluated to 120 digits, at inputs that are exact in float32. `y_cond` and
`log_cond` are condition numbers: how far the result moves per relative change of the inputs.
"""

from dataclasses import fields
from functools import cache, partial
from pathlib import Path

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

from lattice_flows.bijections import FAMILIES

TABLE = np.genfromtxt(Path(__file__).with_name("bijections.csv"), delimiter=",", names=True, dtype=None)
TOLERANCE = {np.float32: 1e-5, np.float64: 1e-12}
GRADIENT_TOLERANCE = {np.float32: 1e-4, np.float64: 1e-11}
NEGLIGIBLE = {np.float32: 1e-18, np.float64: 1e-100}  # derivatives this small may underflow on the way
PARAMETERS = {  # in each family, the last set is the identity
    "rational": [(0.5, 0.75, 3.5), (-1.25, 2.0, -0.5), (0.5, 1.0, 0.0)],
    "sinh": [(0.5, 0.75, -2.0, -0.5, 1.0), (-1.25, 2.0, 0.25, 0.75, -0.75), (0.5, 1.0, 0.0, 0.0, 0.0)],
    "cubic": [(0.5, -2.0, 0.25, 2.0), (-1.25, 1.25, 1.0, 0.5), (0.5, 0.0, 1.0, 0.25)],
}
OFFSETS = [0.0, 0.375, -1.375, 4.0, -12.0, 24.0, -70.0, 1e3, -1e6, 1e10, -1e15, 1e20, -1e30]

quick_jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
mp = mpmath.mp.clone()
mp.dps = 250
STEP = mp.mpf(10) ** -60


def real_root(p, q):
    """The real root of z³ + p z + q, by Vieta's substitution."""
    w = mp.cbrt(abs(q) / 2 + mp.sqrt(q * q / 4 + p**3 / 27))
    return -mp.sign(q) * (w - p / (3 * w))


def rational(inverse, x, gamma, sigma, lam):
    t = s = (x - gamma) / sigma
    if inverse:
        t = s / 3 + real_root(1 + lam - s * s / 3, s * (1 + lam) / 3 - 2 * s**3 / 27 - s)
    slope = 1 + lam * (1 - t * t) / (1 + t * t) ** 2
    return (gamma + sigma * t, 1 / slope) if inverse else (x + sigma * lam * t / (1 + t * t), slope)


def sinh(inverse, x, gamma, sigma, delta, mu, nu):
    u = (x - gamma) / sigma
    if inverse:
        v = mp.asinh((mp.sinh(u) / mp.exp(mu) - delta) / mp.exp(nu))
    else:
        v = mp.asinh(mp.exp(mu) * (mp.exp(nu) * mp.sinh(u) + delta))
    return gamma + sigma * v, mp.exp(-mu - nu if inverse else mu + nu) * mp.cosh(u) / mp.cosh(v)


def cubic(inverse, x, gamma, delta, a, b):
    u = x - gamma
    v = real_root(a / b, -(a * u + b * u**3 + (-delta if inverse else delta)) / b)
    return gamma + v, (a + 3 * b * u * u) / (a + 3 * b * v * v)


@cache
def exact(name, inverse, point, order=1):
    """Return (image, log-derivative) at point = (x, *parameters), and its derivatives of this order in each."""

    def evaluate(moved=0, by=0):
        arguments = (mp.mpf(value) + by * (i == moved) for i, value in enumerate(point))
        y, slope = {"rational": rational, "sinh": sinh, "cubic": cubic}[name](inverse, *arguments)
        return np.array([y, mp.log(slope)])

    centre = evaluate()
    if order == 1:
        differences = [(evaluate(i, STEP**2) - centre) / STEP**2 for i in range(len(point))]
    else:
        differences = [(evaluate(i, STEP) - 2 * centre + evaluate(i, -STEP)) / STEP**2 for i in range(len(point))]
    return centre.astype(float), np.array(differences, float).T


def exact_at(name, inverse, points, order=1):
    results = (exact(name, inverse, tuple(point), order) for point in points.tolist())
    return tuple(np.array(column) for column in zip(*results, strict=True))


def apply(name, inverse, point):
    bijection = FAMILIES[name](*point[1:])
    return jnp.stack((bijection.inverse if inverse else bijection.forward)(point[0]))


def table(name, inverse):
    rows = TABLE[TABLE["family"] == name]
    columns = ["y" if inverse else "x", *(field.name for field in fields(FAMILIES[name]))]
    return rows, np.stack([rows[column] for column in columns], axis=1)


def grid(name, offsets):
    points = [(parameters[0] + offset, *parameters) for parameters in PARAMETERS[name] for offset in offsets]
    return np.array(points, np.float32)


def assert_within(result, truth, allowed, points):
    wrong = ~(np.abs(np.asarray(result, float) - truth) <= allowed)
    assert not wrong.any(), "\n".join(
        f"{points[i[0]].tolist()} {i[1:]}: {np.asarray(result)[i]} is not {truth[i]}"
        for i in map(tuple, np.argwhere(wrong).tolist())
    )


def assert_right(result, truth, condition, points):
    dtype = result.dtype.type
    allowed = TOLERANCE[dtype] * np.maximum(1, np.abs(truth)) + 8 * float(np.finfo(dtype).eps) * condition
    assert_within(result, truth, allowed, points)


@pytest.fixture(params=TOLERANCE)
def dtype(request):
    with jax.enable_x64(request.param is np.float64):
        yield request.param


@pytest.mark.parametrize("name", PARAMETERS)
def test_table_forward(name, dtype):
    rows, points = table(name, inverse=False)
    y, log_dydx = apply(name, False, points.astype(dtype).T)
    assert (len(rows), y.dtype) == (200, dtype)
    assert_right(y, rows["y"], rows["y_cond"], points)
    assert_right(log_dydx, rows["log_dydx"], rows["log_cond"], points)


@pytest.mark.parametrize("name", PARAMETERS)
def test_table_inverse(name, dtype):
    rows, points = table(name, inverse=True)
    points = points.astype(dtype)
    x, log_dxdy = apply(name, True, points.T)
    assert_right(x, rows["x"], (rows["y_cond"] + np.abs(rows["y"])) * np.exp(-rows["log_dydx"]), points)
    # Where the map is flat, rounding y changes the log-derivative entirely, so the truth is taken at the rounded y.
    truth, jacobian = exact_at(name, True, points)
    assert_right(log_dxdy, truth[:, 1], np.abs(jacobian[:, 1] * points).sum(axis=1), points)


@pytest.mark.parametrize("inverse", [False, True])
def test_a_steep_sinh_is_right_where_its_two_terms_cancel(inverse):
    rng = np.random.default_rng(0)
    (mu, nu), delta = rng.uniform(11, 13, (2, 200)), rng.choice([0.5, 1.0, 2.0], 200)
    x = -delta * np.exp(-nu) * (1 + rng.choice([-1, 0, 1], 200) * 10 ** rng.uniform(-8, 0, 200))
    parameters = (-delta, -nu, -mu) if inverse else (delta, mu, nu)
    points = np.stack([x, 0 * x, 1 + 0 * x, *parameters], 1).astype(np.float32)
    truth, jacobian = exact_at("sinh", inverse, points)
    assert_right(apply("sinh", inverse, points.T).T, truth, np.abs(jacobian * points[:, None]).sum(2), points)


def test_a_sinh_whose_exponents_cancel_does_not_overflow():
    points = np.array([[x, 0, 1, 1, mu, -mu] for x in (-1e30, 80, 100) for mu in (-12, 12)], np.float32)
    truth, jacobian = exact_at("sinh", False, points)
    assert_right(apply("sinh", False, points.T).T, truth, np.abs(jacobian * points[:, None]).sum(2), points)


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("name", PARAMETERS)
def test_gradients(name, inverse, dtype):
    """Right in relative terms at the centre, at the identity and in the tails; finite on every row of the table."""
    points = grid(name, OFFSETS)
    everywhere = np.concatenate([points, table(name, inverse)[1]]).astype(dtype)
    jacobian = np.asarray(quick_jit(jax.vmap(jax.jacrev(partial(apply, name, inverse))))(everywhere))
    assert np.isfinite(jacobian).all()
    _, truth = exact_at(name, inverse, points)
    central = np.abs(points[:, 0] - points[:, 1]) < 2  # derivatives change sign here
    floor = np.where(central, 8 * np.finfo(dtype).eps, NEGLIGIBLE[dtype])[:, None, None]
    assert_within(jacobian[: len(points)], truth, GRADIENT_TOLERANCE[dtype] * np.abs(truth) + floor, points)


@pytest.mark.parametrize("name", PARAMETERS)
def test_second_derivatives(name):
    """The inverse uses every derivative rule of its family."""
    points = grid(name, [0.0, 0.375, -1.375, 4.0, -70.0, 1e6])
    hessian = quick_jit(jax.vmap(jax.hessian(partial(apply, name, True))))(points)
    assert np.isfinite(hessian).all()
    _, truth = exact_at(name, True, points, order=2)
    assert_within(np.diagonal(hessian, axis1=2, axis2=3), truth, 1e-4 * np.maximum(1, np.abs(truth)), points)
