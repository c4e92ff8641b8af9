"""A run's folder: its lock, and the configuration that its files were made with."""

import errno
import fcntl
import os
import tomllib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import tomli_w

from lattice_flows.storage.atomic import atomic, keep_original, remove_leftovers
from lattice_flows.storage.files import Reader, without_folders
from lattice_flows.storage.layout import ENSEMBLE, SEGMENTS, pieces
from lattice_flows.theory import Theory
from lattice_flows.workflow.config import PATH_KEYS, read_values
from lattice_flows.workflow.settings import Settings, flatten, validated

CONFIG, MODEL, CHECKPOINT = "config.toml", "model.h5", "checkpoint.h5"
AUDIT_CHECKPOINT = "audit.h5"
"""Among the segments, while an audit runs that comes before sampling."""
_HEADER = "# The configuration of this run, with every value resolved.\n"
_held: set[Path] = set()
"""The folders that this process has locked: an fcntl lock keeps out only other processes."""
_MEASURED = ("train.steps", "train.batch", "sample.algorithm", "sample.chains", "sample.thermalization")
"""Keys whose defaults come from the machine or from how training went. Left open, they keep the stored value."""
_FREE = ("sample.draws", "sample.batch")
"""Keys that may change from one job to the next."""


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder for one job. The system releases the lock when the process ends, however it ends."""
    busy = OSError(
        f"another job is working in {folder}; wait for it, choose another folder, or pass --distributed "
        "if the two are ranks of one job"
    )
    if (place := folder.resolve()) in _held:
        raise busy
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("a")
    except OSError as error:
        raise OSError(error.errno, f"cannot write to the folder {folder}: {error.strerror}") from error
    with lock:
        if not _take(lock):
            raise busy
        for name in (CONFIG, MODEL, CHECKPOINT, ENSEMBLE):
            remove_leftovers(folder, name)
        remove_leftovers(folder / SEGMENTS, "*.h5")
        _held.add(place)
        try:
            yield
        finally:
            _held.remove(place)


def _take(lock: IO[str]) -> bool:
    """Return False if another process holds the lock. Unlike flock, fcntl's locks reach across nodes on GPFS."""
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return False
        warnings.warn(f"{lock.name} cannot be locked ({error.strerror}), so start no second job there", stacklevel=1)
    return True


def remove_checkpoint(folder: Path) -> None:
    """Delete the checkpoint that led to the folder's model, and no other file of that name."""
    with suppress(ValueError, OSError), Reader(folder / CHECKPOINT, "checkpoint") as saved:
        with Reader(folder / MODEL, "model") as model:
            same = all(saved.attrs["config"][key] == model.attrs["config"][key] for key in ("theory", "seed", "flow"))
        if same:
            (folder / CHECKPOINT).unlink()


def recorded_files(folder: Path) -> dict[str, str]:
    """Return where the folder's config.toml says that `train.start_from` and `train.ensemble` are."""
    train = read_values(folder / CONFIG)["train"] if _is_our_config(folder / CONFIG) else {}
    return {key: train[key] for key in PATH_KEYS if key in train}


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
    if "train" in stored and settings.train.batch == _asked_batch(folder):
        del wanted["train"]["batch"]
    # Files keep only the last part of a path, so config.toml tells two models of one name apart.
    new, old = flatten(without_folders({name: wanted[name] for name in stored})), flatten(without_folders(stored))
    for key, there in recorded_files(folder).items() if stored else ():
        here = wanted["train"].get(key)
        if here and Path(here).exists() and Path(there).exists():
            new[f"train.{key}"], old[f"train.{key}"] = here, here if Path(here).samefile(there) else there
    differing = [
        f"{key} is {old.get(key, 'unset')} there and {new.get(key, 'unset')} here"
        for key in dict.fromkeys([*old, *new])
        if old.get(key) != new.get(key) and key not in _FREE and (key in new or key not in _MEASURED)
    ]
    if differing:
        raise ValueError(f"{folder} holds a run with another configuration ({'; '.join(differing)}); use a new folder")
    sections = {name: stored.get(name, {}) | wanted[name] for name in ("flow", "train", "sample")}
    return validated(Settings, {"seed": settings.seed, **sections})


def _asked_batch(folder: Path) -> int:
    """Return the batch that the folder's training was to use if it had to take a smaller one, and otherwise 0."""
    for name, kind in ((MODEL, "model"), (CHECKPOINT, "checkpoint")):
        with suppress(ValueError, OSError), Reader(folder / name, kind) as reader:
            return reader.attrs.get("asked_batch", 0)
    return 0


def write_config(folder: Path, theory: Theory, settings: Settings) -> None:
    """Write config.toml. A file of that name that the user wrote or edited is kept, as config.original.toml."""
    path = folder / CONFIG
    values: dict[str, Any] = {"seed": settings.seed, "theory": theory.to_dict()} | settings.to_dict()
    for key in values["train"].keys() & PATH_KEYS:
        values["train"][key] = _seen_from(folder, values["train"][key])
    if path.exists() and not _is_our_config(path):
        keep_original(path)
    with atomic(path) as stream:
        stream.write(_as_text(values).encode())


def _seen_from(folder: Path, name: str) -> str:
    """Return a path that leads from the folder to the file, without naming the user's home or what lies above both."""
    if not Path(name).is_absolute():
        return name
    path, folder, home = Path(name).resolve(), folder.resolve(), Path.home().resolve()
    if path.is_relative_to(home) and not folder.is_relative_to(home):
        return str("~" / path.relative_to(home))
    return os.path.relpath(path, folder)


def _as_text(values: dict[str, Any]) -> str:
    return _HEADER + tomli_w.dumps(values, indent=0).replace("[\n", "[").replace(",\n]", "]").replace(",\n", ", ")


def _is_our_config(path: Path) -> bool:
    """Whether the file is just as we would write it, with no comment or other trace of the user."""
    with suppress(ValueError, OSError):
        text = path.read_bytes().decode()
        return text == _as_text(tomllib.loads(text))
    return False
