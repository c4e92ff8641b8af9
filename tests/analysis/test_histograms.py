"""Many ensembles reweighted together, on the free field where every curve is known; and the critical point's fit."""

import json
import re
import shutil

import h5py
import numpy as np
import pytest

import lattice_flows as lf
import truth
from lattice_flows.analysis import critical
from support import command

MASSES = (0.6, 0.9, 1.3, 1.8)
PEAKED = "chi * m2^2 * exp(-m2)"  # chi is 1/(2 m2), so the peak is at m2 = 1


def free_ensemble(shape, m2, seed=0, **keys):
    fields = truth.free_fields(np.random.default_rng([seed, int(100 * m2)]), shape, m2, 4, 5000, memory=0.5)
    return lf.import_fields(fields, lf.Phi4(shape, m2=m2, lam=0.0), progress=False, **keys)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("free")
    paths = {(side, m2): folder / f"{side}_{m2}.h5" for side in (8, 24) for m2 in MASSES}
    for (side, m2), path in paths.items():
        free_ensemble((side,), m2, out=path)
    return paths


def redrawn(files, side, seed, folder):
    """New draws in place of the old, which is far quicker than to import them."""
    for m2 in MASSES:
        phi = truth.free_fields(np.random.default_rng([seed, side, int(100 * m2)]), (side,), m2, 4, 5000, memory=0.5)
        series = {"magnetization": phi, "phi2": phi**2, "action_density": (np.roll(phi, 1, 2) - phi) ** 2 + m2 * phi**2}
        with h5py.File(shutil.copy(files[side, m2], folder), "r+") as file:
            for name, density in series.items():
                file[f"observables/{name}"][...] = density.mean(2)
        yield folder / files[side, m2].name


def test_curves_peaks_and_crossings_have_calibrated_errors(files, tmp_path):
    """The specific heat is ½ at every mass. So is chi·m2, and the lattices' `crossed` meet at m2 = 1.2."""
    pulls, crossed = [], "chi * m2 + (m2 - 1.2) * L / 10"
    for seed in range(25):
        scan = lf.load_scan([path for side in (8, 24) for path in redrawn(files, side, seed, tmp_path)])
        large, (crossing,), peak = scan.reweighted()["24"], scan.crossings(crossed), scan.peaks(PEAKED)[1]
        found = [large.at("phi2", 0.75), large.at("specific_heat", 1.5), large.at("action_density", 1.1)]
        found += [peak.coupling, peak.value, crossing.coupling, crossing.value]
        exact = truth.free((24,), 0.75)["phi2"], 0.5, 0.5, 1, 0.5 / np.e, 1.2, 0.5
        pulls.append(list(map(truth.pull, found, exact, strict=True)))
    rms = np.sqrt(np.mean(np.square(pulls), 0))
    assert np.all((rms > 0.6) & (rms < 1.45)), rms  # 25 pulls scatter their RMS by 0.14
    assert large.at("chi", 0.9).error < 0.7 * large.of_each("chi").error[1] and peak.coupling.error < 0.02


def test_a_gap_stays_a_gap_and_other_theories_are_refused(files):
    far = free_ensemble((24,), 30.0)
    joined = lf.reweight_together([files[24, 0.6], files[24, 0.9], far], "m2")
    assert len(joined.ranges) == 2 and "no ensemble reaches" in joined.at("chi", 5).reason
    assert np.isnan(joined.curve("chi", [0.7, 5, 30]).mean).tolist() == [False, True, False]
    for sources, along, message in [
        ([files[8, 0.6], files[24, 0.9]], "m2", "differ only in m2"),
        ([files[8, 0.6], files[8, 0.6]], "m2", "share a seed"),
        ([files[8, 0.6]], "kappa", "no coupling kappa"),
    ]:
        with pytest.raises(ValueError, match=message):
            lf.reweight_together(sources, along)


def test_one_ensemble_reaches_only_as_far_as_its_weights_allow():
    """The slope in m2 is nearly the square of one Gaussian number, whose tail is long."""
    light = free_ensemble((8,), 0.05)
    (low, _), (least, _) = (lf.reweight_together([light], along).ranges[0] for along in ("m2", "lam"))
    assert 0.0375 < low < 0.049 and least == 0
    assert abs(truth.pull(lf.reweight_together([light], "m2").at("chi", low), 0.5 / low)) < 4
    in_a_field = lf.reweight_together([light], "h")
    assert abs(truth.pull(in_a_field.at("xi", in_a_field.ranges[0][1]), 0.05**-0.5)) < 4


def test_own_observables_that_change_with_the_coupling_or_the_run_are_left_out():
    own = {"terms": lambda phi, m2: m2 * phi[:2] ** 2, "moment": lambda phi: (phi**2).mean()}
    one = free_ensemble((8,), 0.6, observables=own)
    other = free_ensemble((8,), 0.9, observables=own | {"moment": lambda phi: (phi**4).mean()})
    assert {"moment", "terms[0]"} & lf.reweight(one, m2=0.65).keys() == {"moment"}
    for name in own:
        with pytest.raises(ValueError, match="no observable"):
            lf.reweight_together([one, other], "m2").at(name, 0.7)


@pytest.mark.slow
def test_two_peaks_in_the_slope_are_resolved():
    theories = [lf.Phi4((8, 8), m2=-4.0, lam=1.0, h=h) for h in (0.0, 0.3)]
    ensembles = [lf.sample(theory, draws=40_000, seed=seed, progress=False) for seed, theory in enumerate(theories)]
    joined = lf.reweight_together(ensembles, "h")
    assert len(joined.ranges) == 1
    for theory, alone in zip(theories, map(lf.analyze, ensembles), strict=True):
        for name in ("phi2", "chi_abs"):
            assert abs(joined.at(name, theory.h).mean - alone[name].mean) < 3 * alone[name].error


@pytest.mark.parametrize("text", ["__import__('os').getcwd()", "chi.real", "[chi]", "chi if L else 0", "chi +"])
def test_a_formula_is_never_run(text, files):
    with pytest.raises(ValueError, match="is no formula"):
        lf.reweight_together([files[8, 0.6]], "m2").at(text, 0.6)


def test_the_command_and_the_report_take_any_ensembles(files, tmp_path):
    printed = json.loads(command("scaling", *files.values(), "--peak", PEAKED, "--json")[0])
    assert abs(truth.pull(lf.Estimate(**printed["peaks"][PEAKED][1]["coupling"]), 1)) < 4
    assert "3 sizes" in printed["fits"][0]["reason"]
    lf.report(lf.load_scan(files.values()), tmp_path / "scan.html", figures=tmp_path, quantities=["chi*m2"])
    page = (tmp_path / "scan.html").read_text()
    assert page.count("<figcaption>") == page.count("image/svg+xml") == len(list(tmp_path.glob("*.pdf"))) == 5
    assert not re.search(r">[^<]*\bnan\b", page)


def test_a_legend_hides_no_point(files):
    ax = lf.load_scan(files.values()).plot("xi/L")
    ax.figure.draw_without_rendering()
    highest = max(ax.transData.transform(line.get_xydata())[:, 1].max() for line in ax.lines)
    assert ax.get_legend().get_window_extent().y0 > highest
    assert len({container.lines[0].get_marker() for container in ax.containers}) == 2
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("$m^2$", r"$\xi$/$L$")
    ax.set_yscale("log")
    assert ax.get_ylim()[0] < min(line.get_ydata().min() for line in ax.lines) and ax.get_autoscaley_on()


@pytest.mark.parametrize("omega", [0.8, 1.3, 2.0])
def test_corrections_to_scaling_count_in_the_errors(omega):
    """The laws have three corrections, of which the fit knows neither the number nor the exponents."""
    rng, pulls, errors = np.random.default_rng(0), [], np.array([3, 6, 40, 30, 10]) * 1e-4
    for _ in range(30):
        sizes, data = rng.normal(0, 0.2, (3, 5)), []
        for side in (8, 16, 32, 64, 128):
            slopes = np.array([0.05, 0.2, -0.1, 0.1, 0.2]) * side
            values = np.r_[0.6, 0.9, np.log(side) * np.array([1, 1, 1.75])] - 2e-4 * slopes
            values += (side / 8) ** -np.array([omega, omega + 1, 2 * omega + 1]) @ sizes + errors * rng.normal(size=5)
            data.append(critical._Laws(side, values, slopes, np.diag(1 / errors)))
        found = critical._fitted(data, None)[0]
        pulls.append((found.mean[:3] - [2e-4, 1, 1.75]) / np.sqrt(np.diag(found.covariance)[:3]))
    rms = np.sqrt(np.mean(np.square(pulls), 0))
    assert np.all((rms > 0.5) & (rms < 1.4)), rms


@pytest.mark.slow
def test_a_small_scan_finds_the_ising_point(tmp_path):
    """The smallest lattices are still near the free field, and on their own suggest ν = 0.9."""
    keys = {"shape": [[4, 4], [8, 8], [16, 16], [32, 32]], "mu2": [-1.24, -1.28], "g": 1.0}
    scan = lf.scan({"theory": keys}, "sample.algorithm=hmc", "sample.fields=false", out=tmp_path, progress=False)
    fit = lf.load_scan(tmp_path).critical_point()
    assert fit.to_dict() == scan.critical_point().to_dict() and fit.chance > 1e-3
    for name, value in {"mu2": -1.272468, "nu": 1, "gamma_over_nu": 1.75}.items():
        assert abs(truth.pull(fit[name], value)) < 3 and fit[name].error < 0.15
    assert len(fit.plot("chi").containers) == len(fit.lattices)
