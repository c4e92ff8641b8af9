"""Local maps of fields, such as a leapfrog step, made once or many times by one kernel.

All arrays end in the batch, whose fields a map treats alike, and its results have one shape. Unless they are all local,
in the sense of `following`, XLA runs it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lattice_flows.kernels.backend import Backend, Blank, beats_xla
from lattice_flows.kernels.following import Value, follow_call
from lattice_flows.kernels.formulas import Formula, IndexTable
from lattice_flows.kernels.numbers import Number, compute, constant
from lattice_flows.kernels.program import Kernel, Memory, Numbers


def mapped(backend: Backend | None, function: Callable[..., Sequence[Array]], *arguments: Array) -> Sequence[Array]:
    """Return function(*arguments), whose results are numbers and not flags."""
    arrays = {f"argument{k}": array for k, array in enumerate(arguments)}
    if not beats_xla(backend) or not (formulas := _formulas(function, arrays)):
        return function(*arguments)
    once, batch = _Once(formulas), arguments[0].shape[-1]
    blank = {f"result{k}": Blank((once.table.length, batch), one.dtype) for k, one in enumerate(formulas)}
    results = backend.launch(once, [1], shared=once.table.shared(), read=_as_rows(arrays), changed=blank)
    return [result.reshape(*formulas[0].shape[:-1], batch) for result in results]


def repeated(
    backend: Backend | None,
    count: Array,
    function: Callable[..., Sequence[Array]],
    state: Sequence[Array],
    fixed: Array,
) -> tuple[Array, ...]:
    """Replace the state by function(*state, fixed), `count` times."""
    arrays = {f"state{k}": array for k, array in enumerate(state)} | {"fixed": fixed}
    if not beats_xla(backend) or not (formulas := _formulas(function, arrays)):
        return jax.lax.fori_loop(0, count, lambda _, state: tuple(function(*state, fixed)), tuple(state))
    turns, rows = _Turns(formulas), _as_rows(arrays)
    read = {"fixed": rows.pop("fixed")}
    shared = turns.table.shared() | {"count": jnp.asarray(count, np.int32)[None]}
    twice = {name: jnp.concatenate([array, array]) for name, array in rows.items()}
    results = backend.launch(turns, [1], shared=shared, read=read, changed=twice)
    return tuple(result[: turns.table.length].reshape(state[0].shape) for result in results)


def _as_rows(arrays: dict[str, Array]) -> dict[str, Array]:
    return {name: array.reshape(-1, array.shape[-1]) for name, array in arrays.items()}


def _formulas(function: Callable[..., Sequence[Array]], arrays: dict[str, Array]) -> list[Formula]:
    """Return one for each result, or none at all."""
    one_field = [Value.of_argument(name, (*array.shape[:-1], 1), array.dtype) for name, array in arrays.items()]
    results, _ = follow_call(function, one_field) or ([], None)
    formulas = [result.formula for result in results if result.formula]
    return formulas if len(formulas) == len(results) else []


class _Once:
    __hash__ = None  # type: ignore[assignment]  # it holds traced arrays, which no cache may keep

    def __init__(self, formulas: Sequence[Formula]) -> None:
        self.table = IndexTable(formulas)

    def __call__(self, kernel: Kernel, **memories: Memory) -> None:
        def one_entry(n: Number, _: Numbers) -> None:
            values = self.table.values(memories["table"][n], memories, lambda name, index: memories[name][index])
            for k, value in enumerate(values):
                memories[f"result{k}"][n] = value

        kernel.loop(memories["length"][0], one_entry)


class _Turns(_Once):
    """Each array is held twice. A turn reads one copy and writes the other, so no site sees a neighbour's new value."""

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
