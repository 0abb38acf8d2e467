"""The micro-kernels of matrix products. Each keeps a few sums in registers, and all products share them."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from sot_kernels.codegen.arithmetic import IN_MEMORY
from sot_kernels.codegen.emitter import Function, Int, Reg, Variable, joined
from sot_kernels.codegen.lanes import lane_mask
from sot_kernels.schedule import costs
from sot_kernels.schedule.costs import LINE_BYTES, TILE_ROWS
from sot_kernels.target import Target

PARTS_AHEAD = 4  # tiles that share the prefetching of the next panel

_ROWS_AHEAD = 8  # of the left operand
_STEPS_AHEAD = 6  # few, since lines that lie far apart may share one cache set
_LAG = 32  # steps: rows 4 KiB apart share a cache set, so prefetching them level with the tile would evict its own
_SWEPT_AHEAD = 512  # bytes, in each stream
_BUSY_TILE = 12  # sums: with fewer, a step has no time to spare for a prefetch


@dataclass(frozen=True)
class Tile:
    """`rows` by `vectors` sums of outer products, which replace those in a block or are added to them.

    Each step of the depth may prefetch from the address `ahead`:
    - "bytes": one line of a plain run;
    - "panel": one line of the next panel, and one of the next tile's left operand.
    """

    dtype: str
    rows: int
    vectors: int
    ragged: bool = False  # the last vector of the right operand is masked
    tabled: bool = False  # the left operand has a table of offsets in place of each stride
    pattern: tuple[int, ...] = ()  # the offset of each row from the first, if that is the same in every tile
    strided: bool = False  # each step reads another line of the left operand, as when that is transposed
    prefetches: Literal["bytes", "panel"] | None = None

    @property
    def is_busy(self) -> bool:
        return self.rows * self.vectors >= _BUSY_TILE and self.vectors > 1

    def emit(self, target: Target) -> Function:
        walk = "ptr" if self.tabled else "i64"
        fn = Function("void", ["ptr", walk, walk, "ptr", "i64", "i64", "i64", "ptr", "i64", "i64", "ptr", "i64"])
        left, down, along, right, right_stride, depth, columns, block, pitch, adds, *ahead = fn.parameters
        kind, lanes = IN_MEMORY[self.dtype], costs.lanes(target, self.dtype)
        masks: list[Reg | None] = [None] * self.vectors
        if self.ragged:
            masks[-1] = lane_mask(fn, lanes, columns - (self.vectors - 1) * lanes)
        rows = [left.at(self._offset(down, row), kind) for row in range(1 if self.pattern else self.rows)]
        sums = [[Variable(fn.reg(0, kind).splat(lanes)) for _ in masks] for _ in range(self.rows)]
        would_spill = self.ragged or self.tabled or self.prefetches == "bytes"
        times = 1 if would_spill else costs.unrolling(target, self.rows, self.vectors)
        rows = rows if times == 1 else [*map(opaque, rows)]
        next_line, next_across = Variable(right), Variable(fn.reg(0))
        for k, begins_pass in unrolled(fn, 0, depth, times):
            if times == 1:
                line, across = right.at(k * right_stride, kind), self._offset(along, k)
            else:  # all the rows share one index
                line, across = opaque(next_line.get()), opaque(next_across.get())
                next_line.set(line.at(right_stride, kind))
                next_across.set(across + along)
            vectors = [line.at(i * lanes, kind).load(kind, lanes, mask) for i, mask in enumerate(masks)]
            for place, totals in zip(self._column(rows, across, kind), sums, strict=True):
                factor = place.load(kind).splat(lanes)
                for vector, total in zip(vectors, totals, strict=True):
                    total.set(factor.intrinsic("fmuladd", vector, total.get()))
            # After the loads: ahead of them, prefetches make LLVM crowd the loads together and spill sums.
            if begins_pass:
                self._prefetch_right(target, fn.reg(k), *ahead)
            if self.strided:
                rows[-1].at(across + _STEPS_AHEAD * along, kind).prefetch()
            # A lower tile is the last. A narrower one is slow enough for the processor's own prefetcher.
            is_full = self.rows >= TILE_ROWS and target.vector_bytes * target.registers > 8 * LINE_BYTES
            if self.prefetches == "panel" and is_full and not self.tabled:
                left.at(((k & _ROWS_AHEAD - 1) + self.rows) * down + across - _LAG * along, kind).prefetch(2)
        starts = [block.at(row * pitch, kind) for row in range(self.rows)]
        places = joined([start.at(i * lanes, kind) for start in starts for i in range(self.vectors)])
        results = joined([total.get() for totals in sums for total in totals])
        with fn.when(adds.ne(0)):
            places.store(results + places.load(kind, lanes))
            fn.ret()
        places.store(results)
        return fn

    def _prefetch_right(self, target: Target, step: Reg, ahead: Reg, stride: Reg) -> None:
        if self.prefetches == "bytes":
            ahead.at(step * stride).prefetch(2)
        elif self.prefetches == "panel" and not self.tabled:
            lines = -(-target.vector_bytes * target.registers // (8 * LINE_BYTES))
            row = ahead.at((step >> PARTS_AHEAD.bit_length() - 1) * stride, IN_MEMORY[self.dtype])
            row.at((step & lines - 1) * LINE_BYTES if lines > 1 else 0).prefetch(2)

    def _column(self, rows: Sequence[Reg], across: Reg, kind: str) -> Iterator[Reg]:
        if not self.pattern:
            return (row.at(across, kind) for row in rows)
        # An address with an index register would cost some cores one more operation for each product.
        first = opaque(rows[0].at(across, kind))
        return (first.at(offset, kind) for offset in self.pattern)

    def _offset(self, walk: Reg, steps: Int) -> Reg:
        return walk.at(steps, "i64").load("i64") if self.tabled else steps * walk


@dataclass(frozen=True)
class DotTile:
    """`rows` by `columns` dot products: the lanes run along the depth, in which both operands are dense."""

    dtype: str
    rows: int
    columns: int
    prefetches: Literal["left", "right"] | None = "left"  # the operand whose next tile is asked for

    def emit(self, target: Target) -> Function:
        fn = Function("void", ["ptr", "i64", "ptr", "i64", "i64", "ptr", "i64", "i64"])
        left, row_stride, right, column_stride, depth, block, pitch, adds = fn.parameters
        kind, lanes = IN_MEMORY[self.dtype], costs.lanes(target, self.dtype)
        rows = [left.at(row * row_stride, kind) for row in range(self.rows)]
        columns = [right.at(column * column_stride, kind) for column in range(self.columns)]
        sums = [[Variable(fn.reg(0, kind).splat(lanes)) for _ in columns] for _ in rows]

        def add_products(k: Int, mask: Reg | None) -> None:
            lefts = [row.at(k, kind).load(kind, lanes, mask) for row in rows]
            for j, column in enumerate(columns):
                vector = column.at(k, kind).load(kind, lanes, mask)
                for factor, totals in zip(lefts, sums, strict=True):
                    totals[j].set(factor.intrinsic("fmuladd", vector, totals[j].get()))

        whole = depth & -lanes
        with fn.loop(whole, step=lanes) as k:
            add_products(k, None)
            if self.prefetches == "left":
                for row in rows:
                    row.at(self.rows * row_stride + k, kind).prefetch(2)
            elif self.prefetches:  # in the order of memory, if the columns lie end to end
                for j in range(self.columns):
                    right.at(self.columns * (2 * column_stride + k) + j * lanes, kind).prefetch(2)
        with fn.when(whole < depth):
            add_products(whole, lane_mask(fn, lanes, depth - whole))
        results = []
        for i, totals in enumerate(sums):
            place = block.at(i * pitch, kind)
            for part in across_lanes([total.get() for total in totals]):
                results.append((place, part))
                place = place.at(part.lanes, kind)
        with fn.when(adds.ne(0)):
            for place, part in results:
                place.store(part + place.load(kind, part.lanes))
            fn.ret()
        for place, part in results:
            place.store(part)
        return fn


@dataclass(frozen=True)
class Gemv:
    """One row, or two, times a whole matrix. Here the factors stay in registers, and the sums in memory.

    The depth is cut into a few parts that are read side by side, each in the order of memory.
    """

    dtype: str
    rows: int

    def emit(self, target: Target) -> Function:
        fn = Function("void", ["ptr", "i64", "i64", "ptr", "i64", "i64", "i64", "ptr", "i64"])
        left, down, along, right, stride, depth, columns, block, pitch = fn.parameters
        kind, lanes = IN_MEMORY[self.dtype], costs.lanes(target, self.dtype)
        sums, whole = [block.at(row * pitch, kind) for row in range(self.rows)], columns & -lanes

        def add_rows(steps: Sequence[Int], prefetches: bool) -> None:
            lines = [right.at(k * stride, kind) for k in steps]
            starts = [left.at(row * down, kind) for row in range(self.rows)]
            factors = [[start.at(k * along, kind).load(kind).splat(lanes) for k in steps] for start in starts]
            for first, stop, mask in ((0, whole, None), (whole, columns, lane_mask(fn, lanes, columns - whole))):
                with fn.loop(stop, first, lanes) as column:
                    vectors = [line.at(column, kind).load(kind, lanes, mask) for line in lines]
                    for start, row in zip(sums, factors, strict=True):
                        total = start.at(column, kind).load(kind, lanes)
                        for factor, vector in zip(row, vectors, strict=True):
                            total = factor.intrinsic("fmuladd", vector, total)
                        start.at(column, kind).store(total)
                    for line in lines if prefetches else ():
                        line.at(column + stride, kind).prefetch(2)

        with fn.loop(columns, step=lanes) as column:
            joined([start.at(column, kind) for start in sums]).store(fn.reg(0, kind).splat(lanes))
        part = depth // costs.STREAMS
        for has_gaps in (False, True):  # the processor's own prefetcher is best, but cannot jump from row to row
            with fn.when(columns.ne(stride).eq(has_gaps)), fn.loop(part) as k:
                add_rows([k + stream * part for stream in range(costs.STREAMS)], has_gaps)
        with fn.loop(depth, part * costs.STREAMS) as k:
            add_rows([k], prefetches=False)
        return fn


@dataclass(frozen=True)
class Sweep:
    """A few rows times a whole matrix. A block of the matrix stays in registers, while the rows' sums pass by.

    As in `Gemv`, the block's rows come from parts of the depth that are each read in the order of memory.
    """

    dtype: str

    def emit(self, target: Target) -> Function:
        fn = Function("void", ["ptr", "i64", "i64", "ptr", "i64", "i64", "i64", "ptr", "i64", "i64"])
        left, down, along, right, stride, depth, columns, block, pitch, rows = fn.parameters
        kind, lanes, streams = IN_MEMORY[self.dtype], costs.lanes(target, self.dtype), costs.swept_rows(target)
        factors, ahead = fn.stack(kind, costs.STREAMED_ROWS * streams), _SWEPT_AHEAD * lanes // target.vector_bytes
        whole = columns & -2 * lanes

        def add_block(lines: Sequence[Reg], column: Int, vectors: int, mask: Reg | None) -> None:
            def spread(start: Reg) -> Reg:
                return joined([start.at(column + vector * lanes, kind) for vector in range(vectors)])

            weights = [spread(line).load(kind, lanes, mask) for line in lines]
            distance = fn.reg(column + ahead < columns).select(ahead, stride - columns + ahead)
            for line, offset in itertools.product(lines, range(0, vectors * target.vector_bytes, LINE_BYTES)):
                line.at(column + distance, kind).at(offset).prefetch()
            with fn.loop(rows) as row:
                total = (sums := spread(block.at(row * pitch, kind))).load(kind, lanes)
                for stream, weight in enumerate(weights):
                    total = weight.intrinsic("fmuladd", factors.at(row * streams + stream, kind).load(kind), total)
                sums.store(total)

        def add_rows(steps: Sequence[Int]) -> None:
            with fn.loop(rows) as row:
                for stream, k in enumerate(steps):
                    factors.at(row * streams + stream, kind).store(left.at(row * down + k * along, kind).load(kind))
            lines = [right.at(k * stride, kind) for k in steps]
            with fn.loop(whole, step=2 * lanes) as column:
                add_block(lines, column, 2, None)
            with fn.loop(columns, whole, lanes) as column:
                add_block(lines, column, 1, lane_mask(fn, lanes, columns - column))

        with fn.loop(rows) as row, fn.loop(columns, step=lanes) as column:
            block.at(row * pitch + column, kind).store(fn.reg(0, kind).splat(lanes))
        part = depth // streams
        with fn.loop(part) as k:
            add_rows([k + stream * part for stream in range(streams)])
        with fn.loop(depth, part * streams) as k:
            add_rows([k])
        return fn


class AnyTile(Hashable, Protocol):
    """A function that kernels share."""

    def emit(self, target: Target) -> Function: ...


def row_ranges(fn: Function, rows: Int, heights: Sequence[int]) -> Iterator[tuple[int, Int]]:
    """Loop over some rows with tiles of each height in turn. Gives the height and the first row."""
    done: Int = 0
    for height in heights:
        end = rows - (rows - done) % height
        if not (isinstance(end, int) and end == done):
            with fn.loop(end, done, height) as row:
                yield height, row
        done = end


def unrolled(fn: Function, start: Int, stop: Int, times: int) -> Iterator[tuple[Int, bool]]:
    """Loop with so many steps in each pass, and then one. Gives the step, and whether a whole pass begins with it."""
    whole = stop if times == 1 else stop - (fn.reg(stop - start) & times - 1)
    with fn.loop(whole, start, times) as first:
        for step in range(times):
            yield first + step, step == 0
    if times > 1:
        with fn.loop(stop, whole) as rest:
            yield rest, False


def opaque(x: Reg) -> Reg:
    """The same address or index. LLVM would otherwise derive it from a neighbour's, in every step of a loop."""
    return x.fn.op(x.kind, 1, f'call {x.kind} asm "", "=r,0"({x.kind} {{}})', x)


def branch(condition: Reg | bool) -> Iterator[None]:
    """Yields inside a branch, unless the condition is known."""
    if isinstance(condition, Reg):
        with condition.fn.when(condition):
            yield
    elif condition:
        yield


def across_lanes(vectors: Sequence[Reg]) -> list[Reg]:
    """The sum of each vector's lanes, side by side in a few shorter vectors. Two vectors share each addition."""
    count = min(1 << len(vectors).bit_length() - 1, vectors[0].lanes)
    merged, width = vectors[:count], vectors[0].lanes  # each sum is spread over `width` lanes
    while width > 1:
        width //= 2
        pairs = list(itertools.zip_longest(merged[::2], merged[1::2]))
        low = [lane for lane in range(merged[0].lanes * min(len(merged), 2)) if not lane & width]
        high = [lane + width for lane in low]
        merged = [a.shuffled(low, b) + a.shuffled(high, b) if len(low) > 1 else a.lane(0) + a.lane(1) for a, b in pairs]
    return [*merged, *(across_lanes(vectors[count:]) if vectors[count:] else ())]
