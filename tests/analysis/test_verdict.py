"""Every check of the verdict fires on a sound ensemble that has been spoilt in its way."""

import shutil

import h5py
import numpy as np
import pytest

import lattice_flows as lf
from lattice_flows.analysis import summary, verdict

CHAINS, DRAWS = 32, 600


@pytest.fixture(scope="module")
def sound(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("sound") / "ensemble.h5"
    lf.sample(model, draws=CHAINS * DRAWS, seed=3, progress=False).save(path)
    return path


def edit(path, change, where=np.s_[...]):
    def spoil(file):
        file[path][where] = change(file[path][where])

    return spoil


def repeating(times):
    """Each draw stands for so many, as if the chains were that much slower."""

    def spoil(file):
        for name in ("magnetization", "phi2", "phi4", "action_density", "structure_factor", "schwinger_dyson"):
            file[f"observables/{name}"][...] = file[f"observables/{name}"][()].repeat(times, 1)[:, :DRAWS]

    return spoil


def rare_sector_that_the_flow_misses(file):
    sector = {"log_share": np.log(1e-2), "target_log_weight": 25.0}
    for name, values in file["diagnostics/audit/observables"].items():
        sector[f"observables/{name}"] = np.mean(values) + (name == "phi4")
    file.pop("diagnostics/audit/excursions", None)
    for name, value in sector.items():
        file[f"diagnostics/audit/excursions/site/{name}"] = np.full((CHAINS, 8), value)
    file["diagnostics/audit/excursions/site/slice_power"] = np.ones((1, 3))


def ordered_and_of_plain_hmc(file):
    edit("observables/magnetization", lambda m: np.sign(m) + 0.1 * m)(file)
    file.attrs["plain_hmc_draws"] = 10


def imported_in_turn(file):
    edit("observables/phi2", lambda x: (x + np.roll(x, 20, 1)) / 2)(file)
    del file.attrs["algorithm_crc32"]
    file.attrs["algorithm"] = "imported"


def reference_chains_stay_where_they_started(file):
    file["diagnostics/audit/observables/magnetization"][...] += (
        0.2 * (file["diagnostics/audit/start"][()] == 0)[:, None]
    )


SPOILT = {
    "flawed_weights": (edit("diagnostics/log_weight", lambda w: w + 8, np.s_[0, 0]), "heavy tail"),
    "nonfinite_proposals": (edit("diagnostics/log_weight", lambda w: -np.inf, np.s_[0, :30]), "30 proposals had no"),
    "no_estimate": (edit("observables/phi2", lambda x: 0.25), "phi2 has no estimate"),
    "stood_still": (edit("diagnostics/accepted", lambda x: False, np.s_[5, :200]), "stood still"),
    "too_few_samples": (repeating(200), "effective samples are too few"),
    "short_chains": (repeating(60), "short against tau_int"),
    "chains_disagree": (edit("observables/magnetization", abs, np.s_[:8]), "R-hat"),
    "not_thermalized": (edit("observables/phi2", lambda x: x + 0.05, np.s_[:, :4]), "raise sample.thermalization"),
    "interleaved": (imported_in_turn, "lie 20 apart"),
    "peaks_out_of_balance": (edit("observables/magnetization", abs, np.s_[:, ::10]), "M > 0 in 55"),
    "identity_fails": (edit("observables/schwinger_dyson", lambda x: 1.03 * x), "schwinger_dyson = 1 fails"),
    "further_identity_fails": (lambda file: file.update({"diagnostics/identities/cubic": [[0.7, 0.1]]}), "by 7 sigma"),
    "misses_rare_fields": (rare_sector_that_the_flow_misses, "phi4"),
    "unlike_reference": (edit("observables/phi4", lambda x: 1.3 * x), "other values of phi4"),
    "not_stationary": (edit("fields/phi", lambda phi: 1.1 * phi), "stored fields moves"),
    "barriers_unchecked": (ordered_and_of_plain_hmc, "not audited across barriers"),
    "wells_did_not_meet": (reference_chains_stay_where_they_started, "did not meet"),
}


def test_the_unspoilt_ensemble_is_trusted(sound):
    assert lf.analyze(sound).problems == []


@pytest.mark.parametrize("check", verdict.CHECKS, ids=lambda check: check.__name__)
def test_a_check_fires(check, sound, tmp_path, monkeypatch):
    (spoil, words), path, seen = SPOILT[check.__name__], shutil.copy(sound, tmp_path), []
    with h5py.File(path, "r+") as file:
        spoil(file)
    monkeypatch.setattr(summary, "problems", lambda evidence: seen.append(evidence) or verdict.problems(evidence))
    result = lf.analyze(path)
    problem = "; ".join(filter(None, check(seen[0])))
    assert words in problem and problem in result.problems
    assert not result.trusted


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda w: w + 20 * (np.arange(128) == 0), "misses part"),
        (lambda w: w + 4.4 * (np.arange(128) % 4 == 0), "the ESS is"),
        (lambda w: w + 0.5, "log Z"),
    ],
)
def test_each_flaw_that_the_reference_fields_show_fires(change, words, sound, tmp_path):
    path = shutil.copy(sound, tmp_path)
    with h5py.File(path, "r+") as file:
        edit("diagnostics/audit/target_log_weight", change)(file)
    assert words in lf.analyze(path).problems[0]


def test_the_diagnostics_read_by_attribute_and_by_name(analysis):
    diagnostics = analysis.diagnostics
    assert diagnostics.ess == diagnostics["ess"] == dict(diagnostics)["ess"] == analysis.to_dict()["diagnostics"]["ess"]
    with pytest.raises(KeyError, match="choose from algorithm"):
        diagnostics["items"]
