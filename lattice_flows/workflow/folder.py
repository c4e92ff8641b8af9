"""A run's folder: its lock, and the configuration that its files were made with."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli_w

from lattice_flows.storage.atomic import atomic, remove_leftovers
from lattice_flows.storage.files import Reader
from lattice_flows.storage.layout import SEGMENTS, pieces
from lattice_flows.theory import Theory
from lattice_flows.workflow.settings import Settings, flatten, validated

CONFIG, MODEL, CHECKPOINT = "config.toml", "model.h5", "checkpoint.h5"
_HEADER = "# The configuration of this run, with every value resolved.\n"
_MEASURED = ("train.steps", "train.batch", "sample.algorithm", "sample.chains", "sample.thermalization")
"""Keys whose defaults come from the machine or from how training went. Left open, they keep the stored value."""
_FREE = ("sample.draws", "sample.batch")
"""Keys that may change from one job to the next."""


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder for one job. The system releases the lock when the process ends, however it ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("a")
    except OSError as error:
        raise OSError(error.errno, f"cannot write to the folder {folder}: {error.strerror}") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(
                f"another job is working in {folder}; wait for it, choose another folder, or pass --distributed "
                "if the two are ranks of one job"
            ) from None
        remove_leftovers(folder)
        remove_leftovers(folder / SEGMENTS)
        yield


def stored_config(folder: Path) -> dict[str, Any]:
    """Return the sections of the configuration that the folder's files have fixed so far."""
    if found := pieces(folder):
        with Reader(found[-1], "ensemble") as reader:
            if "sources" in reader.attrs:
                raise ValueError(f"{found[-1]} is a merged ensemble, which cannot be extended; use a new folder")
            return reader.attrs["config"]
    for name, kind in ((MODEL, "model"), (CHECKPOINT, "checkpoint")):
        if (folder / name).exists():
            with Reader(folder / name, kind) as reader:
                return {key: value for key, value in reader.attrs["config"].items() if key != "sample"}
    return {}


def reconcile(folder: Path, theory: Theory, settings: Settings, stored: dict[str, Any]) -> Settings:
    """Return the settings with the folder's choices filled in, or refuse them, naming the keys that differ."""
    wanted = {"theory": theory.to_dict()} | settings.to_dict()
    if settings.sample.algorithm == "auto" and stored.get("sample", {}).get("algorithm") != "hmc":
        del wanted["sample"]["algorithm"]
    new, old = flatten({name: wanted[name] for name in stored}), flatten(stored)
    differing = [
        f"{key} is {old.get(key, 'unset')} there and {new.get(key, 'unset')} here"
        for key in dict.fromkeys([*old, *new])
        if old.get(key) != new.get(key) and key not in _FREE and (key in new or key not in _MEASURED)
    ]
    if differing:
        raise ValueError(f"{folder} holds a run with another configuration ({'; '.join(differing)}); use a new folder")
    sections = {name: stored.get(name, {}) | wanted[name] for name in ("flow", "train", "sample")}
    return validated(Settings, {"seed": settings.seed, **sections})


def write_config(folder: Path, theory: Theory, settings: Settings) -> None:
    """Write config.toml. A file of that name that is the user's own is kept, as config.original.toml."""
    path = folder / CONFIG
    if path.exists() and not path.read_bytes().startswith(_HEADER.encode()):
        with atomic(folder / "config.original.toml", overwrite=False) as stream:
            stream.write(path.read_bytes())
    text = tomli_w.dumps({"seed": settings.seed, "theory": theory.to_dict()} | settings.to_dict(), indent=0)
    with atomic(path) as stream:
        stream.write((_HEADER + text.replace("[\n", "[").replace(",\n]", "]").replace(",\n", ", ")).encode())
