"""What our records share: reading them by name, and taking them apart into arrays for a file."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any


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


def below[T](group: str, paths: Mapping[str, T]) -> dict[str, T]:
    """Return what stands below one group, by the rest of its path."""
    return {path.removeprefix(f"{group}/"): value for path, value in paths.items() if path.startswith(f"{group}/")}
