"""SOAP (Vyas et al., arXiv:2409.11321): Adam in the eigenbasis of each weight matrix's gradient covariances."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from lattice_flows.device.linear_algebra import eigenvectors
from lattice_flows.device.mesh import shared_among_devices

_MAX_SIDE = 256  # a longer side is left unrotated: its eigenvectors would cost more than they gain
_SMALL_SIDE = 16  # matrices up to this size are padded into one stack, which compiles far sooner than many


class _Moments(NamedTuple):
    """The optimizer's memory of a stack of matrices. Moments are kept in the rotated basis."""

    first: Array
    second: Array
    covariances: tuple[Array, Array]
    bases: tuple[Array, Array]


class SoapState(NamedTuple):
    steps: Array
    moments: list[_Moments]


def scale_by_soap(b1: float = 0.85, b2: float = 0.95) -> optax.GradientTransformation:
    """Precondition gradients over their last two axes. Call `refresh_bases` on the state every few steps.

    `b1` and `b2` are Adam's. They are lower than is usual, since a training here has only a few thousand steps.
    """

    def init(params: Any) -> SoapState:
        def moments(like: jax.ShapeDtypeStruct) -> _Moments:
            zeros: Any = np.zeros(like.shape, like.dtype)
            bases: Any = tuple(np.tile(np.eye(n, dtype=like.dtype), (len(zeros), 1, 1)) for n in like.shape[1:])
            return _Moments(zeros, zeros, jax.tree.map(np.zeros_like, bases), bases)

        stacks = jax.eval_shape(_stack, jax.tree.leaves(params))
        return SoapState(jnp.asarray(np.float32(0)), list(map(moments, stacks)))

    def update(gradients: Any, state: SoapState, params: Any = None) -> tuple[Any, SoapState]:
        leaves, tree = jax.tree.flatten(gradients)
        count, steps, moments = state.steps + 1, [], []
        correction = jnp.sqrt(1 - b2**count) / (1 - b1**count)
        for g, (first, second, (left, right), (u, v)) in zip(_stack(leaves), state.moments, strict=True):
            rotated = u.mT @ g @ v
            first, second = b1 * first + (1 - b1) * rotated, b2 * second + (1 - b2) * rotated**2
            # Directions that only rounding errors reach must not be blown up to full steps.
            floor = 1e-8 * second.mean((1, 2), keepdims=True) + 1e-24
            steps.append(u @ (correction * first / jnp.sqrt(second + floor)) @ v.mT)
            moments.append(_Moments(first, second, (b2 * left + g @ g.mT, b2 * right + g.mT @ g), (u, v)))
        # Stacking only moves entries, so its transpose moves them back.
        return jax.tree.unflatten(tree, jax.linear_transpose(_stack, leaves)(steps)[0]), SoapState(count, moments)

    return optax.GradientTransformation(init, update)


def refresh_bases(state: SoapState) -> SoapState:
    """Move to the eigenvectors of the present covariances, and carry the moments over."""

    def refreshed(m: _Moments) -> _Moments:
        u, v = map(_eigenvectors, m.covariances, m.bases, strict=True)
        a, b = u.mT @ m.bases[0], m.bases[1].mT @ v
        return _Moments(a @ m.first @ b, (a * a) @ m.second @ (b * b), m.covariances, (u, v))

    return state._replace(moments=[refreshed(m) for m in state.moments])


def _eigenvectors(matrices: Array, previous: Array) -> Array:
    """Where the solver fails, which it reports as NaN, the previous basis stays."""
    found = shared_among_devices(eigenvectors, matrices)
    return jnp.where(jnp.isfinite(found).all((1, 2), keepdims=True), found, previous)


def _stack(leaves: list[Array]) -> list[Array]:
    """Arrange the parameters as a few stacks of matrices."""
    rotated = [leaf.ndim >= 2 and max(leaf.shape[-2:]) <= _MAX_SIDE for leaf in leaves]
    stacks = [leaf.reshape(-1, *(leaf.shape[-2:] if r else (1, 1))) for leaf, r in zip(leaves, rotated, strict=True)]
    small = [s for s in stacks if 1 < max(s.shape[1:]) <= _SMALL_SIDE]
    if not small:
        return stacks
    rows, columns = np.max([s.shape[1:] for s in small], axis=0)
    padded = [jnp.pad(s, ((0, 0), (0, rows - s.shape[1]), (0, columns - s.shape[2]))) for s in small]
    return [jnp.concatenate(padded), *(s for s in stacks if not any(s is other for other in small))]
