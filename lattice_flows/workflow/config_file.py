"""The config.toml of a run's folder."""

import os
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from lattice_flows.config.reading import read_values
from lattice_flows.config.settings import Settings
from lattice_flows.storage.atomic import atomic, keep_original
from lattice_flows.storage.attributes import PATH_KEYS
from lattice_flows.storage.pieces import CONFIG
from lattice_flows.theory import Theory
from lattice_flows.theory.site_values import digest_of

_HEADER = "# The configuration of this run, with every value resolved.\n"


def recorded_files(folder: Path) -> dict[str, str]:
    """Return where the folder's config.toml says that `train.start_from` and `train.ensemble` are."""
    train = read_values(folder / CONFIG)["train"] if _is_our_config(folder / CONFIG) else {}
    return {key: train[key] for key in PATH_KEYS if key in train}


def write_config(folder: Path, theory: Theory, settings: Settings) -> None:
    """Write config.toml. A file of that name that the user wrote or edited is kept, as config.original.toml."""
    path = folder / CONFIG
    values = settings.with_theory(theory)
    for key in values["train"].keys() & PATH_KEYS:
        values["train"][key] = _seen_from(folder, values["train"][key])
    for key, value in theory.values.items():
        if isinstance(value, np.ndarray):  # the digest in its name keeps it apart from any file of the user's
            values["theory"][key] = f"{key}-{digest_of(value)}.npy"
            with atomic(folder / values["theory"][key]) as stream:
                np.save(stream, value)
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
    """Write each list on one line."""
    return _HEADER + tomli_w.dumps(values, indent=0).replace("[\n", "[").replace(",\n]", "]").replace(",\n", ", ")


def _is_our_config(path: Path) -> bool:
    """Whether the file is just as we would write it, with no comment or other trace of the user."""
    with suppress(ValueError, OSError):
        text = path.read_bytes().decode()
        return text == _as_text(tomllib.loads(text))
    return False
