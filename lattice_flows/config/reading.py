"""Reading a configuration from a file, a preset or a mapping, with overrides."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lattice_flows.config.hints import nearest
from lattice_flows.config.own_code import Function, own_theory
from lattice_flows.config.presets import FROM_SCRATCH, presets, pretrained
from lattice_flows.config.settings import Configuration, OwnConfiguration, Settings, is_site_file, lower_keys, validated
from lattice_flows.storage.attributes import PATH_KEYS
from lattice_flows.theory import Phi4, Theory
from lattice_flows.theory.phi4 import COUPLINGS, FURTHER_TERMS, convention_of

ConfigSource = str | Path | Mapping[str, Any] | Theory


class SiteArray(np.ndarray):
    """Site values from a theory. In one dimension, a scan would take a plain array for the values to run through."""


def read_values(config: ConfigSource, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """Return a configuration as nested dictionaries, unchecked, with its file names made absolute."""
    values = _read(config)
    changes = dict(map(_parse_override, overrides))
    changed_couplings = [key.removeprefix("theory.") for key in changes if key.startswith("theory.")]
    if isinstance(config, Phi4) and changed_couplings:
        arrays = {key: v.view(SiteArray) for key, v in config.values.items() if isinstance(v, np.ndarray)}
        values["theory"] = config.to_dict() | arrays
    elif isinstance(config, Theory) and changed_couplings:
        of_theory = {key: changes.pop(f"theory.{key}") for key in changed_couplings}
        if unknown := of_theory.keys() - config.values.keys():
            raise ValueError(f"theory.{unknown.pop()} is no coupling of {config.formula}")
        values["theory"] = config.with_values(of_theory)
    if convention_of(changed_couplings) and isinstance(values.get("theory"), dict):  # it replaces any other
        theory = values["theory"].items()
        values["theory"] = {key: value for key, value in theory if key not in COUPLINGS or key in FURTHER_TERMS}
    for key, value in changes.items():
        _set_key(values, key, value)
    _anchor(values, Path())
    return values


def _read(config: ConfigSource) -> dict[str, Any]:
    if isinstance(config, Theory):
        return {"theory": config}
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


def parse(values: Mapping[str, Any], action: Function | None = None) -> tuple[Theory, Settings]:
    """Check a configuration, and return its theory and the rest. With an `action`, [theory] holds that one's keys."""
    theory = values.get("theory")
    if isinstance(theory, Theory):
        return theory, Settings.of_stored(values)
    if action is None and isinstance(theory, Mapping) and "name" in theory:
        raise ValueError(f"theory.name is {theory['name']!r}, an action of your own; give it as --action FILE.py:NAME")
    configuration = validated(OwnConfiguration if action else Configuration, values)
    rest = Settings(**{name: getattr(configuration, name) for name in Settings.model_fields})
    keys = {key: value for key, value in configuration.theory if value is not None}
    return own_theory(action, keys) if action else Phi4(**keys), rest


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

    def anchored(name: str | Path) -> str:
        path = Path(name).expanduser()
        return str((folder / path if (folder / path).exists() else path).absolute())

    def with_files(value: Any) -> Any:
        if isinstance(value, list) and any(map(is_site_file, value)):
            return list(map(with_files, value))
        return anchored(value) if is_site_file(value) else value

    train, theory = values.get("train"), values.get("theory")
    if isinstance(theory, dict):
        theory.update({key: with_files(value) for key, value in theory.items() if key != "name"})
    for key in PATH_KEYS:
        if isinstance(train, dict) and isinstance(name := train.get(key), str | Path):
            is_preset = key == "start_from" and isinstance(name, str) and name.lower() in (*pretrained(), FROM_SCRATCH)
            train[key] = str(name).lower() if is_preset else anchored(name)
