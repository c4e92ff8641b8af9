"""The manual's examples run, and it lists every key."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from lattice_flows.config.reading import parse
from lattice_flows.config.settings import KEYS

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


@pytest.mark.parametrize("page", sorted(page for page in PAGES if blocks(page, "python")))
@pytest.mark.slow
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(blocks(page, "python")), names)
    assert "analysis" not in names or names["analysis"].trusted


def test_the_configuration_page_is_complete():
    assert parse(tomllib.loads(blocks("configuration.md", "toml")[0]))[1].sample.draws == 10**6
    text = PAGES["configuration.md"] + PAGES["theories.md"]
    assert [key for key in KEYS if f"`{key.split('.')[-1]}`" not in text] == []


def test_every_public_name_loads_in_a_new_process_and_changes_no_setting():
    script = """
import jax, numpy, lattice_flows as lf
before = dict(jax.config.values), numpy.get_printoptions(), numpy.geterr()
for name in ["plots", *lf.__all__]:
    getattr(lf, name)
assert ({k: jax.config.values[k] for k in before[0]}, numpy.get_printoptions(), numpy.geterr()) == before
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
