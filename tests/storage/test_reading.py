"""Reading one ensemble in many ways, and from many processes."""

import pickle
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import lattice_flows as lf
from support import FORMATS

STORED = FORMATS / "2" / "finished" / "ensemble.h5"
with h5py.File(STORED) as file:
    WHOLE = file["fields/phi"][()]

lists = st.lists(st.integers(-4, 3), min_size=3, max_size=3)
entries = st.one_of(lists, st.integers(-4, 3), st.slices(4))
masks = st.sampled_from([(32,), (32, 16)]).flatmap(lambda shape: hnp.arrays(bool, shape))
indices = st.one_of(
    hnp.basic_indices(WHOLE.shape, allow_newaxis=True),
    hnp.integer_array_indices(WHOLE.shape),
    st.lists(entries, max_size=4).map(tuple),
    st.tuples(st.just(...), entries),
    masks,
)


@settings(max_examples=300)
@given(indices)
def test_fields_take_any_index_that_numpy_takes(index):
    np.testing.assert_array_equal(lf.load_ensemble(STORED).fields(index), WHOLE[index], strict=True)


@pytest.mark.parametrize("index", [99, (0, [1, 99]), (0,) * 5, "phi", 1.5, np.ones(3, bool)])
def test_a_bad_index_is_blamed_and_not_the_file(index):
    with pytest.raises(IndexError):
        lf.load_ensemble(STORED).fields(index)


def test_forked_processes_read_one_ensemble_at_once(ensemble_file):
    script = """
import multiprocessing, sys, numpy as np, lattice_flows as lf
whole, ensemble = lf.load_ensemble(sys.argv[1]).fields(), lf.load_ensemble(sys.argv[1])
def right(chain):
    return np.array_equal(ensemble.fields(chain), whole[chain])
with multiprocessing.get_context("fork").Pool(4) as pool:
    assert all(pool.map(right, [*range(32)] * 2, 1))"""
    assert subprocess.run([sys.executable, "-c", script, ensemble_file], timeout=120).returncode == 0


def test_an_ensemble_can_be_pickled_with_or_without_a_file(ensemble, tmp_path):
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(ensemble)).fields(3), ensemble.fields(3))
    path = shutil.copy(STORED, tmp_path / "ensemble.h5")
    opened = lf.load_ensemble(path)
    by_name = pickle.dumps(opened)
    assert len(by_name) < 20_000
    np.testing.assert_array_equal(pickle.loads(by_name).fields(), WHOLE)
    ensemble.save(path, overwrite=True)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(opened)).fields(), WHOLE)
    with pytest.raises(ValueError, match="has changed since"):
        pickle.loads(by_name)


def test_a_user_block_before_the_file_does_no_harm(tmp_path):
    (path := tmp_path / "jammed.h5").write_bytes(b"a note".ljust(1024, b"\0") + STORED.read_bytes())
    np.testing.assert_array_equal(lf.load_ensemble(path).fields(), WHOLE)


def test_damage_to_the_stored_analysis_or_to_a_single_number_is_reported(tmp_path):
    content, path = STORED.read_bytes(), tmp_path / "ensemble.h5"
    ess = lf.load_ensemble(STORED).read("diagnostics/ess").tobytes()
    for position in (content.index(b'"chi": {"mean": 0.') + 18, content.index(ess)):
        path.write_bytes(content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :])
        with pytest.raises(ValueError, match="damaged"):
            lf.load_ensemble(path).content()


def test_a_file_of_format_1_keeps_an_observable_that_took_a_name_of_ours(tmp_path):
    path = shutil.copy(FORMATS / "1" / "finished" / "ensemble.h5", tmp_path)
    chi = lf.analyze(path)["chi"]
    with h5py.File(path, "r+") as file:
        for name in ("chi", "phi", "accepted"):
            file[f"observables/{name}"] = file["observables/phi4"][()]
    result = lf.analyze(path)
    assert (result["chi"].mean, result["own_chi"].mean) == pytest.approx((chi.mean, result["phi4"].mean))
    lf.export(path, tmp_path / "draws.npz")
    assert {"phi", "own_phi", "accepted", "own_accepted"} < set(np.load(tmp_path / "draws.npz"))


def test_an_ordered_run_of_format_1_is_not_trusted(tmp_path):
    path = shutil.copy(FORMATS / "1" / "finished" / "ensemble.h5", tmp_path)
    assert not any("format 1" in problem for problem in lf.analyze(path).problems)
    with h5py.File(path, "r+") as file:
        m = file["observables/magnetization"]
        m[...] = np.sign(m) + 0.1 * m[...]
    assert any("not audited across barriers" in problem for problem in lf.analyze(path).problems)
