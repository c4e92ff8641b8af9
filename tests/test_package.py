"""What an installed package says of itself, and the files that it writes out."""

import json
import tomllib
from pathlib import Path
from types import SimpleNamespace

from lattice_flows.config.reading import parse, read_values
from lattice_flows.device import start
from support import command

ROOT = Path(__file__).parents[1]


def test_the_version_is_the_same_everywhere():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert command("--version")[0].split()[:2] == ["lattice_flows", version]
    assert f"\nversion: {version}\n" in (ROOT / "CITATION.cff").read_text()


def test_files_record_the_commit_but_not_the_address_of_an_install_from_git(monkeypatch):
    origin = json.dumps({"url": "file:///private", "vcs_info": {"vcs": "git", "commit_id": "abc123"}})
    monkeypatch.setattr(start, "distribution", lambda _: SimpleNamespace(read_text=lambda _: origin))
    assert start.versions()["commit"] == "abc123" and "private" not in str(start.versions())


def test_the_examples_are_written_and_an_edited_one_is_kept(tmp_path):
    command("example", "--out", tmp_path)
    assert parse(read_values(tmp_path / "example.toml"))[0].shape == (24, 24)
    assert (tmp_path / "one-gpu.sbatch").read_text().startswith("#!/bin/bash")
    (tmp_path / "example.toml").write_text("mine")
    assert "exists already" in command("example", "--out", tmp_path, status=2)[1]
    assert (tmp_path / "example.toml").read_text() == "mine"
