"""The micro-kernels of matrix products. Each keeps a few sums in registers, and all products share them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sot_kernels.codegen.arithmetic import IN_MEMORY
from sot_kernels.codegen.emitter import Function, Int, Reg, Variable, joined
from sot_kernels.codegen.lanes import lane_mask
from sot_kernels.ir.primitives import DTYPES
from sot_kernels.target import Target

TILE_ROWS = 6
LINE_BYTES = 64
PARTS_AHEAD = 4  # tiles that share the prefetching of the next panel

_ROWS_AHEAD = 8  # of the left operand
_STEPS_AHEAD = 6  # few, since lines that lie far apart may share one cache set
_LAG = 32  # steps: rows 4 KiB apart share a cache set, so prefetching them level with the tile would evict its own
_BUSY_TILE = 12  # sums: with fewer, a step has no time to spare for a prefetch


@dataclass(frozen=True)
class Tile:
    """`rows` by `vectors` sums, which replace those in the block or are added to them.

    Each step of a busy tile prefetches a plain run of bytes from `ahead`, unless it streams.
    """

    dtype: str
    rows: int
    vectors: int
    ragged: bool  # the last vector of the right operand is masked
    tabled: bool  # the left operand has a table of offsets in place of each stride
    pattern: tuple[int, ...] = ()  # the offset of each row from the first, if that is the same in every tile
    leaps: bool = False  # each step reads another line of the left operand, as when that is transposed
    streams: bool = False  # it prefetches the rows of a slab from `ahead`, and the next tile's left operand

    @property
    def name(self) -> str:
        kinds = "_ragged" * self.ragged + "_tabled" * self.tabled + "_patterned" * bool(self.pattern)
        return (
            f"tile_{self.dtype}_{self.rows}x{self.vectors}{kinds}{'_leaping' * self.leaps}{'_streaming' * self.streams}"
        )

    @property
    def is_busy(self) -> bool:
        return self.rows * self.vectors >= _BUSY_TILE and self.vectors > 1

    def emit(self, target: Target) -> Function:
        walk = "ptr" if self.tabled else "i64"
        fn = Function("void", ["ptr", walk, "i64", "ptr", "ptr", "i64", walk, "i64", "i64", "ptr", "i64"])
        left, down, depth, block, right, right_stride, along, columns, adds, ahead, ahead_stride = fn.parameters
        kind, (lanes, panel) = IN_MEMORY[self.dtype], widths(target, self.dtype)
        lines = -(-panel * DTYPES[self.dtype].itemsize // LINE_BYTES)  # in a row of a panel
        masks: list[Reg | None] = [None] * self.vectors
        if self.ragged:
            masks[-1] = lane_mask(fn, lanes, columns - (self.vectors - 1) * lanes)
        rows = [left.at(self._offset(down, row), kind) for row in range(1 if self.pattern else self.rows)]
        sums = [[Variable(fn.reg(0, kind).splat(lanes)) for _ in masks] for _ in range(self.rows)]
        with fn.loop(depth) as k:
            line, across = right.at(k * right_stride, kind), self._offset(along, k)
            vectors = [line.at(i * lanes, kind).load(kind, lanes, mask) for i, mask in enumerate(masks)]
            for place, totals in zip(self._column(rows, across, kind), sums, strict=True):
                factor = place.load(kind).splat(lanes)
                for vector, total in zip(vectors, totals, strict=True):
                    total.set(factor.intrinsic("fmuladd", vector, total.get()))
            # After the loads: ahead of them, prefetches make LLVM crowd the loads together and spill sums.
            if self.is_busy and not self.streams:
                ahead.at(k * ahead_stride).prefetch(2)
                if self.leaps:
                    rows[-1].at(across + _STEPS_AHEAD * along, kind).prefetch()
            elif self.is_busy and not self.tabled:
                step = fn.reg(k)
                next_line = ahead.at((step >> PARTS_AHEAD.bit_length() - 1) * ahead_stride, kind)
                next_line.at((step & lines - 1) * LINE_BYTES if lines > 1 else 0).prefetch(2)
                # A lower tile is the last. A narrower one is slow enough for the processor's own prefetcher.
                if self.rows >= TILE_ROWS and lines > 1:
                    left.at(((step & _ROWS_AHEAD - 1) + self.rows) * down + across - _LAG * along, kind).prefetch(2)
        places = joined(
            [block.at(row * panel + i * lanes, kind) for row in range(self.rows) for i in range(len(masks))]
        )
        results = joined([total.get() for totals in sums for total in totals])
        with fn.when(adds.ne(0)):
            places.store(results + places.load(kind, lanes))
            fn.ret()
        places.store(results)
        return fn

    def _column(self, rows: Sequence[Reg], across: Reg, kind: str) -> Iterator[Reg]:
        if not self.pattern:
            return (row.at(across, kind) for row in rows)
        # An address with an index register would cost Intel's cores one more operation for each product.
        first = across.fn.op("ptr", 1, 'call ptr asm "", "=r,0"(ptr {})', rows[0].at(across, kind))
        return (first.at(offset, kind) for offset in self.pattern)

    def _offset(self, walk: Reg, steps: Int) -> Reg:
        return walk.at(steps, "i64").load("i64") if self.tabled else steps * walk


@dataclass(frozen=True)
class ThinTile:
    """For too few columns to fill a vector: the lanes run along the depth, in which both operands are dense."""

    dtype: str
    rows: int
    columns: int

    @property
    def name(self) -> str:
        return f"thin_tile_{self.dtype}_{self.rows}x{self.columns}"

    def emit(self, target: Target) -> Function:
        fn = Function("void", ["ptr", "i64", "i64", "ptr", "ptr", "i64"])
        left, row_stride, depth, block, right, column_stride = fn.parameters
        kind, (lanes, panel) = IN_MEMORY[self.dtype], widths(target, self.dtype)
        rows = [left.at(row * row_stride, kind) for row in range(self.rows)]
        columns = [right.at(column * column_stride, kind) for column in range(self.columns)]
        places = itertools.product(range(self.columns), range(self.rows))
        sums = {place: Variable(fn.reg(0, kind).splat(lanes)) for place in places}

        def add_products(k: Int, mask: Reg | None) -> None:
            lefts = [row.at(k, kind).load(kind, lanes, mask) for row in rows]
            for j, column in enumerate(columns):
                vector = column.at(k, kind).load(kind, lanes, mask)
                for i, factor in enumerate(lefts):
                    sums[j, i].set(factor.intrinsic("fmuladd", vector, sums[j, i].get()))

        whole = depth & -lanes
        with fn.loop(whole, step=lanes) as k:
            add_products(k, None)
            for row in rows:
                row.at(self.rows * row_stride + k, kind).prefetch(2)
        with fn.when(whole < depth):
            add_products(whole, lane_mask(fn, lanes, depth - whole))
        for (j, i), total in sums.items():
            block.at(i * panel + j, kind).store(_across_lanes(total.get()))
        return fn


def widths(target: Target, dtype: str) -> tuple[int, int]:
    """The columns in a vector, and in a panel: as many vectors as leave registers for six rows of sums."""
    lanes = target.vector_bytes // DTYPES[dtype].itemsize
    return lanes, lanes * target.registers // 8


def _across_lanes(total: Reg) -> Reg:
    while total.lanes > 2:
        half = total.lanes // 2
        total = total.shuffled(range(half)) + total.shuffled(range(half, 2 * half))
    return total.lane(0) + total.lane(1)
