"""Writing LLVM IR as text, with Python's operators and `with` blocks for control flow."""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

BITS = {
    "i1": 1,
    "i8": 8,
    "i16": 16,
    "i32": 32,
    "i64": 64,
    "i128": 128,
    "float": 32,
    "double": 64,
    "bfloat": 16,
    "ptr": 64,
}
_FLOATS = {"float": "f32", "double": "f64"}
_IN_NAMES = {**_FLOATS, "ptr": "p0"}  # of intrinsics


def _operator(integer: str, floating: str = "", reflected: bool = False) -> Callable[[Reg, Term], Reg]:
    def emit(self: Reg, other: Term) -> Reg:
        opcode = floating if self.kind in _FLOATS else integer
        if not isinstance(other, Reg):
            other = self.fn.reg(other, self.kind)
        a, b = (other, self) if reflected else (self, other)
        if a.lanes != b.lanes:
            a, b = self.fn.matched(a, b)
        result = "i1" if "cmp" in opcode else a.kind
        return self.fn.op(result, a.lanes, f"{opcode} {a.type} {{}}, {{}}", a, b)

    return emit


@dataclass(eq=False, slots=True)  # not frozen, which would triple the cost of making one
class Reg:
    """A scalar, or one or more vectors that every operation treats alike, which interleaves their work.

    A scalar that meets a vector is broadcast. Integers compare as signed, and NaN compares false.
    """

    fn: Function
    kind: str
    lanes: int
    names: tuple[str, ...]

    @property
    def is_float(self) -> bool:
        return self.kind in _FLOATS

    @property
    def type(self) -> str:
        return type_name(self.kind, self.lanes)

    @property
    def suffix(self) -> str:
        """The type as the name of an intrinsic spells it."""
        return (f"v{self.lanes}" if self.lanes > 1 else "") + _IN_NAMES.get(self.kind, self.kind)

    def parts(self) -> list[Reg]:
        return [Reg(self.fn, self.kind, self.lanes, (name,)) for name in self.names]

    def convert(self, opcode: str, kind: str) -> Reg:
        if kind == self.kind:
            return self
        return self.fn.op(kind, self.lanes, f"{opcode} {self.type} {{}} to {type_name(kind, self.lanes)}", self)

    def intrinsic(self, name: str, *others: Term) -> Reg:
        operands = self.fn.matched(self, *others)
        return self.fn.call(f"llvm.{name}.{operands[0].suffix}", self.kind, *operands, lanes=operands[0].lanes)

    def select(self, yes: Term, no: Term) -> Reg:
        a, b = self.fn.matched(yes, no)
        mask, a, b = (x.splat(max(self.lanes, a.lanes)) for x in (self, a, b))
        return self.fn.op(a.kind, a.lanes, f"select {mask.type} {{}}, {a.type} {{}}, {a.type} {{}}", mask, a, b)

    def splat(self, lanes: int) -> Reg:
        if lanes == self.lanes:
            return self
        if not self.names[0].startswith("%"):
            return Reg(self.fn, self.kind, lanes, (f"splat ({self.kind} {self.names[0]})",))
        return self.fn.gathered([self], lanes).shuffled([0] * lanes)

    def shuffled(self, order: Sequence[int], other: Reg | None = None) -> Reg:
        """The lanes in `order`, where those of `other` are numbered after these."""
        mask = f"<{len(order)} x i32> <{', '.join(f'i32 {lane}' for lane in order)}>"
        template = f"shufflevector {self.type} {{}}, {self.type} {{}}, {mask}"
        return self.fn.op(self.kind, len(order), template, self, other or self)

    def lane(self, position: int) -> Reg:
        return self.fn.op(self.kind, 1, f"extractelement {self.type} {{}}, i32 {position}", self)

    def at(self, index: Int, kind: str = "i8") -> Reg:
        """This pointer, advanced by `index` elements."""
        if isinstance(index, int) and index == 0:
            return self
        step = self.fn.reg(index)
        return self.fn.op("ptr", step.lanes, f"getelementptr {kind}, ptr {{}}, {step.type} {{}}", self, step)

    def load(self, kind: str, lanes: int = 1, mask: Reg | None = None) -> Reg:
        """Read through this pointer, or through this vector of pointers. Lanes outside the mask are 0."""
        if mask is None and self.lanes == 1:
            return self.fn.op(kind, lanes, f"load {type_name(kind, lanes)}, ptr {{}}, align {BITS[kind] // 8}", self)
        zero = self.fn.reg(0, kind).splat(lanes)
        name = f"llvm.masked.{'gather' if self.lanes > 1 else 'load'}.{zero.suffix}.{self.suffix}"
        return self.fn.call(name, kind, self, *self._alignment_and_mask(zero, mask), zero, lanes=lanes)

    def store(self, value: Int, mask: Reg | None = None) -> None:
        value = self.fn.reg(value)
        chosen = mask.names[0].strip("<>").split(", ") if mask and self.lanes == 1 else []
        if chosen.count("i1 1") == 1:  # LLVM would make this a scalar store too, but at the width before any `trunc`
            lane = chosen.index("i1 1")
            self.at(lane, value.kind).store(value.lane(lane))
        elif mask is None and self.lanes == 1:
            self.fn.op("void", 1, f"store {value.type} {{}}, ptr {{}}, align {BITS[value.kind] // 8}", value, self)
        else:
            name = f"llvm.masked.{'scatter' if self.lanes > 1 else 'store'}.{value.suffix}.{self.suffix}"
            self.fn.call(name, "void", value, self, *self._alignment_and_mask(value, mask))

    def stream(self, vector: Reg) -> None:
        """Store past the caches. The address must be aligned to the vector."""
        nbytes = vector.lanes * BITS[vector.kind] // 8
        self.fn.op(
            "void", 1, f"store {vector.type} {{}}, ptr {{}}, align {nbytes}, !nontemporal !{{{{i32 1}}}}", vector, self
        )

    def prefetch(self, level: int = 1) -> None:
        """Ask for this line in that level of the cache. The address need not be valid."""
        self.fn.call("llvm.prefetch.p0", "void", self, *(self.fn.reg(n, "i32") for n in (0, 4 - level, 1)))

    def _alignment_and_mask(self, value: Reg, mask: Reg | None) -> tuple[Reg, Reg]:
        return self.fn.reg(BITS[value.kind] // 8, "i32"), mask or self.fn.reg(1, "i1").splat(value.lanes)

    def __neg__(self) -> Reg:
        return self.fn.op(self.kind, self.lanes, f"fneg {self.type} {{}}", self) if self.is_float else 0 - self

    def __invert__(self) -> Reg:
        return self ^ -1

    __add__ = __radd__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __rsub__ = _operator("sub", "fsub", reflected=True)
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __truediv__ = _operator("sdiv", "fdiv")
    __floordiv__ = _operator("sdiv")  # the same, for numbers that are not negative
    __rfloordiv__ = _operator("sdiv", reflected=True)
    __mod__ = _operator("srem", "frem")
    __rmod__ = _operator("srem", "frem", reflected=True)
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rlshift__ = _operator("shl", reflected=True)
    __rshift__ = _operator("ashr")
    __lt__ = _operator("icmp slt", "fcmp olt")
    __le__ = _operator("icmp sle", "fcmp ole")
    __gt__ = _operator("icmp sgt", "fcmp ogt")
    __ge__ = _operator("icmp sge", "fcmp oge")
    within = _operator("icmp ult")  # at least 0, and less than the other
    eq = _operator("icmp eq", "fcmp oeq")
    ne = _operator("icmp ne", "fcmp une")


Int: TypeAlias = Reg | int
Term: TypeAlias = Reg | float


class Variable:
    """A mutable local. LLVM turns it into registers."""

    def __init__(self, initial: Reg) -> None:
        self._like = initial
        self._slot = initial.fn.stack(initial.type)
        self.set(initial)

    def get(self) -> Reg:
        like = self._like
        return like.fn.op(like.kind, like.lanes, f"load {like.type}, ptr {{}}", self._slot)

    def set(self, value: Reg) -> None:
        value.fn.op("void", 1, f"store {value.type} {{}}, ptr {{}}", value, self._slot)


class Function:
    """One function. Whatever it calls is declared for it, and must be supplied when it is linked."""

    def __init__(self, result: str, parameters: Sequence[str]) -> None:
        self.result = result
        self.is_optimised = True
        self.parameters = [Reg(self, kind, 1, (f"%p{i}",)) for i, kind in enumerate(parameters)]
        self._declarations: dict[str, str] = {}
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._serials = itertools.count()

    @property
    def callees(self) -> list[str]:
        return list(self._declarations)

    def text(self, name: str, linkage: str = "external") -> str:
        parameters = ", ".join(f"{p.kind} {p.names[0]}" for p in self.parameters)
        # Without these widths, LLVM halves 512-bit vectors on some processors.
        attributes = '"min-legal-vector-width"="512" "prefer-vector-width"="512" nounwind'
        attributes += "" if self.is_optimised else " noinline optnone"
        end = "ret void" if self.result == "void" else "unreachable"
        header = f"define {linkage} {self.result} @{name}({parameters}) {attributes} align 64 {{"
        return "\n".join([*self._declarations.values(), header, *self._entry, *self._lines, end, "}", ""])

    def reg(self, term: Term, kind: str = "i64") -> Reg:
        return term if isinstance(term, Reg) else Reg(self, kind, 1, (_literal(term, kind),))

    def vector(self, numbers: Sequence[int], kind: str) -> Reg:
        return Reg(self, kind, len(numbers), (f"<{', '.join(f'{kind} {n}' for n in numbers)}>",))

    def matched(self, *terms: Term) -> list[Reg]:
        regs = [term for term in terms if isinstance(term, Reg)]
        kind, lanes = (regs[0].kind, max([reg.lanes for reg in regs])) if regs else ("i64", 1)
        return [self.reg(term, kind).splat(lanes) for term in terms]

    def gathered(self, scalars: Sequence[Reg], lanes: int) -> Reg:
        kind = scalars[0].kind
        vector = Reg(self, kind, lanes, ("poison",))
        for lane, scalar in enumerate(scalars):
            vector = self.op(kind, lanes, f"insertelement {vector.type} {{}}, {kind} {{}}, i32 {lane}", vector, scalar)
        return vector

    def op(self, kind: str, lanes: int, template: str, *operands: Reg) -> Reg:
        """One instruction, or one for each part of the operands that have several."""
        given: tuple[str, ...] = ()
        for operand in operands:
            given += operand.names
        if len(given) == len(operands):
            return Reg(self, kind, lanes, (self._instruction(kind, template.format(*given)),))
        count = max([len(operand.names) for operand in operands])
        texts = map(template.format, *[(operand.names * count)[:count] for operand in operands])
        return Reg(self, kind, lanes, tuple([self._instruction(kind, text) for text in texts]))

    def _instruction(self, kind: str, text: str) -> str:
        name = f"%v{next(self._serials)}"
        self._lines.append(text if kind == "void" else f"{name} = {text}")
        return name

    def call(self, callee: str | Reg, result: str, *arguments: Int, lanes: int = 1, linkage: str = "external") -> Reg:
        regs = [self.reg(argument) for argument in arguments]
        returned, types = type_name(result, lanes), [reg.type for reg in regs]
        if isinstance(callee, str):
            self._declarations[callee] = f"declare {linkage} {returned} @{callee}({', '.join(types)})"
        target = f"@{callee}" if isinstance(callee, str) else callee.names[0]
        return self.op(result, lanes, f"call {returned} {target}({', '.join([f'{x} {{}}' for x in types])})", *regs)

    def symbol(self, name: str) -> Reg:
        """The address of something that is supplied when the function is linked."""
        self._declarations.setdefault(name, f"@{name} = external global i8")
        return Reg(self, "ptr", 1, (f"@{name}",))

    def stack(self, kind: str, count: Int = 1) -> Reg:
        if isinstance(count, Reg):
            return self.op("ptr", 1, f"alloca {kind}, i64 {{}}", count)
        name = f"%v{next(self._serials)}"
        self._entry.append(f"{name} = alloca {kind}" + (f", i64 {count}, align 64" if count > 1 else ""))
        return Reg(self, "ptr", 1, (name,))

    def minimum(self, a: Int, b: Int) -> Int:
        return min(a, b) if isinstance(a, int) and isinstance(b, int) else self.reg(a).intrinsic("smin", b)

    def maximum(self, a: Int, b: Int) -> Int:
        return max(a, b) if isinstance(a, int) and isinstance(b, int) else self.reg(a).intrinsic("smax", b)

    def ret(self, value: Int | None = None) -> None:
        self._lines.append(
            "ret void" if value is None else f"ret {self.result} {self.reg(value, self.result).names[0]}"
        )
        self._lines.append(f"b{next(self._serials)}:")

    @contextmanager
    def when(self, condition: Reg) -> Iterator[None]:
        body, end = (f"b{next(self._serials)}" for _ in range(2))
        self._lines += [f"br i1 {condition.names[0]}, label %{body}, label %{end}", f"{body}:"]
        yield
        self._lines += [f"br label %{end}", f"{end}:"]

    @contextmanager
    def loop(self, stop: Int, start: Int = 0, step: int = 1) -> Iterator[Int]:
        """Like `for i in range(start, stop, step)`. If that is known to run once, `i` is a plain int."""
        if isinstance(start, int) and isinstance(stop, int) and start < stop <= start + step:
            yield start
            return
        if isinstance(start, int) and isinstance(stop, int):
            enters = self.reg(start < stop, "i1")
        else:
            enters = self.reg(start) < stop
        label, (first, last) = f"b{next(self._serials)}", (self.reg(end).names[0] for end in (start, stop))
        self._lines.append(
            f"br i1 {enters.names[0]}, label %{label}.enter, label %{label}.end\n{label}.enter:\nbr label %{label}\n"
            f"{label}:\n%{label}.i = phi i64 [{first}, %{label}.enter], [%{label}.next, %{label}.latch]"
        )
        yield Reg(self, "i64", 1, (f"%{label}.i",))
        self._lines.append(
            f"br label %{label}.latch\n{label}.latch:\n%{label}.next = add nsw i64 %{label}.i, {step}\n"
            f"%{label}.more = icmp slt i64 %{label}.next, {last}\n"
            f"br i1 %{label}.more, label %{label}, label %{label}.end\n{label}.end:"
        )

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Reg], None]]:
        """Like `while True`. It gives a function that breaks out if a condition holds."""
        body, end = (f"b{next(self._serials)}" for _ in range(2))

        def until(condition: Reg) -> None:
            rest = f"b{next(self._serials)}"
            self._lines += [f"br i1 {condition.names[0]}, label %{end}, label %{rest}", f"{rest}:"]

        self._lines += [f"br label %{body}", f"{body}:"]
        yield until
        self._lines += [f"br label %{body}", f"{end}:"]


def joined(parts: Sequence[Reg]) -> Reg:
    return Reg(parts[0].fn, parts[0].kind, parts[0].lanes, tuple(name for part in parts for name in part.names))


@functools.cache
def type_name(kind: str, lanes: int) -> str:
    return kind if lanes == 1 else f"<{lanes} x {kind}>"


def _literal(number: float, kind: str) -> str:
    if kind == "i64" and type(number) is int and abs(number) < 1 << 63:
        return str(number)
    if kind in _FLOATS:  # LLVM spells a float as the double that equals it
        return "0x" + struct.pack(">d", float(np.float32(number)) if kind == "float" else number).hex()
    if kind == "ptr":
        return f"inttoptr (i64 {number} to ptr)" if number else "null"
    half = 1 << BITS[kind] - 1
    return str(bool(number)).lower() if kind == "i1" else str((int(number) + half) % (2 * half) - half)
