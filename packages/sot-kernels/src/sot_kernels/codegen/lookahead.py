"""The cursor with which tiles prefetch the parameters and outputs of later steps, as the schedule has planned."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence

from sot_kernels.codegen.emitter import Int, Reg
from sot_kernels.codegen.table import TableFunction
from sot_kernels.ir.sizes import Size
from sot_kernels.loops.steps import Buffer
from sot_kernels.schedule import costs
from sot_kernels.schedule.lookahead import cold_buffers
from sot_kernels.schedule.plan import Step, walk

_LEAD = 192 << 10  # bytes: what is fetched must stay in L2 until its turn
_BYTES_FOR_A_STEP = 32

# The words of a cursor. After them, each buffer has its end in the stream, and its address less its start there.
_Cursor = enum.IntEnum("_Cursor", "POSITION LIMIT BUFFER TABLE", start=0)


class Lookahead:
    """The driver's side."""

    def __init__(
        self, fn: TableFunction, steps: Sequence[Step], size: Callable[[Size], Int], start: Callable[[Buffer], Reg]
    ) -> None:
        self._fn = fn
        self._firsts: dict[int, tuple[int, int]] = {}  # for a step, the range of buffers that it is the first to touch
        buffers: dict[Buffer, None] = {}
        for step in steps:
            before = len(buffers)
            buffers |= dict.fromkeys(cold_buffers(step))
            self._firsts |= dict.fromkeys(map(id, walk([step])), (before, len(buffers)))
        self.cursor = cursor = fn.stack("i64", _Cursor.TABLE + 2 * len(buffers) + 2)
        self._count = len(buffers)
        for field in (_Cursor.POSITION, _Cursor.BUFFER):
            cursor.at(field, "i64").store(0)
        for number, buffer in enumerate(buffers):
            with fn.row():
                nbytes, begin = fn.reg(size(buffer.nbytes)), self._start_of(number)
                row = _row(cursor, fn.number(number))
                row.at(1, "ptr").store(start(buffer).at(-begin))
                row.store(begin + (nbytes > costs.LOOKAHEAD_BYTES.stop).select(0, nbytes))
        _row(cursor, self._count).store(1 << 62)
        _row(cursor, self._count).at(1, "ptr").store(cursor)

    def prepare(self, step: Step, is_alone: Reg) -> None:
        """Move the cursor up to this step, and limit its lead. Several threads fetch nothing: each has its own L2."""
        fn, cursor, (first, after) = self._fn, self.cursor, self._firsts[id(step)]
        for field, least in {_Cursor.POSITION: self._start_of(first), _Cursor.BUFFER: fn.number(first)}.items():
            cursor.at(field, "i64").store(fn.maximum(cursor.at(field, "i64").load("i64"), least))
        limit = fn.minimum(self._start_of(after) + _LEAD, self._start_of(self._count))
        cursor.at(_Cursor.LIMIT, "i64").store(is_alone.select(fn.reg(limit), 0))

    def _start_of(self, number: int) -> Int:
        return _row(self.cursor, self._fn.number(number - 1)).load("i64") if number else 0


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
