"""Launching a kernel from JAX, on any back end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from types import MappingProxyType
from typing import Any, ClassVar, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lattice_flows.kernels.program import Kernel, Operand, write_program

Arrays = Mapping[str, Any]
Blank = jax.ShapeDtypeStruct
"""Stands for an array that a kernel fills. An entry that it leaves out can hold anything."""
_NONE: Arrays = MappingProxyType({})
_written_once = lru_cache(maxsize=256)(write_program)


class Backend(ABC):
    """A way to run kernels. It must be hashable, since compiled code depends on it."""

    trusts_xla: ClassVar[bool]
    """Whether XLA's own code for sums and for entrywise work is fast here, so that only site functions need kernels."""

    @property
    @abstractmethod
    def is_tested(self) -> bool:
        """Whether the tests run on such hardware, so that a run need not try it first."""

    @abstractmethod
    def lanes(self, batch: int) -> int:
        """Return the number of fields that a kernel works on at once."""

    @abstractmethod
    def registers(self, lanes: int) -> int:
        """Return how many varying numbers fit the registers."""

    @abstractmethod
    def sites_in_a_part(self, sites: int, batch: int) -> int:
        """Return how many of a step's independent sites one part should take."""

    @abstractmethod
    def run(self, kernel: Kernel, lanes: int, steps: Sequence[int], arrays: list[Any]) -> list[Array]:
        """Return the operands that the kernel changes. Those that vary are (entry, batch), and the others flat."""

    def launch(
        self,
        body: Callable[..., None],
        steps: Sequence[int],
        *,
        shared: Arrays,
        read: Arrays = _NONE,
        changed: Arrays = _NONE,
        summed: Arrays = _NONE,
    ) -> list[Array]:
        """Run body(kernel, name=memory, …) for each field and each part, and return the arrays `changed` and `summed`.

        `steps` gives the number of parts in each step. Steps run in order, and the parts of one in any order.
        All fields have the `shared` arrays in common, and add to the `summed` ones. The others end in the batch, which
        the kernel does not see; with none of those it runs once. If `body` is hashable, equal ones must write equal
        programs.
        """
        own = {**read, **changed}
        (batch,) = {array.shape[-1] for array in own.values()} or {1}
        lanes = self.lanes(batch)
        operands = [Operand(name, np.dtype(a.dtype), a.shape[1:], False, False) for name, a in shared.items()]
        operands += [Operand(name, np.dtype(a.dtype), a.shape[1:-1], True, name in changed) for name, a in own.items()]
        operands += [Operand(name, np.dtype(a.dtype), a.shape[1:], False, True) for name, a in summed.items()]
        arrays = [jnp.ravel(array) for array in shared.values()]
        arrays += [_in_whole_blocks(array, lanes) for array in own.values()]
        arrays += [jnp.ravel(array) for array in summed.values()]
        write = _written_once if isinstance(body, Hashable) else write_program
        results = self.run(write(body, tuple(operands), registers=self.registers(lanes)), lanes, steps, arrays)
        results[: len(changed)] = [array[:, :batch] for array in results[: len(changed)]]
        return [new.reshape(old.shape) for new, old in zip(results, (*changed.values(), *summed.values()), strict=True)]


def _in_whole_blocks(array: Any, lanes: int) -> Any:
    """Return it as (entry, batch), with more fields if the last block needs them."""
    batch = array.shape[-1]
    if isinstance(array, Blank):
        return Blank((array.size // batch, batch + -batch % lanes), array.dtype)
    return jnp.pad(array.reshape(-1, batch), ((0, 0), (0, -batch % lanes)))


def beats_xla(backend: Backend | None) -> TypeGuard[Backend]:
    """Whether sums and entrywise work are to be done by this back end's kernels."""
    return backend is not None and not backend.trusts_xla
