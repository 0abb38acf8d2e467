"""Loops with a "dot": register tiles fill a small block of products, and the rest of the body is their epilogue."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import TypeAlias

from sot_kernels.codegen.arithmetic import IN_MEMORY
from sot_kernels.codegen.emitter import Int, Reg
from sot_kernels.codegen.epilogue import emit_epilogue
from sot_kernels.codegen.folding import pattern_of, tabulate
from sot_kernels.codegen.lookahead import take
from sot_kernels.codegen.nest import Frame
from sot_kernels.codegen.panels import Panels, Slab
from sot_kernels.codegen.prefetching import next_slab, prefetch_epilogue
from sot_kernels.codegen.team import Share
from sot_kernels.codegen.tiles import TILE_ROWS, ThinTile, Tile, widths
from sot_kernels.codegen.zeros import Lines
from sot_kernels.ir.sizes import may_exceed, volume
from sot_kernels.loops.steps import Depth, Folded, Loop

AnyTile: TypeAlias = Tile | ThinTile

_TILE_HEIGHTS = (TILE_ROWS, 4, 2, 1)
# By a tile's vectors, and whether it is tabled. Six rows of few sums could not hide the latency, or the table's load.
# The addresses of tabled rows must all fit in registers.
_TALLER = {(1, False): 12, (1, True): 8, (2, True): 8}
_NEAR_STEPS = 15  # the stride of a left operand whose steps share lines
_THIN_HEIGHTS = (TILE_ROWS, 3, 1)
_BLOCK_ROWS = 48  # of products that wait for the epilogue, in the first-level cache
_PANELS_EACH, _ROWS_EACH = 6, 32  # the least that is worth giving to a thread


def emit_product(frame: Frame, loop: Loop, workspace: Reg | None, cursor: Reg | None) -> set[AnyTile]:
    """Write the loop, and return the tiles that it calls."""
    fn, product = frame.fn, _Product(frame, loop, workspace, cursor)
    height, width = map(frame.size, loop.shape[-2:])
    panels = (width + (product.panel - 1)) // product.panel
    jobs = panels * frame.size(volume(loop.shape[:-2]))
    of_panels, of_rows = _divided(frame, jobs, height)
    rows = of_rows.of(fn, height, product.granule)
    with frame.batches(loop.shape[:-2]) as (batch, number):
        for start, columns in product.right.spans(width):
            with of_panels.claim(fn, number * panels + start // product.panel, jobs):
                product.emit_panel(batch.moved(-1, start), start, columns, *rows)
    return product.tiles


def _divided(frame: Frame, panels: Int, rows: Int) -> tuple[Share, Share]:
    """Threads take whole panels, unless there are too few to go round evenly: then each packs them all."""
    share = frame.share
    if isinstance(share.members, int):
        return share, share
    by_panels = (share.members * _PANELS_EACH <= panels) | (share.members * _ROWS_EACH > rows)
    return share.only_if(by_panels), share.only_if(~by_panels)


class _Product:
    def __init__(self, frame: Frame, loop: Loop, workspace: Reg | None, cursor: Reg | None) -> None:
        assert loop.dot is not None
        self.fn, self.loop, self.cursor, self.left = frame.fn, loop, cursor, loop.dot.accesses[0]
        self.dtype, self.kind = loop.dot.dtype, IN_MEMORY[loop.dot.dtype]
        self.depth: Depth = loop.dot.attr
        self.lanes, self.panel = widths(frame.target, self.dtype)
        self.right = Panels(frame, loop, workspace)
        self.block = frame.fn.stack(self.kind, _BLOCK_ROWS * self.panel)
        self.tiles: set[AnyTile] = set()
        is_narrow = not may_exceed(loop.shape[-1], self.panel // 2)  # or the sums would not fit in registers
        self.pattern = pattern_of(self.depth.folds[0]) if self.depth.folds and is_narrow else ()
        self.granule = len(self.pattern) or TILE_ROWS
        self.streams = frame.target.prefetches_operands and cursor is None
        self.leaps = may_exceed(self.depth.left_stride, _NEAR_STEPS) and not self.streams
        if self.depth.needs_tables:
            self.row_table = frame.fn.stack("i64", _BLOCK_ROWS)

    def emit_panel(self, frame: Frame, start: Int, columns: Int, top: Int, bottom: Int) -> None:
        fn, depth, height = self.fn, frame.size(self.depth.length), _BLOCK_ROWS - _BLOCK_ROWS % self.granule
        for slab in self.right.slabs(frame, start, columns):
            with fn.loop(bottom, top, height) as first:
                rows = fn.minimum(bottom - first, height)
                here, block = frame.moved(-2, first), self._block(depth, first)
                if self.depth.folds:
                    tabulate(frame, self.depth.folds[0], first, rows, self.row_table)
                elif self.depth.needs_tables:
                    tabulate(frame, Folded((_BLOCK_ROWS,), self.left.strides[:1]), 0, rows, self.row_table)
                for tiles in self._fillings(frame, slab):
                    self._fill_block(here, slab, block, rows, first - top, tiles)
                with fn.when(fn.reg(slab.above + slab.length).eq(depth)) if self.right.slab else nullcontext():
                    emit_epilogue(here, self.loop, block, self.panel, rows, columns)

    def _block(self, depth: Int, first: Int) -> Reg:
        """Where the sums of some rows are. They outlast a slab only if another follows."""
        if not (self.right.workspace and self.right.slab):
            return self.block
        assert isinstance(self.right.packed, int)
        lasting = self.right.workspace.at((self.right.packed + first) * self.panel, self.kind)
        return (self.fn.reg(depth) > self.right.slab).select(lasting, self.block)

    def _fillings(self, frame: Frame, slab: Slab) -> Iterator[Sequence[AnyTile]]:
        """The tiles that can fill a block, tallest first."""
        columns = slab.columns
        if columns == self.right.thin:
            fitting = [rows for rows in _THIN_HEIGHTS if rows * (self.right.thin + 1) < frame.target.registers]
            yield [ThinTile(self.dtype, rows, self.right.thin) for rows in fitting]
            return
        for tabled in self._walks(slab):
            for vectors, ragged in self._tile_widths(columns):
                tile = Tile(self.dtype, self.granule, vectors, ragged, tabled, self.pattern, streams=self.streams)
                if self.pattern:
                    yield [tile]
                    continue
                taller = _TALLER.get((vectors, tabled)) if vectors * self.lanes < self.panel else None
                heights = (taller, *_TILE_HEIGHTS) if taller else _TILE_HEIGHTS
                leaps = self.leaps and not tabled
                yield [replace(tile, rows=n, leaps=leaps and n >= TILE_ROWS) for n in heights]

    def _walks(self, slab: Slab) -> Iterator[bool]:
        """Whether tiles reach the left operand through tables."""
        if self.depth.gradient != "right":
            yield bool(self.depth.folds)
            return
        for tabled in (False, True):
            with self.fn.when(self.fn.reg(slab.kept).ne(slab.length).eq(tabled)):
                yield tabled

    def _tile_widths(self, columns: Int) -> Iterator[tuple[int, bool]]:
        if isinstance(columns, int):
            yield -(-columns // self.lanes), columns % self.lanes != 0
            return
        needed = (columns + (self.lanes - 1)) / self.lanes
        for vectors in range(1, self.panel // self.lanes + 1):
            with self.fn.when(needed.eq(vectors)):
                yield vectors, True

    def _fill_block(
        self, frame: Frame, slab: Slab, block: Reg, rows: Int, before: Int, tiles: Sequence[AnyTile]
    ) -> None:
        done: Int = 0
        for tile in tiles:
            end = rows - (rows - done) % tile.rows
            if isinstance(end, int) and end == done:
                continue
            self.tiles.add(tile)
            with self.fn.loop(end, done, tile.rows) as row:
                self._call(tile, frame, slab, row, block.at(row * self.panel, self.kind), before + row)
            done = end

    def _call(self, tile: AnyTile, frame: Frame, slab: Slab, row: Int, sums: Reg, done: Int) -> None:
        down, along, depth = frame.size(self.left.strides[-2]), frame.size(self.depth.left_stride), slab.kept
        origin = frame.origins[self.left].at(slab.above * along, self.kind)
        left = frame.advance(self.left, origin, -2, row)
        if isinstance(tile, ThinTile):
            self.fn.call(tile.name, "void", left, down, depth, sums, slab.right, slab.stride)
            return
        if tile.rows >= TILE_ROWS:
            prefetch_epilogue(frame.moved(-2, row), self.loop, tile.rows, tile.vectors * self.lanes)
        if tile.tabled:
            left, down, along = origin, self.row_table.at(row, "i64"), self.right.depth_table
        if self.depth.gradient == "left":
            depth = self.right.skipper.needed_depth(Lines(left, tile.rows, down, depth))
        ahead: tuple[Reg, Int] = slab.right, 0
        if self.streams:
            ahead = next_slab(frame, self.loop, self.right, slab, done)
        elif self.cursor and tile.is_busy:
            ahead = take(self.cursor, depth)
        operands = left, down, depth, sums, slab.right, slab.stride
        self.fn.call(tile.name, "void", *operands, along, slab.columns, slab.above, *ahead)
