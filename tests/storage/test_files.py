import errno
import json
import shutil
import tempfile
from dataclasses import replace

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import lattice_flows as lf
from lattice_flows.storage import hdf5
from lattice_flows.storage.atomic import atomic
from lattice_flows.storage.attributes import FORMAT_VERSION, ModelAttributes
from lattice_flows.storage.files import Content, load, save
from lattice_flows.storage.joining import join
from support import SMALL_MODEL, arrays

dtypes = st.sampled_from(["f4", "f8", "i4", "i8", "?"])
any_array = hnp.arrays(dtypes, hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4))
text = st.text(st.characters(codec="utf-8", exclude_characters="\0"))


@given(st.dictionaries(st.sampled_from(["a", "b/c", "b/d/e"]), any_array), text, st.integers(0, 2**63 - 1))
def test_a_record_comes_back_as_it_was(tmp_path_factory, content, words, seed):
    path = tmp_path_factory.getbasetemp() / "record.h5"
    attrs = replace(load(SMALL_MODEL, ModelAttributes).attrs, action=words, config={"seed": seed})
    save(path, Content(attrs, content))
    found = load(path, ModelAttributes)
    assert found.attrs == attrs
    assert found.arrays.keys() == content.keys()
    for name, value in content.items():
        np.testing.assert_array_equal(found.arrays[name], value, strict=True)


@given(st.integers(1, 5), st.lists(st.integers(0, 30), max_size=5))
def test_segments_join_into_the_series_that_they_were_cut_from(chains, cuts):
    whole = np.random.default_rng(0).normal(size=(chains, 30))
    parts = [{"observables/x": x, "diagnostics/accepted": x > 0} for x in np.split(whole, sorted(cuts), axis=1)]
    stream = tempfile.TemporaryFile()  # noqa: SIM115
    with hdf5.create(stream) as file:
        join(file, [Content(None, part) for part in parts], beside={})
        np.testing.assert_array_equal(file["observables/x"], whole)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "kept"
    path.write_text("old")
    with pytest.raises(OSError, match=r"cannot write .*kept: No space"), atomic(path) as stream:
        stream.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("kept", "old")]


def test_damage_anywhere_is_reported_or_harmless(tmp_path):
    content, whole, path = SMALL_MODEL.read_bytes(), load(SMALL_MODEL, ModelAttributes), tmp_path / "model.h5"
    rng, refused = np.random.default_rng(0), 0
    for position in rng.integers(len(content), size=60):
        path.write_bytes(content[:position] + bytes([content[position] ^ 0x10]) + content[position + 1 :])
        try:
            found = load(path, ModelAttributes)
            np.testing.assert_equal((dict(found.attrs), found.arrays), (dict(whole.attrs), whole.arrays))
        except ValueError as error:
            refused += str(path) in str(error)
    assert refused > 10
    path.write_bytes(content[:-100])
    with pytest.raises(ValueError, match="truncated or damaged"):
        lf.load_model(path)


def test_files_of_other_kinds_and_newer_versions_are_refused(tmp_path):
    path = tmp_path / "file.h5"
    path.write_text("shape = 4")
    with pytest.raises(ValueError, match="no HDF5 file"):
        lf.analyze(path)
    h5py.File(path, "w").close()
    with pytest.raises(ValueError, match="another program's"):
        lf.analyze(path)
    shutil.copy(SMALL_MODEL, path)
    with pytest.raises(ValueError, match="not a lattice_flows ensemble, but a lattice_flows model"):
        lf.analyze(path)
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = FORMAT_VERSION + 1
    with pytest.raises(ValueError, match="upgrade lattice_flows"):
        lf.load_model(path)


def test_plain_h5py_finds_the_documented_layout(ensemble_file, analysis):
    found = arrays(ensemble_file)
    for name in ("observables/magnetization", "observables/action_density", "diagnostics/log_weight"):
        assert (found[name].shape, found[name].dtype) == ((32, 6250), np.float64)
    np.testing.assert_allclose(found["fields/phi"].mean((2, 3)), found["observables/magnetization"], atol=1e-6)
    np.testing.assert_array_equal(np.diff(found["observables/phi2"]) != 0, found["diagnostics/accepted"][:, 1:])
    w = np.exp(found["diagnostics/log_weight"])
    assert found["diagnostics/ess"] == pytest.approx(w.mean() ** 2 / (w * w).mean())
    assert found["estimates/chi"].tolist() == [analysis["chi"].mean, analysis["chi"].error]
    assert {"diagnostics/training/loss", "diagnostics/zero_mode/f", "diagnostics/autocorrelation/phi2"} < set(found)
    with h5py.File(ensemble_file) as file:
        assert json.loads(file.attrs["config"])["sample"]["draws"] == 200_000
        assert json.loads(file.attrs["devices"])["count"] == 2
