"""A kernel's program as LLVM's text. A number that varies becomes a vector, with one field in each lane.

The text defines a function of XLA's foreign function interface (xla/ffi/api/c_api.h). Its first argument is an array
whose length is the number of parts, and then come the operands. Those that vary lie as (block, entry, lane). It runs
all parts in order on the first block of fields, then on the second, and so on.
"""

import itertools
import struct

import numpy as np

from lattice_flows.kernels.numbers import COMPARISONS, Number, constant
from lattice_flows.kernels.program import Kernel, Loop, Operand

ENTRY = "handler"

# XLA first calls with an extension of type 1, to ask for the interface's version; 0.1 has all that is used here.
_TEMPLATE = """
%Buffers = type {{i64, ptr, i64, ptr, ptr}}  ; the last points at the list
%Frame = type {{i64, ptr, ptr, ptr, i32, %Buffers, %Buffers}}  ; size, extension, …, arguments, results
%Buffer = type {{i64, ptr, i32, ptr, i64, ptr}}  ; …, data, rank, lengths
%Extension = type {{i64, i32, ptr, ptr}}  ; size, type, next, metadata
%Metadata = type {{i64, i64, ptr, i32, i32, i32}}  ; …, major version, minor version, traits

define ptr @{entry}(ptr %frame) nounwind alignstack(64) "stackrealign"
    "reciprocal-estimates"="vec-sqrtf:1,!sqrtf,!vec-divf,!divf" "min-legal-vector-width"="512" {{
  %extension.at = getelementptr %Frame, ptr %frame, i32 0, i32 1
  %extension = load ptr, ptr %extension.at
  %is.plain = icmp eq ptr %extension, null
  br i1 %is.plain, label %start, label %extended
extended:
  %type.at = getelementptr %Extension, ptr %extension, i32 0, i32 1
  %type = load i32, ptr %type.at
  %asks = icmp eq i32 %type, 1
  br i1 %asks, label %answer, label %start
answer:
  %metadata.at = getelementptr %Extension, ptr %extension, i32 0, i32 3
  %metadata = load ptr, ptr %metadata.at
  %version = getelementptr %Metadata, ptr %metadata, i32 0, i32 3
  store [3 x i32] [i32 0, i32 1, i32 0], ptr %version
  ret ptr null
start:
  %arguments.at = getelementptr %Frame, ptr %frame, i32 0, i32 5, i32 4
  %arguments = load ptr, ptr %arguments.at
  %results.at = getelementptr %Frame, ptr %frame, i32 0, i32 6, i32 4
  %results = load ptr, ptr %results.at
{buffers}
  %jobs = mul i64 {parts}, {blocks}
  br label %next
next:
  %job = phi i64 [0, %start], [%job.after, %done]
  %more = icmp ult i64 %job, %jobs
  br i1 %more, label %work, label %end
work:
  %block = udiv i64 %job, {parts}
  %part = urem i64 %job, {parts}
{body}
  br label %done
done:
  %job.after = add i64 %job, 1
  br label %next
end:
  ret ptr null
}}
"""
_ZERO_OR_INFINITY = 0b10_0110_0000  # in LLVM's classes of reals: +∞, +0 and −0
_OF_REALS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
_OF_INTEGERS = {"shift_left": "shl", "shift_right_logical": "lshr", "shift_right_arithmetic": "ashr"}
_CALLS = {  # for reals, and for signed and unsigned integers
    "sqrt": ("sqrt",),
    "abs": ("fabs",),
    "min": ("minimum", "smin", "umin"),
    "max": ("maximum", "smax", "umax"),
}


def text_of(kernel: Kernel, lanes: int, *, estimates_roots: bool = False) -> str:
    """Return the module. Operands that the kernel changes are XLA's results, and the others its arguments."""
    writer = _Writer(lanes, estimates_roots)
    parts = writer.find_buffer("%arguments", 0)[1]
    given, changed = itertools.count(1), itertools.count()
    for operand in kernel.operands:
        place = ("%results", next(changed)) if operand.is_changed else ("%arguments", next(given))
        writer.buffers[operand] = writer.find_buffer(*place, rank=2 if operand.varies else 0)
    blocks = next((buffer[1] for operand, buffer in writer.buffers.items() if operand.varies), 1)
    buffers, writer.lines = writer.lines, []
    writer.write(kernel.instructions)
    return _TEMPLATE.format(
        entry=ENTRY, buffers="\n".join(buffers), parts=parts, blocks=blocks, body="\n".join(writer.lines)
    )


def _scalar_type(dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return {4: "float", 8: "double"}[dtype.itemsize]
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


def _literal(number: Number) -> str:
    if number.dtype.kind == "f":  # LLVM takes the bits of a double for either size
        return "0x" + struct.pack(">d", number.detail).hex()
    return str(int(number.detail))


class _Writer:
    def __init__(self, lanes: int, estimates_roots: bool) -> None:
        self._estimates_roots = estimates_roots
        self.lines: list[str] = []
        self.buffers: dict[Operand, list[str]] = {}  # the data, and the first lengths
        self._lanes, self._count, self._block = lanes, itertools.count(), "work"
        self._names: dict[Number, str] = {}

    def _new(self, instruction: str) -> str:
        name = f"%v{next(self._count)}"
        self.lines.append(f"  {name} = {instruction}")
        return name

    def find_buffer(self, listed_in: str, position: int, rank: int = 1) -> list[str]:
        def load(kind: str, where: str) -> str:
            return self._new(f"load {kind}, ptr {self._new(f'getelementptr {where}')}")

        buffer = load("ptr", f"ptr, ptr {listed_in}, i32 {position}")
        data, lengths = (load("ptr", f"%Buffer, ptr {buffer}, i32 0, i32 {member}") for member in (3, 5))
        return [data, *(load("i64", f"i64, ptr {lengths}, i32 {axis}") for axis in range(rank))]

    def _type(self, dtype: np.dtype, varies: bool) -> str:
        return f"<{self._lanes} x {_scalar_type(dtype)}>" if varies else _scalar_type(dtype)

    def _value(self, number: Number, varies: bool) -> str:
        """Return a number's name, or if a vector is wanted of one that does not vary, that of its copies."""
        if number.op == "constant":
            return f"splat ({_scalar_type(number.dtype)} {_literal(number)})" if varies else _literal(number)
        if number.varies or not varies:
            return self._names[number]
        return self._copies(number.dtype, self._names[number])

    def _copies(self, dtype: np.dtype, name: str) -> str:
        kind = self._type(dtype, True)
        first = self._new(f"insertelement {kind} poison, {_scalar_type(dtype)} {name}, i32 0")
        return self._new(f"shufflevector {kind} {first}, {kind} poison, <{self._lanes} x i32> zeroinitializer")

    def write(self, instructions: list[Number]) -> None:
        for number in instructions:
            if number.op == "loop":
                self._loop(number.args, number.detail)
            elif number.op in ("load", "store", "add_to"):
                self._access(number)
            elif number.op in ("part", "field", "address", "any", "total"):
                self._names[number] = getattr(self, f"_{number.op}")(number)
            else:
                self._names[number] = _literal(number) if number.op == "constant" else self._arithmetic(number)

    def _part(self, _: Number) -> str:
        return self._new("trunc i64 %part to i32")

    def _field(self, number: Number) -> str:
        first = self._new(f"mul i32 {self._new('trunc i64 %block to i32')}, {self._lanes}")
        steps = ", ".join(f"i32 {lane}" for lane in range(self._lanes))
        return self._new(f"add {self._type(number.dtype, True)} {self._copies(number.dtype, first)}, <{steps}>")

    def _any(self, number: Number) -> str:
        (flag,) = number.args
        return self._new(f"call i1 @llvm.vector.reduce.or({self._type(flag.dtype, True)} {self._names[flag]})")

    def _total(self, number: Number) -> str:
        scalar, terms = _scalar_type(number.dtype), f"{self._type(number.dtype, True)} {self._names[number.args[0]]}"
        return self._new(f"call reassoc {scalar} @llvm.vector.reduce.fadd({scalar} -0.0, {terms})")

    def _address(self, number: Number) -> str:
        operand = number.detail
        kind, (data, *lengths) = self._type(operand.dtype, operand.varies), self.buffers[operand]
        if operand.varies:
            data = self._new(f"getelementptr {kind}, ptr {data}, i64 {self._new(f'mul i64 %block, {lengths[1]}')}")
        return self._new(f"getelementptr {kind}, ptr {data}, i32 {self._names[number.args[0]]}")

    def _access(self, number: Number) -> None:
        address, *written = (self._names[arg] for arg in number.args)
        kind = self._type(number.dtype, number.varies)
        place = f"ptr {self._new(f'getelementptr {kind}, ptr {address}, i32 {number.detail}')}, align 4"
        if number.op != "store":
            self._names[number] = self._new(f"load {kind}, {place}")
        if number.op == "add_to":
            add = "fadd contract" if number.dtype.kind == "f" else "add"
            written = [self._new(f"{add} {kind} {self._names[number]}, {written[0]}")]
        self.lines += [f"  store {kind} {value}, {place}" for value in written]

    def _loop(self, start: tuple[Number, ...], loop: Loop) -> None:
        """The test stands before the loop and at the end of its body, so that a turn takes one jump."""
        label, before = f"loop{next(self._count)}", self._block
        jump = f"label %{label}, label %{label}.end"
        self.lines += [f"  br i1 {self._names[start[0]]}, {jump}", f"{label}:"]
        self._names |= {number: f"%{label}.{k}" for k, number in enumerate(loop.state)}
        top, self._block = len(self.lines), label
        self.write(loop.body)
        merged = [
            f"phi {self._type(first.dtype, first.varies)} [{self._names[first]}, %{before}], "
            f"[{self._names[later]}, %{self._block}]"
            for first, later in zip(start, loop.following, strict=True)
        ]
        self.lines[top:top] = [f"  %{label}.{k} = {value}" for k, value in enumerate(merged)]
        self.lines += [f"  br i1 {self._names[loop.following[0]]}, {jump}", f"{label}.end:"]
        self._names |= dict(zip(loop.state, map(self._new, merged), strict=True))
        self._block = f"{label}.end"

    def _arithmetic(self, number: Number) -> str:
        op, source = number.op, number.args[-1].dtype
        values = [self._value(arg, number.varies) for arg in number.args]
        typed = [f"{self._type(arg.dtype, number.varies)} {v}" for arg, v in zip(number.args, values, strict=True)]
        kind, operands = self._type(number.dtype, number.varies), ", ".join([typed[0], *values[1:]])
        family = {"f": 0, "i": 1}.get(source.kind, 2)
        if op == "spread":
            return values[0]
        if op == "select":
            return self._new(f"select {', '.join(typed)}")
        if op in ("convert", "bitcast"):
            return self._new(f"{'bitcast' if op == 'bitcast' else _cast(source, number.dtype)} {typed[0]} to {kind}")
        if op in COMPARISONS:
            return self._new(f"{_comparison(op, source)} {operands}")
        if op in _CALLS:
            return self._new(f"call {kind} @llvm.{_CALLS[op][family]}({', '.join(typed)})")
        if op == "rsqrt":
            return self._reciprocal_root(number, kind, values[0])
        if source.kind == "f":  # `contract` allows a fused multiply-add, and nothing else that changes a result
            return self._new(f"{_OF_REALS[op]} contract {operands}")
        if op == "neg":
            return self._new(f"sub {kind} zeroinitializer, {values[0]}")
        if op == "not":
            return self._new(f"xor {typed[0]}, {f'splat ({_scalar_type(source)} -1)' if number.varies else -1}")
        return self._new(f"{_OF_INTEGERS.get(op, op)} {operands}")

    def _reciprocal_root(self, number: Number, kind: str, x: str) -> str:
        """`afn` allows the processor's estimate and a Newton step. That gives NaN at 0 and ∞, which change places."""
        one, infinity = (self._value(constant(value, number.dtype), number.varies) for value in (1, np.inf))
        if not self._estimates_roots:
            return self._new(f"fdiv {kind} {one}, {self._new(f'call {kind} @llvm.sqrt({kind} {x})')}")
        root = self._new(f"call afn contract {kind} @llvm.sqrt({kind} {x})")
        found = self._new(f"fdiv afn arcp contract {kind} {one}, {root}")
        flag, whole = (self._type(np.dtype(code), number.varies) for code in ("?", f"i{number.dtype.itemsize}"))
        is_edge = self._new(f"call {flag} @llvm.is.fpclass({kind} {x}, i32 {_ZERO_OR_INFINITY})")
        bits, mask = (self._new(f"bitcast {kind} {value} to {whole}") for value in (x, infinity))
        other = self._new(f"bitcast {whole} {self._new(f'xor {whole} {bits}, {mask}')} to {kind}")
        return self._new(f"select {flag} {is_edge}, {kind} {other}, {kind} {found}")


def _comparison(op: str, dtype: np.dtype) -> str:
    if dtype.kind == "f":  # only ≠ is true of a NaN
        return "fcmp une" if op == "ne" else f"fcmp o{op}"
    return f"icmp {op}" if op in ("eq", "ne") else f"icmp {'s' if dtype.kind == 'i' else 'u'}{op}"


def _cast(old: np.dtype, new: np.dtype) -> str:
    if old.kind == "f" and new.kind == "f":
        return "fpext" if new.itemsize > old.itemsize else "fptrunc"
    if "f" in (old.kind, new.kind):
        return {"if": "sitofp", "fi": "fptosi", "fu": "fptoui"}.get(old.kind + new.kind, "uitofp")
    if old.itemsize == new.itemsize and old.kind != "b":
        return "bitcast"
    return "trunc" if new.itemsize < old.itemsize else "sext" if old.kind == "i" else "zext"
