"""Products with a packed matrix.

Many rows go down a panel of columns at a time, while the next panel is prefetched. The rows of a single tile are bound
by memory, which is fastest in a few long runs: so their tile takes four strips that lie far apart.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

from sot_kernels.codegen.emitter import Int, Reg
from sot_kernels.codegen.epilogue import block_access, emit_epilogue
from sot_kernels.codegen.matrix_tiles import MatrixTile
from sot_kernels.codegen.nest import Frame
from sot_kernels.codegen.packed_tiles import PackedTile, Widening
from sot_kernels.codegen.prefetching import prefetch_epilogue
from sot_kernels.codegen.rounding import RoundingTile
from sot_kernels.codegen.threads import ceil_div
from sot_kernels.codegen.tiles import branch
from sot_kernels.ir.precisions import PRECISIONS, STRIP, Packing
from sot_kernels.ir.primitives import DTYPES, require
from sot_kernels.ir.sizes import volume
from sot_kernels.loops.steps import Access
from sot_kernels.schedule import costs
from sot_kernels.schedule.costs import LINE_BYTES
from sot_kernels.schedule.instructions import STEPS, best_instruction
from sot_kernels.schedule.packed import PANEL, Rounding
from sot_kernels.schedule.plan import Packed, Product

_STRIPS = PANEL // STRIP


def emit_rounding(frame: Frame, loop: Rounding) -> None:
    (source, rounded), instruction = loop.accesses, loop.instruction
    rows, length = map(frame.size, loop.shape[-2:])
    require(isinstance(length, int) and 0 <= loop.depth - length < PANEL, "a rounding has lost part of its rows")
    with frame.batches(loop.shape[:-2]) as (batch, _):
        places = [x for access in (source, rounded) for x in (batch.origins[access], _down(frame, access))]
        frame.call(RoundingTile(instruction), *places, rows, length, loop.depth // instruction.block)


def emit_packed(frame: Frame, loop: Product, schedule: Packed) -> None:
    fn, product = frame.fn, _Product(frame, loop, schedule)
    height, batches = frame.size(loop.shape[-2]), frame.size(volume(loop.shape[:-2]))
    width, chunks = product.packing.columns, ceil_div(height, costs.PACKED_ROWS)
    whole, each = width - width % PANEL, ceil_div(height, chunks * product.height) * product.height
    with frame.batches(loop.shape[:-2]) as (batch, number), fn.loop(chunks) as chunk:
        rows = height if isinstance(chunks, int) and chunks == 1 else fn.minimum(height - chunk * each, each)
        here = batch.moved(-2, chunk * each)
        first, stop = frame.share.of_batch(fn, number * chunks + chunk, batches * chunks, width, PANEL)
        end = fn.minimum(stop, whole)
        for _ in branch(height <= product.streamed_rows) if whole else ():
            with fn.loop(end, first, costs.PACKED_SPAN) as column:
                product.stream(here.moved(-1, column), rows, column, fn.minimum(end - column, costs.PACKED_SPAN))
        for _ in branch(height > product.streamed_rows) if whole else ():
            with fn.loop(end, first, PANEL) as column:
                product.panel(here.moved(-1, column), rows, column, PANEL)
        if width > whole:
            with fn.loop(stop, fn.maximum(first, whole), PANEL):
                product.panel(here.moved(-1, whole), rows, whole, width - whole)


class _Strips(NamedTuple):
    """Where something of each of a tile's strips lies."""

    start: Reg
    across: Int

    def at(self, column: int) -> tuple[Reg, Int]:
        return self.start.at(column // STRIP * self.across + column % STRIP * 4), self.across


class _Operands(NamedTuple):
    """Of the tiles that fill some rows of a panel."""

    precision: str
    left: Reg
    down: Int
    weights: _Strips
    blocks: Int
    sums: _Strips
    pitch: int  # of the sums, in floats
    adds: Int
    stored: _Strips  # the start of each strip in the matrix
    ahead: Int = 0  # from there to what is prefetched
    gap: Int = 0

    def at(self, column: int) -> tuple[Int, ...]:
        """The arguments of the tile that starts there."""
        results = *self.sums.at(column), 4 * self.pitch, self.adds
        factors = self.left, self.down, *self.weights.at(column), self.blocks
        return *factors, *results, *self.stored.at(column), self.ahead, self.gap


class _Product:
    def __init__(self, frame: Frame, loop: Product, schedule: Packed) -> None:
        self.fn, self.loop, self.schedule, self.instruction = frame.fn, loop, schedule, schedule.instruction
        self.left, self.right = loop.product.accesses
        self.down = _down(frame, self.left)
        self.packing: Packing = loop.product.attr.packing
        self.traits, self.strip_bytes = self.packing.traits, self.packing.words[1] * LINE_BYTES
        self.header_bytes = self.traits.has_scales * LINE_BYTES
        self.ratio = self.traits.block // self.instruction.block  # of the weights' block to the activations'
        self.of_vectors = best_instruction(frame.target, self.packing)  # as a matrix unit is no use to few rows
        self.height, self.streamed_rows = self.instruction.height(frame.target), self.of_vectors.height(frame.target)

    def stream(self, frame: Frame, rows: Int, column: Int, columns: Int) -> None:
        """Whole panels, for the rows of one tile."""
        run, pitch = columns // PANEL, min(self.packing.columns, costs.PACKED_SPAN) // PANEL * PANEL + STRIP
        sums = self.fn.stack("float", pitch * (rows if isinstance(rows, int) else self.streamed_rows))
        for height in self._heights(rows, rows, self.streamed_rows):
            with self.fn.loop(run) as strip:
                stored = _Strips(frame.origins[self.right].at(strip * self.strip_bytes), run * self.strip_bytes)
                weights = stored._replace(start=stored.start.at(self.header_bytes))
                given = self.packing.precision, frame.origins[self.left], self.down, weights, self.packing.blocks
                results = _Strips(sums.at(strip * LINE_BYTES), run * LINE_BYTES), pitch, 0
                operands = _Operands(*given, *results, stored)
                self._tiles(frame, operands, height, PANEL, is_streamed=True)
        self._finish(frame, sums, pitch, rows, column, columns)

    def panel(self, frame: Frame, rows: Int, column: Int, columns: int) -> None:
        fn, total, step = self.fn, self.packing.blocks, self.schedule.k_block // self.traits.block
        stored, block_bytes = _Strips(frame.origins[self.right], self.strip_bytes), self.traits.lines * LINE_BYTES
        block = fn.stack("float", self.height * PANEL)
        with fn.loop(total, step=step) as first:
            blocks, is_last = fn.minimum(total - first, step), fn.reg(first + step) >= total
            start = self.header_bytes + first * block_bytes
            following = is_last.select(_STRIPS * self.strip_bytes, start + step * block_bytes)
            precision, weights, count = self._widened(frame, stored.start.at(start), blocks, columns)
            # The tiles share the prefetching of the next K block evenly.
            pairs = count * (PRECISIONS[precision].block // self.instruction.block * STEPS // 2)
            gap = ceil_div(blocks * block_bytes, ceil_div(rows, self.height) * pairs)
            with fn.loop(rows, step=self.height) as row:
                here, height = frame.moved(-2, row), fn.minimum(rows - row, self.height)
                sums = frame.scratch["sums"].at(row * PANEL, "float") if step < total else block
                left = here.origins[self.left].at(first * (self.ratio * self.instruction.block_bytes))
                results, ahead = (_Strips(sums, LINE_BYTES), PANEL, first), following + row // self.height * pairs * gap
                operands = _Operands(precision, left, self.down, weights, count, *results, stored, ahead, gap)
                prefetch_epilogue(here, self.loop, self.height, columns)
                if self.instruction.form == "matrix":
                    frame.call(MatrixTile(self.instruction, -(-columns // STRIP)), *operands.at(0), height)
                else:
                    for known in self._heights(rows, height, self.height):
                        self._tiles(frame, operands, known, columns)
                with fn.when(is_last):
                    self._finish(here, sums, PANEL, height, column, columns)

    def _widened(self, frame: Frame, start: Reg, blocks: Int, columns: int) -> tuple[str, _Strips, Int]:
        """A K block of a panel as its tiles read it: its precision, its strips, and their blocks."""
        if not self.schedule.widens:
            return self.packing.precision, _Strips(start, self.strip_bytes), blocks
        widened, across = frame.scratch["widened"], self.schedule.k_block // self.instruction.block * STEPS * LINE_BYTES
        with self.fn.loop(ceil_div(columns, STRIP)) as strip:
            places = start.at(strip * self.strip_bytes), widened.at(strip * across)
            frame.call(Widening(self.packing.precision, self.instruction), *places, blocks)
        return self.instruction.operand, _Strips(widened, across), blocks * self.ratio

    def _heights(self, rows: Int, height: Int, tallest: int) -> Iterator[int]:
        """A branch for each height that a tile of these rows may have."""
        possible = {min(rows, tallest), rows % tallest} if isinstance(rows, int) else range(tallest + 1)
        heights = sorted({*possible} - {0})
        for known in heights:
            with self.fn.when(self.fn.reg(height).eq(known)) if len(heights) > 1 else nullcontext():
                yield known

    def _tiles(self, frame: Frame, given: _Operands, rows: int, columns: int, is_streamed: bool = False) -> None:
        lanes, most = self.of_vectors.lanes(frame.target), self.of_vectors.vectors(frame.target, rows, is_streamed)
        for start in range(0, columns, most * lanes):
            vectors = min(most, -(-(columns - start) // lanes))
            frame.call(PackedTile(given.precision, self.of_vectors, rows, vectors, is_streamed), *given.at(start))

    def _finish(self, frame: Frame, sums: Reg, pitch: int, rows: Int, column: Int, columns: Int) -> None:
        if (reader := self.schedule.rounds_for) is None:
            emit_epilogue(frame, self.loop, sums, pitch, rows, columns)
            return
        (store,), block = self.loop.stores, block_access("float32", pitch)
        block = block._replace(strides=(0,) * (len(self.loop.shape) - 2) + block.strides)
        in_place = replace(self.loop, stores=(store._replace(access=block),))
        emit_epilogue(replace(frame, origins={**frame.origins, block: sums}), in_place, sums, pitch, rows, columns)
        rounded = frame.origins[store.access].at(column // reader.block * reader.block_bytes)
        places = sums, 4 * pitch, rounded, _down(frame, store.access)
        frame.call(RoundingTile(reader), *places, rows, columns, ceil_div(columns, reader.block))


def _down(frame: Frame, access: Access) -> Int:
    """The bytes from one row to the next."""
    assert access.buffer is not None
    return frame.size(access.strides[-2]) * DTYPES[access.buffer.dtype].itemsize
