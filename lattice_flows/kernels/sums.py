"""Any function of whole fields, with its sums over the sites made by one kernel in a single pass.

A local array, in the sense of `following`, is never stored. The kernel adds it up, and JAX computes the rest from those
sums.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lattice_flows.device.arrays import batch_last
from lattice_flows.kernels.backend import Backend, beats_xla
from lattice_flows.kernels.following import Value, bind, follow_call
from lattice_flows.kernels.formulas import IndexTable, Sum
from lattice_flows.kernels.numbers import Number, constant, convert
from lattice_flows.kernels.program import Kernel, Memory, Numbers


def with_fused_sums[T](backend: Backend | None, function: Callable[[Array], T], phi: Array) -> T:
    """Return function(phi), for a function that treats each field of the batch alike. It cannot be differentiated."""
    start = Value.of_argument("fields", (1, *phi.shape[1:]), phi.dtype)
    if not beats_xla(backend) or (followed := follow_call(function, [start])) is None:
        return function(phi)
    results, tree = followed
    wanted = _sums_behind(results)
    sums = add_up(backend, [value.as_sum for value in wanted if value.as_sum], batch_last(phi).reshape(-1, len(phi)))

    def the_rest(one_field: Array, its_sums: list[Array]) -> list[Array]:
        found = {start: one_field[None]} | {v: s.reshape(v.shape) for v, s in zip(wanted, its_sums, strict=True)}

        def computed(value: Value) -> Any:
            if value.known is None and value not in found:
                found[value] = bind(value.equation, map(computed, value.inputs))[value.place]
            return found.get(value, value.known)

        return [computed(value)[0] for value in results]

    return tree.unflatten(jax.vmap(the_rest, (0, 1))(phi, sums))


def _sums_behind(results: list[Value]) -> list[Value]:
    """Return the sums that the results need."""
    seen, waiting = dict.fromkeys(results), list(results)
    while waiting:
        value = waiting.pop()
        new = [] if value.as_sum else [earlier for earlier in value.inputs if earlier not in seen]
        seen |= dict.fromkeys(new)
        waiting += new
    return [value for value in seen if value.as_sum]


def add_up(backend: Backend, sums: Sequence[Sum], fields: Array) -> list[Array]:
    """Return each sum as (entry, batch), of fields given as (site, batch). Those of equal length share one pass."""
    found: dict[Sum, Array] = {}
    for length in sorted({math.prod(one.formula.shape) for one in sums}):
        together = [one for one in sums if math.prod(one.formula.shape) == length]
        found.update(zip(together, _Pass(together).launch(backend, fields), strict=True))
    return [found[one] for one in sums]


class _Pass:
    """A loop over the entries. Their table also says to which result of a partial sum each is added."""

    __hash__ = None  # type: ignore[assignment]  # it holds traced arrays, which no cache may keep

    def __init__(self, sums: Sequence[Sum]) -> None:
        self._sums, self._table = sums, IndexTable([one.formula for one in sums])
        self._goals = [self._goal(one) for one in sums]

    def _goal(self, one: Sum) -> tuple[int, int | None]:
        """Return the number of results, and if there are several, the column that says which one an entry joins."""
        kept = [1 if axis in one.axes else side for axis, side in enumerate(one.formula.shape)]
        places = np.broadcast_to(np.arange(math.prod(kept)).reshape(kept), one.formula.shape)
        return math.prod(kept), self._table.column(places) if math.prod(kept) > 1 else None

    def launch(self, backend: Backend, fields: Array) -> list[Array]:
        totals = {
            f"total{k}": jnp.zeros((count, fields.shape[1]), one.formula.dtype)
            for k, (one, (count, _)) in enumerate(zip(self._sums, self._goals, strict=True))
        }
        return backend.launch(self, [1], shared=self._table.shared(), read={"fields": fields}, changed=totals)

    def __call__(self, kernel: Kernel, **memories: Memory) -> None:
        """A whole sum stays in a register, and reals are added there in float64. A partial one is added in memory."""
        whole = [k for k, (_, column) in enumerate(self._goals) if column is None]
        dtypes = [one.formula.dtype for one in self._sums]

        def one_entry(n: Number, totals: Numbers) -> Numbers:
            row = memories["table"][n]
            terms = self._table.values(row, memories, lambda name, index: memories[name][index])
            for k, (_, column) in enumerate(self._goals):
                if column is not None:
                    memories[f"total{k}"].add(row[column], terms[k])
            return [total + convert(terms[k], total.dtype) for k, total in zip(whole, totals, strict=True)]

        zeros = [constant(0, np.float64 if dtypes[k].kind == "f" else dtypes[k]) for k in whole]
        for k, total in zip(whole, kernel.loop(memories["length"][0], one_entry, zeros), strict=True):
            memories[f"total{k}"][0] = convert(total, dtypes[k])
