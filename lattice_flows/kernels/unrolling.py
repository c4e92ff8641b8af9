"""Running a JAX function on a kernel's numbers: JAX traces it, and each step is then taken entry by entry."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from lattice_flows.kernels import elementary
from lattice_flows.kernels.numbers import (
    DTYPES,
    OPERATIONS,
    Number,
    bitcast,
    compute,
    constant,
    constants,
    convert,
    each,
    in_any_lane,
    select,
    spread,
)
from lattice_flows.kernels.program import Kernel, Numbers, Unsupported
from lattice_flows.kernels.rearranging import REARRANGEMENTS

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint", "eval_jaxpr")
_IDENTITIES = ("stop_gradient", "optimization_barrier", "copy")
_KINDS = {"div": "f", "abs": "f"} | dict.fromkeys(("shift_left", "shift_right_logical", "shift_right_arithmetic"), "iu")
"""The kinds of number that an operation takes, where it does not take all. LLVM leaves n/0 undefined."""
_NO_KERNEL: Any = None  # only loops and matrix products need one
_REDUCTIONS = {"reduce_sum": "add", "reduce_max": "max", "reduce_min": "min", "reduce_and": "and", "reduce_or": "or"}


def apply(kernel: Kernel, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a JAX function on pytrees of numbers, or of NumPy arrays of numbers. The results are such arrays."""
    arrays, tree = jax.tree.flatten(jax.tree.map(lambda leaf: np.asarray(leaf, object), arguments))
    like = [jax.ShapeDtypeStruct(a.shape, a.flat[0].dtype if a.size else np.float32) for a in arrays]
    traced, results = jax.make_jaxpr(function, return_shape=True)(*jax.tree.unflatten(tree, like))
    return jax.tree.unflatten(jax.tree.structure(results), _evaluate(kernel, traced, *arrays))


def type_of(name: Any) -> jax.ShapeDtypeStruct:
    """Return the shape and the type of a trace's variable or literal."""
    return name.aval


def walk[T](
    traced: Any, arguments: Sequence[T], known: Callable[[Any], T], step: Callable[[JaxprEqn, list[T]], Sequence[T]]
) -> list[T]:
    """Run a trace on values of any kind. `known` makes one of a constant array, and `step` takes one equation."""
    jaxpr = getattr(traced, "jaxpr", traced)
    values = dict(zip(jaxpr.invars, arguments, strict=True))

    def typed(name: Any, array: Any) -> T:
        return known(array if isinstance(array, jax.Array) else np.asarray(array, type_of(name).dtype))

    def read(name: Any) -> T:
        return typed(name, name.val) if isinstance(name, Literal) else values[name]

    values |= {name: typed(name, a) for name, a in zip(jaxpr.constvars, getattr(traced, "consts", ()), strict=True)}
    for equation in jaxpr.eqns:
        inputs, name, params = list(map(read, equation.invars)), equation.primitive.name, equation.params
        if name in _CALLS:
            outputs: Sequence[T] = walk(params.get("jaxpr", params.get("call_jaxpr")), inputs, known, step)
        else:
            outputs = inputs if name in _IDENTITIES else step(equation, inputs)
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _evaluate(kernel: Kernel, traced: Any, *arguments: np.ndarray) -> list[np.ndarray]:
    return walk(traced, arguments, lambda array: constants(array, array.dtype), partial(_step, kernel))


def _step(kernel: Kernel, equation: JaxprEqn, inputs: list[np.ndarray]) -> Sequence[np.ndarray]:
    name, params = equation.primitive.name, equation.params
    if name in REARRANGEMENTS:
        return REARRANGEMENTS[name](*inputs, **params)
    if name in _REDUCTIONS:
        return [_reduced(_REDUCTIONS[name], inputs[0], params["axes"])]
    if name == "dot_general":
        return [_product(kernel, *inputs, dimension_numbers=params["dimension_numbers"])]
    if name == "cond":
        outcomes = [_evaluate(kernel, branch, *inputs[1:]) for branch in params["branches"]]
        return [each(_choose, inputs[0], *cases) for cases in zip(*outcomes, strict=True)]
    if name == "while":
        return _while(kernel, inputs, **params)
    return [each(entrywise(equation), *inputs)]


def entrywise(equation: JaxprEqn) -> Callable[..., Number]:
    """Return what an equation that acts on each entry alone does to numbers. Raise for any other."""
    name, dtype = equation.primitive.name, type_of(equation.outvars[0]).dtype
    if not all(type_of(array).dtype in DTYPES for array in (*equation.invars, *equation.outvars)):
        raise Unsupported(f"a kernel cannot compute {name} in {dtype}")
    if name in OPERATIONS and type_of(equation.invars[0]).dtype.kind in _KINDS.get(name, "biuf"):
        return partial(compute, name)
    if name in elementary.FUNCTIONS and dtype == np.float32:
        return lambda x: _evaluate(_NO_KERNEL, _traced_elementary(name), np.asarray(x, object))[0][()]
    others: dict[str, Callable[..., Number]] = {
        "add_any": partial(compute, "add"),
        "square": lambda x: x * x,
        "integer_pow": lambda x: _power(x, equation.params["y"]),
        "sign": lambda x: select(x < 0, constant(-1, dtype), select(constant(0, dtype) < x, constant(1, dtype), x)),
        "is_finite": lambda x: compute("abs", x) < math.inf,
        "select_n": _choose,
    }
    old = type_of(equation.invars[0]).dtype if equation.invars else dtype
    if old.kind != "f" or dtype.kind in "fb":  # back ends differ on a real that is too large for a whole number
        others["convert_element_type"] = lambda x: convert(x, dtype)
    if old.itemsize == dtype.itemsize:
        others["bitcast_convert_type"] = lambda x: bitcast(x, dtype)
    if name not in others:
        raise Unsupported(f"a kernel cannot compute {name} in {dtype}")
    return others[name]


@cache
def _traced_elementary(name: str) -> Any:
    return jax.make_jaxpr(elementary.FUNCTIONS[name])(np.float32(0))


def _power(x: Number, exponent: int) -> Number:
    if exponent < 0:
        return compute("div", constant(1, x.dtype), _power(x, -exponent))
    if exponent < 2:
        return x if exponent else constant(1, x.dtype)
    root = _power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def _choose(which: Number, *cases: Number) -> Number:
    if which.dtype == bool:
        return select(which, cases[1], cases[0])
    return reduce(lambda later, k: select(which < k + 1, cases[k], later), reversed(range(len(cases) - 1)), cases[-1])


def _reduced(op: str, x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    x = np.moveaxis(x, axes, range(len(axes)))
    return np.asarray(reduce(partial(each, partial(compute, op)), x.reshape(-1, *x.shape[len(axes) :])), object)


def _product(kernel: Kernel, left: np.ndarray, right: np.ndarray, *, dimension_numbers: Any) -> np.ndarray:
    """Multiply matrices. All sums advance together, so that each input is used up at once and no sum waits."""
    (left_axes, right_axes), batch_axes = dimension_numbers
    if any(batch_axes):
        raise Unsupported("a kernel cannot multiply stacks of matrices")
    left, right = (np.moveaxis(x, axes, range(len(axes))) for x, axes in ((left, left_axes), (right, right_axes)))
    terms, shape = math.prod(left.shape[: len(left_axes)]), left.shape[len(left_axes) :] + right.shape[len(left_axes) :]

    def plus_product(total: Number, a: Number, b: Number) -> Number:
        return total if a.is_constant(0) or b.is_constant(0) else kernel.place(total) + a * b

    total = constants(0, left.flat[0].dtype)
    for column, row in zip(left.reshape(terms, -1), right.reshape(terms, -1), strict=True):
        total = each(plus_product, total, column[:, None], row)
    return total.reshape(shape)


def _while(
    kernel: Kernel, inputs: list[np.ndarray], *, cond_nconsts: int, cond_jaxpr: Any, body_nconsts: int, body_jaxpr: Any
) -> list[np.ndarray]:
    """Go on while any field needs it. One that has finished keeps its state."""
    for_condition, for_body = inputs[:cond_nconsts], inputs[cond_nconsts : cond_nconsts + body_nconsts]
    start = inputs[cond_nconsts + body_nconsts :]

    def flat(arrays: Sequence[np.ndarray]) -> list[Number]:
        return [spread(number) for array in arrays for number in array.flat]

    def shaped(numbers: Numbers) -> list[np.ndarray]:
        entries = iter(numbers)
        return [each(lambda _: next(entries), array) for array in start]

    def goes_on(numbers: Numbers) -> Number:
        return _evaluate(kernel, cond_jaxpr, *for_condition, *shaped(numbers))[0][()]

    def turn(state: Numbers) -> Numbers:
        old = state[1:]
        new = flat(_evaluate(kernel, body_jaxpr, *for_body, *shaped(old)))
        new = list(map(partial(select, goes_on(old)), new, old, strict=True))
        return [in_any_lane(goes_on(new)), *new]

    return shaped(kernel.repeat(turn, [in_any_lane(goes_on(flat(start))), *flat(start)])[1:])
