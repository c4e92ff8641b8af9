"""The package keeps its shape, and the recipes of CONTRIBUTING.md work as they are written."""

import ast
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_a_class_or_type_name_means_one_thing():
    names = Counter()
    for path in (ROOT / "lattice_flows").rglob("*.py"):
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.ClassDef):
                names[node.name] += 1
            elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
                names[node.targets[0].id] += 1
    assert [name for name, count in names.items() if count > 1 and re.match(r"[A-Z]+[a-z]", name)] == []


def test_checking_a_configuration_and_analyzing_import_no_jax():
    script = f"""
import sys, pathlib, lattice_flows as lf
from lattice_flows.workflow.run import Run
Run("paper-20", ["train.start_from=paper-20"], pathlib.Path("unused"))
lf.analyze({str(ROOT / "tests/storage/formats/1/finished")!r})
assert "jax" not in sys.modules"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def apply(recipe, root):
    """A recipe names one file. Each run of added lines goes after the unchanged line before it, or at the end."""
    (name,) = re.findall(r"^\+\+\+ (.*)", recipe, re.MULTILINE)
    path = root / name
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    position = len(lines)
    for line in recipe.splitlines()[1:]:
        if line.startswith("+"):
            lines.insert(position, line[1:])
            position += 1
        elif line.startswith("-"):
            position = lines.index(line[1:])
            del lines[position]
        else:
            position = lines.index(line[1:]) + 1
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")


USING_ALL_FOUR = """
import shutil, sys, numpy as np, lattice_flows as lf, truth
from support import FORMATS, assert_agrees
assert lf.__file__.startswith(sys.argv[1])
lf.use_all_cores(2)

def exact(c8, h):
    return truth.ring(6, lambda x: 3 * x**2 - 2 * x**4 + c8 * x**8 - h * x)

config = {"theory": dict(shape=[6], m2=3, lam=-2, c8=0.35, h=0.02), "flow": dict(bijection="arcsinh", depth=2, width=4)}
result = lf.run(config, "train.steps=200", "sample.algorithm=mixed", out="new", progress=False)
assert result.trusted, result.problems
assert "+ c8 phi^8" in result.action
assert_agrees(result, exact(0.35, 0.02), 0.1)
assert_agrees(lf.reweight("new", c8=0.352, h=0.01), exact(0.352, 0.01), 0.1)
# The specific heat and M³ follow from derivatives of log Z and of ⟨M²⟩, also where they are reweighted.
def scaled(b, c8, h):
    return truth.ring(6, lambda x: 3 * x**2 - 2 / b * x**4 + c8 / b**3 * x**8 - h * b**0.5 * x)["log_z"] - 3 * np.log(b)

for c8, h in [(0.35, 0.02), (0.352, -0.05)]:
    below, here, above = (scaled(b, c8, h) for b in (0.99, 1, 1.01))
    m, m2 = exact(c8, h)["magnetization"], exact(c8, h)["chi"] / 6
    m2_slope = (exact(c8, h + 1e-4)["chi"] - exact(c8, h - 1e-4)["chi"]) / 2e-4 / 6
    known = {"heat": (below - 2 * here + above) / 0.01**2 / 6, "magnetization3": m2_slope / 6 + m * m2}
    assert_agrees(lf.reweight("new", c8=c8, h=h), known, 0.1)
ensemble = lf.load_ensemble("new")
phi = ensemble.fields().astype(float)
np.testing.assert_allclose(ensemble.observables["link"], (phi * np.roll(phi, 1, 2)).mean(2), atol=1e-12)
assert not result["link"].reason
assert np.ptp(ensemble.read("state/moves/in_turn/shift/width")) > 0

# A run from before the four changes goes on, without the new observable.
old = shutil.copytree(FORMATS / "1" / "finished", "old")
result = lf.run(f"{old}/config.toml", "sample.draws=20000", out=old, progress=False)
assert result.trusted and "link" not in result
"""


@pytest.mark.slow
def test_a_new_observable_term_family_and_move_each_take_one_file(tmp_path):
    recipes = re.findall(r"```diff\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8"), re.DOTALL)
    assert len(recipes) == 4
    shutil.copytree(ROOT / "lattice_flows", tmp_path / "lattice_flows")
    for recipe in recipes:
        apply(recipe, tmp_path)
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT / 'tests'}"}
    assert (
        subprocess.run([sys.executable, "-c", USING_ALL_FOUR, tmp_path], cwd=tmp_path, env=environment).returncode == 0
    )
