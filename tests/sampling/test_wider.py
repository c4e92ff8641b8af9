"""Whole runs of theories beyond one periodic field, against Gaussian integrals and against tests/wider.json."""

import numpy as np
import pytest

import lattice_flows as lf
import truth
from support import assert_agrees

CASES = truth.wider()


def sampled(theory, **keys):
    return lf.sample(theory, draws=40_000, progress=False, **keys)


def assert_curve(curve, exact, precision):
    known = np.isfinite(curve.mean)
    assert known.any() and (abs(curve.mean - exact) < 4.5 * curve.error + 1e-6)[known].all()
    assert np.nanmedian(curve.error) < precision * np.nanmax(abs(exact))


def gaussian(shape, m2, h, boundary, kinetic=None, components=1):
    """Return the first component's mean, each one's covariance, and the observables."""
    matrix, h = truth.quadratic_form(shape, m2, boundary, kinetic), np.broadcast_to(h, shape).ravel()
    covariance = np.linalg.inv(2 * matrix)
    mean, volume = covariance @ h, len(h)
    known = {
        "phi2": (components * np.trace(covariance) + mean @ mean) / volume,
        "chi": (components * covariance.sum() + mean.sum() ** 2) / volume,
        "action_density": components / 2 - h @ mean / 2 / volume,
    }
    return mean.reshape(shape), covariance, known | ({"magnetization": mean.mean()} if h.any() else {})


@pytest.mark.parametrize(
    "boundary", [["antiperiodic", "antiperiodic"], pytest.param(["antiperiodic", "periodic"], marks=pytest.mark.slow)]
)
def test_antiperiodic_correlators_have_half_integer_momenta(boundary):
    shape, m2 = (3, 8), 0.05
    analysis = lf.analyze(sampled(lf.Phi4(shape, m2=m2, lam=0, boundary=boundary)))
    _, covariance, known = gaussian(shape, m2, 0.0, boundary)
    assert analysis.trusted and "antiperiodic" in analysis["xi"].reason and analysis.profiles.reason
    assert_agrees(analysis, known, 0.02)
    p = np.ix_(
        *((2 * np.arange(n) + (kind == "antiperiodic")) * np.pi / n for n, kind in zip(shape, boundary, strict=True))
    )
    found, position = analysis.correlators, covariance[0].reshape(shape)
    assert_curve(found.position, position, 0.02)
    assert_curve(found.momentum, 0.5 / (m2 + sum(2 - 2 * np.cos(one) for one in p)), 0.02)
    assert_curve(found.zero_momentum, np.cos(np.pi * np.arange(3) / 3) @ position, 0.01)
    mass = np.arccosh(1 + (m2 + 2 - 2 * np.cos(np.pi / 3)) / 2)
    assert abs(found.effective_mass.mean[1] - mass) < 4 * found.effective_mass.error[1] < 0.2


def test_a_vector_has_longitudinal_and_transverse_correlators():
    shape, boundary = (4, 6), ["periodic"] * 2
    analysis = lf.analyze(sampled(lf.Phi4(shape, m2=0.4, lam=0, h=0.3, components=3)))
    _, covariance, known = gaussian(shape, 0.4, 0.3, boundary, components=3)
    assert analysis.trusted
    assert_agrees(analysis, known | {"xi": 0.4**-0.5, "schwinger_dyson": 3.0}, 0.03)
    found, position = analysis.correlators, covariance[0].reshape(shape)
    assert_curve(found.position, 3 * position, 0.02)
    for part in (found.longitudinal, found.transverse):
        assert_curve(part.position, position, 0.03)
        assert_curve(part.zero_momentum, position.sum(0), 0.05)


def test_profiles_and_reweighting_where_everything_varies():
    rng, shape, boundary = np.random.default_rng(0), (3, 4), ["open", "dirichlet"]
    m2, h = rng.uniform(0.1, 1, shape), rng.normal(0.2, 0.5, shape)
    kinetic = [
        {"offset": [1, 0], "weight": 0.7},
        {"offset": [1, -1], "weight": -0.1},
        {"offset": [0, 2], "weight": 0.5},
    ]
    ensemble = sampled(lf.Phi4(shape, m2=m2, lam=0, h=h, boundary=boundary, kinetic=kinetic, components=2))
    analysis, (mean, covariance, known) = lf.analyze(ensemble), gaussian(shape, m2, h, boundary, kinetic, 2)
    assert analysis.trusted and analysis.correlators.reason
    assert_agrees(analysis, known, 0.03)
    assert_curve(analysis.profiles.phi, mean, 0.03)
    assert_curve(analysis.profiles.phi2, mean**2 + 2 * np.diag(covariance).reshape(shape), 0.03)
    np.testing.assert_array_equal(ensemble.theory.h, h)

    stiffer = [kinetic[0] | {"weight": 0.8}, *kinetic[1:]]
    moved = lf.reweight(ensemble, m2=1.1 * m2 + 0.02, h=0.1 - 0.5 * h, kinetic=stiffer)
    expected = gaussian(shape, 1.1 * m2 + 0.02, 0.1 - 0.5 * h, boundary, stiffer, 2)[2]
    assert_agrees(moved, expected | {"schwinger_dyson": 2.0}, 0.05)
    with pytest.raises(ValueError, match="did not measure"):
        lf.reweight(ensemble, h=h[::-1])


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, (keys, _) in CASES.items() if np.prod(keys["shape"]) < 100])
def test_a_default_flow_gives_the_known_values_and_log_z(name):
    keys, known = CASES[name]
    analysis = lf.analyze(lf.sample(lf.train(lf.Phi4(**keys), progress=False), progress=False))
    assert analysis.trusted and analysis.diagnostics.ess > 0.8
    assert_agrees(analysis, known, 0.2)
