"""Other programs' fields: exact Gaussian ones must give the exact answers, and wrong ones must be caught."""

import json

import h5py
import jax.numpy as jnp
import numpy as np
import pytest

import lattice_flows as lf
import truth
from lattice_flows.storage.foreign import foreign_array
from lattice_flows.workflow.layouts import layout_of
from support import SMALL, assert_agrees, command

SHAPE, M2 = (4, 6), 0.5
FREE, KEYS = lf.Phi4(SHAPE, m2=M2, lam=0.0), ("theory.m2=0.5", "theory.lam=0")
PHI = truth.free_fields(np.random.default_rng(0), SHAPE, M2, 3, 10_000, memory=0.5).astype(np.float32)


def imported(fields, theory=FREE, **keys):
    return lf.import_fields(fields, theory, progress=False, **keys)


@pytest.fixture(scope="module")
def one_chain():
    return imported(PHI[0])


def test_one_chain_gives_the_exact_observables_correlators_and_reweighting(one_chain):
    analysis, exact = lf.analyze(one_chain), truth.free(SHAPE, M2)
    assert analysis.problems == [] and analysis["log_z"].reason
    assert_agrees(analysis, {name: exact[name] for name in ("phi2", "phi4", "chi", "xi", "action_density")}, 0.05)
    assert analysis["magnetization"].tau_int == pytest.approx(1.5, rel=0.15)
    assert "10,000 fields kept" in str(analysis) and "nan" not in str(analysis)
    np.testing.assert_array_equal(one_chain.fields(), PHI[:1])
    g = truth.propagator(SHAPE, M2)
    for curve, values in (
        (analysis.correlators.momentum, g),
        (analysis.correlators.zero_momentum, np.fft.ifft(g[0]).real),
    ):
        assert (abs(curve.mean - values) < 4 * curve.error).all() and curve.error.max() < 0.03
    assert_agrees(lf.reweight(one_chain, m2=0.55), {"chi": 0.5 / 0.55}, 0.03)


def test_the_command_finds_the_lattice_and_the_file_merges_but_not_with_itself(one_chain, tmp_path):
    np.save(tmp_path / "fields.npy", PHI[1:])
    out, errors = command("import", tmp_path / "fields.npy", *KEYS, "--out", tmp_path / "ensemble.h5", "--json")
    printed = json.loads(out)
    assert "2 chains of 10,000 draws on 4x6" in errors and printed["diagnostics"]["trusted"]
    assert printed["observables"]["phi2"]["mean"] == pytest.approx((PHI[1:].astype(float) ** 2).mean())
    merged = lf.merge([one_chain, tmp_path / "ensemble.h5"], tmp_path / "all.h5")
    assert merged.trusted and merged.diagnostics.kept_fields == 30_000
    direct = (PHI.sum(2, dtype=float)[..., :, None] * PHI.sum(2)[..., None, :]).mean((0, 1)).trace() / FREE.volume
    assert merged.correlators.zero_momentum.mean[0] == pytest.approx(direct, rel=1e-5)
    assert merged.correlators.position.mean[0, 0] == pytest.approx(merged["phi2"].mean, rel=1e-5)
    with pytest.raises(ValueError, match="one random stream"):
        lf.merge([one_chain, imported(PHI[0], discard=100)], tmp_path / "twice.h5")
    with pytest.raises(ValueError, match="an imported ensemble"):
        lf.run(FREE, out=tmp_path)


def langevin(step):
    """The stationary fields of Langevin's update without a Metropolis test, rescaled to pass `schwinger_dyson`."""
    g = truth.propagator(SHAPE, M2)
    power = g / (1 - step / (2 * g))
    noise = np.fft.fft2(np.random.default_rng(1).normal(size=(10_000, *SHAPE)))
    return np.fft.ifft2(noise * np.sqrt(power / (power / g).mean())).real


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (PHI[0] * 2**0.5, "schwinger_dyson"),  # an action with ½
        (PHI[0].reshape(-1, 6, 4).swapaxes(1, 2), "link"),  # the order of Fortran
        (langevin(0.01), "link"),
        (PHI[0].reshape(100, 100, *SHAPE).swapaxes(0, 1).reshape(-1, *SHAPE), "100 apart"),  # a batch of chains
        (PHI[0] * np.sign(PHI[0].sum((1, 2), keepdims=True)), "random sign"),
        (PHI[0] * np.where(np.arange(10_000) < 100, 0.01, 1)[:, None, None], "--discard"),
    ],
)
def test_fields_of_another_theory_or_an_inexact_sampler_are_not_trusted(fields, words):
    problems = imported(fields).attrs.problems
    assert words in " ".join(problems) and "sample." not in " ".join(problems)


def test_our_own_fields_come_back_alike(model):
    ours = lf.sample(model, draws=32_000, thin=1, seed=5, progress=False)
    again = imported(ours.fields(), SMALL, observables={"row": lambda phi: jnp.mean(phi**2, axis=1)})
    before, after = lf.analyze(ours), lf.analyze(again)
    assert after.trusted
    for name in ("phi4", "binder", "xi", "schwinger_dyson"):
        assert (after[name].mean, after[name].error) == pytest.approx((before[name].mean, before[name].error), rel=1e-4)
    np.testing.assert_allclose(after.correlators.zero_momentum, before.correlators.zero_momentum, rtol=1e-4)
    np.testing.assert_allclose(after["row"].mean, (ours.fields() ** 2).mean((0, 1, 3), dtype=float), rtol=1e-5)


def test_a_merged_file_with_unequal_thinning_keeps_its_correlations(model, tmp_path):
    """It keeps 53% of its draws, so the two means of φ² have the correlation √0.53."""
    thinned = lf.sample(model, draws=32_000, thin=16, seed=6, progress=False)
    whole = imported(lf.sample(model, draws=32_000, thin=1, seed=5, progress=False).fields(), SMALL)
    merged = lf.merge([thinned, whole], tmp_path / "merged.h5")
    of_fields = lf.measure(tmp_path / "merged.h5", lambda phi: (phi**2).mean())
    assert merged.diagnostics.kept_fields == 32_000 + 32 * 63
    correlation = lf.covariance([merged["phi2"], of_fields])[0, 1] / merged["phi2"].error / of_fields.error
    assert correlation == pytest.approx(0.73, abs=0.06)


@pytest.mark.slow
def test_a_flow_learns_from_imported_fields(one_chain):
    assert lf.train(FREE, ensemble=one_chain, steps=200, progress=False).ess > 0.9


def as_jld2(path, **arrays):
    """Julia puts a header of 512 bytes first, and stores a vector of arrays as references."""
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, fields in arrays.items():
            anonymous = [file.create_dataset(None, data=field) for field in fields]
            for k, one in enumerate(anonymous):
                h5py.h5o.link(one.id, file.require_group("_kept").id, f"{name}{k}".encode())
            file[name] = np.array([one.ref for one in anonymous], h5py.ref_dtype)
        file["kappa"] = 0.27


def as_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update({f"run/{name}": array.astype(">f8") for name, array in arrays.items()})


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed, as_hdf5, as_jld2])
def test_each_kind_of_file_is_read_in_parts_and_asks_which_array(save, tmp_path):
    path, fields = tmp_path / "fields.npz", np.asfortranarray(PHI[0, :20])
    save(path, phi=fields, other=fields + 1)

    def read(dataset):
        with foreign_array(path, dataset, lambda shape: shape[1:] == SHAPE, tmp_path) as array:
            return layout_of(array.shape, None, None, 1).read(array, slice(3, 7))

    np.testing.assert_array_equal(read("run/phi" if save is as_hdf5 else "phi"), fields[None, 3:7])
    with pytest.raises(ValueError, match=r"several arrays.*--dataset.*phi \(20, 4, 6\)"):
        read(None)
    save(path, phi=fields)
    np.testing.assert_array_equal(read(None), fields[None, 3:7])
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("axes", "text", "lattice"),
    [
        ("cdxyn", None, None),
        ("dcxyn", "draw,chain,lattice", None),
        ("nxydc", "component, lattice, draw, chain", (4, 6)),
    ],
)
def test_any_order_of_the_axes_is_undone(axes, text, lattice):
    fields = np.random.default_rng(0).normal(size=(3, 9, 4, 6, 2))
    stored = np.einsum(f"cdxyn->{axes}", fields)
    np.testing.assert_array_equal(layout_of(stored.shape, text, lattice, 2).read(stored, slice(2, 5)), fields[:, 2:5])


@pytest.mark.parametrize(
    ("fields", "theory", "keys", "message"),
    [
        (PHI[0, :5], {"m2": 1, "lam": 0}, {}, "give theory.shape"),
        (PHI[:, :9].swapaxes(0, 1), FREE, {}, "--layout chain,draw,lattice or draw,chain,lattice"),
        (PHI[0].T, FREE, {}, "--layout lattice,draw"),
        (PHI[0], FREE, {"layout": "time,lattice"}, "list draw, lattice"),
        (PHI[0], {}, {}, "theory is not given"),
        (PHI[0], FREE, {"discard": 10_000}, "--discard is 10000"),
        (PHI[0] * 1j, FREE, {}, "two components"),
        (np.where(np.arange(10_000)[:, None, None] == 9000, np.nan, PHI[0]), FREE, {}, "draw 9000 of chain 0"),
    ],
)
def test_what_is_unclear_or_broken_is_refused_and_nothing_is_written(fields, theory, keys, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        imported(fields, {"theory": theory}, out=tmp_path / "out.h5", **keys)
    assert not list(tmp_path.iterdir())


def test_a_pickle_is_never_loaded_and_a_cut_file_is_named(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([PHI[0, 0], None], object), allow_pickle=True)
    np.save(tmp_path / "cut.npy", PHI)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "cut.npy").read_bytes()[:5000])
    (tmp_path / "text.npy").write_text("1 2 3")
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=f"cannot read .*{path.name}"):
            imported(path)
