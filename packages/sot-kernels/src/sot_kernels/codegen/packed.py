"""Products with a packed matrix: tiles go down some rows for each panel of columns, and prefetch the next panel."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

from sot_kernels.codegen.emitter import Int, Reg
from sot_kernels.codegen.epilogue import block_access, emit_epilogue
from sot_kernels.codegen.nest import Frame
from sot_kernels.codegen.packed_tiles import PackedTile, Widening
from sot_kernels.codegen.prefetching import prefetch_epilogue
from sot_kernels.codegen.rounding import RoundingTile
from sot_kernels.codegen.threads import ceil_div
from sot_kernels.ir.precisions import STRIP, Packing
from sot_kernels.ir.primitives import DTYPES, require
from sot_kernels.ir.sizes import volume
from sot_kernels.loops.steps import Access
from sot_kernels.schedule import costs
from sot_kernels.schedule.costs import LINE_BYTES
from sot_kernels.schedule.instructions import STEPS
from sot_kernels.schedule.packed import PANEL, Rounding
from sot_kernels.schedule.plan import Packed, Product

_PITCH = 4 * PANEL  # of a block of sums, in bytes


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
    chunks = ceil_div(height, costs.PACKED_ROWS)
    each = ceil_div(height, chunks * product.height) * product.height
    width = product.packing.columns
    whole = width - width % PANEL
    with frame.batches(loop.shape[:-2]) as (batch, number), fn.loop(chunks) as chunk:
        rows = height if isinstance(chunks, int) and chunks == 1 else fn.minimum(height - chunk * each, each)
        first, stop = frame.share.of_batch(fn, number * chunks + chunk, batches * chunks, width, PANEL)
        for start, end in ((0, whole), (whole, width)):
            if start < end:
                with fn.loop(fn.minimum(stop, end), fn.maximum(first, start), PANEL) as column:
                    here = batch.moved(-2, chunk * each).moved(-1, column)
                    product.emit_panel(here, rows, column, min(end - start, PANEL))


class _Weights(NamedTuple):
    """Some blocks of a panel."""

    precision: str
    start: Reg
    across: Int  # from one strip to the next
    blocks: Int


class _Product:
    def __init__(self, frame: Frame, loop: Product, schedule: Packed) -> None:
        self.fn, self.loop, self.schedule, self.instruction = frame.fn, loop, schedule, schedule.instruction
        self.left, self.right = loop.product.accesses
        self.packing: Packing = loop.product.attr.packing
        self.traits, self.across = self.packing.traits, self.packing.words[1] * LINE_BYTES
        self.lanes = self.instruction.lanes(frame.target)
        self.height = self.instruction.height(frame.target)
        self.block = frame.fn.stack("float", self.height * PANEL)

    def emit_panel(self, frame: Frame, rows: Int, column: Int, columns: int) -> None:
        fn, total, step = self.fn, self.packing.blocks, self.schedule.k_block // self.traits.block
        scales, block_bytes = frame.origins[self.right], self.traits.lines * LINE_BYTES
        origin = scales.at(self.traits.has_scales * LINE_BYTES)
        # The lines that a tile prefetches with each block. A single tile is best left to the processor's prefetcher.
        count = (fn.reg(rows) > self.height).select(ceil_div(self.traits.lines, ceil_div(rows, self.height)), 0)
        with fn.loop(total, step=step) as first:
            blocks, is_last = fn.minimum(total - first, step), fn.reg(first + step) >= total
            stored = _Weights(self.packing.precision, origin.at(first * block_bytes), self.across, blocks)
            following = is_last.select(origin.at(PANEL // STRIP * self.across), stored.start.at(step * block_bytes))
            widened = self._widened(frame, stored, rows, columns)
            with fn.loop(rows, step=self.height) as row:
                here, height = frame.moved(-2, row), fn.minimum(rows - row, self.height)
                sums = frame.scratch["sums"].at(row * _PITCH) if step < total else self.block
                done = row // self.height * count
                ahead = following.at(done * blocks * LINE_BYTES), (fn.reg(done) < self.traits.lines).select(count, 0)
                left = here.origins[self.left].at(
                    first * (self.instruction.block_bytes * self.traits.block // self.instruction.block)
                )
                if not isinstance(rows, int) or rows > self.height:
                    prefetch_epilogue(here, self.loop, self.height, columns)
                for known, weights in self._heights(rows, height, stored, widened):
                    most = self.instruction.vectors(frame.target, known)
                    for start in range(0, columns, most * self.lanes):
                        vectors = min(most, ceil_div(columns - start, self.lanes))
                        strip, inside = divmod(start, STRIP)
                        frame.call(
                            PackedTile(weights.precision, self.instruction, known, vectors),
                            *(left, _down(frame, self.left)),
                            *(weights.start.at(strip * weights.across + 4 * inside), weights.across, weights.blocks),
                            *(sums.at(4 * start), _PITCH, first, scales.at(strip * self.across + 4 * inside)),
                            *(ahead[0].at(strip * self.across), self.across, 0 if inside else ahead[1]),
                        )
                with fn.when(is_last):
                    self._finish(here, sums, height, column, columns)

    def _widened(self, frame: Frame, stored: _Weights, rows: Int, columns: int) -> _Weights:
        """Many rows read a panel that has been decoded once. Few decode it in registers."""
        if not self.schedule.widens:
            return stored
        across = self.schedule.k_block // self.instruction.block * STEPS * LINE_BYTES
        blocks = stored.blocks * (self.traits.block // self.instruction.block)
        widened = _Weights(self.instruction.operand, frame.scratch["widened"], across, blocks)
        with self.fn.when(self.fn.reg(rows) > costs.DECODED_ROWS), self.fn.loop(ceil_div(columns, STRIP)) as strip:
            places = (x.start.at(strip * x.across) for x in (stored, widened))
            frame.call(Widening(stored.precision, self.instruction), *places, stored.blocks)
        return widened

    def _heights(self, rows: Int, height: Int, stored: _Weights, widened: _Weights) -> Iterator[tuple[int, _Weights]]:
        """A branch for each tile that may be needed."""
        fn, few = self.fn, costs.DECODED_ROWS if self.schedule.widens else 0
        if isinstance(rows, int):
            cases = [(n, rows <= few) for n in sorted({min(rows, self.height), rows % self.height} - {0})]
        else:
            cases = [*((n + 1, True) for n in range(few)), *((n + 1, False) for n in range(self.height))]
        for known, is_few in cases:
            holds = fn.reg(height).eq(known) & (fn.reg(rows) <= few).eq(is_few)
            with fn.when(holds) if len(cases) > 1 else nullcontext():
                yield known, stored if is_few else widened

    def _finish(self, frame: Frame, sums: Reg, rows: Int, column: Int, columns: int) -> None:
        if (reader := self.schedule.rounds_for) is None:
            emit_epilogue(frame, self.loop, sums, PANEL, rows, columns)
            return
        (store,), block = self.loop.stores, block_access("float32", PANEL)
        block = block._replace(strides=(0,) * (len(self.loop.shape) - 2) + block.strides)
        in_place = replace(self.loop, stores=(store._replace(access=block),))
        emit_epilogue(replace(frame, origins={**frame.origins, block: sums}), in_place, sums, PANEL, rows, columns)
        rounded = frame.origins[store.access].at(column // reader.block * reader.block_bytes)
        places = sums, _PITCH, rounded, _down(frame, store.access)
        frame.call(RoundingTile(reader), *places, rows, columns, ceil_div(columns, reader.block))


def _down(frame: Frame, access: Access) -> Int:
    """The bytes from one row to the next."""
    assert access.buffer is not None
    return frame.size(access.strides[-2]) * DTYPES[access.buffer.dtype].itemsize
