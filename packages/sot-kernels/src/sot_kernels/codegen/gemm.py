"""Loops with a "dot": register tiles fill a small block of products, and the rest of the body is their epilogue."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from sot_kernels.codegen.arithmetic import IN_MEMORY
from sot_kernels.codegen.emitter import Int, Reg
from sot_kernels.codegen.epilogue import block_access, emit_block, emit_epilogue
from sot_kernels.codegen.nest import Frame
from sot_kernels.codegen.patches import Image
from sot_kernels.codegen.team import Share
from sot_kernels.codegen.tiles import LINE_BYTES, LINES_AHEAD, ThinTile, Tile, widths
from sot_kernels.ir.primitives import DTYPES
from sot_kernels.ir.sizes import may_exceed, volume
from sot_kernels.passes.loops import Access, Depth, Instr, Loop, Store
from sot_kernels.passes.scheduling import thin_remainder

AnyTile: TypeAlias = Tile | ThinTile
# The tiles that can fill a block, tallest first, and their last arguments, given how many rows of the panel are done.
_Filling: TypeAlias = tuple[Sequence[AnyTile], Callable[[Int], Sequence[Int]]]

_TILE_ROWS = 6
_TILE_HEIGHTS = (12, _TILE_ROWS, 4, 2, 1)  # the tallest is for one vector, where six sums could not hide the latency
_THIN_HEIGHTS = (_TILE_ROWS, 3, 1)
_BLOCK_ROWS = 48  # of products that wait for the epilogue, in the first-level cache
_PANELS_EACH, _ROWS_EACH = 6, 32  # the least that is worth giving to a thread
_CACHED = 1 << 16  # elements of an operand that need no prefetching


def emit_product(frame: Frame, loop: Loop, workspace: Reg | None) -> set[AnyTile]:
    """Write the loop, and return the tiles that it calls."""
    fn, product = frame.fn, _Product(frame, loop, workspace)
    height, width = map(frame.size, loop.shape[-2:])
    panels = (width + (product.panel - 1)) // product.panel
    jobs = panels * frame.size(volume(loop.shape[:-2]))
    of_panels, of_rows = _divided(frame, jobs, height)
    rows = of_rows.of(fn, height, _TILE_ROWS)
    with frame.batches(loop.shape[:-2]) as (batch, number):
        for start, columns in product.panels(width):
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
    def __init__(self, frame: Frame, loop: Loop, workspace: Reg | None) -> None:
        assert loop.dot is not None
        self.fn, self.loop, self.workspace = frame.fn, loop, workspace
        self.dtype, self.kind = loop.dot.dtype, IN_MEMORY[loop.dot.dtype]
        self.left, self.right = loop.dot.accesses
        self.depth: Depth = loop.dot.attr
        self.lanes, self.panel = widths(frame.target, self.dtype)
        self.block = frame.fn.stack(self.kind, _BLOCK_ROWS * self.panel)
        self.tiles: set[AnyTile] = set()
        self.thin = thin_remainder(loop, self.lanes) if workspace else 0

    def panels(self, width: Int) -> Iterator[tuple[Int, Int]]:
        """The start and width of each. Where the whole width is known, so is every part."""
        if isinstance(width, Reg):
            with self.fn.loop(width, step=self.panel) as start:
                yield start, self.fn.minimum(width - start, self.panel)
            return
        rest = width % self.panel
        if width > rest:
            with self.fn.loop(width - rest, step=self.panel) as start:
                yield start, self.panel
        if rest > self.thin:
            yield width - rest, rest - self.thin
        if self.thin:
            yield width - self.thin, self.thin

    def emit_panel(self, frame: Frame, start: Int, columns: Int, top: Int, bottom: Int) -> None:
        right, stride = frame.origins[self.right], frame.size(self.depth.right_stride)
        if self.workspace:
            pitch = -(-columns // self.lanes) * self.lanes if isinstance(columns, int) else self.panel
            self._pack(frame, start, columns, self.workspace, pitch)
            right, stride = self.workspace, pitch
        if columns == self.thin:
            right, stride = self._turned(frame, right)
        with self.fn.loop(bottom, top, _BLOCK_ROWS) as first:
            rows = self.fn.minimum(bottom - first, _BLOCK_ROWS)
            here = frame.moved(-2, first)
            for filling in self._fillings(frame, columns, right, stride):
                self._fill_block(here, rows, first - top, filling)
            emit_epilogue(here, self.loop, self.block, self.panel, rows, columns)

    def _fillings(self, frame: Frame, columns: Int, right: Reg, stride: Int) -> Iterator[_Filling]:
        def arguments(done: Int) -> Sequence[Int]:
            return right, stride, frame.size(self.depth.left_stride), columns, *self._ahead(frame, done, right)

        if columns == self.thin:
            fitting = [rows for rows in _THIN_HEIGHTS if rows * (self.thin + 1) < frame.target.registers]
            yield [ThinTile(self.dtype, rows, self.thin) for rows in fitting], lambda _: (right, stride)
            return
        for vectors, ragged in self._tile_widths(columns):
            heights = _TILE_HEIGHTS if vectors == 1 else _TILE_HEIGHTS[1:]
            yield [Tile(self.dtype, height, vectors, ragged) for height in heights], arguments

    def _tile_widths(self, columns: Int) -> Iterator[tuple[int, bool]]:
        if isinstance(columns, int):
            yield -(-columns // self.lanes), columns % self.lanes != 0
            return
        needed = (columns + (self.lanes - 1)) / self.lanes
        for vectors in range(1, self.panel // self.lanes + 1):
            with self.fn.when(needed.eq(vectors)):
                yield vectors, True

    def _fill_block(self, frame: Frame, rows: Int, above: Int, filling: _Filling) -> None:
        tiles, arguments = filling
        row_stride, depth = map(frame.size, (self.left.strides[-2], self.depth.length))
        done: Int = 0
        for tile in tiles:
            end = rows - (rows - done) % tile.rows
            if isinstance(end, int) and end == done:
                continue
            self.tiles.add(tile)
            with self.fn.loop(end, done, tile.rows) as row:
                if tile.rows >= _TILE_ROWS and isinstance(tile, Tile):
                    self._prefetch_epilogue(frame.moved(-2, row), tile)
                left = frame.advance(self.left, frame.origins[self.left], -2, row)
                block = self.block.at(row * self.panel, self.kind)
                self.fn.call(tile.name, "void", left, row_stride, depth, block, *arguments(above + row))
            done = end

    def _ahead(self, frame: Frame, done: Int, harmless: Reg) -> tuple[Reg, Int]:
        """The first few tiles of a panel each prefetch a part of the next, whose rows are far apart."""
        if self.right.strides[-1] != 1 or not may_exceed(self.depth.length * self.loop.shape[-1], _CACHED):
            return harmless, 0
        part, stride = self.fn.reg(done // _TILE_ROWS), frame.size(self.depth.right_stride)
        first = part * (frame.size(self.depth.length) // LINES_AHEAD)
        start, is_due = frame.origins[self.right].at(self.panel + first * stride, self.kind), part < LINES_AHEAD
        return is_due.select(start, harmless), is_due.select(stride, 0)

    def _prefetch_epilogue(self, frame: Frame, tile: Tile) -> None:
        if not may_exceed(volume(self.loop.shape), _CACHED):
            return
        with self.fn.loop(tile.rows) as row:
            for access in dict.fromkeys(self.loop.accesses):
                if access.buffer and access.strides[-1] == 1 and access.strides[-2] != 0:
                    start = frame.advance(access, frame.origins[access], -2, row)
                    for byte in range(0, tile.vectors * self.lanes * DTYPES[access.buffer.dtype].itemsize, LINE_BYTES):
                        start.at(byte).prefetch()

    def _pack(self, frame: Frame, start: Int, columns: Int, panel: Reg, pitch: int) -> None:
        origin = frame.origins[self.right]
        if self.depth.patches:
            Image(frame, self.dtype, self.depth).pack(origin, start, columns, panel, pitch)
            return
        source = self.right._replace(strides=(self.depth.right_stride, self.right.strides[-1]))
        self._copy(
            frame, {source: origin, block_access(self.dtype, pitch): panel}, frame.size(self.depth.length), columns
        )

    def _turned(self, frame: Frame, panel: Reg) -> tuple[Reg, Int]:
        """Copy each column of a thin panel, which is one vector wide, into a row after it."""
        depth = self.depth.length
        pitch = -(-depth // self.lanes) * self.lanes if isinstance(depth, int) else depth
        source, rows = block_access(self.dtype, 1), panel.at(frame.size(depth) * self.lanes, self.kind)
        origins = {source._replace(strides=(1, self.lanes)): panel, block_access(self.dtype, pitch): rows}
        self._copy(frame, origins, self.thin, frame.size(depth))
        return rows, frame.size(pitch)

    def _copy(self, frame: Frame, origins: dict[Access, Reg], rows: Int, columns: Int) -> None:
        source, target = origins
        copy = Loop((), (Instr("load", self.dtype, (), (source,)),), (Store(target, 0),))
        emit_block(replace(frame, origins=origins), copy, rows, columns)
