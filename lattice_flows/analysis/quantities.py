"""Functions of the observables and the lattice's size, given as a name, a formula such as "xi/L", or a function."""

import ast
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from lattice_flows.analysis.table import Formula

Quantity = str | Formula
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"sqrt": np.sqrt, "log": np.log, "exp": np.exp, "abs": np.abs}


def formula_of(quantity: Quantity) -> Formula:
    """Return it as a function of a mapping. A formula is taken apart here, and never run as Python."""
    if not isinstance(quantity, str):
        return quantity
    try:
        return _compiled(ast.parse(quantity.strip().replace("^", "**"), mode="eval").body)
    except SyntaxError:
        allowed = f"names, numbers, + - * / ^ and {', '.join(_FUNCTIONS)}"
        raise ValueError(f"{quantity!r} is no formula of the observables; use {allowed}") from None


def _compiled(node: ast.expr) -> Formula:
    def applied(function: Callable[..., Any], *parts: ast.expr) -> Formula:
        arguments = list(map(_compiled, parts))
        return lambda o: function(*(np.float64(argument(o)) for argument in arguments))

    match node:
        case ast.Constant(int() | float() as number):
            return lambda o: number
        case ast.Name() | ast.Subscript():
            name = ast.unparse(node)
            return lambda o: _named(o, name)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return applied(_OPERATORS[type(op)], left, right)
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return applied(_OPERATORS[type(op)], operand)
        case ast.Call(ast.Name(called), [argument], []) if called in _FUNCTIONS:
            return applied(_FUNCTIONS[called], argument)
    raise SyntaxError


def _named(values: Mapping[str, Any], name: str) -> Any:
    try:
        return values[name]
    except KeyError:
        raise ValueError(f"the scan has no observable {name!r}; choose from {', '.join(values)}") from None


def title_of(quantity: Quantity) -> str:
    """Return what stands on a figure's axis."""
    return quantity if isinstance(quantity, str) else getattr(quantity, "__name__", "").replace("<lambda>", "")
