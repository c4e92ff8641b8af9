"""Arrays whose entries all follow one formula, and the table by which a kernel computes them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from lattice_flows.kernels.numbers import Number, constant
from lattice_flows.kernels.program import Memory, Unsupported

# Each step of a smearing multiplies a formula's length by the number of neighbours, and XLA then does better.
_MAX_PARTS = 1000
_MAX_ENTRIES = 2**27  # of all its parts together


@dataclass(frozen=True, eq=False)
class Entries:
    """Entries of an array that all fields share, or of the one that each has under this name, by their flat indices."""

    source: Any
    table: np.ndarray
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.table.shape


@dataclass(frozen=True, eq=False)
class Entrywise:
    """An operation on each entry of other such arrays."""

    operation: Callable[..., Number]
    args: tuple[Formula, ...]
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.args[0].shape


type Formula = Entries | Entrywise


class Sum(NamedTuple):
    formula: Formula
    axes: tuple[int, ...]


def rearranged(formulas: Sequence[Formula], move: Callable[..., np.ndarray]) -> Formula:
    """Apply a move of entries to the tables. Several formulas can be joined only if they differ in nothing else."""

    @cache
    def moved(*alike: Any) -> Formula:
        first, parts = alike[0], moved.cache_info().currsize
        if parts > _MAX_PARTS or parts * math.prod(first.shape) > _MAX_ENTRIES:
            raise Unsupported("this formula has grown too long")
        if all(isinstance(one, Entries) and one.source is getattr(first, "source", ()) for one in alike):
            return Entries(first.source, move(*(one.table for one in alike)), first.dtype)
        if all(isinstance(one, Entrywise) and one.operation is getattr(first, "operation", None) for one in alike):
            return Entrywise(first.operation, tuple(map(moved, *(one.args for one in alike), strict=True)), first.dtype)
        raise Unsupported("the parts of this array follow different formulas")

    return moved(*formulas)


class IndexTable:
    """For formulas of one length, a row for each entry, with the index of everything that it reads."""

    def __init__(self, formulas: Sequence[Formula]) -> None:
        self._formulas, self.length = formulas, math.prod(formulas[0].shape)
        self._columns: dict[bytes, int] = {}
        self._known: dict[str, Any] = {}
        self._reads: dict[Entries, Number | tuple[str, int | None]] = {}  # a constant, or an array's name and a column
        seen, waiting = set(), list(formulas)
        while waiting:
            if (formula := waiting.pop()) not in seen:
                seen.add(formula)
                if isinstance(formula, Entrywise):
                    waiting += formula.args
                else:
                    self._reads[formula] = self._read(formula)

    def column(self, indices: np.ndarray) -> int:
        """Return the column that holds these, which is added if there is none yet."""
        return self._columns.setdefault(np.asarray(indices, np.int32).tobytes(), len(self._columns))

    def _read(self, entries: Entries) -> Number | tuple[str, int | None]:
        name = source = entries.source
        if isinstance(source, np.ndarray) and source.size == 1:
            return constant(source.item(), entries.dtype)
        if not isinstance(source, str):
            name = next((name for name, other in self._known.items() if other is source), f"known{len(self._known)}")
            self._known[name] = source
        return name, self.column(entries.table) if entries.table.any() else None

    def shared(self) -> dict[str, Any]:
        """Return what the kernel must be given: the table, its length, and the known arrays."""
        table = np.frombuffer(b"".join(self._columns), np.int32).reshape(len(self._columns), self.length).T
        known = {name: jnp.ravel(source) for name, source in self._known.items()}
        return {"length": np.array([self.length], np.int32), "table": table, **known}

    def values(self, row: Any, memories: Mapping[str, Memory], own: Callable[[str, Any], Number]) -> list[Number]:
        """Return the formulas at the entry of this row. `own` loads from the arrays that each field has."""

        @cache
        def load(name: str, column: int | None) -> Number:
            index = 0 if column is None else row[column]
            return memories[name][index] if name in self._known else own(name, index)

        @cache
        def value(formula: Formula) -> Number:
            if isinstance(formula, Entrywise):
                return formula.operation(*map(value, formula.args))
            read = self._reads[formula]
            return read if isinstance(read, Number) else load(*read)

        return list(map(value, self._formulas))
