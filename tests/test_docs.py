"""The manual's examples run, and it lists every key."""

import re
import tomllib
from pathlib import Path

import pytest

from lattice_flows.workflow.config import parse
from lattice_flows.workflow.settings import KEYS

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


@pytest.mark.parametrize("page", sorted(page for page in PAGES if blocks(page, "python")))
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(blocks(page, "python")), names)
    assert "analysis" not in names or names["analysis"].trusted


def test_the_configuration_page_is_complete():
    assert parse(tomllib.loads(blocks("configuration.md", "toml")[0]))[1].sample.draws == 10**6
    assert [key for key in KEYS if f"`{key.split('.')[-1]}`" not in PAGES["configuration.md"]] == []
