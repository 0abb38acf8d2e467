"""Products with few rows. Reading the right operand is all their cost, so it is read once, in order, and not packed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from sot_kernels.codegen.arithmetic import IN_MEMORY
from sot_kernels.codegen.emitter import Int, Reg
from sot_kernels.codegen.epilogue import emit_epilogue
from sot_kernels.codegen.nest import Frame
from sot_kernels.codegen.threads import ceil_div
from sot_kernels.codegen.tiles import DotTile, Gemv, Tile, row_ranges
from sot_kernels.ir.primitives import DTYPES
from sot_kernels.ir.sizes import dim, volume
from sot_kernels.schedule import costs
from sot_kernels.schedule.plan import Dots, Product, Streamed

_PITCH = dim("pitch")
_STRIP_VECTORS = 4  # one row of sums needs this many to hide the latency of its additions
_DOT_COLUMNS = 4


class _Chunk(NamedTuple):
    """As many columns as the scratch has room for."""

    frame: Frame  # at its first column
    rows: Int
    columns: Int
    pitch: Int


def emit_streamed(frame: Frame, loop: Product, schedule: Streamed) -> None:
    fn, dot, most = frame.fn, loop.product, costs.gemv_rows(frame.target)
    (left, right), (depth, along, stride) = dot.accesses, map(frame.size, dot.attr[:3])
    with _chunks(frame, loop, schedule.capacity) as chunk:
        here, rows, columns, pitch = chunk
        operands = here.origins[left], frame.size(left.strides[-2]), along, here.origins[right], stride
        for count in range(1, most + 1):
            for _ in _when(rows == count if isinstance(rows, int) else rows.eq(count)):
                frame.call(Gemv(dot.dtype, count), *operands, depth, columns, frame.scratch["sums"], pitch)
        for _ in _when(rows > most):
            with fn.loop(depth, step=schedule.k_block) as k:
                _add_k_block(loop, chunk, k, fn.minimum(depth - k, schedule.k_block))


def _when(condition: Reg | bool) -> Iterator[None]:
    """Yields inside a branch, unless the condition is known."""
    if isinstance(condition, Reg):
        with condition.fn.when(condition):
            yield
    elif condition:
        yield


def _add_k_block(loop: Product, chunk: _Chunk, k: Int, steps: Int) -> None:
    (frame, rows, columns, pitch), dot = chunk, loop.product
    fn, target, (left, right), kind = frame.fn, frame.target, dot.accesses, IN_MEMORY[dot.dtype]
    down, along, stride = map(frame.size, (left.strides[-2], dot.attr.left_stride, dot.attr.right_stride))
    factors, lines = frame.origins[left].at(k * along, kind), frame.origins[right].at(k * stride, kind)
    lanes = costs.lanes(target, dot.dtype)
    strip = _STRIP_VECTORS * lanes

    def add_products(tile: Tile, row: Int, column: Int) -> None:
        ahead = _next_k_block(chunk, tile, lines.at(steps * stride, kind), stride, steps, row, column)
        operands = factors.at(row * down, kind), down, along, lines.at(column, kind), stride
        sums = frame.scratch["sums"].at(row * pitch + column, kind)
        frame.call(tile, *operands, steps, columns - column, sums, pitch, k, *ahead)

    with fn.loop(columns & -strip, step=strip) as column:
        for height, row in row_ranges(fn, rows, costs.tile_heights(target, loop.shape[-2], _STRIP_VECTORS)):
            vectors = _STRIP_VECTORS if (height + 1) * _STRIP_VECTORS < target.registers else _STRIP_VECTORS // 2
            for part in range(0, strip, vectors * lanes):
                add_products(Tile(dot.dtype, height, vectors, prefetches="rows"), row, column + part)
    if not isinstance(width := loop.shape[-1], int) or width % strip:
        with fn.loop(columns, columns & -strip, lanes) as column:
            for height, row in row_ranges(fn, rows, (costs.TILE_ROWS, 1)):
                add_products(Tile(dot.dtype, height, 1, ragged=True, prefetches="rows"), row, column)


def _next_k_block(
    chunk: _Chunk, tile: Tile, start: Reg, stride: Int, steps: Int, row: Int, column: Int
) -> tuple[Reg, Int, Int]:
    """The part of the next K block that a tile prefetches. The first few tiles of a strip share its lines evenly.

    Memory is fastest when it is read in order, so a block whose rows lie end to end is fetched as one run.
    """
    frame, rows, columns, _ = chunk
    fn, itemsize, lines = frame.fn, DTYPES[tile.dtype].itemsize, tile.lines(frame.target)
    tiles = fn.reg(ceil_div(rows, costs.TILE_ROWS))
    gap = costs.LINE_BYTES // (tiles >= lines).select(lines, fn.minimum(tiles, 2))
    each = gap * lines  # bytes of a row
    skipped = fn.minimum(row // costs.TILE_ROWS * each, lines * costs.LINE_BYTES - each)
    offset, is_run = column * itemsize + skipped, fn.reg(columns).eq(stride)
    return start.at(is_run.select(offset * steps, offset)), is_run.select(each, stride * itemsize), gap


def emit_dots(frame: Frame, loop: Product, schedule: Dots) -> None:
    fn, dot = frame.fn, loop.product
    (left, right), kind, depth = dot.accesses, IN_MEMORY[dot.dtype], frame.size(dot.attr.length)
    down, across = frame.size(left.strides[-2]), frame.size(right.strides[-1])
    heights = [rows for rows in (4, 3, 2, 1) if rows * (_DOT_COLUMNS + 1) < frame.target.registers]
    is_even = isinstance(loop.shape[-1], int) and loop.shape[-1] % _DOT_COLUMNS == 0
    with _chunks(frame, loop, schedule.capacity) as (here, rows, columns, pitch):
        for width, column in row_ranges(fn, columns, (_DOT_COLUMNS,) if is_even else (_DOT_COLUMNS, 1)):
            for height, row in row_ranges(fn, rows, heights):
                sums = frame.scratch["sums"].at(row * pitch + column, kind)
                operands = here.origins[left].at(row * down, kind), down, here.origins[right].at(column * across, kind)
                frame.call(DotTile(dot.dtype, height, width, "right"), *operands, across, depth, sums, pitch, 0)


@contextmanager
def _chunks(frame: Frame, loop: Product, capacity: int) -> Iterator[_Chunk]:
    """Loop over this thread's columns. The block of code fills the scratch with sums, and the epilogue follows."""
    fn, lanes = frame.fn, costs.lanes(frame.target, loop.product.dtype)
    rows, width, batches = map(frame.size, (*loop.shape[-2:], volume(loop.shape[:-2])))
    strip = _STRIP_VECTORS * lanes
    # The extra vector keeps the rows of sums out of each other's cache sets.
    room = fn.minimum((capacity // rows - lanes) & -strip, (width + (strip - 1)) & -strip)
    with frame.batches(loop.shape[:-2]) as (batch, number):
        start, stop = frame.share.of_batch(fn, number, batches, width, strip)
        with fn.loop(ceil_div(stop - start, room)) as chunk:
            first = start + chunk * room
            here, columns = batch.moved(-1, first), fn.minimum(stop - first, room)
            yield _Chunk(here, rows, columns, room + lanes)
            emit_epilogue(here.knowing({_PITCH: room + lanes}), loop, frame.scratch["sums"], _PITCH, rows, columns)
