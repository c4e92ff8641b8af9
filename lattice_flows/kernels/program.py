"""A kernel's program: its numbers in the order in which they are computed, with its loops, loads and stores.

Python code writes the program by running once. Arithmetic only builds numbers. A number takes its place in the program
when a store or a loop first needs it, right after those that it needs itself, which keeps few of them alive at a time.
"""

import math
from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lattice_flows.kernels.numbers import BOOL, INDEX, Number, constant, each, spread

Numbers = Sequence[Number]


class Unsupported(NotImplementedError):
    """A function uses something that no kernel can do. Plain JAX must run it."""


class Operand(NamedTuple):
    """An array that a kernel is given. The length of its first axis is not part of the program."""

    name: str
    dtype: np.dtype
    entry_shape: tuple[int, ...]  # the further axes, without that of the fields
    varies: bool  # whether each field has its own
    is_changed: bool


class Loop(NamedTuple):
    """`state` begins as the loop's arguments. While its first entry is true, the body runs and it becomes `following`.

    After the loop, `state` holds the result.
    """

    state: tuple[Number, ...]
    body: list[Number]
    following: tuple[Number, ...]


class Kernel:
    """A program while it is written. It does one `part` of the work for one field."""

    def __init__(self, operands: Sequence[Operand], *, registers: int) -> None:
        self.operands = operands
        self.registers = registers
        """How many varying float32 numbers the processor holds at once."""
        self.instructions: list[Number] = []
        self._placed: ChainMap[Any, Number] = ChainMap()
        self.part = self.issue(Number("part", (), INDEX, False))
        self.field = Number("field", (), INDEX, True)
        """The field's place in the batch."""

    def place(self, number: Number) -> Number:
        """Compute a number here, unless an equal one is at hand already. Return the one in the program."""
        placed, waiting = self._placed, [number]
        while waiting:
            top = waiting[-1]
            if top in placed:
                waiting.pop()
            elif missing := [arg for arg in reversed(top.args) if arg not in placed]:
                waiting += missing
            else:
                args = tuple(placed[arg] for arg in top.args)
                meaning = top.op, args, top.dtype, top.detail.tobytes() if top.op == "constant" else top.detail
                if meaning not in placed:
                    placed[meaning] = self._append(Number(top.op, args, top.dtype, top.varies, top.detail))
                placed[top] = placed[meaning]
        return placed[number]

    def issue(self, number: Number) -> Number:
        """Put an instruction here that must not move or be merged with another, such as a store."""
        return self._append(replace(number, args=tuple(map(self.place, number.args))))

    def _append(self, number: Number) -> Number:
        self.instructions.append(number)
        self._placed[number] = number
        return number

    def repeat(self, body: Callable[[Numbers], Numbers], start: Numbers) -> Numbers:
        """Replace the state by body(state) while its first entry, which must not vary, is true."""
        start = [self.place(number) for number in start]
        state = tuple(Number("state", (), number.dtype, number.varies) for number in start)
        self._placed.update({number: number for number in state})
        outside, self.instructions, self._placed = self.instructions, [], self._placed.new_child()
        pairs = zip(body(state), state, strict=True)
        following = tuple(self.place(spread(new) if old.varies else new) for new, old in pairs)
        assert all(new.varies == old.varies for new, old in zip(following, state, strict=True))
        inside, self.instructions, self._placed = self.instructions, outside, self._placed.parents
        self._append(Number("loop", tuple(start), BOOL, False, Loop(state, inside, following)))
        return state

    def loop(self, count: Number | int, body: Callable[[Number, Numbers], Any], start: Numbers = ()) -> Any:
        """Return what is left after `carried = body(n, carried)` for n from 0 to count − 1. All of that varies."""

        def turn(state: Numbers) -> Numbers:
            _, n, *carried = state
            following = body(n, carried)
            return [n + 1 < count, n + 1, *(following if carried else ())]

        zero = constant(0, INDEX)
        return self.repeat(turn, [zero < count, zero, *map(spread, start)])[2:]


class Memory:
    """An operand, to be indexed with whole numbers. Its first axis needs an index, and the others may be left whole."""

    def __init__(self, kernel: Kernel, operand: Operand) -> None:
        self._kernel, self._operand = kernel, operand
        self.entry_shape = operand.entry_shape

    def __getitem__(self, index: Any) -> Any:
        operand, (address, offsets) = self._operand, self._locate(index)

        def load(offset: int) -> Number:
            number = Number("load", (address,), operand.dtype, operand.varies, int(offset))
            return self._kernel.issue(number) if operand.is_changed else number

        return each(load, offsets)[()]

    def __setitem__(self, index: Any, values: Any) -> None:
        self._write("store", index, values)

    def add(self, index: Any, values: Any) -> None:
        """Add to entries that other parts may be adding to at the same time."""
        self._write("add_to", index, values)

    def _write(self, op: str, index: Any, values: Any) -> None:
        assert self._operand.is_changed
        address, offsets = self._locate(index)
        for offset, value in np.broadcast(offsets, np.asarray(values, object)):
            value = spread(value) if self._operand.varies else value
            self._kernel.issue(Number(op, (address, value), value.dtype, value.varies, int(offset)))

    def _locate(self, index: Any) -> tuple[Number, np.ndarray]:
        """Return an address, and how far beyond it each chosen entry lies. One address so serves a whole matrix."""
        index, shape = index if isinstance(index, tuple) else (index,), self.entry_shape
        position, offsets = constant(0, INDEX), np.arange(math.prod(shape)).reshape(1, *shape)
        offsets = offsets[0, *(entry if isinstance(entry, slice) else 0 for entry in index[1:]), ...]
        for axis, entry in enumerate(index):
            if not isinstance(entry, slice):
                unknown, known = _split(constant(0, INDEX) + entry)
                position, offsets = (
                    position + unknown * math.prod(shape[axis:]),
                    offsets + known * math.prod(shape[axis:]),
                )
        return Number("address", (position,), INDEX, False, self._operand), offsets


def _split(index: Number) -> tuple[Number, int]:
    """Write an index as a number plus a constant."""
    if index.op == "constant":
        return constant(0, INDEX), int(index.detail)
    if index.op == "add" and index.args[1].op == "constant":
        return index.args[0], int(index.args[1].detail)
    return index, 0


def write_program(body: Callable[..., None], operands: Sequence[Operand], *, registers: int) -> Kernel:
    """Call body(kernel, name=memory, …), and return the kernel."""
    kernel = Kernel(operands, registers=registers)
    body(kernel, **{operand.name: Memory(kernel, operand) for operand in operands})
    return kernel
