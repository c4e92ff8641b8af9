"""Exports, other programs, plots and the report."""

import base64
import json
import re
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest
from matplotlib.figure import Figure

import lattice_flows as lf
from support import command


@pytest.fixture(scope="module")
def small(model):
    return lf.sample(model, draws=32_000, thin=2, seed=2, progress=False)


def test_csv_and_numpy_hold_every_draw_exactly(small, tmp_path, monkeypatch):
    monkeypatch.setattr("lattice_flows.analysis.export._ENTRIES", 700)  # less than a chain
    for name in ("draws.csv", "draws.npz"):
        lf.export(small, tmp_path / name)
    table, arrays = np.genfromtxt(tmp_path / "draws.csv", delimiter=",", names=True), np.load(tmp_path / "draws.npz")
    for name, values in {**small.observables, "accepted": small.read("diagnostics/accepted")}.items():
        np.testing.assert_array_equal(table[name], values.ravel())
        np.testing.assert_array_equal(arrays[name], values)
    np.testing.assert_array_equal([table["chain"], table["draw"]], np.indices((32, 1000)).reshape(2, -1))
    np.testing.assert_array_equal(arrays["phi"], small.fields())
    assert (set(table["lam"]), arrays["action"]) == ({8.0}, small.attrs["action"])
    with pytest.raises(FileExistsError):
        lf.export(small, tmp_path / "draws.csv")
    with pytest.raises(ValueError, match="names no format"):
        lf.export(small, tmp_path / "draws.xls")


@pytest.mark.filterwarnings("ignore")
def test_pyerrors_reads_the_export_and_agrees_on_the_errors(small, tmp_path):
    with np.printoptions():
        import pyerrors
    lf.export(small, tmp_path / "draws.json.gz")
    theirs = {o.tag: o for o in pyerrors.input.json.load_json(str(tmp_path / "draws.json.gz"), verbose=False)}
    theirs["binder"] = 1 - theirs["magnetization4"] / (3 * theirs["magnetization2"] ** 2)
    ours = lf.analyze(small)
    for name in ("abs_magnetization", "phi2", "action_density", "binder"):
        theirs[name].gamma_method()
        assert theirs[name].value == pytest.approx(ours[name].mean, rel=1e-9)
        assert theirs[name].dvalue == pytest.approx(ours[name].error, rel=0.15)


@pytest.mark.filterwarnings("ignore")
def test_xarray_and_arviz_take_the_observables(ensemble_file, analysis):
    import arviz
    import xarray

    with xarray.open_dataset(ensemble_file, group="observables", engine="h5netcdf") as data:
        assert data["phi2"].dims == ("chain", "draw")
        assert float(data["phi2"].mean()) == pytest.approx(analysis["phi2"].mean)
        assert float(arviz.ess(data)["phi2"]) == pytest.approx(100_000 / analysis["phi2"].tau_int, rel=0.1)


def test_analyze_prints_strict_json_and_never_imports_jax(ensemble_file, analysis):
    script = (
        "import sys; from lattice_flows.cli import app; app(standalone_mode=False); assert 'jax' not in sys.modules"
    )
    line = [sys.executable, "-c", script, "analyze", ensemble_file, "--json"]
    printed = json.loads(subprocess.check_output(line), parse_constant=pytest.fail)
    assert printed == analysis.to_dict()
    assert printed["diagnostics"]["hmc_acceptance"] is None
    assert printed["diagnostics"]["reasons"] == {"hmc_acceptance": "the run used no HMC"}


def test_plots_draw_the_data_on_the_given_axes(ensemble, analysis):
    ax = Figure().subplots()
    assert lf.plots.correlator(ensemble, ax) is ax
    np.testing.assert_allclose(ax.lines[0].get_ydata(), analysis.correlators.zero_momentum.mean[:3])
    np.testing.assert_array_equal(lf.plots.field(ensemble, chain=2).images[0].get_array(), ensemble.fields((2, 0)))


def test_the_report_is_self_contained_and_keeps_text_as_text(ensemble_file, tmp_path):
    path = shutil.copy(ensemble_file, tmp_path / "my run.h5")
    with h5py.File(path, "r+") as file:
        file.attrs["action"] = "<script>alert(1)</script>"
    command("report", path)
    page = (tmp_path / "my run.html").read_text()
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(sources) == 12
    assert all(b"<svg" in base64.b64decode(s.removeprefix("data:image/svg+xml;base64,")) for s in sources)
    assert "Verdict: trusted" in page
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    with pytest.raises(ValueError, match=r"must end in \.html"):
        lf.report(path, path)
    with pytest.raises(FileExistsError):
        lf.report(path, shutil.copy(path, tmp_path / "other.html"))


def test_paths_may_start_at_home_and_name_new_folders(small, model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    small.save("~/a scan/point/ensemble.h5")
    model.save("~/models/small.h5")
    lf.export("~/a scan/point", "~/tables/draws.npz")
    assert lf.load_model("~/models/small.h5").fingerprint == model.fingerprint
    assert lf.load_ensemble("~/a scan/point/ensemble.h5").draws == np.load(tmp_path / "tables/draws.npz")["phi2"].size
    for function in (lf.analyze, lf.info):
        with pytest.raises(ValueError, match=r"name one of the runs in it, such as .*point"):
            function("~/a scan")


def test_results_behave_like_mappings_and_numbers(analysis, model):
    assert dict(analysis) == analysis.observables
    assert ("chi" in analysis, "ess" in analysis) == (True, False)
    with pytest.raises(KeyError, match="choose from magnetization"):
        analysis["susceptibility"]
    e = lf.Estimate(10.591, 0.052)
    assert (float(e), f"{e:.2f}", f"{e:>12}") == (10.591, "10.59 ± 0.05", "  10.591(52)")
    large = lf.Estimate(1234.56, 0.5)
    assert (f"{large:.3}", f"{large:+,.1f}", f"{large:.1E}") == (
        "1.23e+03 ± 0.5",
        "+1,234.6 ± 0.5",
        "1.2E+03 ± 5.0E-01",
    )
    assert (f"{e:12}", f"{e:*<12}") == ("  10.591(52)", "10.591(52)**")
    assert len(lf.plots.training_curve(model).lines[0].get_ydata()) == 200
    with pytest.raises(TypeError, match="not a Model"):
        lf.analyze(model)
