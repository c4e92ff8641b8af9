"""Runs in folders: resuming, extending, stopping, and what may go wrong on a cluster."""

import json
import resource
import shutil
import signal
import socket

import h5py
import numpy as np
import pytest

import lattice_flows as lf
import truth
from lattice_flows.workflow.job import Clock
from lattice_flows.workflow.lock import locked
from support import THEORY, TRAINED, arrays, assert_agrees, assert_same_file, command, finish, launch, wait_for

EXACT = truth.reference()[(4, 4), -4.0, 8.0]


def run(*words, out):
    return lf.run(*words, out=out, progress=False)


def in_stages(monkeypatch, polls, *words, out):
    """Stop the run after every so many polls, and resume it, until it ends; return the number of stops."""
    count = iter(range(1, 10**6))
    with monkeypatch.context() as patch:
        patch.setattr(Clock, "poll", lambda *_, **__: (next(count) % polls == 0,) * 2)
        for stops in range(100):
            try:
                run(*words, out=out)
                return stops
            except lf.Interrupted:
                assert not (out / "ensemble.h5").exists()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a finished run")
    run(*TRAINED, "sample.draws=20000", out=folder)
    return folder


def test_the_main_job_and_the_same_in_interrupted_stages(tmp_path, monkeypatch):
    words = (*THEORY, "train.steps=300", "flow.width=8", "flow.depth=2")
    printed = json.loads(command("run", *words, "--json", "--out", tmp_path / "whole")[0])
    assert printed["diagnostics"]["trusted"]
    assert printed["diagnostics"]["ess"] > 0.95
    assert_agrees({k: lf.Estimate(v["mean"], v["error"]) for k, v in printed["observables"].items()}, EXACT, 0.01)
    assert {path.name for path in (tmp_path / "whole").glob("[!.]*")} == {"config.toml", "model.h5", "ensemble.h5"}
    # Four stops fall in training, one in the audit and one in sampling.
    assert in_stages(monkeypatch, 14, tmp_path / "whole" / "config.toml", out=tmp_path / "staged") == 6
    for name in ("model.h5", "ensemble.h5"):
        assert_same_file(tmp_path / "whole" / name, tmp_path / "staged" / name)


@pytest.mark.parametrize("algorithm", ["hmc", "mixed"])
def test_hmc_resumes_bit_for_bit_even_while_it_tunes(tmp_path, monkeypatch, algorithm):
    words = (*TRAINED, f"sample.algorithm={algorithm}", "sample.draws=10000")
    run(*words, out=tmp_path / "whole")
    # HMC alone makes its own audit, in which one more stop falls.
    assert in_stages(monkeypatch, 17, *words, out=tmp_path / "staged") == (3 if algorithm == "hmc" else 2)
    assert_same_file(tmp_path / "whole" / "ensemble.h5", tmp_path / "staged" / "ensemble.h5")


def test_extending_equals_one_run_and_disturbs_no_reader(finished, tmp_path):
    run(*TRAINED, "sample.draws=7777", out=tmp_path)
    with h5py.File(tmp_path / "ensemble.h5") as reader:
        run(*TRAINED, "sample.draws=20000", out=tmp_path)
        assert reader["observables/phi2"][()].shape == (32, 244)
    assert_same_file(tmp_path / "ensemble.h5", finished / "ensemble.h5")


def test_a_finished_run_is_never_overwritten(finished):
    before = {path: path.read_bytes() for path in finished.iterdir()}
    assert run(*TRAINED, "sample.draws=100", out=finished).diagnostics["draws"] == 20_000
    with pytest.raises(ValueError, match=r"seed is 0 there and 5 here; theory\.lam is 8\.0 there and 7\.0 here"):
        run(*TRAINED, "theory.lam=7", "seed=5", out=finished)
    assert {path: path.read_bytes() for path in finished.iterdir()} == before


def test_a_damaged_model_matters_only_when_there_is_more_to_draw(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    (folder / "model.h5").write_bytes(b"")
    assert run(*TRAINED, "sample.draws=20000", out=folder).trusted
    with pytest.raises(ValueError, match=r"model\.h5 is not a lattice_flows model"):
        run(*TRAINED, "sample.draws=30000", out=folder)


def test_two_jobs_on_one_folder(tmp_path):
    with locked(tmp_path):
        assert "another job is working" in command("run", *TRAINED, "--out", tmp_path, status=1)[1]


def test_sample_needs_a_model_and_a_folder_must_be_writable(tmp_path):
    assert "run `train` first" in command("sample", *THEORY, "--out", tmp_path, status=2)[1]
    (tmp_path / ".lock").mkdir()  # permissions would not stop the superuser
    assert "cannot write to the folder" in command("run", *THEORY, "--out", tmp_path, status=1)[1]


def test_a_full_disk_loses_nothing(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")

    process = launch("run", *TRAINED, "--out", folder)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (4_000_000, 4_000_000))
    errors = finish(process, 1)[1]
    assert "error: cannot write" in errors.splitlines()[-1]
    assert_same_file(folder / "ensemble.h5", finished / "ensemble.h5")
    assert not list(folder.glob(".*.tmp"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGKILL])
def test_a_signal_stops_the_run_and_the_same_command_resumes_it(tmp_path, number):
    words = (*TRAINED, "sample.fields=false", "sample.chains=32")
    process = launch("run", *words, "sample.draws=2e7", "--out", tmp_path)
    wait_for(lambda: any(tmp_path.glob("segments/*.h5")), process)
    process.send_signal(number)
    errors = finish(process, -number if number == signal.SIGKILL else 75)[1]
    assert number == signal.SIGKILL or "the same command resumes" in errors
    so_far = lf.load_ensemble(tmp_path)
    assert lf.info(tmp_path).facts["draws"] == so_far.draws > 0
    assert_agrees(run(*words, f"sample.draws={so_far.draws + 3200}", out=tmp_path), EXACT, 0.01)
    final = lf.load_ensemble(tmp_path)
    np.testing.assert_array_equal(final.observables["phi2"][:, :-100], so_far.observables["phi2"])


def test_a_time_limit_stops_the_run(tmp_path):
    assert "resumes" in command("run", *THEORY, "--time-limit", "0", "--out", tmp_path, status=75)[1]


def assert_fresh_and_right(folder, draws):
    weights = arrays(folder / "ensemble.h5")["diagnostics/log_weight"]
    assert len(np.unique(weights)) == weights.size >= draws
    assert_agrees(lf.analyze(folder), EXACT, 0.01)


@pytest.mark.slow
def test_a_run_from_two_processes_goes_on_with_other_devices(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    words = (
        "run",
        *THEORY,
        "train.steps=200",
        "flow.width=8",
        "flow.depth=2",
        "sample.algorithm=flow",
        "--json",
        "--out",
        tmp_path,
    )
    ranks = [
        launch(*words, "sample.draws=40000", "--coordinator", address, "--processes", 2, "--rank", k) for k in (0, 1)
    ]
    printed = [finish(process)[0] for process in ranks]
    assert (json.loads(printed[0])["diagnostics"]["draws"], printed[1]) == (40_000, "")
    assert lf.info(tmp_path).facts["devices"] == {"kind": "cpu", "count": 4, "processes": 2}
    first = arrays(tmp_path / "ensemble.h5")["fields/phi"]
    command(*words, "sample.draws=70000", cores=1)
    command(*words, "sample.draws=100000", cores=2)
    assert_fresh_and_right(tmp_path, 100_000)
    np.testing.assert_array_equal(lf.load_ensemble(tmp_path).fields()[:, : first.shape[1]], first)


def test_merge_keeps_every_draw_and_refuses_what_does_not_belong(finished, ensemble, model, tmp_path):
    hmc = lf.sample(model.theory, seed=7, draws=30_000, fields=False, progress=False)
    merged = lf.merge([finished, ensemble, hmc], tmp_path / "all.h5")
    assert (merged.trusted, merged.diagnostics["algorithm"]) == (True, "flow+hmc")
    assert_agrees(merged, EXACT, 0.005)
    assert merged.diagnostics["hmc_acceptance"] == lf.analyze(hmc).diagnostics["hmc_acceptance"]
    assert merged.diagnostics["acceptance"] == pytest.approx(lf.analyze(ensemble).diagnostics["acceptance"], abs=0.002)
    parts = np.concatenate([e.observables["phi2"].ravel() for e in (lf.load_ensemble(finished), ensemble, hmc)])
    phi2 = lf.load_ensemble(tmp_path / "all.h5").observables["phi2"]
    np.testing.assert_array_equal(phi2[~np.isnan(phi2)], parts)
    other = lf.sample(lf.Phi4((4, 4), m2=-4, lam=7), seed=8, draws=30_000, fields=False, progress=False)
    for pair, message in [
        ((finished, finished), "seed 0"),
        ((tmp_path / "all.h5", hmc), "seed 7"),
        ((hmc, other), "one theory"),
    ]:
        with pytest.raises(ValueError, match=message):
            lf.merge(pair, tmp_path / "no.h5")
    with pytest.raises(FileExistsError):
        lf.merge([finished, hmc], tmp_path / "all.h5")


def test_a_scan_starts_each_point_from_its_neighbour_and_resumes(tmp_path):
    words = (*THEORY, "train.steps=300", "flow.width=8", "flow.depth=2", "theory.lam=[7,8]")
    with pytest.raises(ValueError, match="no lower bound"):
        lf.scan(*words, "theory.lam=[7,-8]", out=tmp_path)
    lf.scan(*words, "theory.lam=[7]", out=tmp_path, progress=False)
    first, second = (tmp_path / f"4x4_m2=-4.0_lam={lam}" for lam in (7.0, 8.0))
    written = (first / "ensemble.h5").stat().st_mtime_ns
    lf.scan(*words, out=tmp_path, progress=False)
    assert (first / "ensemble.h5").stat().st_mtime_ns == written
    assert lf.info(second).facts["train"]["start_from"] == first.name
    assert lf.info(second).facts["seed"] != lf.info(first).facts["seed"]
    row = lf.load_scan(tmp_path).rows[1]
    assert_agrees({name: lf.Estimate(row[name], row[f"{name}_error"]) for name in EXACT}, EXACT, 0.01)
    assert [
        point["lam"] for point in json.loads(command("scan", *words, "--json", "--out", tmp_path)[0])["points"]
    ] == [7, 8]
