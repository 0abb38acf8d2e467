"""Fetching what later steps will touch, while a product's tiles keep the core busy.

Parameters and outputs are far from the core when a program first touches them, and a tile leaves the way there idle. So
those buffers are laid end to end, in the order of their first use, and tiles prefetch along that stream.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence

from sot_kernels.codegen.emitter import Function, Int, Reg
from sot_kernels.ir.sizes import Size, may_exceed, volume
from sot_kernels.loops.steps import Band, Buffer, Check, Loop, Step
from sot_kernels.schedule.convolutions import is_stencil
from sot_kernels.target import Target

_LEAD = 192 << 10  # bytes: what is fetched must stay in the second-level cache until its turn
_LARGEST = 512 << 10
_SMALLEST = 4 << 10
_CACHED = 512 << 10  # a program that touches no more finds it all there from its last run
_BYTES_FOR_A_STEP = 32
_WORK_WORTH_IT = 1 << 19

# The words of a cursor. After them, each buffer has its end in the stream, and its address less its start there.
_Cursor = enum.IntEnum("_Cursor", "POSITION LIMIT BUFFER TABLE", start=0)


class Lookahead:
    """The driver's side. `cursor` is None if the program has no use for one."""

    def __init__(
        self,
        fn: Function,
        target: Target,
        steps: Sequence[Step],
        size: Callable[[Size], Int],
        start: Callable[[Buffer], Reg],
    ) -> None:
        self._fn, self._target = fn, target
        self._firsts: dict[int, tuple[int, int]] = {}  # for a step, the range of buffers that it is the first to touch
        buffers: dict[Buffer, None] = {}
        for step in steps:
            before = len(buffers)
            buffers |= dict.fromkeys(_far_buffers(step))
            self._firsts[id(step)] = before, len(buffers)
        self.cursor: Reg | None = None
        if not any(map(self.suits, steps)) or not may_exceed(sum(x.nbytes for x in buffers), _CACHED):
            return
        self.cursor = cursor = fn.stack("i64", _Cursor.TABLE + 2 * len(buffers) + 2)
        self._count, end = len(buffers), fn.reg(0)
        for field in (_Cursor.POSITION, _Cursor.BUFFER):
            cursor.at(field, "i64").store(0)
        for number, buffer in enumerate(buffers):
            nbytes, row = fn.reg(size(buffer.nbytes)), _row(cursor, number)
            row.at(1, "ptr").store(start(buffer).at(-end))
            row.store(end := end + (nbytes > _LARGEST).select(0, nbytes))
        _row(cursor, self._count).store(1 << 62)
        _row(cursor, self._count).at(1, "ptr").store(cursor)

    def suits(self, step: Step) -> bool:
        """Where tiles can prefetch their own operands instead, they do for images and for large matrices."""
        if not isinstance(step, Loop) or step.dot is None or is_stencil(step.patches):
            return False
        sizes = (access.buffer.nbytes for access in step.dot.accesses if access.buffer)
        is_large = any(isinstance(nbytes, int) and nbytes > _LARGEST for nbytes in sizes)
        streams = self._target.prefetches_operands and (is_large or step.patches is not None)
        return not streams and may_exceed(step.work, _WORK_WORTH_IT)

    def prepare(self, step: Step, is_alone: Reg) -> None:
        """Pass what is too late to fetch, and allow a lead over this step. Each core of a team has its own cache."""
        fn, cursor, (first, after) = self._fn, self.cursor, self._firsts[id(step)]
        assert cursor is not None
        for field, least in {_Cursor.POSITION: self._start_of(first), _Cursor.BUFFER: first}.items():
            cursor.at(field, "i64").store(fn.maximum(cursor.at(field, "i64").load("i64"), least))
        limit = fn.minimum(self._start_of(after) + _LEAD, self._start_of(self._count))
        cursor.at(_Cursor.LIMIT, "i64").store(is_alone.select(fn.reg(limit), 0))

    def _start_of(self, number: int) -> Int:
        assert self.cursor is not None
        return _row(self.cursor, number - 1).load("i64") if number else 0


def take(cursor: Reg, steps: Int) -> tuple[Reg, Reg]:
    """What a tile of this many steps should prefetch: a start, and the bytes from each step to the next."""
    position, limit, number = (cursor.at(field, "i64").load("i64") for field in range(_Cursor.TABLE))
    row = _row(cursor, number)
    end, is_open = row.load("i64"), position < limit
    stride = is_open.select(cursor.fn.reg(_BYTES_FOR_A_STEP), 0)
    reached = position + stride * steps
    cursor.at(_Cursor.POSITION, "i64").store(cursor.fn.minimum(reached, end))
    cursor.at(_Cursor.BUFFER, "i64").store(number + (reached >= end).convert("zext", "i64"))
    return is_open.select(row.at(1, "ptr").load("ptr").at(position), cursor), stride


def _row(cursor: Reg, number: Int) -> Reg:
    return cursor.at(2 * number + _Cursor.TABLE, "i64")


def _far_buffers(step: Step) -> list[Buffer]:
    """Those that it goes through in full, in the order in which it needs them."""
    loops = () if isinstance(step, Check) else step.loops if isinstance(step, Band) else (step,)
    found = []
    for loop in loops:
        operands = loop.dot.accesses[::-1] if loop.dot else ()
        for access in (*operands, *loop.accesses):
            buffer = access.buffer
            if buffer and buffer.role in ("param", "output") and may_exceed(buffer.nbytes, _SMALLEST):
                walked = volume(size for size, stride in zip(loop.shape, access.strides, strict=True) if stride != 0)
                found += [buffer] if access in operands or walked == buffer.length else []
    return found
