"""Products with few rows. Reading the right operand is all their cost, so it is read once, in order, and not packed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from sot_kernels.codegen.arithmetic import IN_MEMORY
from sot_kernels.codegen.emitter import Int
from sot_kernels.codegen.epilogue import emit_epilogue
from sot_kernels.codegen.nest import Frame
from sot_kernels.codegen.threads import ceil_div
from sot_kernels.codegen.tiles import DotTile, Gemv, Sweep, branch, row_ranges
from sot_kernels.ir.sizes import dim, volume
from sot_kernels.schedule import costs
from sot_kernels.schedule.plan import Dots, Product, Streamed

_PITCH = dim("pitch")
_STRIP_VECTORS = 4  # threads and chunks take multiples of this many
_DOT_COLUMNS = 4


class _Chunk(NamedTuple):
    """As many columns as the scratch has room for."""

    frame: Frame  # at its first column
    rows: Int
    columns: Int
    pitch: Int


def emit_streamed(frame: Frame, loop: Product, schedule: Streamed) -> None:
    dot = loop.product
    (left, right), (depth, along, stride) = dot.accesses, map(frame.size, dot.attr[:3])
    with _chunks(frame, loop, schedule.capacity) as (here, rows, columns, pitch):
        operands = here.origins[left], frame.size(left.strides[-2]), along, here.origins[right], stride
        arguments = *operands, depth, columns, frame.scratch["sums"], pitch
        for count in range(1, costs.GEMV_ROWS + 1):
            for _ in branch(rows == count if isinstance(rows, int) else rows.eq(count)):
                frame.call(Gemv(dot.dtype, count), *arguments)
        for _ in branch(rows > costs.GEMV_ROWS):
            frame.call(Sweep(dot.dtype), *arguments, rows)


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
