"""Arrays whose entries all follow one formula, and the kernel that adds them up."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from lattice_flows.kernels.backend import Backend
from lattice_flows.kernels.numbers import Number, constant, convert
from lattice_flows.kernels.program import Kernel, Memory, Numbers, Unsupported

# Each step of a smearing multiplies a formula's length by the number of neighbours, and XLA then does better.
_MAX_PARTS = 1000
_MAX_ENTRIES = 2**27  # of all its parts together


@dataclass(frozen=True, eq=False)
class Entries:
    """Entries of an array that all fields share, or with None of the field itself, by their flat indices."""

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


def add_up(backend: Backend, sums: Sequence[Sum], fields: Array) -> list[Array]:
    """Return each sum as (entry, batch), of fields given as (site, batch). Those of equal length share one pass."""
    found: dict[Sum, Array] = {}
    for length in sorted({math.prod(one.formula.shape) for one in sums}):
        together = [one for one in sums if math.prod(one.formula.shape) == length]
        found.update(zip(together, _Pass(together, length).launch(backend, fields), strict=True))
    return [found[one] for one in sums]


class _Pass:
    """A loop over the entries. A table has a row for each, which says what it reads and where it is added."""

    __hash__ = None  # type: ignore[assignment]  # it holds traced arrays, which no cache may keep

    def __init__(self, sums: Sequence[Sum], length: int) -> None:
        self._sums, self._length = sums, length
        self._columns: dict[bytes, int] = {}
        self._shared: dict[str, Any] = {}
        self._reads: dict[Entries, Callable[[Any, Any], Number]] = {}
        self._goals = [self._goal(one) for one in sums]
        for one in sums:
            self._note_reads(one.formula, set())

    def _column(self, table: np.ndarray) -> int:
        return self._columns.setdefault(np.asarray(table, np.int32).tobytes(), len(self._columns))

    def _goal(self, one: Sum) -> tuple[int, int | None]:
        """Return the number of results, and if there are several, the column that says which one an entry joins."""
        kept = [1 if axis in one.axes else side for axis, side in enumerate(one.formula.shape)]
        places = np.broadcast_to(np.arange(math.prod(kept)).reshape(kept), one.formula.shape)
        return math.prod(kept), self._column(places) if math.prod(kept) > 1 else None

    def _note_reads(self, formula: Formula, seen: set[Formula]) -> None:
        if formula in seen:
            return
        seen.add(formula)
        if isinstance(formula, Entrywise):
            for arg in formula.args:
                self._note_reads(arg, seen)
        elif isinstance(formula.source, np.ndarray) and formula.source.size == 1:
            self._reads[formula] = lambda row, memories: constant(formula.source.item(), formula.dtype)
        else:
            name = "fields" if formula.source is None else self._name_of(formula.source)
            column = self._column(formula.table) if formula.table.any() else None
            self._reads[formula] = lambda row, memories: memories[name][0 if column is None else row[column]]

    def _name_of(self, source: Any) -> str:
        name = next((name for name, other in self._shared.items() if other is source), f"known{len(self._shared)}")
        self._shared[name] = source
        return name

    def launch(self, backend: Backend, fields: Array) -> list[Array]:
        table = np.frombuffer(b"".join(self._columns), np.int32).reshape(len(self._columns), self._length).T
        shared: dict[str, Any] = {"length": np.array([self._length], np.int32), "table": table}
        shared |= {name: jnp.ravel(source) for name, source in self._shared.items()}
        totals = {
            f"total{k}": jnp.zeros((count, fields.shape[1]), one.formula.dtype)
            for k, (one, (count, _)) in enumerate(zip(self._sums, self._goals, strict=True))
        }
        return backend.launch(self, [1], shared=shared, read={"fields": fields}, changed=totals)

    def __call__(self, kernel: Kernel, **memories: Memory) -> None:
        """A whole sum stays in a register, and reals are added there in float64. A partial one is added in memory."""
        whole = [k for k, (_, column) in enumerate(self._goals) if column is None]
        dtypes = [one.formula.dtype for one in self._sums]

        def one_entry(n: Number, totals: Numbers) -> Numbers:
            row = memories["table"][n]

            @cache
            def value(formula: Formula) -> Number:
                if isinstance(formula, Entries):
                    return self._reads[formula](row, memories)
                return formula.operation(*map(value, formula.args))

            terms = [value(one.formula) for one in self._sums]
            for k, (_, column) in enumerate(self._goals):
                if column is not None:
                    memories[f"total{k}"].add(row[column], terms[k])
            return [total + convert(terms[k], total.dtype) for k, total in zip(whole, totals, strict=True)]

        zeros = [constant(0, np.float64 if dtypes[k].kind == "f" else dtypes[k]) for k in whole]
        for k, total in zip(whole, kernel.loop(memories["length"][0], one_entry, zeros), strict=True):
            memories[f"total{k}"][0] = convert(total, dtypes[k])
