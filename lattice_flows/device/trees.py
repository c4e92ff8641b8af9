"""Pytrees as named arrays for a file, and as flat lists for a compiled call."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from lattice_flows.device.mesh import SHARED, place
from lattice_flows.device.user_code import holds_user_code


def named(tree: Any) -> dict[str, Any]:
    """Return a tree's leaves by their paths."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def from_named(like: Any, leaves: Mapping[str, Any]) -> Any:
    """Return the tree that `named` took apart, given one of the same structure."""
    return jax.tree.unflatten(jax.tree.structure(like), [leaves[name] for name in named(like)])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """Any objects as a flat list of arrays, which a compiled call takes far faster than a tree of modules."""

    arrays: list[Any]
    others: tuple[Any, ...] = field(metadata={"static": True})
    tree: Any = field(metadata={"static": True})
    occasion: object = field(metadata={"static": True})  # if unique, no code that was traced before is reused

    @classmethod
    def of(cls, objects: Any, *, source: Any = None) -> Packed:
        """Pack the objects, and put their arrays on every device. `source` is what they were split from, if any."""
        leaves, tree = jax.tree.flatten(objects)
        arrays = [leaf if _is_data(leaf) else None for leaf in leaves]
        others = tuple(None if _is_data(leaf) else leaf for leaf in leaves)
        occasion = object() if holds_user_code((objects, source)) else None
        return cls(place(arrays, SHARED), others, tree, occasion)

    def unpack(self) -> Any:
        pairs = zip(self.arrays, self.others, strict=True)
        return self.tree.unflatten(array if other is None else other for array, other in pairs)


def _is_data(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | float)
