"""Correlators, reweighting and users' own observables."""

import numpy as np
import pytest

import lattice_flows as lf
import truth
from lattice_flows.analysis.source import UntrustedWarning
from support import Gaussian, assert_agrees, untrained


def assert_curve(curve, exact, precision):
    assert np.all(abs(curve.mean - exact) < 5 * curve.error)  # 5σ, since these are many, with errors from 32 chains
    assert np.all(curve.error < precision * np.max(exact))


@pytest.mark.parametrize(("shape", "h"), [((9,), 0.0), pytest.param((6, 3, 6), 0.4, marks=pytest.mark.slow)])
def test_correlators_match_the_free_propagator(shape, h):
    ensemble = lf.sample(lf.Phi4(shape, m2=0.5, lam=0.0, h=h), fields=False, progress=False)
    found, g = lf.correlators(ensemble), truth.propagator(shape, 0.5)
    position = np.fft.ifftn(g).real
    assert_curve(found.momentum, g, 0.02)
    assert_curve(found.position, position, 0.02)
    assert_curve(found.zero_momentum, position.reshape(shape[0], -1).sum(1), 0.01)
    mass = found.effective_mass
    assert np.all(abs(mass.mean[1:3] - np.arccosh(1.25)) < 4 * mass.error[1:3])
    assert mass.error[1] < 0.03
    assert not found.tunnelling
    assert_agrees(lf.analyze(ensemble), {"xi": 2**0.5, "magnetization": h}, 0.02)


@pytest.fixture(scope="module")
def tilted():
    """A field so strong that the chains never see the second peak."""
    theory = lf.Phi4((8,), m2=-8.0, lam=1.0, h=0.6)
    return lf.sample(untrained(theory, Gaussian((8,), 0.175, 2.02)), progress=False)


@pytest.mark.parametrize("change", [{"lam": 1.01}, {"m2": -7.9, "h": 0.5}, {"h": 0.02}, {"h": -0.3}])
def test_reweighting_gives_the_exact_values_even_for_an_unvisited_peak(tilted, change):
    c = {"m2": -8.0, "lam": 1.0, "h": 0.6} | change
    found = lf.reweight(tilted, **change)
    exact = truth.ring(8, lambda x: c["m2"] * x**2 + c["lam"] * x**4 - c["h"] * x)
    assert_agrees(found, exact | {"schwinger_dyson": 1.0}, 0.03)


def test_reweighting_is_refused_where_the_overlap_is_small(tilted):
    with pytest.raises(ValueError, match=r"overlap with .* is too small"):
        lf.reweight(tilted, lam=1.3)
    with pytest.raises(ValueError, match="no coupling kappa"):
        lf.reweight(tilted, kappa=0.3)


@pytest.mark.slow
def test_reweighting_is_refused_where_the_weights_have_no_variance_or_hardly_one():
    keys = dict(draws=400_000, fields=False, progress=False)
    free, nearly = (lf.sample(lf.Phi4((4, 4), m2=1.0, lam=lam), **keys) for lam in (0.0, 1e-4))
    with pytest.raises(ValueError, match="infinite variance"):
        lf.reweight(free, m2=0.45)
    with pytest.raises(ValueError, match="so heavy a tail"):
        lf.reweight(nearly, m2=0.45)
    assert_agrees(lf.reweight(free, m2=0.8), {"chi": 1 / 1.6, "binder": 0.0}, 0.2)


def test_own_observables_get_errors_in_one_call(ensemble, analysis):
    exact = truth.reference()[(4, 4), -4.0, 8.0]
    found = {
        "chi": lf.measure(ensemble, lambda phi: phi.sum() ** 2 / 16),
        "phi2": lf.estimate(ensemble, lambda o: o["twice"] / 2, twice=lambda o: 2 * o["phi2"]),
    }
    assert_agrees(found, {name: exact[name] for name in found}, 0.005)
    binder = lf.measure(ensemble, lambda phi: phi.mean() ** np.array([2, 4]), lambda m2, m4: 1 - m4 / (3 * m2**2))
    assert [binder.mean, binder.error] == pytest.approx([analysis["binder"].mean, analysis["binder"].error], rel=1e-3)
    with pytest.raises(KeyError, match="phi3"):
        lf.estimate(ensemble, lambda o: o["phi3"])
    with pytest.raises(ValueError, match="one finite number"):
        lf.estimate(ensemble, "bad", bad=lambda o: np.where(o["magnetization"] > 0, np.nan, 1.0))


def test_a_short_run_is_distrusted_wherever_its_numbers_go(model):
    short = lf.sample(model, draws=100, progress=False)
    result = lf.analyze(short)
    assert any("raise sample.draws" in problem for problem in result.problems)
    assert "8 independent" in result.correlators.reason
    with pytest.warns(UntrustedWarning, match="not trusted"):
        lf.estimate(short, "phi2")
