"""Products by Winograd's inner product: a block of scaled rows stays in L2, and scaled panels pass by it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from sot_kernels.codegen.emitter import Int, Reg, Variable
from sot_kernels.codegen.epilogue import block_access, emit_block, emit_epilogue
from sot_kernels.codegen.nest import Frame
from sot_kernels.codegen.paired_tiles import Ahead, PairedTile, ScaledPanel, ScaledRow
from sot_kernels.codegen.prefetching import prefetch_epilogue
from sot_kernels.codegen.threads import ceil_div
from sot_kernels.codegen.tiles import Tile, row_ranges
from sot_kernels.ir.sizes import Size, volume
from sot_kernels.loops.steps import Access, Depth, copy_loop
from sot_kernels.schedule import costs
from sot_kernels.schedule.costs import LINE_BYTES
from sot_kernels.schedule.plan import Paired, Product

_DTYPE, _KIND, _BYTES = "float32", "float", 4


class _Range(NamedTuple):
    start: Int
    length: Int


def emit_paired(frame: Frame, loop: Product, schedule: Paired) -> None:
    fn, paired = frame.fn, _Paired(frame, loop, schedule)
    height, width, depth = map(frame.size, (*loop.shape[-2:], paired.depth.length))
    batches = frame.size(volume(loop.shape[:-2]))
    of_panels = of_rows = frame.share
    if isinstance(frame.share.threads, Reg):  # each thread scales the whole of the smaller operand
        by_panels = fn.reg(batches * width) > height
        of_panels, of_rows = frame.share.only_if(by_panels), frame.share.only_if(~by_panels)
    top, bottom = of_rows.of(fn, height, schedule.rows)
    with frame.batches(loop.shape[:-2]) as (batch, number):
        first, stop = of_panels.of_batch(fn, number, batches, width, paired.panel)
        for rows in _ranges(frame, top, bottom, schedule.row_block):
            for columns in _ranges(frame, first, stop, schedule.column_block):
                for steps in _ranges(frame, 0, depth, schedule.k_block):
                    paired.emit_block(batch.moved(-2, rows.start), rows.length, columns, steps)


def _ranges(frame: Frame, start: Int, stop: Int, step: int) -> Iterator[_Range]:
    with frame.fn.loop(stop, start, step) as first:
        yield _Range(first, frame.fn.minimum(stop - first, step))


class _Paired:
    def __init__(self, frame: Frame, loop: Product, schedule: Paired) -> None:
        self.fn, self.loop, self.schedule = frame.fn, loop, schedule
        self.left, self.right = loop.product.accesses
        self.depth: Depth = loop.product.attr
        self.lanes, self.panel = costs.lanes(frame.target, _DTYPE), schedule.panel
        self.is_dense = self.right.strides[-1] == 1
        self.block = self.fn.stack(_KIND, self.schedule.rows * self.panel)
        self.cursor = self.fn.stack("i64", len(Ahead))

    def emit_block(self, frame: Frame, rows: Int, columns: _Range, steps: _Range) -> None:
        """One K block, for the rows from the frame's origin on."""
        self._scale_rows(frame, rows, steps)
        stop = columns.start + columns.length
        for panel in self._panels(frame, columns.start, stop):
            is_last = self.fn.reg(panel.start + self.panel) >= stop
            following = is_last.select(self.fn.reg(columns.start), panel.start + self.panel)
            self._aim(frame, following, is_last.select(self.fn.reg(steps.start + steps.length), steps.start))
            self._emit_panel(frame, rows, panel, steps, (panel.start - columns.start) * self.schedule.row_block)

    def _panels(self, frame: Frame, first: Int, stop: Int) -> Iterator[_Range]:
        """If the whole width is known, so is each panel's."""
        fn, width = self.fn, frame.size(self.loop.shape[-1])
        if isinstance(width, Reg):
            yield from _ranges(frame, first, stop, self.panel)
            return
        rest = width % self.panel
        with fn.loop(fn.minimum(stop, width - rest), first, self.panel) as start:
            yield _Range(start, self.panel)
        if rest:
            with fn.loop(stop, fn.maximum(first, width - rest), self.panel):
                yield _Range(width - rest, rest)

    def _scale_rows(self, frame: Frame, rows: Int, steps: _Range) -> None:
        """The last row is repeated, to fill the last tile."""
        fn, scaled, pitch = self.fn, frame.scratch["rows"], self.schedule.pitch
        source, down = self._left_at(frame, steps), frame.size(self.left.strides[-2])
        if self.depth.left_stride != 1:
            strides = self.left.strides[-2], self.depth.left_stride
            copy = scaled.at(self.schedule.rows * pitch + self.lanes, _KIND)
            _copy(frame, self.left._replace(strides=strides), source, copy, pitch, rows, steps.length)
            source, down = copy, pitch
        with fn.loop(ceil_div(rows, self.schedule.rows) * self.schedule.rows) as row:
            line = source.at(fn.minimum(row, rows - 1) * down, _KIND)
            frame.call(ScaledRow(), line, steps.length, scaled.at(row * pitch, _KIND))

    def _emit_panel(self, frame: Frame, rows: Int, panel: _Range, steps: _Range, place: Int) -> None:
        fn, scaled, pitch = self.fn, frame.scratch["panel"], self.schedule.pitch
        width = panel.length if isinstance(panel.length, int) else self.panel
        vectors, ragged = -(-width // self.lanes), isinstance(panel.length, Reg) or width % self.lanes != 0
        source, stride = self._right_at(frame, panel.start, steps.start), frame.size(self.depth.right_stride)
        if not self.is_dense:
            source, stride = self._pack(frame, panel, steps), self.panel
        frame.call(ScaledPanel(vectors, ragged), source, stride, steps.length, panel.length, scaled)
        is_packed = Variable(fn.reg(not self.is_dense, "i1"))
        is_last = fn.reg(steps.start + steps.length).eq(frame.size(self.depth.length))
        frame.tiles.add(tile := PairedTile(self.schedule.rows, vectors, self.schedule.lines_ahead))
        with fn.loop(rows, step=self.schedule.rows) as row:
            here, height = frame.moved(-1, panel.start).moved(-2, row), fn.minimum(rows - row, self.schedule.rows)
            sums = frame.scratch["sums"].at(place + row * self.panel, _KIND) if "sums" in frame.scratch else self.block
            with fn.when(is_last):
                prefetch_epilogue(here, self.loop, self.schedule.rows, width)
            left = frame.scratch["rows"].at(row * pitch, _KIND)
            is_done = fn.call(
                tile.name, "i32", left, pitch, scaled, steps.length, sums, self.panel, steps.start, self.cursor
            )
            with fn.when(is_done.eq(0)):
                with fn.when(~is_packed.get()):
                    self._pack(frame, panel, steps)
                    is_packed.set(fn.reg(True, "i1"))
                self._directly(here, height, vectors, steps, sums)
            with fn.when(is_last):
                emit_epilogue(here, self.loop, sums, self.panel, height, panel.length)

    def _directly(self, frame: Frame, rows: Int, vectors: int, steps: _Range, sums: Reg) -> None:
        """Columns past the end of the packed panel give sums that nothing reads."""
        down, along = frame.size(self.left.strides[-2]), frame.size(self.depth.left_stride)
        for height, row in row_ranges(self.fn, rows, (self.schedule.rows, 1)):
            left, right = self._left_at(frame, steps).at(row * down, _KIND), frame.scratch["packed"]
            operands = left, down, along, right, self.panel, steps.length, vectors * self.lanes
            results = sums.at(row * self.panel, _KIND), self.panel, steps.start
            frame.call(Tile(_DTYPE, height, vectors), *operands, *results, right, 0, 0)

    def _pack(self, frame: Frame, panel: _Range, steps: _Range) -> Reg:
        source = self.right._replace(strides=(self.depth.right_stride, self.right.strides[-1]))
        origin, packed = self._right_at(frame, panel.start, steps.start), frame.scratch["packed"]
        _copy(frame, source, origin, packed, self.panel, steps.length, panel.length)
        return packed

    def _aim(self, frame: Frame, column: Int, step: Int) -> None:
        """Point the cursor at a K block of a panel. After the last one comes the first, for the next rows."""
        fn, depth = self.fn, frame.size(self.depth.length)
        step = (fn.reg(step) < depth).select(fn.reg(step), 0)
        steps = fn.minimum(depth - step, self.schedule.k_block)
        runs, length = (steps, self.panel) if self.is_dense else (self.panel, steps)
        stride = frame.size(self.depth.right_stride if self.is_dense else self.right.strides[-1]) * _BYTES
        # A run that starts within a line shares that line with the run before it.
        first = self._right_at(frame, column, step).at(LINE_BYTES - 1).convert("ptrtoint", "i64")
        for field, word in zip(Ahead, (first, 0, length * _BYTES, stride, first + (runs - 1) * stride), strict=True):
            self.cursor.at(field, "i64").store(word)

    def _left_at(self, frame: Frame, steps: _Range) -> Reg:
        return frame.origins[self.left].at(steps.start * frame.size(self.depth.left_stride), _KIND)

    def _right_at(self, frame: Frame, column: Int, step: Int) -> Reg:
        origin = frame.advance(self.right, frame.origins[self.right], -1, column)
        return origin.at(step * frame.size(self.depth.right_stride), _KIND)


def _copy(frame: Frame, source: Access, origin: Reg, target: Reg, pitch: Size, rows: Int, columns: Int) -> None:
    origins = {source: origin, block_access(_DTYPE, pitch): target}
    emit_block(replace(frame, origins=origins), copy_loop((), *origins), rows, columns)
