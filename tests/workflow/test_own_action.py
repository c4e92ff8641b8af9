"""Actions and observables from a user's file, and site values from theirs."""

import json

import numpy as np
import pytest

import lattice_flows as lf
import truth
from lattice_flows.theory.snapshots import Snapshots
from lattice_flows.workflow.scan import Grid
from support import assert_agrees, command

CODE = """
import jax.numpy as jnp

ONE = jnp.ones(())  # this starts JAX


def action(phi, m2, Lam, width=1.0):
    return jnp.sum((jnp.roll(phi, 1) - phi) ** 2 + m2 * phi**2 + Lam * phi**4 + jnp.cos(phi / width))


def quartic(phi, Lam):
    return Lam * jnp.mean(phi**4)
"""


def exact(m2, lam):
    known = truth.ring(6, lambda x: m2 * x**2 + lam * x**4 + np.cos(x))
    return {name: known[name] for name in ("phi2", "chi", "structure_factor")}


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(CODE)
    (tmp_path / "own.toml").write_text("[theory]\nshape = [6]\nm2 = -0.5\nlam = 1\n[sample]\nalgorithm = 'hmc'\n")
    return tmp_path / "own.toml", "--action", f"{tmp_path / 'own.py'}:action"


def test_an_own_action_runs_extends_and_reweights_and_a_change_is_noticed(own, tmp_path):
    out, code = tmp_path / "run", tmp_path / "own.py"
    words = *own, "--observable", f"{code}:quartic", "--out", out
    command("run", *words, "sample.draws=20000")
    code.write_text(CODE + "# a comment changes nothing\n")
    found = json.loads(command("run", out / "config.toml", *words[1:], "sample.draws=40000", "--json")[0])
    assert found["theory"] == {"shape": [6], "name": "action", "lam": 1.0, "m2": -0.5, "width": 1.0}
    analysis = lf.analyze(out)
    assert analysis.trusted and analysis.diagnostics.draws == 40_000
    assert analysis["quartic"].mean == pytest.approx(analysis["phi4"].mean)
    assert_agrees(analysis, exact(-0.5, 1), 0.02)
    assert_agrees(moved := lf.reweight(out, m2=-0.4, lam=1.1), exact(-0.4, 1.1), 0.02)
    assert "quartic" not in moved and "quartic" in lf.reweight(out, m2=-0.4)
    with pytest.raises(ValueError, match="not linear in a number width"):
        lf.reweight(out, width=1.01)

    assert "give it as --action" in command("run", out / "config.toml", "--out", tmp_path / "new", status=2)[1]
    for old, new, message in [("jnp.cos", "1.001 * jnp.cos", "the action"), ("jnp.mean", "jnp.max", "'quartic'")]:
        code.write_text(CODE.replace(old, new))
        assert f"{message} gives other values" in command("run", *words, "sample.draws=50000", status=2)[1]


@pytest.mark.slow
def test_an_own_action_is_scanned_and_trained(own, tmp_path):
    words = "theory.m2=[-0.5,-1]", "sample.algorithm=auto", "train.steps=300", "--out", tmp_path / "scan"
    assert command("scan", *own, *words)[0].startswith("action")
    command("scan", *own, "theory.m2=[-1,-1.5]", *words[1:])
    scan = lf.load_scan(tmp_path / "scan")
    assert scan.couplings == ["m2"] and len(scan.rows) == 3 and not list(tmp_path.glob("scan/*original*"))
    for row in scan.rows:
        assert row["trusted"] and abs(row["chi"] - exact(row["m2"], 1)["chi"]) < 4 * row["chi_error"] < 0.1


@pytest.mark.slow
def test_points_between_which_the_action_was_edited_are_not_joined(own, tmp_path):
    out, short = tmp_path / "scan", "sample.draws=20000"
    command("scan", *own, "theory.m2=[-0.5,-0.6]", short, "--out", out)
    points = sorted(out.glob("6_*"))
    assert_agrees({"chi": lf.reweight_together(points, "m2").at("chi", -0.55)}, {"chi": exact(-0.55, 1)["chi"]}, 0.02)

    (tmp_path / "own.py").write_text(CODE.replace("jnp.cos", "1.001 * jnp.cos"))
    words = *own, "theory.m2=-0.7", short
    assert "the action gives other values" in command("scan", *words, "theory.shape=[5]", "--out", out, status=2)[1]
    command("run", *words, "--out", tmp_path / "later")
    with pytest.raises(ValueError, match="function was changed"):
        lf.reweight_together([*points, tmp_path / "later"], "m2")
    assert "function was changed" in command("scaling", *points, tmp_path / "later", status=2)[1]


@pytest.mark.parametrize(
    ("keys", "message"), [({"g": 1}, "theory.g is given, but action takes m2, lam"), ({}, "theory.lam is missing")]
)
def test_the_couplings_must_be_those_of_the_function(keys, message, tmp_path):
    def action(phi, m2, lam):
        return m2 * lam * (phi**2).sum()

    with pytest.raises(ValueError, match=message):
        lf.run({"theory": {"shape": [4], "m2": 1} | keys}, action=action, out=tmp_path)


def test_what_can_be_reweighted_is_found_from_the_function():
    def action(phi, a, b, h, m):
        return (a * b * phi**2 + phi**4 - h * phi[0, 0] + m**2 * phi**2).sum()

    theory = lf.CustomAction((3, 3), action, "f", parameters=dict(a=1, b=2, h=0, m=1e-6))
    assert theory.part_names == ["slope_a", "slope_b", "slope_h"] and all(theory.symmetry)
    found = theory.for_reweighting()
    assert (found["together"], found["symmetry"]) == (["a", "h"], [False, False, True, True])
    np.testing.assert_allclose(found["slopes"]["a"], 2 * (theory.trial_fields() ** 2).sum((1, 2)))


@pytest.mark.parametrize(
    ("term", "has_correlators", "is_split"),
    [(lambda f: f[:, 0], True, True), (lambda f: f[:, 1], False, False), (lambda f: f**4, True, False)],
)
def test_a_vector_has_only_the_correlators_that_its_symmetry_allows(term, has_correlators, is_split):
    theory = lf.CustomAction((4,), lambda phi: (phi**2).sum() + term(phi).sum(), "f", components=2)
    assert (not theory.symmetry.why_no_correlators, Snapshots.of(theory).longitudinal) == (has_correlators, is_split)


@pytest.mark.parametrize(
    ("action", "keys", "message"),
    [
        (lambda phi, xi: xi * (phi**2).sum(), {"xi": 2}, "name of a column"),
        (lambda phi: np.sum(np.cos(phi)), {}, "write it with jax.numpy"),
        (lambda phi, M, m: M * m * phi.sum(), {"m": 1}, "letter case"),
    ],
)
def test_a_mistake_in_an_action_is_named(action, keys, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        lf.run({"theory": {"shape": [4]} | keys}, action=action, out=tmp_path)


def test_the_site_values_of_a_chain_are_not_scanned(tmp_path):
    theory = lf.Phi4((4,), m2=1, lam=1, h=np.array([0.1, -0.2, 0.3, 0]))
    found = Grid(theory, ["theory.lam=[1,2]"], tmp_path)._theories
    assert found == [theory, theory.with_values({"lam": 2})]


def test_site_values_are_scanned_from_files_and_a_run_keeps_its_own_copy(tmp_path):
    fields = np.random.default_rng(0).normal(size=(2, 3, 2))
    for name, values in zip("ab", fields, strict=True):
        np.save(tmp_path / f"{name}.npy", values)
    text = "[theory]\nshape = [3, 2]\nm2 = 1\nlam = 1\nh = ['a.npy', 'b.npy']\nboundary = ['open', 'periodic']\n"
    (tmp_path / "scan.toml").write_text(text)
    scan = lf.scan(
        tmp_path / "scan.toml", "sample.algorithm=hmc", "sample.draws=4000", out=tmp_path / "scan", progress=False
    )
    assert len(set(scan["h_values"])) == 2 and "h_values" in str(scan) and scan["boundary"][0] == "open periodic"
    assert lf.load_scan(tmp_path / "scan").to_csv() == scan.to_csv()

    (tmp_path / "a.npy").unlink()
    folder = next((tmp_path / "scan").glob(f"*{scan['h_values'][0]}*"))
    assert (
        lf.run(folder / "config.toml", "sample.draws=5000", out=folder, progress=False).theory["h"]
        == fields[0].tolist()
    )
    for ending in ("csv", "npz", "json.gz"):
        lf.export(folder, tmp_path / f"series.{ending}")
    lf.report(folder, tmp_path / "report.html")
    assert "Profile of" in (tmp_path / "report.html").read_text()
    theory = lf.load_ensemble(folder).theory
    with pytest.raises(ValueError, match=r"theory\.lam is 1\.0 there and 2\.0 here"):
        lf.run(theory, "theory.lam=2", "sample.algorithm=hmc", out=folder)
