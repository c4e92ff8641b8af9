"""Any function of whole fields, with its sums over the sites made by one kernel in a single pass.

JAX traces the function for one field. Each array in that trace is then one of three kinds:

    known      It does not depend on the field, as a coupling does not.
    local      Each entry follows from a few entries of the field and of known arrays, by the same formula everywhere.
               A roll or a slice only changes the tables that say which entries those are.
    later      Anything else, such as a sum of a local array, and whatever is made of that.

A local array is never stored. The kernel adds it up, and JAX computes the rest from those sums. So an action or an
observable needs no special form: what is not understood here simply stays with XLA.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Literal

from lattice_flows.device.arrays import batch_last
from lattice_flows.kernels.backend import Backend
from lattice_flows.kernels.formulas import Entries, Entrywise, Formula, Sum, add_up, rearranged
from lattice_flows.kernels.numbers import Number
from lattice_flows.kernels.program import Unsupported
from lattice_flows.kernels.rearranging import REARRANGEMENTS
from lattice_flows.kernels.unrolling import IDENTITIES, called_by, entrywise, type_of


@dataclass(frozen=True, eq=False)
class _Value:
    """An array of the trace: output number `place` of an equation."""

    shape: tuple[int, ...]
    equation: JaxprEqn | None = None
    inputs: Sequence[_Value] = ()
    place: int = 0
    known: Any = None
    formula: Formula | None = None  # of a local array; a known one has one too, so that it can join in
    as_sum: Sum | None = None


def with_fused_sums[T](backend: Backend | None, function: Callable[[Array], T], phi: Array) -> T:
    """Return function(phi), for a function that treats each field of the batch alike. It cannot be differentiated."""
    if backend is None or backend.trusts_xla:
        return function(phi)
    shape = (1, *phi.shape[1:])
    traced, like = jax.make_jaxpr(function, return_shape=True)(jax.ShapeDtypeStruct(shape, phi.dtype))
    if traced.effects:  # such as printing, which must neither be dropped nor happen twice
        return function(phi)
    start = _Value(shape, formula=Entries(None, np.arange(math.prod(shape)).reshape(shape), phi.dtype))
    results = _follow(traced, [start])
    wanted = _sums_behind(results)
    sums = add_up(backend, [value.as_sum for value in wanted if value.as_sum], batch_last(phi).reshape(-1, len(phi)))

    def the_rest(one_field: Array, its_sums: list[Array]) -> list[Array]:
        found = {start: one_field[None]} | {v: s.reshape(v.shape) for v, s in zip(wanted, its_sums, strict=True)}

        def computed(value: _Value) -> Any:
            if value.known is None and value not in found:
                found[value] = _bind(value.equation, map(computed, value.inputs))[value.place]
            return found.get(value, value.known)

        return [computed(value)[0] for value in results]

    return jax.tree.unflatten(jax.tree.structure(like), jax.vmap(the_rest, (0, 1))(phi, sums))


def _bind(equation: Any, inputs: Any) -> Sequence[Any]:
    results = equation.primitive.bind(*inputs, **equation.params)
    return results if equation.primitive.multiple_results else [results]


def _follow(traced: Any, arguments: Sequence[_Value]) -> list[_Value]:
    """Find out the kind of each array in a trace, and return its results."""
    jaxpr = getattr(traced, "jaxpr", traced)
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    values |= dict(zip(jaxpr.constvars, map(_known, getattr(traced, "consts", ())), strict=True))

    def read(name: Any) -> _Value:
        return _known(np.asarray(name.val, type_of(name).dtype)) if isinstance(name, Literal) else values[name]

    for equation in jaxpr.eqns:
        inputs, called = list(map(read, equation.invars)), called_by(equation)
        outputs = _outputs(equation, inputs) if called is None else _follow(called, inputs)
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _known(array: Any) -> _Value:
    array = array if hasattr(array, "dtype") else np.asarray(array)
    fits = array.dtype in (np.float32, np.float64, np.int32, np.int64)
    formula = Entries(array, np.arange(array.size).reshape(array.shape), array.dtype) if fits else None
    return _Value(array.shape, known=array, formula=formula)


def _outputs(equation: JaxprEqn, inputs: list[_Value]) -> list[_Value]:
    if equation.primitive.name in IDENTITIES:
        return inputs
    name, is_known = equation.primitive.name, all(value.known is not None for value in inputs)
    if is_known:
        outputs = list(map(_known, _bind(equation, (value.known for value in inputs))))
    else:
        outputs = [_Value(type_of(out).shape, equation, inputs, k) for k, out in enumerate(equation.outvars)]
    formulas = [value.formula for value in inputs if value.formula and math.prod(value.shape)]
    if len(formulas) < len(inputs) or not outputs:
        return outputs
    try:
        if name in REARRANGEMENTS:
            return [replace(output, formula=_moved(equation, formulas, k)) for k, output in enumerate(outputs)]
        return outputs if is_known else [_computed(equation, formulas, outputs[0])]
    except Unsupported:  # they are of the kind "later"
        return outputs


def _moved(equation: JaxprEqn, formulas: list[Formula], place: int) -> Formula:
    """Return the formula of one output of an equation that only moves entries."""
    if (name := equation.primitive.name) == "pad":
        raise Unsupported("padding follows no formula of the field")
    return rearranged(formulas, lambda *tables: REARRANGEMENTS[name](*tables, **equation.params)[place])


def _computed(equation: JaxprEqn, formulas: list[Formula], output: _Value) -> _Value:
    """Return the output of an equation on local arrays as a sum, or as a local array."""
    name, params, dtype = equation.primitive.name, equation.params, type_of(equation.outvars[0]).dtype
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


def _sums_behind(results: list[_Value]) -> list[_Value]:
    """Return the sums that the results need."""
    seen, waiting = dict.fromkeys(results), list(results)
    while waiting:
        value = waiting.pop()
        new = [] if value.as_sum else [earlier for earlier in value.inputs if earlier not in seen]
        seen |= dict.fromkeys(new)
        waiting += new
    return [value for value in seen if value.as_sum]
