"""The back end for an NVIDIA GPU: a kernel's program as a Pallas kernel, with a few fields in each thread.

Each step is one launch, on a grid of its parts by the blocks of fields.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lattice_flows.kernels.backend import Backend, Blank
from lattice_flows.kernels.numbers import Number
from lattice_flows.kernels.program import Kernel, Loop, Operand

_THREADS = 128  # that Pallas runs together


@dataclass(frozen=True)
class Gpu(Backend):
    """With `interpret`, Pallas runs the kernels slowly on any device, which serves for tests."""

    interpret: bool = False
    trusts_xla = True
    is_tested = False

    def lanes(self, batch: int) -> int:
        """A weight that is loaded serves all fields of a thread. A small batch needs the threads more."""
        return _THREADS * (2 if batch >= 16 * _THREADS else 1)

    def registers(self, lanes: int) -> int:
        """A thread has 255, and needs some for addresses and weights."""
        return 160 * _THREADS // lanes

    def sites_in_a_part(self, sites: int, batch: int) -> int:
        """A step's sites are what keeps the card busy."""
        return 1

    def run(self, kernel: Kernel, lanes: int, steps: Sequence[int], arrays: list[Any]) -> list[Array]:
        arrays = [jnp.zeros_like(array) if isinstance(array, Blank) else array for array in arrays]
        count = sum(not operand.is_changed for operand in kernel.operands)
        given, changed = list(map(_with_room, kernel.operands[:count], arrays[:count], strict=True)), arrays[count:]
        grid = max(steps), changed[0].shape[1] // lanes
        launch = partial(_launch, self.interpret, kernel, lanes, grid)
        spans = np.stack([np.cumsum([0, *steps[:-1]]), steps], 1).astype(np.int32)  # the first part, and their number
        if self.interpret:  # which would write the kernel out again for each step
            return lax.scan(lambda changed, span: (list(launch(span, given, changed)), None), changed, spans)[0]
        for span in spans:
            changed = launch(span, given, changed)
        return changed


def _with_room(operand: Operand, array: Any) -> Any:
    """An address is a window as long as an entry. It can begin inside a shared array's last one, and must fit."""
    return array if operand.varies else jnp.pad(array, (0, math.prod(operand.entry_shape)))


@partial(jax.jit, static_argnums=(0, 1, 2, 3))  # so that all steps share one compiled kernel
def _launch(
    interpret: bool,
    kernel: Kernel,
    lanes: int,
    grid: tuple[int, int],
    span: Array,
    given: list[Any],
    changed: list[Any],
) -> list[Array]:
    def body(part: Array, block: Array, span: Any, *refs: Any) -> None:
        runner = _Runner(dict(zip(kernel.operands, refs, strict=True)), span[0] + part, block, lanes, interpret)
        pl.when(part < span[1])(lambda: runner.run(kernel.instructions))

    with jax.enable_x64(False):
        if interpret:
            return pl.pallas_call(
                lambda *refs: body(pl.program_id(0), pl.program_id(1), *refs[: 1 + len(given)], *refs[-len(changed) :]),
                out_shape=changed,
                grid=grid,
                input_output_aliases={1 + len(given) + k: k for k in range(len(changed))},
                interpret=True,
            )(span, *given, *changed)
        refs = list(map(jax.new_ref, changed))
        plgpu.kernel(
            lambda *inputs: body(lax.axis_index("part"), lax.axis_index("block"), *inputs, *refs),
            grid=grid[::-1],
            grid_names=("block", "part"),
            compiler_params=plgpu.CompilerParams(
                lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True
            ),
        )(span, *given)
        return list(map(jax.freeze, refs))


class _Runner:
    """Takes each instruction on JAX's values. A number that varies is a vector over the block's fields."""

    def __init__(self, refs: dict[Operand, Any], part: Array, block: Array, lanes: int, interpret: bool) -> None:
        self._refs, self._part, self._lanes, self._interpret = refs, part, lanes, interpret
        self._first_field = block * lanes
        self._layout = plgpu.Layout.WG_STRIDED((lanes,), vec_size=lanes // _THREADS)
        self._values: dict[Number, Any] = {}

    def run(self, instructions: list[Number]) -> None:
        for number in instructions:
            args = [self._values[arg] for arg in number.args]
            if number.op == "loop":
                self._loop(args, number.detail)
            elif number.op in ("load", "store", "add_to"):
                self._values[number] = self._access(number, *args)
            else:
                self._values[number] = self._operation(number)(*args)

    def _loop(self, start: list[Any], loop: Loop) -> None:
        def turn(state: list[Any]) -> list[Any]:
            self._values.update(zip(loop.state, state, strict=True))
            self.run(loop.body)
            return [self._values[number] for number in loop.following]

        self._values.update(zip(loop.state, lax.while_loop(lambda state: state[0], turn, start), strict=True))

    def _address(self, operand: Operand, position: Any) -> Any:
        """Return the entries from this position on, so that each access costs only a constant offset."""
        entries = pl.ds(int(position) if isinstance(position, np.integer) else position, math.prod(operand.entry_shape))
        return self._refs[operand].at[(entries, pl.ds(self._first_field, self._lanes)) if operand.varies else entries]

    def _access(self, number: Number, address: Any, *written: Any) -> Any:
        if not number.varies:
            return address[number.detail]
        entries = address.at[number.detail]
        if number.op == "load":
            return entries[...] if self._interpret else plgpu.load(entries, layout=self._layout, optimized=False)
        if number.op == "store":
            entries[...] = written[0]
        elif self._interpret:  # which runs one part at a time
            entries[...] += written[0]
        else:
            plgpu.atomic_add(entries, written[0])
        return None

    def _vector(self, x: Any) -> Array:
        x = jnp.broadcast_to(x, (self._lanes,))
        return x if self._interpret else plgpu.layout_cast(x, self._layout)

    def _operation(self, number: Number) -> Callable[..., Any]:
        special: dict[str, Callable[..., Any]] = {
            "constant": lambda: number.detail,
            "part": lambda: self._part,
            "field": lambda: self._first_field + self._vector(lax.iota(np.int32, self._lanes)),
            "address": partial(self._address, number.detail),
            "spread": self._vector,
            "any": lambda flags: flags.astype(np.int32).max() > 0,
            "select": jnp.where,
            "convert": lambda x: lax.convert_element_type(x, number.dtype),
            "bitcast": lambda x: lax.bitcast_convert_type(x, number.dtype),
        }
        prefix = "bitwise_" if number.op in ("and", "or", "xor", "not") else ""
        return special.get(number.op) or getattr(lax, prefix + number.op)
