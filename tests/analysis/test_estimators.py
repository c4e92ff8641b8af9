import numpy as np
import pytest
from scipy import stats
from scipy.signal import lfilter

from lattice_flows import Estimate, estimate_series
from lattice_flows.analysis import convergence
from lattice_flows.analysis.table import Table
from lattice_flows.analysis.weights import ImportanceWeights, TargetSide


def ar1(tau, shape, seed=0):
    """Stationary series of unit variance with the integrated autocorrelation time tau."""
    a, noise = (2 * tau - 1) / (2 * tau + 1), np.random.default_rng(seed).normal(size=shape)
    noise[..., 1:] *= np.sqrt(1 - a * a)
    return lfilter([1], [1, -a], noise)


@pytest.mark.parametrize(("tau", "shape"), [(0.5, (8, 2000)), (3.0, (1, 20_000)), (20.0, (32, 2000))])
def test_errors_and_times_cover_the_truth(tau, shape):
    found = [estimate_series(series) for series in ar1(tau, (200, *shape))]
    assert np.std([e.mean / e.error for e in found]) == pytest.approx(1, abs=0.15)
    assert np.mean([e.tau_int for e in found]) == pytest.approx(tau, rel=0.04)
    assert 0.5 < np.std([e.tau_int for e in found]) / np.mean([e.tau_int_error for e in found]) < 1.4


@pytest.mark.parametrize(
    "recursion",
    [[1, 0.3], [1, 0.49], [1, 0.9], [1, 0, 0.8], [1, 0, -0.8], [1, -1.6, 0.9], [1, 0, 0, 0, 0, -0.7], [1, 0.1, -0.72]],
)
def test_errors_cover_the_truth_for_anticorrelated_and_oscillating_series(recursion):
    """The mean of a long filtered noise has the error 1/(√N Σ coefficients)."""
    rows = lfilter([1], recursion, np.random.default_rng(1).normal(size=(150, 10_500)))[:, 500:]
    found = [estimate_series(row) for row in rows]
    ratios = np.array([e.error for e in found]) * 100 * sum(recursion)
    assert np.median(ratios) == pytest.approx(1, abs=0.08)
    assert np.quantile(ratios, 0.02) > 0.7


def test_a_series_is_read_as_people_hold_it():
    import pandas as pd
    import xarray as xr

    x = ar1(20.0, (4, 3000))
    labelled = xr.DataArray(x, dims=("chain", "draw"))
    several = [x.tolist(), x[..., None], labelled.T, labelled.to_series(), labelled.T.to_series().to_frame()]
    assert [estimate_series(form) for form in several] == [estimate_series(x)] * len(several)
    assert estimate_series(x.T, axis=0) == estimate_series(pd.DataFrame(x.T), axis=0) == estimate_series(x)
    one = [x[0][:, None], pd.Series(x[0]), pd.DataFrame({"a": x[0]}), xr.DataArray(x[0], dims="time")]
    assert [estimate_series(form) for form in one] == [estimate_series(x[0])] * len(one)
    spoilt = np.ma.masked_greater(np.where(np.arange(3000) < 100, 99, x), 50)
    assert estimate_series(spoilt).mean == pytest.approx(x[:, 100:].mean())
    assert estimate_series([x[0], x[1, :50]]).mean == pytest.approx(np.r_[x[0], x[1, :50]].mean())
    for ambiguous in (x.T, ar1(20.0, (500, 100)).T, pd.DataFrame(x.T)):
        with pytest.raises(ValueError, match="axis=0 if each column is a chain"):
            estimate_series(ambiguous)
    with pytest.raises(ValueError, match="complex"):
        estimate_series(x * 1j)


def test_many_short_chains_do_not_hide_a_slow_mode():
    rho = 0.98 ** abs(np.subtract.outer(range(100), range(100)))
    assert estimate_series(ar1(49.5, (500, 100))).error == pytest.approx(np.sqrt(rho.mean() / 500), rel=0.12)


def test_chains_stuck_apart_give_a_large_error_and_a_constant_gives_none():
    assert estimate_series(0.1 * ar1(0.5, (2, 2000)) + [[1], [-1]]).error > 0.5
    stuck = estimate_series(np.full((4, 500), 0.3))
    assert stuck.to_dict() | {"reason": 0} == dict.fromkeys(["mean", "error", "tau_int", "tau_int_error"]) | {
        "reason": 0
    }
    assert "never changed" in stuck.reason


def test_a_derived_quantity_respects_correlations():
    x, y = ar1(2.0, (2, 16, 5000))
    found = Table([{"a": 5 + x, "b": 5 + x + 0.1 * y}]).estimate(lambda o: o["b"] / o["a"])
    assert found.error == pytest.approx(0.1 / 5 * np.sqrt(4 / x.size), rel=0.06)


def test_binned_slabs_and_padded_chains_give_the_same_result():
    x = 1e6 + ar1(4.0, (8, 12_000))
    x[0, 5000:] = np.nan
    whole = estimate_series(x)
    binned = Table(({"x": part} for part in np.split(x, 4, axis=1)), 10).estimate("x")
    assert binned.mean == pytest.approx(np.nanmean(x), abs=1e-8)
    assert [binned.error, binned.tau_int] == pytest.approx([whole.error, whole.tau_int], rel=0.1)


def test_weights_of_known_laws():
    rng = np.random.default_rng(0)
    normal = ImportanceWeights.of(np.split(1000 + 0.5 * rng.normal(size=200_000), 4))
    assert normal.ess == pytest.approx(np.exp(-0.25), abs=0.004)
    assert abs(normal.log_z.mean - 1000.125) < 4 * normal.log_z.error < 0.005
    assert normal.flaw is None
    for k in (0.3, 0.9):
        pareto = ImportanceWeights.of([np.log(stats.pareto(1 / k).rvs(200_000, rng))])
        assert pareto.tail_index == pytest.approx(k, abs=0.12)
        assert bool(pareto.flaw) == (k > 0.7)


@pytest.mark.parametrize("missed", [0.0, 0.5])
def test_the_target_side_finds_a_missed_peak_but_spares_a_wide_flow(missed):
    """The flow is a normal law of width 4, and the target has the share `missed` elsewhere."""
    rng = np.random.default_rng(0)
    proposed, target = (np.log(4) - 15 / 32 * rng.normal(0, width, (32, 1000)) ** 2 for width in (4, 1))
    own = ImportanceWeights.of([proposed])
    side = TargetSide.of(np.where(rng.random(target.shape) < missed, 50, target), own)
    assert abs(side.log_z.mean + np.log(1 - missed)) < 4 * side.log_z.error < 0.06
    assert bool(side.flaw(own)) == bool(missed)
    assert side.ess == pytest.approx(0 if missed else 31**0.5 / 16, abs=0.015)


@pytest.mark.parametrize("law", [stats.lognorm(0.3), stats.lognorm(1.5), stats.pareto(1.1), stats.beta(2, 2)])
@pytest.mark.parametrize("count", [200, 4096, 100_000])
def test_the_tail_index_is_that_of_arviz(law, count):
    """ArviZ adds ten imaginary weights of index ½ to the tail, which we take out again."""
    from arviz_stats.base import array_stats

    log_weights, tail = np.log(law.rvs(count, np.random.default_rng(0))), int(min(count / 5, 3 * count**0.5))
    theirs = float(array_stats.psislw(-log_weights)[1])  # it takes log-likelihoods, which are minus the log-weights
    assert ImportanceWeights.of([log_weights]).tail_index == pytest.approx((theirs * (tail + 10) - 5) / tail, abs=0.01)


@pytest.mark.parametrize("shape", [(4, 101), (8, 2000), (32, 3125)])
@pytest.mark.parametrize("fault", ["none", "shifted", "wider", "drifting", "repeats"])
def test_r_hat_is_that_of_arviz(fault, shape):
    import arviz

    x, first = ar1(3.0, shape), np.arange(shape[0])[:, None] == 0
    spoilt = {"shifted": x + first, "wider": x * (1 + 2 * first), "drifting": x + np.linspace(0, 2, shape[1])}
    x = (spoilt | {"none": x, "repeats": x.round()})[fault]
    assert convergence.r_hat(x) == pytest.approx(float(arviz.rhat(x)), rel=1e-6)


def test_convergence_measures():
    x = ar1(1.0, (8, 2000))
    assert convergence.r_hat(x) < 1.005
    assert convergence.r_hat(x + (np.arange(8) == 0)[:, None]) > 1.03
    assert convergence.r_hat(x * (1 + 2 * (np.arange(8) == 0))[:, None]) > 1.03
    assert convergence.early_drift(x, 1.0) < 4 < 6 < convergence.early_drift(x + 2 * np.exp(-np.arange(2000) / 20), 1.0)
    runs = np.array([[0, 1, 1, 1, 1, 1, 0, 1], [1, 1, 0, 1, 1, 0, 1, 1]], bool)
    assert convergence.longest_run(np.split(runs, 4, axis=1)) == 5


@pytest.mark.parametrize(
    ("mean", "error", "text"),
    [(10.591, 0.052, "10.591(52)"), (-0.5, 0.0996, "-0.50(10)"), (1234.5, 67, "1234(67)"), (3.14, 1.26, "3.1(1.3)")],
)
def test_printing(mean, error, text):
    assert str(Estimate(mean, error)) == text
