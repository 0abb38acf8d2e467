"""Products by panels: register tiles fill a small block of sums, and the rest of the loop's body is their epilogue."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Literal, NamedTuple

from sot_kernels.codegen.arithmetic import IN_MEMORY
from sot_kernels.codegen.emitter import Int, Reg
from sot_kernels.codegen.epilogue import emit_epilogue
from sot_kernels.codegen.folding import pattern_of, tabulate
from sot_kernels.codegen.lookahead import take
from sot_kernels.codegen.nest import Frame
from sot_kernels.codegen.panels import KBlock, Panels
from sot_kernels.codegen.prefetching import next_k_block, prefetch_epilogue
from sot_kernels.codegen.threads import Share, ceil_div
from sot_kernels.codegen.tiles import DotTile, Tile, row_ranges
from sot_kernels.codegen.zeros import Lines
from sot_kernels.ir.sizes import may_exceed, volume
from sot_kernels.loops.steps import Depth, Folded
from sot_kernels.schedule import costs
from sot_kernels.schedule.costs import BLOCK_ROWS, TILE_ROWS
from sot_kernels.schedule.plan import Gemm, Product

_DOT_TILE_HEIGHTS = (TILE_ROWS, 3, 1)
_PREFETCHES: dict[str | None, Literal["panel", "bytes"] | None] = {
    "operands": "panel",
    "later steps": "bytes",
    None: None,
}


def emit_gemm(frame: Frame, loop: Product, schedule: Gemm) -> None:
    fn, gemm = frame.fn, _Gemm(frame, loop, schedule)
    height, width = map(frame.size, loop.shape[-2:])
    batches = frame.size(volume(loop.shape[:-2]))
    of_panels, of_rows = _divided(frame.share, batches * ceil_div(width, schedule.panel), height)
    rows = of_rows.of(fn, height, gemm.granule)
    with frame.batches(loop.shape[:-2]) as (batch, number):
        for start, columns in gemm.right.spans(width, *of_panels.of_batch(fn, number, batches, width, schedule.panel)):
            gemm.emit_panel(batch, start, columns, *rows)


def _divided(share: Share, panels: Int, rows: Int) -> tuple[Share, Share]:
    """Threads take whole panels, unless there are too few to go round evenly: then each packs them all."""
    if isinstance(share.threads, int):
        return share, share
    by_panels = (share.threads * costs.PANELS_EACH <= panels) | (share.threads * costs.ROWS_EACH > rows)
    return share.only_if(by_panels), share.only_if(~by_panels)


class _Block(NamedTuple):
    """Where tiles put the sums of some rows."""

    start: Reg
    pitch: Int


class _Gemm:
    def __init__(self, frame: Frame, loop: Product, schedule: Gemm) -> None:
        self.fn, self.loop, self.schedule, self.left = frame.fn, loop, schedule, loop.product.accesses[0]
        self.dtype, self.kind = loop.product.dtype, IN_MEMORY[loop.product.dtype]
        self.depth: Depth = loop.product.attr
        self.lanes, self.panel = costs.lanes(frame.target, self.dtype), schedule.panel
        self.right = Panels(frame, loop, schedule)
        self.block = frame.fn.stack(self.kind, BLOCK_ROWS * self.panel)
        is_narrow = not may_exceed(loop.shape[-1], self.panel // 2)  # or the sums would not fit in registers
        self.pattern = pattern_of(self.depth.folds[0]) if self.depth.folds and is_narrow else ()
        self.granule = len(self.pattern) or TILE_ROWS
        self.is_strided = may_exceed(self.depth.left_stride, costs.NEAR_STRIDE) and schedule.prefetches != "operands"
        if self.right.has_tables:
            self.row_table = frame.fn.stack("i64", BLOCK_ROWS)

    def emit_panel(self, frame: Frame, start: Int, columns: Int, top: Int, bottom: Int) -> None:
        fn, depth, height = self.fn, frame.size(self.depth.length), BLOCK_ROWS - BLOCK_ROWS % self.granule
        for k_block in self.right.k_blocks(frame, start, columns):
            with fn.loop(bottom, top, height) as first:
                rows = fn.minimum(bottom - first, height)
                here = frame.moved(-1, start).moved(-2, first)
                if self.depth.folds:
                    tabulate(frame, self.depth.folds[0], first, rows, self.row_table)
                elif self.right.has_tables:
                    tabulate(frame, Folded((BLOCK_ROWS,), self.left.strides[:1]), 0, rows, self.row_table)
                block, is_pending = self._block(here, first, columns)
                for tiles in self._tiles(frame, k_block):
                    for tile_rows, row in row_ranges(fn, rows, list(tiles)):
                        sums = _Block(block.start.at(row * block.pitch, self.kind), block.pitch)
                        self._call(tiles[tile_rows], here, k_block, row, sums, first - top + row)
                if is_pending is False:
                    continue
                if self.schedule.k_block:
                    is_pending = fn.reg(k_block.start + k_block.length).eq(depth) & is_pending
                with fn.when(is_pending) if isinstance(is_pending, Reg) else nullcontext():
                    emit_epilogue(here, self.loop, self._sums(here, first), self.panel, rows, columns)

    def _block(self, frame: Frame, first: Int, columns: Int) -> tuple[_Block, Reg | bool]:
        """Where some rows' sums go, and whether the epilogue must move them. Tiles store only whole vectors."""
        block, result = _Block(self._sums(frame, first), self.panel), self.loop.stores[0].access
        if not self.schedule.stores_directly:
            return block, True
        direct = _Block(frame.origins[result], frame.size(result.strides[-2]))
        if isinstance(columns, int):
            return (block, True) if columns % self.lanes else (direct, False)
        is_ragged = (columns & self.lanes - 1).ne(0)
        return _Block(*(is_ragged.select(a, b) for a, b in zip(block, direct, strict=True))), is_ragged

    def _sums(self, frame: Frame, first: Int) -> Reg:
        """The sums outlast a K block only if another follows."""
        if not self.schedule.k_block:
            return self.block
        lasting = frame.scratch["sums"].at(first * self.panel, self.kind)
        return (self.fn.reg(frame.size(self.depth.length)) > self.schedule.k_block).select(lasting, self.block)

    def _tiles(self, frame: Frame, k_block: KBlock) -> Iterator[dict[int, Tile | DotTile]]:
        """The tiles that can fill a block, by their height, tallest first. There may be a branch for each set."""
        if k_block.is_transposed:
            count = self.schedule.dot_columns
            fitting = [rows for rows in _DOT_TILE_HEIGHTS if rows * (count + 1) < frame.target.registers]
            yield {rows: DotTile(self.dtype, rows, count) for rows in fitting}
            return
        for tabled in self._addressings(k_block):
            for vectors, ragged in self._tile_widths(k_block.columns):
                tile = Tile(self.dtype, self.granule, vectors, ragged, tabled, self.pattern)
                heights = costs.tile_heights(frame.target, self.loop.shape[-2], vectors, tabled)
                yield {
                    n: self._prefetching(replace(tile, rows=n)) for n in ([self.granule] if self.pattern else heights)
                }

    def _prefetching(self, tile: Tile) -> Tile:
        if not tile.is_busy:
            return tile
        strided = self.is_strided and not tile.tabled and tile.rows >= TILE_ROWS
        return replace(tile, strided=strided, prefetches=_PREFETCHES[self.schedule.prefetches])

    def _addressings(self, k_block: KBlock) -> Iterator[bool]:
        """Whether tiles reach the left operand through tables."""
        if self.schedule.skips_zeros != "right":
            yield bool(self.depth.folds)
            return
        for tabled in (False, True):
            with self.fn.when(self.fn.reg(k_block.kept).ne(k_block.length).eq(tabled)):
                yield tabled

    def _tile_widths(self, columns: Int) -> Iterator[tuple[int, bool]]:
        if isinstance(columns, int):
            yield -(-columns // self.lanes), columns % self.lanes != 0
            return
        needed = self.fn.reg(ceil_div(columns, self.lanes))
        for vectors in range(1, self.panel // self.lanes + 1):
            with self.fn.when(needed.eq(vectors)):
                yield vectors, True

    def _call(self, tile: Tile | DotTile, frame: Frame, k_block: KBlock, row: Int, sums: _Block, done: Int) -> None:
        down, along, depth = frame.size(self.left.strides[-2]), frame.size(self.depth.left_stride), k_block.kept
        origin = frame.origins[self.left].at(k_block.start * along, self.kind)
        left, right = frame.advance(self.left, origin, -2, row), (k_block.right, k_block.stride)
        if isinstance(tile, DotTile):
            frame.call(tile, left, down, *right, depth, *sums, k_block.start)
            return
        if tile.rows >= TILE_ROWS and self.schedule.prefetches:
            prefetch_epilogue(frame.moved(-2, row), self.loop, tile.rows, tile.vectors * self.lanes)
        if tile.tabled:
            left, down, along = origin, self.row_table.at(row, "i64"), self.right.depth_table
        if self.schedule.skips_zeros == "left":
            depth = self.right.skipper.needed_depth(Lines(left, tile.rows, down, depth))
        adds = 1 if self.schedule.accumulates else k_block.start
        ahead: tuple[Reg, Int] = k_block.right, 0
        if tile.prefetches == "panel":
            ahead = next_k_block(frame, self.loop, self.schedule, k_block, done)
        elif tile.prefetches:
            ahead = take(frame.scratch["cursor"], depth)
        frame.call(tile, left, down, along, *right, depth, k_block.columns, *sums, adds, *ahead)
