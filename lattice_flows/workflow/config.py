"""Reading a configuration from a file, a preset or a mapping, with overrides."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lattice_flows.theory import Phi4
from lattice_flows.theory.phi4 import CONVENTIONS, COUPLINGS
from lattice_flows.workflow.hints import nearest
from lattice_flows.workflow.settings import Configuration, Settings, lower_keys, validated

ConfigSource = str | Path | Mapping[str, Any]
_PACKAGE = Path(__file__).parents[1]
# A wheel carries the presets inside the package; a checkout has them at its top.
_DATA = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parent
PATH_KEYS = ("start_from", "ensemble")


def presets() -> dict[str, Path]:
    """Return the configuration file of each preset."""
    return {path.stem: path for path in sorted((_DATA / "configs").glob("*.toml"))}


def pretrained() -> dict[str, Path]:
    """Return the shipped model of each preset that has one."""
    return {path.stem: path for path in sorted((_DATA / "runs" / "pretrained").glob("*.h5"))}


def model_path(name: str | Path) -> Path:
    """Return the file of a model given as a preset's name, a file or a run's folder."""
    path = pretrained().get(str(name).lower(), Path(name).expanduser())
    path = path / "model.h5" if path.is_dir() else path
    if not path.is_file():
        hint = nearest(Path(name).name.lower(), list(pretrained()))
        raise FileNotFoundError(f"there is no model {path}, and no preset of that name; the nearest preset is {hint}")
    return path


def read_values(config: ConfigSource, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """Return a configuration as nested dictionaries, unchecked, with its file names made absolute."""
    if isinstance(config, Mapping):
        values, folder = lower_keys(config), Path()
    else:
        path = Path(config).expanduser()
        if not path.is_file():
            if str(config).lower() not in presets():
                hint = nearest(str(config).lower(), list(presets()))
                raise FileNotFoundError(f"{config} is neither a file nor a preset; the nearest preset is {hint}")
            path = presets()[str(config).lower()]
        try:
            values, folder = lower_keys(tomllib.loads(path.read_text(encoding="utf-8-sig"))), path.parent
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8 text; a configuration is a TOML file saved as UTF-8") from None
        except tomllib.TOMLDecodeError as error:
            raise ValueError(f"{path} is not valid TOML: {error}") from None
    _anchor(values, folder)
    changes = {}
    for override in overrides:
        key, equals, text = (part.strip() for part in override.partition("="))
        if not equals or not key:
            raise ValueError(f"{override!r} is no override; write KEY=VALUE without spaces, such as theory.shape=[8,8]")
        changes[key.lower()] = _parse(text, is_path=key.lower().endswith(PATH_KEYS))
    couplings = tuple(name for name in COUPLINGS if f"theory.{name}" in changes)
    if couplings in CONVENTIONS and isinstance(values.get("theory"), dict):  # they replace those of any other
        values["theory"] = {key: value for key, value in values["theory"].items() if key not in COUPLINGS}
    for key, value in changes.items():
        _set_key(values, key, value)
    _anchor(values, Path())
    return values


def _set_key(values: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key."""
    *sections, last = key.split(".")
    for section in sections:
        values = values.setdefault(section, {})
        if not isinstance(values, dict):
            raise ValueError(f"{key} is not a key of the configuration: {section} is no section")
    values[last] = value


def parse(values: Mapping[str, Any]) -> tuple[Phi4, Settings]:
    """Check a configuration, and return its theory and the rest."""
    configuration = validated(Configuration, values)
    rest = {name: getattr(configuration, name) for name in Settings.model_fields}
    return Phi4(**configuration.theory.to_dict()), Settings(**rest)


def _parse(text: str, *, is_path: bool) -> Any:
    """Read a TOML value. A shell eats quotes, so anything else is a string, or a list of them."""
    if is_path:
        return text.strip("\"'") or None
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        listed = re.fullmatch(r"[\[(]([^\[\]]*)[\])]", text)
        return [_parse(item.strip(), is_path=False) for item in listed[1].rstrip(", ").split(",")] if listed else text


def _anchor(values: dict[str, Any], folder: Path) -> None:
    """A file name counts from the configuration's folder if it exists there, or else from the current one."""
    train = values.get("train")
    for key in PATH_KEYS:
        if isinstance(train, dict) and isinstance(name := train.get(key), str | Path):
            path = Path(name).expanduser()
            if key == "start_from" and isinstance(name, str) and name.lower() in pretrained():
                train[key] = name.lower()
            else:
                train[key] = str((folder / path if (folder / path).exists() else path).absolute())
