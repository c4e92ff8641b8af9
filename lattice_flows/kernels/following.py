"""Following a traced function of one field, to find out which of its arrays a kernel can compute.

Each array in the trace is one of three kinds:

    known      It does not depend on the field, as a coupling does not.
    local      Each entry follows from a few entries of the field and of known arrays, by the same formula everywhere.
               A roll or a slice only changes the tables that say which entries those are.
    later      Anything else, such as a sum of a local array, and whatever is made of that.

So an action or an observable needs no special form: what is not understood here simply stays with XLA.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from lattice_flows.kernels.formulas import Entries, Entrywise, Formula, Sum, rearranged
from lattice_flows.kernels.numbers import Number
from lattice_flows.kernels.program import Unsupported
from lattice_flows.kernels.rearranging import REARRANGEMENTS
from lattice_flows.kernels.unrolling import entrywise, type_of, walk


@dataclass(frozen=True, eq=False)
class Value:
    """An array of the trace: output number `place` of an equation."""

    shape: tuple[int, ...]
    equation: JaxprEqn | None = None
    inputs: Sequence[Value] = ()
    place: int = 0
    known: Any = None
    formula: Formula | None = None  # of a local array; a known one has one too, so that it can join in
    as_sum: Sum | None = None
    padded: tuple[Formula, np.ndarray] | None = None  # a formula, and where it holds; elsewhere the array is 0

    @classmethod
    def of_argument(cls, name: str, shape: tuple[int, ...], dtype: np.dtype) -> Value:
        """Return an array of which each field has its own, and which a kernel gets under this name."""
        return cls(shape, formula=Entries(name, np.arange(math.prod(shape)).reshape(shape), dtype))


def bind(equation: Any, inputs: Any) -> Sequence[Any]:
    results = equation.primitive.bind(*inputs, **equation.params)
    return results if equation.primitive.multiple_results else [results]


def follow_call(function: Callable[..., Any], arguments: Sequence[Value]) -> tuple[list[Value], Any] | None:
    """Find out the kind of each array in a call. Return its results as a list, and the structure of their pytree.

    Return None if it has effects, such as printing, which must neither be dropped nor happen twice.
    """
    like = [jax.ShapeDtypeStruct(value.shape, value.formula.dtype) for value in arguments if value.formula]
    traced, results = jax.make_jaxpr(function, return_shape=True)(*like)
    return None if traced.effects else (walk(traced, arguments, _known, _outputs), jax.tree.structure(results))


def _known(array: Any) -> Value:
    array = array if hasattr(array, "dtype") else np.asarray(array)
    fits = array.dtype in (np.float32, np.float64, np.int32, np.int64)
    formula = Entries(array, np.arange(array.size).reshape(array.shape), array.dtype) if fits else None
    return Value(array.shape, known=array, formula=formula)


def _outputs(equation: JaxprEqn, inputs: list[Value]) -> list[Value]:
    name, is_known = equation.primitive.name, all(value.known is not None for value in inputs)
    if is_known:
        outputs = list(map(_known, bind(equation, (value.known for value in inputs))))
    else:
        outputs = [Value(type_of(out).shape, equation, inputs, k) for k, out in enumerate(equation.outvars)]
    if name == "add_any" and inputs[0].padded and inputs[1].padded:
        return [_joined(inputs[0].padded, inputs[1].padded, outputs[0])]
    formulas = [value.formula for value in inputs if value.formula and math.prod(value.shape)]
    if len(formulas) < len(inputs) or not outputs:
        return outputs
    try:
        if name == "pad":
            return [replace(outputs[0], padded=_padded(equation, formulas[0], filling=inputs[1].known))]
        if name in REARRANGEMENTS:
            return [replace(output, formula=_moved(equation, formulas, k)) for k, output in enumerate(outputs)]
        return outputs if is_known else [_computed(equation, formulas, outputs[0])]
    except Unsupported:  # they are of the kind "later"
        return outputs


def _moved(equation: JaxprEqn, formulas: list[Formula], place: int) -> Formula:
    """Return the formula of one output of an equation that only moves entries."""
    move = REARRANGEMENTS[equation.primitive.name]
    return rearranged(formulas, lambda *tables: move(*tables, **equation.params)[place])


def _padded(equation: JaxprEqn, formula: Formula, filling: Any) -> tuple[Formula, np.ndarray]:
    if not isinstance(filling, np.ndarray) or filling != 0:
        raise Unsupported("padding follows no formula of the field")

    def pad(table: np.ndarray) -> np.ndarray:
        return REARRANGEMENTS["pad"](table, np.zeros((), table.dtype), **equation.params)[0]

    return rearranged([formula], pad), pad(np.ones(formula.shape, bool))


def _joined(first: tuple[Formula, np.ndarray], second: tuple[Formula, np.ndarray], output: Value) -> Value:
    """The gradient of a roll comes as the sum of two padded arrays, each of which fills the other's gap."""
    with suppress(Unsupported):
        if (first[1] != second[1]).all():
            return replace(output, formula=rearranged([first[0], second[0]], lambda a, b: np.where(first[1], a, b)))
    return output


def _computed(equation: JaxprEqn, formulas: list[Formula], output: Value) -> Value:
    """Return the output of an equation on local arrays as a sum, or as a local array."""
    name, params, dtype = equation.primitive.name, equation.params, type_of(equation.outvars[0]).dtype
    if name == "reduce_sum" and math.prod(output.shape) == math.prod(formulas[0].shape):  # each sum has one term
        return replace(output, formula=rearranged(formulas, lambda table: table.reshape(output.shape)))
    if name == "reduce_sum":
        return replace(output, as_sum=Sum(formulas[0], params["axes"]))
    if name == "dot_general":
        return replace(output, as_sum=_as_sum(*formulas, dtype=dtype, axes=params["dimension_numbers"]))
    operation = entrywise(equation)
    return replace(output, formula=Entrywise(operation, tuple(_widened(f, output.shape) for f in formulas), dtype))


def _widened(formula: Formula, shape: tuple[int, ...]) -> Formula:
    return formula if formula.shape == shape else rearranged([formula], partial(np.broadcast_to, shape=shape))


def _as_sum(left: Formula, right: Formula, *, dtype: np.dtype, axes: Any) -> Sum:
    """Write a vector times an array, along that one's first axis, as a sum."""
    if axes != (((0,), (0,)), ((), ())) or len(left.shape) != 1 or not left.dtype == right.dtype == dtype:
        raise Unsupported("a product of matrices is no sum over the sites")
    left = rearranged([left], lambda table: np.broadcast_to(table, right.shape[::-1]).T)
    return Sum(Entrywise(Number.__mul__, (left, right), dtype), (0,))
