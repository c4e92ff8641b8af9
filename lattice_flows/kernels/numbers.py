"""The values in a kernel. Each is one operation on others, and is computed only if something needs it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

BOOL, INDEX = np.dtype(bool), np.dtype(np.int32)
DTYPES = tuple(map(np.dtype, ("bool", "int32", "int64", "uint32", "float32", "float64")))
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")

OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": np.left_shift,
    "shift_right_logical": lambda a, b: a.view(f"u{a.itemsize}") >> b,
    "shift_right_arithmetic": lambda a, b: a.view(f"i{a.itemsize}") >> b,
}
"""The arithmetic that every back end has, by JAX's names, with what it gives for constants."""


@dataclass(frozen=True, eq=False, slots=True)
class Number:
    """One that `varies` has a value for each field. Any other, such as a weight or an index, is the same for all."""

    op: str
    args: tuple[Number, ...]
    dtype: np.dtype
    varies: bool
    detail: Any = None  # such as a constant's value

    def __add__(self, other: Any) -> Number:
        return compute("add", self, self._like(other))

    def __sub__(self, other: Any) -> Number:
        return compute("sub", self, self._like(other))

    def __mul__(self, other: Any) -> Number:
        return compute("mul", self, self._like(other))

    def __lt__(self, other: Any) -> Number:
        return compute("lt", self, self._like(other))

    __radd__, __rmul__ = __add__, __mul__

    def at_most(self, other: Any) -> Number:
        return compute("min", self, self._like(other))

    def _like(self, other: Any) -> Number:
        return other if isinstance(other, Number) else constant(other, self.dtype)

    def is_constant(self, value: float) -> bool:
        return self.op == "constant" and self.detail == value


def constant(value: Any, dtype: DTypeLike) -> Number:
    return Number("constant", (), np.dtype(dtype), False, np.asarray(value).astype(dtype)[()])


def compute(op: str, *args: Number) -> Number:
    """Apply one of the OPERATIONS. What is known already is worked out at once."""
    dtype = BOOL if op in COMPARISONS else args[0].dtype
    if all(arg.op == "constant" for arg in args):
        with np.errstate(all="ignore"):
            return constant(OPERATIONS[op](*(arg.detail for arg in args)), dtype)
    neutral = {"add": 0, "sub": 0, "mul": 1, "div": 1}.get(op)
    if neutral is not None and args[1].is_constant(neutral):
        return args[0]
    if neutral is not None and op in ("add", "mul") and args[0].is_constant(neutral):
        return args[1]
    return Number(op, args, dtype, any(arg.varies for arg in args))


def select(choice: Number, if_true: Number, if_false: Number) -> Number:
    if choice.op == "constant":
        return if_true if choice.detail else if_false
    args = choice, if_true, if_false
    return Number("select", args, if_true.dtype, any(arg.varies for arg in args))


def convert(number: Number, dtype: DTypeLike) -> Number:
    if number.op == "constant":
        return constant(number.detail, dtype)
    if dtype == BOOL:
        return compute("ne", number, constant(0, number.dtype))
    return number if number.dtype == dtype else Number("convert", (number,), np.dtype(dtype), number.varies)


def bitcast(number: Number, dtype: DTypeLike) -> Number:
    if number.op == "constant":
        return constant(number.detail.view(dtype), dtype)
    return Number("bitcast", (number,), np.dtype(dtype), number.varies)


def spread(number: Number) -> Number:
    """Give each field its own copy."""
    return number if number.varies else Number("spread", (number,), number.dtype, True)


def in_any_lane(flag: Number) -> Number:
    return Number("any", (flag,), BOOL, False) if flag.varies else flag


def over_lanes(number: Number) -> Number:
    """Return the sum over the fields that the kernel is working on."""
    return Number("total", (number,), number.dtype, False)


def each(function: Callable[..., Number], *arrays: Any) -> np.ndarray:
    """Apply a function to every entry of NumPy arrays, which are broadcast, and return an array of numbers."""
    entries = np.broadcast(*arrays)
    return np.array([function(*entry) for entry in entries], object).reshape(entries.shape)


def constants(values: Any, dtype: DTypeLike) -> np.ndarray:
    return each(lambda value: constant(value, dtype), np.asarray(values))
