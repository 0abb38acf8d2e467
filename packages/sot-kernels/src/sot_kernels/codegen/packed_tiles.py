"""The micro-kernels of products with a packed matrix. Their strides are in bytes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from sot_kernels.codegen.emitter import BITS, Function, Int, Reg, Variable, joined, type_name
from sot_kernels.codegen.tiles import opaque
from sot_kernels.ir.precisions import GROUP, PRECISIONS, STRIP
from sot_kernels.schedule import costs
from sot_kernels.schedule.costs import LINE_BYTES
from sot_kernels.schedule.instructions import STEPS, Instruction
from sot_kernels.target import Target

SCALE_AT, OFFSET_AT = GROUP, GROUP + 4  # in a block of int8 activations
TILE_PARAMETERS = ["ptr", "i64", "ptr", "i64", "i64", "ptr", "i64", "i64", "i64", "ptr", "i64", "i64", "i64"]

_Lines: TypeAlias = Callable[[Int], Reg]  # loads the words in one line of a block
_Steps: TypeAlias = Iterator[tuple[Int, Sequence[Reg]]]  # every other step of a block; its weights, and the next one's


@dataclass(frozen=True)
class PackedTile:
    """`rows` by `vectors` sums over some blocks of the depth. They replace those in memory, or are added to them.

    The weights, the sums and the stored matrix each have a stride from one strip to the next. The stored strips hold
    the scales. They are prefetched from the offset `ahead` on, by `gap` bytes for every two steps.
    """

    precision: str
    instruction: Instruction
    rows: int
    vectors: int
    is_streamed: bool = False  # it prefetches its own weights instead

    def emit(self, target: Target) -> Function:
        fn = Function("void", TILE_PARAMETERS)
        left, down, right, across, blocks, sums, sums_across, pitch, adds, stored, apart, ahead, gap = fn.parameters
        instruction, traits, lanes = self.instruction, PRECISIONS[self.precision], self.instruction.lanes(target)
        firsts = [divmod(vector * lanes, STRIP) for vector in range(self.vectors)]

        def columns(start: Reg, stride: Reg) -> Reg:
            return joined([start.at(strip * stride).at(4 * column) for strip, column in firsts])

        def strips(start: Reg) -> Reg:
            return joined([start.at(strip * apart) for strip in range(firsts[-1][0] + 1)])

        if traits.has_scales:
            strips(stored).prefetch()
        # If integer sums fill the registers, their totals stay in memory.
        slot = _Slot if traits.has_scales and (2 * self.rows + 1) * self.vectors >= target.registers else Variable
        totals = [[slot(fn.reg(0, "float").splat(lanes)) for _ in firsts] for _ in range(self.rows)]
        coming = Variable(stored.at(ahead))
        cursors = [Variable(opaque(left.at(row * down))) for row in range(self.rows)]
        with fn.loop(blocks) as block:
            rows = [row.get() for row in cursors]
            partial = [self._start(row, lanes) for row in rows] if traits.has_scales else totals
            starts = columns(right.at(block * (traits.lines * LINE_BYTES)), across)
            lines = functools.partial(_streamed_line if self.is_streamed else _line, starts, lanes)
            for first, pair in decoded(fn, self.precision, instruction, lines):
                for step, weights in enumerate(pair):
                    for row, variables in zip(rows, partial, strict=True):
                        factors = row.at(first, "i32").at(step, "i32").load("i32").splat(lanes)
                        for vector, variable in zip(weights.parts(), variables, strict=True):
                            variable.set(_FORMS[instruction.form](instruction, variable.get(), vector, factors))
                if not self.is_streamed:
                    strips(coming.get()).prefetch(2)
                    coming.set(opaque(coming.get().at(gap)))
            for variable, row in zip(cursors, rows, strict=True):
                variable.set(opaque(row.at(instruction.block_bytes * traits.block // instruction.block)))
            for row, integers, floats in zip(rows, partial, totals, strict=True) if traits.has_scales else ():
                scale = row.at(SCALE_AT).load("float")
                for integer, total in zip(integers, floats, strict=True):
                    total.set(integer.get().convert("sitofp", "float").intrinsic("fmuladd", scale, total.get()))
        results = joined([total.get() for row in totals for total in row])
        if traits.has_scales:
            results *= columns(stored, apart).load("float", lanes)
        places = joined([columns(sums.at(row * pitch), sums_across) for row in range(self.rows)])
        with fn.when(adds.ne(0)):
            places.store(results + places.load("float", lanes))
            fn.ret()
        places.store(results)
        return fn

    def _start(self, row: Reg, lanes: int) -> list[Variable]:
        offset = row.fn.reg(0, "i32") if self.instruction.is_signed else row.at(OFFSET_AT).load("i32")
        return [Variable(offset.splat(lanes)) for _ in range(self.vectors)]


class _Slot(Variable):
    """A variable that stays in memory. LLVM's own spills would straddle cache lines."""

    def get(self) -> Reg:
        like = self._like
        return like.fn.op(like.kind, like.lanes, f"load volatile {like.type}, ptr {{}}", self._slot)


@dataclass(frozen=True)
class Widening:
    """Some blocks of one strip, rewritten in the precision that the instruction multiplies."""

    precision: str
    instruction: Instruction

    def emit(self, target: Target) -> Function:
        fn = Function("void", ["ptr", "ptr", "i64"])
        source, widened, blocks = fn.parameters
        traits = PRECISIONS[self.precision]
        with fn.loop(blocks) as block:
            lines = functools.partial(_line, source.at(block * (traits.lines * LINE_BYTES)), STRIP)
            first = block * (STEPS * traits.block // self.instruction.block)
            for step, pair in decoded(fn, self.precision, self.instruction, lines):
                joined([widened.at((first + step + i) * LINE_BYTES) for i in range(2)]).store(joined(pair))
        return fn


def _line(starts: Reg, lanes: int, number: Int) -> Reg:
    return starts.at(number * LINE_BYTES).load("i32", lanes)


def _streamed_line(starts: Reg, lanes: int, number: Int) -> Reg:
    words = _line(starts, lanes, number)
    starts.at(number * LINE_BYTES).at(costs.PACKED_LEAD).prefetch()
    return words


def decoded(fn: Function, precision: str, instruction: Instruction, lines: _Lines) -> _Steps:
    return (_as_stored if precision == instruction.operand else _DECODERS[precision])(fn, lines)


def _as_stored(fn: Function, lines: _Lines) -> _Steps:
    with fn.loop(STEPS, step=2) as step:
        yield step, (lines(step), lines(step + 1))


def _bfloat16_as_float32(fn: Function, lines: _Lines) -> _Steps:
    with fn.loop(STEPS) as line:
        pairs = lines(line)
        yield 2 * line, (pairs << 16, pairs & -1 << 16)


def _int4_as_int8(fn: Function, lines: _Lines) -> _Steps:
    """No code passes 255, so no byte carries into the next."""
    head = recast(lines(0), "i8")
    for half in range(2):
        words = range(0, head.lanes, 4)
        zero = fn.reg(0, "i8").splat(head.lanes)
        steps = recast(head.shuffled([i for word in words for i in (word + 2 * half, head.lanes) * 2], zero), "i16")
        lowest = recast(head.shuffled([word + 2 * half + 1 for word in words for _ in range(4)]), "i16")
        with fn.loop(4 * half + 4, 4 * half) as line:
            nibbles = recast(lines(1 + line), "i16")
            yield 2 * line, [recast((nibbles >> bits & 0x0F0F) * steps + lowest, "i32") for bits in (0, 4)]


_DECODERS: dict[str, Callable[[Function, _Lines], _Steps]] = {"bfloat16": _bfloat16_as_float32, "int4": _int4_as_int8}


def recast(x: Reg, kind: str) -> Reg:
    """The same bits, in lanes of another width."""
    lanes = x.lanes * BITS[x.kind] // BITS[kind]
    return x.fn.op(kind, lanes, f"bitcast {x.type} {{}} to {type_name(kind, lanes)}", x)


def _fma(_: Instruction, total: Reg, weights: Reg, factors: Reg) -> Reg:
    return recast(weights, "float").intrinsic("fmuladd", recast(factors, "float"), total)


def _dot(instruction: Instruction, total: Reg, weights: Reg, factors: Reg) -> Reg:
    kind = "i8" if instruction.operand == "int8" else "bfloat"
    operands = recast(weights ^ 0x80808080 if instruction.is_signed else weights, kind), recast(factors, kind)
    return total.fn.call(f"llvm.{instruction.intrinsics[0]}", total.kind, total, *operands, lanes=total.lanes)


def _pairs(instruction: Instruction, total: Reg, weights: Reg, factors: Reg) -> Reg:
    fn, (of_bytes, of_halves) = total.fn, instruction.intrinsics
    pairs = fn.call(f"llvm.{of_bytes}", "i16", recast(weights, "i8"), recast(factors, "i8"), lanes=2 * total.lanes)
    return total + fn.call(f"llvm.{of_halves}", "i32", pairs, fn.reg(1, "i16").splat(pairs.lanes), lanes=total.lanes)


def _bytes(_: Instruction, total: Reg, weights: Reg, factors: Reg) -> Reg:
    return sum(((weights >> bit & 255) * (factors << 24 - bit >> 24) for bit in range(0, 32, 8)), total)


_FORMS: dict[str, Callable[[Instruction, Reg, Reg, Reg], Reg]] = {
    "fma": _fma,
    "dot": _dot,
    "pairs": _pairs,
    "bytes": _bytes,
}
