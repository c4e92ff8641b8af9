"""A local map of fields, such as a leapfrog step, repeated many times by one kernel.

Each array is held twice. A turn reads one copy and writes the other, so that no site sees a neighbour's new value.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lattice_flows.kernels.backend import Backend
from lattice_flows.kernels.following import Value, follow
from lattice_flows.kernels.formulas import Formula, IndexTable
from lattice_flows.kernels.numbers import Number, compute, constant
from lattice_flows.kernels.program import Kernel, Memory, Numbers


def repeated(
    backend: Backend | None,
    count: Array,
    function: Callable[..., Sequence[Array]],
    state: Sequence[Array],
    fixed: Array,
) -> tuple[Array, ...]:
    """Replace the state by function(*state, fixed), `count` times.

    All arrays end in the batch, whose fields the function treats alike. Those of the state have one shape. Unless all
    its results are local, in the sense of `following`, XLA runs it.
    """
    arrays = {f"state{k}": array for k, array in enumerate(state)} | {"fixed": fixed}
    formulas = _formulas(function, arrays) if backend and not backend.trusts_xla else None
    if not backend or not formulas:
        return jax.lax.fori_loop(0, count, lambda _, state: tuple(function(*state, fixed)), tuple(state))
    turns, rows = _Turns(formulas), {name: array.reshape(-1, array.shape[-1]) for name, array in arrays.items()}
    read = {"fixed": rows.pop("fixed")}
    shared = turns.table.shared() | {"count": jnp.asarray(count, np.int32)[None]}
    twice = {name: jnp.concatenate([array, array]) for name, array in rows.items()}
    results = backend.launch(turns, [1], shared=shared, read=read, changed=twice)
    return tuple(result[: turns.table.length].reshape(state[0].shape) for result in results)


def _formulas(function: Callable[..., Sequence[Array]], arrays: dict[str, Array]) -> list[Formula] | None:
    like = {name: jax.ShapeDtypeStruct((*array.shape[:-1], 1), array.dtype) for name, array in arrays.items()}
    traced = jax.make_jaxpr(function)(*like.values())
    if traced.effects:
        return None
    results = follow(traced, [Value.of_argument(name, one.shape, one.dtype) for name, one in like.items()])
    formulas = [result.formula for result in results if result.formula]
    return formulas if len(formulas) == len(results) else None


class _Turns:
    __hash__ = None  # type: ignore[assignment]  # it holds traced arrays, which no cache may keep

    def __init__(self, formulas: Sequence[Formula]) -> None:
        self.table = IndexTable(formulas)

    def __call__(self, kernel: Kernel, **memories: Memory) -> None:
        count, length = memories["count"][0], memories["length"][0]

        def turn(number: Number, _: Numbers) -> None:
            # Both copies begin alike, so the turns can be arranged for the last to write the first.
            old = compute("and", count - number, constant(1, np.int32)) * length
            new = length - old

            def own(name: str, index: Any) -> Number:
                return memories[name][index if name == "fixed" else old + index]

            def one_entry(n: Number, _: Numbers) -> None:
                for k, value in enumerate(self.table.values(memories["table"][n], memories, own)):
                    memories[f"state{k}"][new + n] = value

            kernel.loop(length, one_entry)

        kernel.loop(count, turn)
