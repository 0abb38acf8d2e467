"""Loops with a "dot": register tiles fill a small block of products, and the rest of the body is their epilogue."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from sot_kernels.codegen.arithmetic import IN_MEMORY
from sot_kernels.codegen.emitter import Int, Reg
from sot_kernels.codegen.epilogue import block_access, emit_block, emit_epilogue
from sot_kernels.codegen.folding import pattern_of, tabulate
from sot_kernels.codegen.lookahead import take
from sot_kernels.codegen.nest import Frame
from sot_kernels.codegen.patches import Image
from sot_kernels.codegen.team import Share
from sot_kernels.codegen.tiles import LINE_BYTES, PARTS_AHEAD, TILE_ROWS, ThinTile, Tile, widths
from sot_kernels.codegen.zeros import Lines, Skipper
from sot_kernels.ir.primitives import DTYPES
from sot_kernels.ir.sizes import may_exceed, volume
from sot_kernels.passes.loops import Access, Depth, Folded, Instr, Loop, Store
from sot_kernels.passes.scheduling import DEEPEST_SLAB, packed_lines, slab_depth, thin_remainder

AnyTile: TypeAlias = Tile | ThinTile

_TILE_HEIGHTS = (TILE_ROWS, 4, 2, 1)
# By a tile's vectors, and whether it is tabled. Six rows of few sums could not hide the latency, or the table's load.
_TALLER = {(1, False): 12, (1, True): 8, (2, True): 8}
_THIN_HEIGHTS = (TILE_ROWS, 3, 1)
_BLOCK_ROWS = 48  # of products that wait for the epilogue, in the first-level cache
_PANELS_EACH, _ROWS_EACH = 6, 32  # the least that is worth giving to a thread
_CACHED = 1 << 13  # elements of an operand that need no prefetching
_FEW_ROWS, _CACHED_FOR_FEW_ROWS = 12, 1 << 16  # so few have no time to spare, and little else to fill the cache with


def emit_product(frame: Frame, loop: Loop, workspace: Reg | None, cursor: Reg | None) -> set[AnyTile]:
    """Write the loop, and return the tiles that it calls."""
    fn, product = frame.fn, _Product(frame, loop, workspace, cursor)
    height, width = map(frame.size, loop.shape[-2:])
    panels = (width + (product.panel - 1)) // product.panel
    jobs = panels * frame.size(volume(loop.shape[:-2]))
    of_panels, of_rows = _divided(frame, jobs, height)
    rows = of_rows.of(fn, height, product.granule)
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


class _Slab(NamedTuple):
    """Some rows of a panel: where they start and how many they are, where they lie, and where tiles read them."""

    above: Int
    length: Int
    source: Reg
    right: Reg
    stride: Int
    kept: Int  # the rows that tiles read
    columns: Int


class _Product:
    def __init__(self, frame: Frame, loop: Loop, workspace: Reg | None, cursor: Reg | None) -> None:
        assert loop.dot is not None
        self.fn, self.loop, self.workspace, self.cursor = frame.fn, loop, workspace, cursor
        self.dtype, self.kind = loop.dot.dtype, IN_MEMORY[loop.dot.dtype]
        self.left, self.right = loop.dot.accesses
        self.depth: Depth = loop.dot.attr
        self.lanes, self.panel = widths(frame.target, self.dtype)
        self.block = frame.fn.stack(self.kind, _BLOCK_ROWS * self.panel)
        self.tiles: set[AnyTile] = set()
        self.packed, self.slab = packed_lines(loop), slab_depth(loop)
        self.thin = thin_remainder(loop, self.lanes) if self.packed != 0 and not self.slab else 0
        is_narrow = not may_exceed(loop.shape[-1], self.panel // 2)  # or the sums would not fit in registers
        self.pattern = pattern_of(self.depth.folds[0]) if self.depth.folds and is_narrow else ()
        self.granule = len(self.pattern) or TILE_ROWS
        self.is_tabled = bool(self.depth.folds) or self.depth.gradient == "right"
        if self.is_tabled:
            self.row_table, self.depth_table = (frame.fn.stack("i64", n) for n in (_BLOCK_ROWS, DEEPEST_SLAB))
        if self.depth.gradient:
            self.skipper = self._skipper(frame)

    def _skipper(self, frame: Frame) -> Skipper:
        (rows, columns), depth, origins = map(frame.size, self.loop.shape), frame.size(self.depth.length), frame.origins
        if self.depth.left_stride == 1:
            left = Lines(origins[self.left], rows, frame.size(self.left.strides[0]), depth)
        else:
            left = Lines(origins[self.left], depth, frame.size(self.depth.left_stride), rows)
        if self.depth.gradient == "left":
            return Skipper(left, self.kind, self.lanes)
        right = Lines(origins[self.right], depth, frame.size(self.depth.right_stride), columns)
        skipper = Skipper(right, self.kind, self.lanes)
        skipper.allow(left)
        return skipper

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
        fn, depth, height = self.fn, frame.size(self.depth.length), _BLOCK_ROWS - _BLOCK_ROWS % self.granule
        for above, length in self._slabs(depth):
            slab = self._prepared(frame, start, columns, above, length)
            with fn.loop(bottom, top, height) as first:
                rows = fn.minimum(bottom - first, height)
                here, block = frame.moved(-2, first), self._block(depth, first)
                if self.depth.folds:
                    tabulate(frame, self.depth.folds[0], first, rows, self.row_table)
                elif self.is_tabled:
                    tabulate(frame, Folded((_BLOCK_ROWS,), self.left.strides[:1]), 0, rows, self.row_table)
                for tiles in self._fillings(frame, slab):
                    self._fill_block(here, slab, block, rows, first - top, tiles)
                with fn.when(fn.reg(above + length).eq(depth)) if self.slab else nullcontext():
                    emit_epilogue(here, self.loop, block, self.panel, rows, columns)

    def _slabs(self, depth: Int) -> Iterator[tuple[Int, Int]]:
        if not self.slab:
            yield 0, depth
            return
        with self.fn.loop(depth, step=self.slab) as above:
            yield above, self.fn.minimum(depth - above, self.slab)

    def _prepared(self, frame: Frame, start: Int, columns: Int, above: Int, length: Int) -> _Slab:
        stride = frame.size(self.depth.right_stride)
        right = source = frame.origins[self.right].at(self._channels(frame, above) * stride, self.kind)
        kept = length
        if self.workspace and self.packed != 0:
            right, stride = self.workspace, self.panel
            if isinstance(columns, int):
                stride = -(-columns // self.lanes) * self.lanes
            kept = self._pack(frame, source, start, length, columns, right, stride)
        if self.depth.gradient == "left":
            self.skipper.allow(Lines(right, length, stride, columns))
        if columns == self.thin:
            right, stride = self._turned(frame, right)
        if self.depth.folds:
            tabulate(frame, self.depth.folds[1], above, length, self.depth_table)
        return _Slab(above, length, source, right, stride, kept, columns)

    def _channels(self, frame: Frame, lines: Int) -> Int:
        return lines // frame.size(self.depth.patches.taps) if self.depth.patches else lines

    def _block(self, depth: Int, first: Int) -> Reg:
        """Where the sums of some rows are. They outlast a slab only if another follows."""
        if not (self.workspace and self.slab):
            return self.block
        assert isinstance(self.packed, int)
        lasting = self.workspace.at((self.packed + first) * self.panel, self.kind)
        return (self.fn.reg(depth) > self.slab).select(lasting, self.block)

    def _fillings(self, frame: Frame, slab: _Slab) -> Iterator[Sequence[AnyTile]]:
        """The tiles that can fill a block, tallest first."""
        columns = slab.columns
        if columns == self.thin:
            fitting = [rows for rows in _THIN_HEIGHTS if rows * (self.thin + 1) < frame.target.registers]
            yield [ThinTile(self.dtype, rows, self.thin) for rows in fitting]
            return
        for tabled in self._walks(slab):
            for vectors, ragged in self._tile_widths(columns):
                if self.pattern:
                    yield [Tile(self.dtype, len(self.pattern), vectors, ragged, tabled, self.pattern)]
                    continue
                taller = _TALLER.get((vectors, tabled)) if vectors * self.lanes < self.panel else None
                heights = (taller, *_TILE_HEIGHTS) if taller else _TILE_HEIGHTS
                yield [Tile(self.dtype, height, vectors, ragged, tabled) for height in heights]

    def _walks(self, slab: _Slab) -> Iterator[bool]:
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
        self, frame: Frame, slab: _Slab, block: Reg, rows: Int, before: Int, tiles: Sequence[AnyTile]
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

    def _call(self, tile: AnyTile, frame: Frame, slab: _Slab, row: Int, sums: Reg, done: Int) -> None:
        down, along, depth = frame.size(self.left.strides[-2]), frame.size(self.depth.left_stride), slab.kept
        origin = frame.origins[self.left].at(slab.above * along, self.kind)
        left = frame.advance(self.left, origin, -2, row)
        if isinstance(tile, ThinTile):
            self.fn.call(tile.name, "void", left, down, depth, sums, slab.right, slab.stride)
            return
        if tile.rows >= TILE_ROWS:
            self._prefetch_epilogue(frame.moved(-2, row), tile)
        if tile.tabled:
            left, down, along = origin, self.row_table.at(row, "i64"), self.depth_table
        if self.depth.gradient == "left":
            depth = self.skipper.needed_depth(Lines(left, tile.rows, down, depth))
        ahead: tuple[Reg, Int] = slab.right, 0
        if frame.target.rewards_prefetching:
            ahead = self._ahead(frame, done, slab)
        elif self.cursor and tile.is_busy:
            ahead = take(self.cursor, depth)
        operands = left, down, depth, sums, slab.right, slab.stride
        self.fn.call(tile.name, "void", *operands, along, slab.columns, slab.above, *ahead)

    def _ahead(self, frame: Frame, done: Int, slab: _Slab) -> tuple[Reg, Int]:
        """The first few tiles of a slab each prefetch a part of the next."""
        depth, across = self.depth, self.right.strides[-1]
        is_dense = (across, depth.right_stride) == (depth.length, 1) and not self.slab  # a transposed matrix
        cached = _CACHED if may_exceed(self.loop.shape[-2], _FEW_ROWS) else _CACHED_FOR_FEW_ROWS
        if not (across == 1 or is_dense) or not may_exceed(depth.length * self.loop.shape[-1], cached):
            return slab.right, 0
        stride = self.panel if is_dense else frame.size(depth.right_stride)
        distance = self.panel * frame.size(across)
        if self.slab:
            is_last = self.fn.reg(slab.above + slab.length).eq(frame.size(depth.length))
            distance = is_last.select(distance - slab.above * stride, self.slab * stride)
        part = self.fn.reg(done // TILE_ROWS)
        start = slab.source.at(distance + part * (slab.length // PARTS_AHEAD) * stride, self.kind)
        return (part < PARTS_AHEAD).select(start, slab.right), (part < PARTS_AHEAD).select(stride, 0)

    def _prefetch_epilogue(self, frame: Frame, tile: Tile) -> None:
        if not may_exceed(volume(self.loop.shape), _CACHED):
            return
        with self.fn.loop(tile.rows) as row:
            for access in dict.fromkeys(self.loop.accesses):
                if access.buffer and access.strides[-1] == 1 and access.strides[-2] != 0:
                    start = frame.advance(access, frame.origins[access], -2, row)
                    for byte in range(0, tile.vectors * self.lanes * DTYPES[access.buffer.dtype].itemsize, LINE_BYTES):
                        start.at(byte).prefetch()

    def _pack(self, frame: Frame, origin: Reg, start: Int, lines: Int, columns: Int, panel: Reg, pitch: int) -> Int:
        """Returns how many lines the panel has."""
        if self.depth.gradient == "right":
            given = Lines(origin, lines, frame.size(self.depth.right_stride), columns)
            step = frame.size(self.depth.left_stride)
            return self.skipper.pack_needed(given, panel, pitch, self.depth_table, step)
        if self.depth.patches:
            image = Image(frame, self.dtype, self.depth, self._channels(frame, lines))
            image.pack(origin, start, columns, panel, pitch)
        else:
            source = self.right._replace(strides=(self.depth.right_stride, self.right.strides[-1]))
            self._copy(frame, {source: origin, block_access(self.dtype, pitch): panel}, lines, columns)
        return lines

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
