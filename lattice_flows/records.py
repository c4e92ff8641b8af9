"""What our records share: reading them by name, and taking them apart into arrays for a file."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from typing import Any

import numpy as np


class ByName(Mapping[str, Any]):
    """A base for a dataclass whose fields can also be read as `record["name"]`. Those that are None are left out."""

    def __iter__(self) -> Iterator[str]:
        names = (field.name for field in fields(self))  # type: ignore[arg-type]
        return (name for name in names if getattr(self, name) is not None)

    def __getitem__(self, name: str) -> Any:
        if name not in list(self):
            raise KeyError(f"there is no {name!r}; choose from {', '.join(self)}")
        return getattr(self, name)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def by_path(value: Any, path: str = "") -> dict[str, Any]:
    """Return what nested named tuples and mappings hold, by paths such as "a/b". None is left out."""
    entries = value._asdict() if hasattr(value, "_asdict") else value
    if not isinstance(entries, Mapping):
        return {} if value is None else {path: value}
    found: dict[str, Any] = {}
    for name, entry in entries.items():
        found |= by_path(entry, f"{path}/{name}" if path else name)
    return found


def entry_name(name: str, index: tuple[int, ...]) -> str:
    """An observable that is an array is measured and stored as its entries, with names such as "profile[3]"."""
    return name + "".join(f"[{number}]" for number in index)


def whole_name(name: str) -> str:
    """Return the name of the array that an entry belongs to. Any other name stays."""
    return name.partition("[")[0]


def entry_names(name: str, names: Iterable[str]) -> np.ndarray | None:
    """Return the names of an array's entries, in its shape, or None if none of them are among these."""
    indices = [tuple(map(int, re.findall(r"\[(\d+)]", other))) for other in names if other.startswith(f"{name}[")]
    if not indices:
        return None
    shape = tuple(np.max(indices, axis=0) + 1)
    return np.array([entry_name(name, index) for index in np.ndindex(shape)], object).reshape(shape)


def below[T](group: str, paths: Mapping[str, T]) -> dict[str, T]:
    """Return what stands below one group, by the rest of its path."""
    return {path.removeprefix(f"{group}/"): value for path, value in paths.items() if path.startswith(f"{group}/")}
