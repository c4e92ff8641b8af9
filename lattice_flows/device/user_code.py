"""Calling a user's function so that it sees the present values of the variables and arrays that it reads."""

import gc
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array
from jax.tree_util import Partial


def wrapped(function: Callable[[Array], Any]) -> Callable[[Array], Array]:
    """Return a user's function as an argument that compiled functions can take."""
    return Partial(_call, function if isinstance(function, Partial) else Partial(function))


def _call(function: Callable[[Array], Any], x: Array) -> Array:
    # JAX remembers the precision in which it first saw a NumPy array for as long as any compiled code holds that
    # array, and crashes on meeting it in another. We work in float64 and users do not. So our code holds copies,
    # and if theirs holds the array, JAX must forget it.
    try:
        return _call_with_copies(function, x)
    except TypeError:
        jax.clear_caches()
    gc.collect()
    return _call_with_copies(function, x)


def _call_with_copies(function: Callable[[Array], Any], x: Array) -> Array:
    traced = jax.make_jaxpr(lambda x: jax.numpy.asarray(function(x)))(x)
    constants = [np.array(value) if isinstance(value, np.ndarray) else value for value in traced.consts]
    return jax.core.eval_jaxpr(traced.jaxpr, constants, x)[0]


def holds_user_code(tree: Any) -> bool:
    """Whether any function or module in a pytree comes from outside this package.

    Code compiled from those must not be reused: it keeps the values that their variables had when it was traced.
    """
    origins = []

    def note(node: Any) -> bool:
        if callable(node) or isinstance(node, nnx.Module):
            origins.append(getattr(node.func if isinstance(node, Partial) else node, "__module__", ""))
        return False

    jax.tree.flatten(tree, is_leaf=note)
    is_ours = (str(origin).partition(".")[0] in ("lattice_flows", "flax") for origin in origins)
    return __name__ in origins or not all(is_ours)  # whatever `wrapped` has wrapped is a user's
