"""The contract that every scalar bijection keeps, and what the parametric families share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

Raw = Sequence[ArrayLike] | Array | np.ndarray
"""Unconstrained parameters: a sequence of broadcastable arrays, or one array whose leading axis lists them."""


@dataclass(frozen=True, eq=False)
class Bijection(ABC):
    """An increasing map of the real line onto itself, applied elementwise in the dtype of its input."""

    slope_bits: ClassVar[int | None] = None
    """If set, `transform` returns the slope itself, which lies within 2^±slope_bits; if None, its logarithm."""

    @abstractmethod
    def transform(self, x: Array, *, inverse: bool) -> tuple[Array, Array]:
        """Map a floating-point array one way or the other; return the image and the slope or its logarithm."""

    def forward(self, x: ArrayLike) -> tuple[Array, Array]:
        """Return y and log dy/dx, both broadcast against the parameters."""
        return self._evaluate(x, inverse=False)

    def inverse(self, y: ArrayLike) -> tuple[Array, Array]:
        """Return x and log dx/dy, both broadcast against the parameters."""
        return self._evaluate(y, inverse=True)

    def _evaluate(self, x: ArrayLike, *, inverse: bool) -> tuple[Array, Array]:
        x = jnp.asarray(x)
        dtype = jnp.result_type(x, float)
        working = jnp.promote_types(dtype, jnp.float32)  # half precision has too few exponents for the formulas
        y, slope = self.transform(x.astype(working), inverse=inverse)
        log_slope = slope if self.slope_bits is None else jnp.log(slope)
        return y.astype(dtype), jnp.broadcast_to(log_slope, y.shape).astype(dtype)

    @classmethod
    def _unchecked(cls, values: Iterable[Any]) -> Self:
        """Fill the fields without validation: JAX also stores gradients, axes and placeholders in pytrees."""
        self = object.__new__(cls)
        vars(self).update(zip(cls.__match_args__, values, strict=True))
        return self


@dataclass(frozen=True, eq=False)
class Family(Bijection):
    """A bijection whose fields are numerical parameters, with an unconstrained parametrization split by parity."""

    n_even: ClassVar[int]
    n_odd: ClassVar[int]
    has_width: ClassVar[bool] = True
    listed: ClassVar[tuple[str, ...]] = ()
    """The parameters that list several values along their leading axis."""
    bounds: ClassVar[dict[str, tuple[float, float]]] = {}
    """The open interval of each parameter that is not free to take any finite value."""

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.name in self.listed:
                object.__setattr__(self, field.name, tuple(getattr(self, field.name)))
            parameter = getattr(self, field.name)
            if is_traced(parameter):
                continue
            low, high = self.bounds.get(field.name, (-math.inf, math.inf))
            values = np.concatenate([[], *(np.ravel(np.asarray(leaf, float)) for leaf in jax.tree.leaves(parameter))])
            outside = values[~((low < values) & (values < high))]
            if outside.size:
                raise ValueError(
                    f"{type(self).__name__}.{field.name} is {outside[0]:g}, so the map is not a bijection; "
                    f"keep it strictly between {low:g} and {high:g}"
                )

    @classmethod
    def from_raw(cls, even: Raw, odd: Raw, *, width: float = 1.0) -> Self:
        """Build the map from `n_even` and `n_odd` unconstrained arrays.

        Zeros give the identity, set to deform a region of size `width`. Negating `odd` turns h(x) into −h(−x).
        """
        check_counts(cls.__name__, even, odd, cls.n_even, cls.n_odd)
        return cls._unchecked(cls._constrain(rows(even), rows(odd), width))

    @staticmethod
    @abstractmethod
    def _constrain(even: list[Array], odd: list[Array], width: float) -> tuple[ArrayLike, ...]:
        """Return the parameters in the order of the fields."""

    def _parameters_like(self, x: Array) -> list[Any]:
        cast = partial(jnp.asarray, dtype=x.dtype)
        values = ((field.name, getattr(self, field.name)) for field in fields(self))
        return [tuple(map(cast, value)) if name in self.listed else cast(value) for name, value in values]


def is_traced(tree: Any) -> bool:
    """Whether JAX is tracing any of these values, so that they cannot be checked."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def rows(raw: Raw) -> list[Array]:
    """List the raw parameters one by one."""
    if isinstance(raw, Sequence):
        return [jnp.asarray(row) for row in raw]
    return list(jnp.unstack(raw))  # its gradient is one concatenation; indexing would pad and add every row


def check_counts(owner: str, even: Raw, odd: Raw, n_even: int, n_odd: int) -> None:
    """Raise unless there are exactly `n_even` and `n_odd` raw parameters."""
    if (len(even), len(odd)) != (n_even, n_odd):
        raise ValueError(
            f"{owner} takes {n_even} even and {n_odd} odd raw parameters along the leading axis, "
            f"but got {len(even)} and {len(odd)}"
        )


def pytree[B: Bijection](cls: type[B]) -> type[B]:
    """Register a bijection dataclass as a pytree whose children are its fields."""
    keys = [jax.tree_util.GetAttrKey(field.name) for field in fields(cls)]
    jax.tree_util.register_pytree_with_keys(
        cls,
        lambda self: ([(key, getattr(self, key.name)) for key in keys], None),
        lambda _, values: cls._unchecked(values),
    )
    return cls
