"""Reading a configuration from a file, a preset or a mapping, with overrides."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lattice_flows.config.hints import nearest
from lattice_flows.config.presets import FROM_SCRATCH, presets, pretrained
from lattice_flows.config.settings import Configuration, Settings, lower_keys, validated
from lattice_flows.storage.attributes import PATH_KEYS
from lattice_flows.theory import Phi4
from lattice_flows.theory.phi4 import COUPLINGS, FURTHER_TERMS, convention_of

ConfigSource = str | Path | Mapping[str, Any]


def read_values(config: ConfigSource, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """Return a configuration as nested dictionaries, unchecked, with its file names made absolute."""
    values = _read(config)
    changes = dict(map(_parse_override, overrides))
    changed_couplings = [key.removeprefix("theory.") for key in changes if key.startswith("theory.")]
    if convention_of(changed_couplings) and isinstance(values.get("theory"), dict):  # it replaces any other
        theory = values["theory"].items()
        values["theory"] = {key: value for key, value in theory if key not in COUPLINGS or key in FURTHER_TERMS}
    for key, value in changes.items():
        _set_key(values, key, value)
    _anchor(values, Path())
    return values


def _read(config: ConfigSource) -> dict[str, Any]:
    if isinstance(config, Mapping):
        return lower_keys(config)
    path, name = Path(config).expanduser(), str(config).lower()
    if not path.is_file():
        if name not in presets():
            hint = nearest(name, list(presets()))
            raise FileNotFoundError(f"{config} is neither a file nor a preset; the nearest preset is {hint}")
        path = presets()[name]
    try:
        values = lower_keys(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; a configuration is a TOML file saved as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    _anchor(values, path.parent)
    return values


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals or not key:
        raise ValueError(f"{override!r} is no override; write KEY=VALUE without spaces, such as theory.shape=[8,8]")
    return key.lower(), _parse(text, is_path=key.lower().endswith(PATH_KEYS))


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
            if key == "start_from" and isinstance(name, str) and name.lower() in (*pretrained(), FROM_SCRATCH):
                train[key] = name.lower()
            else:
                train[key] = str((folder / path if (folder / path).exists() else path).absolute())
