"""The checks that every layer must pass, for your own layers too."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

_STEP = 1e-6  # of a central difference in float64, whose rounding and truncation errors are then both near 10⁻¹⁰
_BothWays = Callable[[list[Array], Array, Array], tuple[Array, ...]]
"""(weights, x, y) -> the image of x and its log-determinant, and the preimage of y and its log-determinant."""


class Errors(NamedTuple):
    """The worst error of each check, relative to the size of its value where that exceeds 1."""

    round_trip: float
    log_det: float
    gradient: float


def check_layer(layer: Any, x: ArrayLike, *, tolerance: float | None = None) -> Errors:
    """Raise an AssertionError unless a layer is a sound bijection at the points `x`; return the errors found.

    `layer` is a pytree or an nnx module with `forward` and `inverse`, each of which returns the image and the
    log-determinant: elementwise, or one for each entry of the leading axis. In the precision of `x`, the inverse
    must undo the map and its log-determinant, that must match autodiff, and all gradients must be finite. In float64,
    the gradients must match finite differences. `tolerance` is 10⁻³ in float32 and 10⁻⁶ in float64 by default.
    """
    x = np.asarray(x)
    tolerance = tolerance or (1e-6 if x.dtype == np.float64 else 1e-3)
    weights, both_ways = _as_function(layer)
    with jax.enable_x64(True):
        examined = jax.jit(partial(_examine, both_ways))([w.astype(x.dtype) for w in weights], x)
        (y, log_det, back, back_log_det), true_log_det, gradients = jax.device_get(examined)
        finite = all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
        errors = Errors(
            round_trip=max(_worst(back, x), _worst(-back_log_det, log_det)),
            log_det=_worst(log_det, true_log_det),
            gradient=_against_differences(both_ways, (weights, x.astype(float), y.astype(float))) if finite else np.inf,
        )
    for name, error in errors._asdict().items():
        if error > tolerance:
            raise AssertionError(f"{type(layer).__name__} fails the {name} check by {error:.2g}, above {tolerance:g}")
    return errors


def _as_function(layer: Any) -> tuple[list[np.ndarray], _BothWays]:
    """Return a layer's real arrays, and the layer as a function of those."""
    leaves, tree = jax.tree.flatten(layer)
    real = [k for k, leaf in enumerate(leaves) if np.issubdtype(np.asarray(leaf).dtype, np.floating)]

    def both_ways(weights: list[Array], x: Array, y: Array) -> tuple[Array, ...]:
        given = dict(zip(real, weights, strict=True))
        rebuilt = jax.tree.unflatten(tree, [given.get(k, leaf) for k, leaf in enumerate(leaves)])
        return *rebuilt.forward(x), *rebuilt.inverse(y)

    return [np.asarray(leaves[k], float) for k in real], both_ways


def _examine(both_ways: _BothWays, weights: list[Array], x: Array) -> tuple[Any, Array, Any]:
    """Return the results of a round trip, the log-determinant by autodiff, and the gradients of all results."""

    def forward(x: Array) -> Array:
        return both_ways(weights, x, x)[0]

    results, pullback = jax.vjp(both_ways, weights, x, forward(x))
    log_det = results[1]
    size = 1 if log_det.shape == x.shape else x[0].size  # of the vectors that the map acts on
    units = jnp.tile(jnp.eye(size, dtype=x.dtype), x.size // size).reshape(size, *x.shape)
    columns = jax.vmap(lambda unit: jax.jvp(forward, (x,), (unit,))[1])(units)
    jacobians = columns.reshape(size, -1, size).swapaxes(0, 1)
    true_log_det = jnp.log(abs(jacobians)) if size == 1 else jax.lax.map(_log_volume, jacobians)
    return results, true_log_det.reshape(log_det.shape), pullback(jax.tree.map(jnp.ones_like, results))


def _against_differences(both_ways: _BothWays, point: tuple[Any, ...]) -> float:
    """Return the worst error of the results' slopes along one random direction in all arguments."""
    rng = np.random.default_rng(0)
    direction = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), point)
    with_slopes = jax.jit(lambda point: jax.jvp(both_ways, point, direction))

    def at(step: float) -> Any:
        return jax.device_get(with_slopes(jax.tree.map(lambda a, b: a + step * b, point, direction)))

    (below, _), (_, slopes), (above, _) = at(-_STEP), at(0.0), at(_STEP)
    return max(_worst(slope, (b - a) / (2 * _STEP)) for slope, a, b in zip(slopes, below, above, strict=True))


def _log_volume(jacobian: Array) -> Array:
    return jnp.linalg.slogdet(jacobian)[1]


def _worst(found: np.ndarray, expected: np.ndarray) -> float:
    with np.errstate(invalid="ignore"):
        return float(
            np.nan_to_num(abs(found - expected) / np.maximum(abs(expected), 1), nan=np.inf, posinf=np.inf).max()
        )
