"""Copies that read along one axis and write along another: square tiles, transposed in registers."""

from __future__ import annotations

from contextlib import ExitStack

from sot_kernels.codegen.arithmetic import IN_MEMORY
from sot_kernels.codegen.emitter import BITS, Int, Reg
from sot_kernels.codegen.lanes import lane_mask, store_masks
from sot_kernels.codegen.nest import Frame, emit_loop
from sot_kernels.codegen.short_rows import emit_interleaving, emit_rows_together, is_interleaving, rows_together
from sot_kernels.ir.primitives import DTYPES
from sot_kernels.ir.sizes import remainder
from sot_kernels.loops.steps import Loop
from sot_kernels.schedule.axes import transposed_axis


def emit_loop_or_transposition(frame: Frame, loop: Loop) -> None:
    read_axis = transposed_axis(loop)
    if read_axis is not None:
        _emit_transposition(frame, loop, read_axis)
    elif is_interleaving(loop):
        emit_interleaving(frame, loop)
    elif (count := rows_together(frame.target, loop)) > 1:
        emit_rows_together(frame, loop, count)
    else:
        emit_loop(frame, loop)


def _emit_transposition(frame: Frame, loop: Loop, read_axis: int) -> None:
    fn, write_axis = frame.fn, len(loop.shape) - 1
    lanes = frame.target.vector_bytes // max(4, DTYPES[loop.body[0].dtype].itemsize)
    with ExitStack() as loops:
        counts = {}
        for axis in sorted(range(len(loop.shape)), key=lambda axis: (axis == read_axis, axis == write_axis)):
            length, step = frame.size(loop.shape[axis]), lanes if axis in (read_axis, write_axis) else 1
            start = loops.enter_context(fn.loop(length, step=step))
            counts[axis] = step if remainder(loop.shape[axis], step) == 0 else fn.minimum(length - start, step)
            frame = frame.moved(axis, start)
        _emit_tile(frame, loop, read_axis, lanes, counts[write_axis], counts[read_axis])


def _emit_tile(frame: Frame, loop: Loop, read_axis: int, lanes: int, height: Int, width: Int) -> None:
    fn, (source, target), kind = frame.fn, loop.accesses, IN_MEMORY[loop.body[0].dtype]
    across, down = (None if count == lanes else lane_mask(fn, lanes, count) for count in (width, height))
    # At an edge the last row is read again, and the last column stored again, which needs no branches.
    starts = [frame.advance(source, frame.origins[source], -1, fn.minimum(row, height - 1)) for row in range(lanes)]
    has_halves = lanes * BITS[kind] == 256  # AVX2 needs two shuffles to interleave across them
    columns = _transposed([start.load(kind, lanes, across) for start in starts], lanes // 2 if has_halves else lanes)
    for mask in store_masks(frame.target, down, height):
        for column in reversed(range(lanes)):  # so the last store to each place is the right one
            start = frame.advance(target, frame.origins[target], read_axis, fn.minimum(column, width - 1))
            start.store(columns[column], mask)


def _transposed(rows: list[Reg], width: int) -> list[Reg]:
    """Squares of `width` are transposed where they lie, and then change places."""
    lanes = len(rows)
    rows = [row for top in range(0, lanes, width) for row in _interleaved(rows[top : top + width], 1, width)]
    columns = [_interleaved(rows[row::width], width, lanes) for row in range(width)]
    return [column for square in zip(*columns, strict=True) for column in square]


def _interleaved(rows: list[Reg], block: int, span: int) -> list[Reg]:
    """Interleaving the two halves, as many times as the count has factors of two, transposes a square.

    Its elements are `block` lanes wide, and there is one in every `span` lanes.
    """
    lanes, half = rows[0].lanes, len(rows) // 2
    places = [(lane - lane % span + lane % block, lane % span // block) for lane in range(lanes)]
    orders = [[start + (first + i // 2) * block + i % 2 * lanes for start, i in places] for first in (0, half)]
    for _ in range(half.bit_length()):
        rows = [rows[i].shuffled(order, rows[i + half]) for i in range(half) for order in orders]
    return rows
