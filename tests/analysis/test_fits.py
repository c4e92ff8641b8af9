"""Covariances, arrays of estimates and the fit of the mass, against Gaussian fields and a transfer matrix."""

import json
import math

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import lattice_flows as lf
import truth
from lattice_flows.analysis import mass
from lattice_flows.analysis.blocks import Blocks, Fluctuations, starts_of
from support import command

SHAPE, M2 = (3, 16), 0.2
MASS = math.acosh(1 + M2 / 2)


def free_ensemble(seed, memory=0.8):
    fields = truth.free_fields(np.random.default_rng(seed), SHAPE, M2, 2, 32_000, memory)
    return lf.import_fields(fields, lf.Phi4(SHAPE, m2=M2, lam=0.0), progress=False)


@pytest.fixture(scope="module")
def free():
    return free_ensemble(0)


def test_blocks_add_up_any_series():
    rng = np.random.default_rng(0)
    for spacing in (1, 2, 3, 8, 21):
        blocks = Blocks("", rng.integers(1, 100, 5), 8)
        draws = np.arange(0, blocks.lengths.max(), spacing)
        series = rng.normal(size=(5, len(draws))) * (draws < blocks.lengths[:, None])
        block = np.searchsorted(blocks.starts, starts_of(blocks.lengths)[:, None] + draws, "right") - 1
        expected = np.bincount(block.ravel(), series.ravel(), len(blocks.starts))
        np.testing.assert_allclose(blocks.fluctuations(series, spacing)[""].deviations, expected, atol=1e-12)


def test_the_covariance_of_the_correlator_is_that_of_the_free_field(free):
    """A mode's power has the variance G², and 2τ_int = (1 + 0.8²)/(1 − 0.8²)."""
    g, t = truth.propagator(SHAPE, M2)[0], np.arange(9)
    waves = np.cos(2 * np.pi * np.outer(t, np.arange(16)) / 16) / 16
    exact = 2 * (waves * g**2) @ waves.T * (1.64 / 0.36) / free.draws
    found = lf.covariance(lf.correlators(free).zero_momentum.at(np.s_[:9]))
    ratios = np.linalg.eigvals(np.linalg.solve(exact, found)).real
    assert ratios.min() > 0.65 and ratios.max() < 1.4  # 250 blocks scatter them by ±2√(9/250)


def test_estimates_of_different_kinds_know_their_correlation(free, analysis):
    found, row = lf.analyze(free), lf.measure(free, lambda phi: (phi**2).mean(1))
    c, g = found.correlators.zero_momentum, found.correlators.position
    for parts, factors in [  # each of these sums is 0 on every draw
        ([found["chi"], c], [-1, *[1] * 16]),
        ([found["phi2"], row], [-3, 1, 1, 1]),
        ([found["chi"], lf.estimate(free, lambda o: np.array([o["chi"], 2 * o["chi"]]))], [-3, 1, 1]),
    ]:
        matrix = lf.covariance(parts)
        assert factors @ matrix @ factors < 0.01 * factors[0] ** 2 * matrix[0, 0]
    assert lf.covariance([found["phi2"], g.at((0, 0))])[0, 1] == pytest.approx(
        found["phi2"].error * g.error[0, 0], rel=1e-4
    )
    assert lf.covariance([found["chi"], analysis["chi"]])[0, 1] == 0
    assert np.isnan(lf.covariance([found["chi"], found["log_z"]])).tolist() == [[False, True], [True, True]]


@pytest.mark.filterwarnings("ignore")
def test_gvar_lsqfit_and_pyerrors_get_the_correlations(free, analysis):
    import gvar
    import lsqfit

    found = lf.analyze(free)
    given = {
        "chi": found["chi"],
        "c": found.correlators.zero_momentum,
        "others": [analysis["log_z"], lf.Estimate(1, 2)],
    }
    matrix, converted = lf.covariance(given), lf.to_gvar(given)
    flat = [converted["chi"], *converted["c"], *converted["others"]]
    np.testing.assert_allclose(gvar.evalcov(flat), matrix, rtol=1e-9, atol=1e-18)
    t, ours = np.arange(9), lf.fit_mass(free, t_min=0)["mass"]
    fit = lsqfit.nonlinear_fit((t, converted["c"][t]), lambda t, p: p[0] * np.cosh(p[1] * (t - 8)), p0=[0.1, 0.4])
    assert fit.p[1].mean == pytest.approx(ours.mean, rel=1e-5)
    assert ours.error / fit.p[1].sdev == pytest.approx(249 / 241)  # for 7 degrees of freedom, from 250 blocks

    with np.printoptions():
        converted = lf.to_pyerrors(given)
    total = converted["c"][0] - converted["c"][1] + converted["others"][0]
    total.gamma_method(S=0)
    factors = np.eye(len(matrix))[[1, 2, 17]].T @ [1, -1, 1]
    assert total.dvalue == pytest.approx(math.sqrt(factors @ matrix @ factors))
    assert (converted["others"][1].value, converted["others"][1].dvalue) == (1, 2)


def test_the_fit_gives_the_free_mass_also_on_the_command_line(free, tmp_path):
    fit = lf.fit_mass(free)
    assert fit.trusted and abs(truth.pull(fit["mass"], MASS)) < 4 and fit["mass"].error < 0.03 and fit.plot().lines
    assert abs(truth.pull(whole := lf.fit_mass(free, t_min=0)["mass"], MASS)) < 4 and whole.error < 0.005
    assert lf.covariance([fit["mass"], lf.analyze(free)["chi"]])[0, 1] < 0
    free.save(tmp_path / "free.h5")
    assert json.loads(command("mass", tmp_path / "free.h5", "--json")[0]) == fit.to_dict() | {
        "runs": [str(tmp_path / "free.h5")]
    }
    for keys, message in [
        ({"t_max": 9}, "between 0 and 8"),
        ({"t_min": 7}, "needs 3 slices"),
        ({"part": "x"}, "no part"),
    ]:
        with pytest.raises(ValueError, match=message):
            lf.fit_mass(free, **keys)


@pytest.mark.parametrize("share", [0.005, 0.1])
def test_a_second_state_counts_in_the_error(share):
    rng, t, pulls = np.random.default_rng(0), np.arange(24), []
    c = sum(size * (np.exp(-m * t) + np.exp(-m * (24 - t))) for size, m in ((1, 0.45), (share, 0.9)))
    for _ in range(20):
        noise = rng.normal(size=(800, 24)) / 16
        blocks = np.fft.ifft(np.fft.fft(c) * (noise + noise[:, -t])).real
        curve = lf.Curve(c + blocks.mean(0), blocks.std(0) / 800**0.5).carrying(
            {"": Fluctuations(np.arange(800), blocks)}
        )
        trials = mass._trials(curve, [mass._Model(24, 1, 0)], None, None)
        pulls.append(truth.pull(mass._averaged(curve, trials, [], [], "")["mass"], 0.45))
    assert 0.4 < np.sqrt(np.mean(np.square(pulls))) < 1.3


@pytest.mark.slow
def test_the_errors_and_the_goodness_of_the_fit_are_calibrated():
    fits = [lf.fit_mass(free_ensemble(seed), t_min=1) for seed in range(40)]
    assert 0.7 < np.std([truth.pull(fit["mass"], MASS) for fit in fits]) < 1.3
    assert stats.kstest([fit.chance for fit in fits], "uniform").pvalue > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("m2", "lam", "h", "level", "precision"),
    [(-0.3, 0.0075, 0, 2, 0.02), (0.1, 0.2, 0, 0, 0.02), (-0.3, 0.05, 0.2, 0, 0.05)],
)
def test_the_mass_of_a_ring_is_that_of_its_transfer_matrix(m2, lam, h, level, precision):
    """The first is in the broken phase. Its lowest gap is for tunnelling, and the next two are the particle's.

    The last has a second state close to the first, so that the choice of slices sets its error, and not the draws.
    """
    ensemble = lf.sample(lf.Phi4((24,), m2=m2, lam=lam, h=h), draws=3_000_000, fields=False, progress=False)
    fit, gaps = lf.fit_mass(ensemble), truth.ring_gaps(lambda x: m2 * x**2 + lam * x**4 - h * x)
    assert fit.trusted and bool(fit.constant) == bool(level)
    assert abs(truth.pull(fit["mass"], gaps[level])) < 4 and fit["mass"].error < precision * gaps[level]


def test_an_observable_may_be_an_array(model, tmp_path):
    def run(draws, scale=1):
        own = {"moments": lambda phi: scale * jnp.array([[jnp.mean(phi**2), jnp.mean(phi**4)]])}
        words = (
            f"train.start_from={tmp_path / 'model.h5'}",
            "train.steps=0",
            "sample.chains=32",
            f"sample.draws={draws}",
        )
        return lf.run(model.theory, *words, out=tmp_path / "run", observables=own, progress=False)

    model.save(tmp_path / "model.h5")
    run(4000)
    analysis, ensemble = run(8000), lf.load_ensemble(tmp_path / "run")
    expected = [analysis["phi2"], analysis["phi4"]]
    np.testing.assert_allclose(analysis["moments"].mean, [[estimate.mean for estimate in expected]])
    np.testing.assert_allclose(lf.covariance(analysis["moments"]), lf.covariance(expected), rtol=1e-6)
    np.testing.assert_allclose(ensemble.observables["moments"][..., 0, 1], ensemble.observables["phi4"])
    ratio = lf.estimate(ensemble, lambda o: o["moments"][0, 1] / o["phi2"])
    assert ratio.error == pytest.approx(lf.estimate(ensemble, lambda o: o["phi4"] / o["phi2"]).error)
    with pytest.raises(ValueError, match="gives other values"):
        run(9000, scale=2)
