"""The checks that every layer must pass, for your own layers too."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

_STEP = 1e-6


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
    leaves, tree = jax.tree.flatten(layer)
    real = [np.issubdtype(np.asarray(leaf).dtype, np.floating) for leaf in leaves]
    weights = [np.asarray(leaf, float) for leaf, is_real in zip(leaves, real, strict=True) if is_real]

    def rebuilt(weights: list[Array]) -> Any:
        values = iter(weights)
        return jax.tree.unflatten(tree, [next(values) if r else leaf for leaf, r in zip(leaves, real, strict=True)])

    def both_ways(weights: list[Array], x: Array, y: Array) -> tuple[Array, ...]:
        return *rebuilt(weights).forward(x), *rebuilt(weights).inverse(y)

    @jax.jit
    def examine(weights: list[Array], x: Array) -> tuple[Any, ...]:
        y, log_det = rebuilt(weights).forward(x)
        outputs, pullback = jax.vjp(both_ways, weights, x, y)
        size = 1 if log_det.shape == x.shape else x[0].size
        units = jnp.tile(jnp.eye(size, dtype=x.dtype), x.size // size).reshape(size, *x.shape)
        columns = jax.vmap(lambda unit: jax.jvp(rebuilt(weights).forward, (x,), (unit,))[1][0])(units)
        volume = (
            jnp.log(abs(columns.ravel()))
            if size == 1
            else jax.lax.map(_log_volume, columns.reshape(size, -1, size).swapaxes(0, 1))
        )
        return outputs, volume.reshape(log_det.shape), pullback(jax.tree.map(jnp.ones_like, outputs))

    with jax.enable_x64(True):
        (y, log_det, back, back_log_det), volume, gradients = jax.device_get(
            examine([w.astype(x.dtype) for w in weights], x)
        )
        point, rng = (weights, x.astype(float), y.astype(float)), np.random.default_rng(0)
        direction = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), point)
        tangent = jax.jit(lambda point: jax.jvp(both_ways, point, direction))
        moved = (jax.tree.map(lambda a, b, step=step: a + step * b, point, direction) for step in (-_STEP, 0, _STEP))
        (below, _), (_, slopes), (above, _) = jax.device_get([tangent(there) for there in moved])
    finite = all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    errors = Errors(
        max(_worst(back, x), _worst(-back_log_det, log_det)),
        _worst(log_det, volume),
        max(_worst(s, (b - a) / (2 * _STEP)) for s, a, b in zip(slopes, below, above, strict=True))
        if finite
        else np.inf,
    )
    for name, error in errors._asdict().items():
        if error > tolerance:
            raise AssertionError(f"{type(layer).__name__} fails the {name} check by {error:.2g}, above {tolerance:g}")
    return errors


def _log_volume(jacobian: Array) -> Array:
    return jnp.linalg.slogdet(jacobian)[1]


def _worst(found: np.ndarray, expected: np.ndarray) -> float:
    with np.errstate(invalid="ignore"):
        return float(
            np.nan_to_num(abs(found - expected) / np.maximum(abs(expected), 1), nan=np.inf, posinf=np.inf).max()
        )
