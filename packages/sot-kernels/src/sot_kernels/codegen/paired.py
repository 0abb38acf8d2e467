"""Products by Winograd's inner product: a block of scaled rows stays in L2, and scaled panels pass by it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from sot_kernels.codegen.block_copy import BlockCopy
from sot_kernels.codegen.emitter import Int, Reg, Variable
from sot_kernels.codegen.epilogue import emit_epilogue
from sot_kernels.codegen.nest import Frame
from sot_kernels.codegen.paired_operands import KIND, ScaledPanel, ScaledRows
from sot_kernels.codegen.paired_tiles import CURSOR_WORDS, PairedTile
from sot_kernels.codegen.prefetching import prefetch_epilogue
from sot_kernels.codegen.threads import ceil_div
from sot_kernels.codegen.tiles import Tile, row_ranges
from sot_kernels.ir.sizes import volume
from sot_kernels.loops.steps import Depth
from sot_kernels.schedule.costs import LINE_BYTES
from sot_kernels.schedule.pairing import LANES, PAIRED_PANEL, PAIRED_ROWS
from sot_kernels.schedule.plan import Paired, Product

_BYTES = 4
_LOW_TILE = 2  # rows


class _Range(NamedTuple):
    start: Int
    length: Int


class _Panel(NamedTuple):
    """One K block of some columns."""

    columns: _Range
    steps: _Range


def emit_paired(frame: Frame, loop: Product, schedule: Paired) -> None:
    fn, paired = frame.fn, _Paired(frame, loop, schedule)
    height, width = map(frame.size, loop.shape[-2:])
    batches = frame.size(volume(loop.shape[:-2]))
    of_panels = of_rows = frame.share
    if isinstance(frame.share.threads, Reg):  # each thread scales the whole of the smaller operand
        by_panels = fn.reg(batches * width) > height
        of_panels, of_rows = frame.share.only_if(by_panels), frame.share.only_if(~by_panels)
    top, bottom = of_rows.of(fn, height, PAIRED_ROWS)
    with frame.batches(loop.shape[:-2]) as (batch, number):
        first, stop = of_panels.of_batch(fn, number, batches, width, PAIRED_PANEL)
        for rows in _ranges(frame, top, bottom, schedule.row_block):
            for columns in _ranges(frame, first, stop, schedule.column_block):
                paired.emit_block(batch.moved(-2, rows.start), fn.reg(rows.length), columns)


def _ranges(frame: Frame, start: Int, stop: Int, step: int) -> Iterator[_Range]:
    with frame.fn.loop(stop, start, step) as first:
        yield _Range(first, frame.fn.minimum(stop - first, step))


class _Paired:
    def __init__(self, frame: Frame, loop: Product, schedule: Paired) -> None:
        self.fn, self.loop, self.schedule = frame.fn, loop, schedule
        self.left, self.right = loop.product.accesses
        self.depth: Depth = loop.product.attr
        self.is_transposed = self.right.strides[-1] != 1 and not self.depth.packing
        self.block = self.fn.stack(KIND, PAIRED_ROWS * PAIRED_PANEL)
        self.cursor = self.fn.stack("i64", CURSOR_WORDS)

    def emit_block(self, frame: Frame, rows: Reg, columns: _Range) -> None:
        fn, k_block, depth = self.fn, self.schedule.k_block, frame.size(self.depth.length)
        stop = fn.reg(columns.start + columns.length)
        for steps in _ranges(frame, 0, depth, k_block):
            self._scale_rows(frame, rows, steps)
            for some in _ranges(frame, columns.start, stop, PAIRED_PANEL):
                self._scale_panel(frame, panel := _Panel(some, steps))
                # After the last panel comes the first again: for the next K block, or else for the next rows.
                goes_on, deeper = stop > some.start + PAIRED_PANEL, fn.reg(steps.start + steps.length) % depth
                column, step = (
                    goes_on.select(some.start + PAIRED_PANEL, columns.start),
                    goes_on.select(steps.start, deeper),
                )
                self._aim(frame, _Panel(_Range(column, PAIRED_PANEL), _Range(step, fn.minimum(depth - step, k_block))))
                for known in self._widths(frame, panel):
                    self._emit_tiles(frame, rows, known, (some.start - columns.start) * self.schedule.row_block)

    def _widths(self, frame: Frame, panel: _Panel) -> Iterator[_Panel]:
        """If the whole width is known, a branch for each width that a panel can have."""
        width = frame.size(self.loop.shape[-1])
        if isinstance(width, Reg):
            yield panel
            return
        for length in filter(None, (PAIRED_PANEL, width % PAIRED_PANEL)):
            with self.fn.when(self.fn.reg(panel.columns.length).eq(length)):
                yield panel._replace(columns=panel.columns._replace(length=length))

    def _aim(self, frame: Frame, panel: _Panel) -> None:
        """Have the tiles prefetch a panel. A run that starts within a line shares that line with the one before it."""
        (stride, gap), steps = self._strides(frame), panel.steps.length
        count: Int
        if self.depth.packing:
            count, length, spacing = PAIRED_PANEL // LANES, steps * LANES, gap
        else:
            count, length, spacing = (
                (PAIRED_PANEL, steps, gap // LANES) if self.is_transposed else (steps, PAIRED_PANEL, stride)
            )
        first = self._right_at(frame, panel).at(LINE_BYTES - 1).convert("ptrtoint", "i64")
        for word, value in enumerate(
            (first, 0, length * _BYTES, spacing * _BYTES, first + (count - 1) * spacing * _BYTES)
        ):
            self.cursor.at(word, "i64").store(value)

    def _scale_panel(self, frame: Frame, panel: _Panel) -> None:
        source = (
            (self._pack(frame, panel), PAIRED_PANEL, LANES)
            if self.is_transposed
            else (self._right_at(frame, panel), *self._strides(frame))
        )
        frame.call(ScaledPanel(), *source, panel.steps.length, panel.columns.length, frame.scratch["panel"])

    def _scale_rows(self, frame: Frame, rows: Reg, steps: _Range) -> None:
        scaled, pitch = frame.scratch["rows"], self.schedule.pitch
        source, down = self._left_at(frame, steps), frame.size(self.left.strides[-2])
        if self.depth.left_stride != 1:  # a row further on, so that the last can be repeated
            along, copy = frame.size(self.depth.left_stride), scaled.at(pitch + LANES, KIND)
            frame.call(BlockCopy(transposes=True), source, along, rows, steps.length, copy, pitch)
            source, down = copy, pitch
        frame.call(ScaledRows(), source, down, rows, rows + rows % _LOW_TILE, steps.length, scaled, pitch)

    def _emit_tiles(self, frame: Frame, rows: Reg, panel: _Panel, place: Int) -> None:
        fn, pitch, (columns, steps) = self.fn, self.schedule.pitch, panel
        vectors = -(-(columns.length if isinstance(columns.length, int) else PAIRED_PANEL) // LANES)
        is_last = fn.reg(steps.start + steps.length).eq(frame.size(self.depth.length))
        is_packed, is_done = Variable(fn.reg(self.is_transposed, "i1")), Variable(fn.reg(0, "i32"))
        full = (rows + 1) // PAIRED_ROWS
        with fn.loop(full + ceil_div(rows - full * PAIRED_ROWS, _LOW_TILE)) as number:
            row = number * _LOW_TILE + fn.minimum(number, full) * (PAIRED_ROWS - _LOW_TILE)
            height = (full > number).select(PAIRED_ROWS, _LOW_TILE)
            here, count = frame.moved(-1, columns.start).moved(-2, row), fn.minimum(rows - row, height)
            sums = frame.scratch["sums"].at(place + row * PAIRED_PANEL, KIND) if "sums" in frame.scratch else self.block
            with fn.when(is_last):
                prefetch_epilogue(here, self.loop, PAIRED_ROWS, vectors * LANES)
            operands = frame.scratch["rows"].at(row * pitch, KIND), pitch, frame.scratch["panel"], steps.length
            for tile in (PairedTile(PAIRED_ROWS, vectors), PairedTile(_LOW_TILE, vectors)):
                with fn.when(height.eq(tile.rows)):
                    is_done.set(frame.call(tile, *operands, sums, steps.start, self.cursor, result="i32"))
            with fn.when(is_done.get().eq(0)):
                with fn.when(~is_packed.get()):
                    self._pack(frame, panel)
                    is_packed.set(fn.reg(True, "i1"))
                self._directly(here, count, steps, sums)
            with fn.when(is_last):
                emit_epilogue(here, self.loop, sums, PAIRED_PANEL, count, columns.length)

    def _directly(self, frame: Frame, rows: Int, steps: _Range, sums: Reg) -> None:
        """Columns past the end of the packed panel give sums that nothing reads."""
        down, along = frame.size(self.left.strides[-2]), frame.size(self.depth.left_stride)
        for height, row in row_ranges(self.fn, rows, (PAIRED_ROWS, 1)):
            left, right = self._left_at(frame, steps).at(row * down, KIND), frame.scratch["packed"]
            operands = left, down, along, right, PAIRED_PANEL, steps.length, PAIRED_PANEL
            results = sums.at(row * PAIRED_PANEL, KIND), PAIRED_PANEL, steps.start
            frame.call(Tile("float32", height, PAIRED_PANEL // LANES), *operands, *results, right, 0)

    def _pack(self, frame: Frame, panel: _Panel) -> Reg:
        source, packed, (stride, gap) = self._right_at(frame, panel), frame.scratch["packed"], self._strides(frame)
        for columns in _ranges(frame, 0, panel.columns.length, LANES):
            block = source.at(columns.start // LANES * gap, KIND), gap // LANES if self.is_transposed else stride
            place = packed.at(columns.start, KIND), PAIRED_PANEL
            frame.call(BlockCopy(self.is_transposed), *block, panel.steps.length, columns.length, *place)
        return packed

    def _strides(self, frame: Frame) -> tuple[Int, Int]:
        """Of the right operand: from one step to the next, and from one vector of columns to the next."""
        return LANES if self.depth.packing else frame.size(self.depth.right_stride), LANES * frame.size(
            self.right.strides[-1]
        )

    def _left_at(self, frame: Frame, steps: _Range) -> Reg:
        return frame.origins[self.left].at(steps.start * frame.size(self.depth.left_stride), KIND)

    def _right_at(self, frame: Frame, panel: _Panel) -> Reg:
        origin = frame.advance(self.right, frame.origins[self.right], -1, panel.columns.start)
        return origin.at(panel.steps.start * self._strides(frame)[0], KIND)
