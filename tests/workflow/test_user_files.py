"""A run deletes or replaces only what it wrote, and its outputs do not name the user's folders."""

import shutil

import pytest

import lattice_flows as lf
from support import FORMATS, SMALL_MODEL, THEORY, TRAINED


def run(*words, out):
    return lf.run(*words, "sample.draws=4000", out=out, progress=False)


def test_a_run_keeps_the_users_files(tmp_path, ensemble_file):
    run(*TRAINED, out=tmp_path / "model only")
    folder = tmp_path / "run"
    (folder / "segments" / "sub").mkdir(parents=True)
    shutil.copy(tmp_path / "model only" / "model.h5", folder)
    names = ["segments/notes.txt", "segments/data.h5", "segments/run1_2.h5", "segments/7_9.h5", "segments/audit.h5"]
    names += ["segments/sub/thesis.tex", "checkpoint.h5", ".notes.20270104.tmp", ".model.h5.20270104.tmp"]
    for name in names:
        (folder / name).write_text("mine")
    shutil.copy(ensemble_file, folder / "segments" / "2026_2027.h5")
    assert run(*TRAINED, out=folder).trusted
    assert [(folder / name).read_text() for name in names] == ["mine"] * len(names)
    assert lf.load_ensemble(folder / "segments" / "2026_2027.h5").draws == 200_000


def test_an_edited_config_toml_is_kept_each_time(tmp_path):
    run(*TRAINED, out=tmp_path)
    for number, draws in enumerate((5000, 6000)):
        with (tmp_path / "config.toml").open("a") as file:
            file.write(f"# note {number}\n")
        lf.run(tmp_path / "config.toml", f"sample.draws={draws}", out=tmp_path, progress=False)
    assert (tmp_path / "config.original.toml").read_text().endswith("# note 0\n")
    assert (tmp_path / "config.original2.toml").read_text().endswith("# note 1\n")


def test_a_scan_keeps_its_earlier_rows_and_the_users_table(tmp_path):
    def scan(*words):
        lf.scan(*THEORY, "sample.algorithm=hmc", "sample.draws=2000", *words, out=tmp_path, progress=False)
        return sorted(lf.load_scan(tmp_path)["lam"])

    table = tmp_path / "scan.csv"
    table.write_text("mine")
    assert scan("theory.lam=[7,8]") == [7, 8]
    shutil.rmtree(tmp_path / "4x4_m2=-4.0_lam=7.0")
    assert scan("theory.lam=[9]") == [7, 8, 9]
    assert [path.read_text() for path in tmp_path.glob("scan.original*")] == ["mine"]
    edited = table.read_text().replace("\n", ",1\n")
    table.write_text(edited)
    assert scan("theory.lam=[9]") == [8, 9]
    assert (tmp_path / "scan.original2.csv").read_text() == edited
    with pytest.raises(ValueError, match="convention without kappa"):
        scan("theory.kappa=[0.1]", "theory.lam=1")


def test_outputs_name_no_folder_of_the_users(tmp_path, monkeypatch):
    home, out = tmp_path / "home" / "a-private-name", tmp_path / "scratch"
    monkeypatch.setenv("HOME", str(home))
    for folder, model in (("models", SMALL_MODEL), ("others", FORMATS / "1" / "finished" / "model.h5")):
        (home / folder).mkdir(parents=True)
        shutil.copy(model, home / folder)
    words = (*THEORY, f"train.start_from={home}/models/model.h5", "train.steps=0")
    for seed in (0, 1):
        run(*words, f"seed={seed}", out=out / str(seed))
    lf.merge([out / "0", out / "1"], out / "merged.h5")
    lf.report(out / "0", out / "report.html")
    for path in (path for path in out.rglob("*") if path.is_file()):
        assert tmp_path.name.encode() not in path.read_bytes(), path
        assert b"a-private-name" not in path.read_bytes(), path
    assert run(out / "0" / "config.toml", out=out / "again")["chi"] == lf.analyze(out / "0")["chi"]
    with pytest.raises(ValueError, match=r"train\.start_from is .*models.* there and .*others.* here"):
        run(*words, f"train.start_from={home}/others/model.h5", out=out / "0")
