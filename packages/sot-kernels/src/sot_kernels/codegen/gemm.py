"""Loops with a "dot": register tiles fill a small block of products, and the rest of the body is their epilogue."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from sot_kernels.codegen.arithmetic import IN_MEMORY
from sot_kernels.codegen.emitter import Function, Int, Reg, Variable
from sot_kernels.codegen.epilogue import block_access, emit_block, emit_epilogue
from sot_kernels.codegen.nest import Frame, lane_mask
from sot_kernels.codegen.patches import Image
from sot_kernels.codegen.target import Target
from sot_kernels.codegen.team import Share
from sot_kernels.ir.primitives import DTYPES
from sot_kernels.ir.sizes import volume
from sot_kernels.passes.loops import Depth, Instr, Loop, Store

_TILE_HEIGHTS = (12, 6, 4, 2, 1)  # the tallest is for one vector, where six sums could not hide the latency
_BLOCK_ROWS = 48  # of products that wait for the epilogue, in the first-level cache
_PANELS_EACH, _ROWS_EACH = 6, 32  # the least that is worth giving to a thread


@dataclass(frozen=True)
class Tile:
    """A micro-kernel that keeps `rows` by `vectors` sums in registers. All products share these few functions."""

    dtype: str
    rows: int
    vectors: int
    ragged: bool  # the last vector of the right operand is masked

    @property
    def name(self) -> str:
        return f"tile_{self.dtype}_{self.rows}x{self.vectors}{'_ragged' if self.ragged else ''}"

    def emit(self, target: Target) -> Function:
        fn = Function("void", ["ptr", "i64", "i64", "ptr", "i64", "i64", "i64", "ptr"])
        left, row_stride, left_stride, right, right_stride, depth, columns, block = fn.parameters
        kind, (lanes, panel) = IN_MEMORY[self.dtype], _widths(target, self.dtype)
        masks: list[Reg | None] = [None] * self.vectors
        if self.ragged:
            masks[-1] = lane_mask(fn, lanes, columns - (self.vectors - 1) * lanes)
        rows = [left.at(row * row_stride, kind) for row in range(self.rows)]
        sums = [[Variable(fn.reg(0, kind).splat(lanes)) for _ in masks] for _ in rows]
        with fn.loop(depth) as k:
            line, across = right.at(k * right_stride, kind), k * left_stride
            vectors = [line.at(i * lanes, kind).load(kind, lanes, mask) for i, mask in enumerate(masks)]
            for start, totals in zip(rows, sums, strict=True):
                factor = start.at(across, kind).load(kind).splat(lanes)
                for vector, total in zip(vectors, totals, strict=True):
                    total.set(factor.intrinsic("fmuladd", vector, total.get()))
        for row, totals in enumerate(sums):
            for i, total in enumerate(totals):
                block.at(row * panel + i * lanes, kind).store(total.get())
        return fn


def emit_product(frame: Frame, loop: Loop, workspace: Reg | None) -> set[Tile]:
    """Write the loop, and return the tiles that it calls."""
    fn, product = frame.fn, _Product(frame, loop, workspace)
    height, width = map(frame.size, loop.shape[-2:])
    panels = (width + (product.panel - 1)) // product.panel
    jobs = panels * frame.size(volume(loop.shape[:-2]))
    of_panels, of_rows = _divided(frame, jobs, height)
    rows = of_rows.of(fn, height, _TILE_HEIGHTS[1])
    with frame.batches(loop.shape[:-2]) as (batch, number):
        for start, columns in _chunks(fn, width, product.panel):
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
        self.lanes, self.panel = _widths(frame.target, self.dtype)
        self.block = frame.fn.stack(self.kind, _BLOCK_ROWS * self.panel)
        self.tiles: set[Tile] = set()

    def emit_panel(self, frame: Frame, start: Int, columns: Int, top: Int, bottom: Int) -> None:
        right, stride = frame.origins[self.right], frame.size(self.depth.right_stride)
        if self.workspace:
            self._pack(frame, start, columns, self.workspace)
            right, stride = self.workspace, self.panel
        with self.fn.loop(bottom, top, _BLOCK_ROWS) as first:
            rows = self.fn.minimum(bottom - first, _BLOCK_ROWS)
            here = frame.moved(-2, first)
            for vectors, ragged in self._tile_widths(columns):
                self._fill_block(here, rows, columns, right, stride, vectors, ragged)
            emit_epilogue(here, self.loop, self.block, self.panel, rows, columns)

    def _tile_widths(self, columns: Int) -> Iterator[tuple[int, bool]]:
        if isinstance(columns, int):
            yield -(-columns // self.lanes), columns % self.lanes != 0
            return
        needed = (columns + (self.lanes - 1)) / self.lanes
        for vectors in range(1, self.panel // self.lanes + 1):
            with self.fn.when(needed.eq(vectors)):
                yield vectors, True

    def _fill_block(
        self, frame: Frame, rows: Int, columns: Int, right: Reg, stride: Int, vectors: int, ragged: bool
    ) -> None:
        row_stride, left_stride, depth = map(
            frame.size, (self.left.strides[-2], self.depth.left_stride, self.depth.length)
        )
        done: Int = 0
        for height in _TILE_HEIGHTS if vectors == 1 else _TILE_HEIGHTS[1:]:
            end = rows - (rows - done) % height
            if isinstance(end, int) and end == done:
                continue
            self.tiles.add(tile := Tile(self.dtype, height, vectors, ragged))
            with self.fn.loop(end, done, height) as row:
                left = frame.advance(self.left, frame.origins[self.left], -2, row)
                block = self.block.at(row * self.panel, self.kind)
                self.fn.call(tile.name, "void", left, row_stride, left_stride, right, stride, depth, columns, block)
            done = end

    def _pack(self, frame: Frame, start: Int, columns: Int, workspace: Reg) -> None:
        if self.depth.patches:
            Image(frame, self.dtype, self.depth).pack(frame.origins[self.right], start, columns, workspace, self.panel)
            return
        source = self.right._replace(strides=(self.depth.right_stride, self.right.strides[-1]))
        packed = block_access(self.dtype, self.panel)
        copy = Loop((), (Instr("load", self.dtype, (), (source,)),), (Store(packed, 0),))
        origins = {source: frame.origins[self.right], packed: workspace}
        emit_block(replace(frame, origins=origins), copy, frame.size(self.depth.length), columns)


def _chunks(fn: Function, length: Int, width: int) -> Iterator[tuple[Int, Int]]:
    """The start and width of each panel. Where the length is known, so is every width."""
    if isinstance(length, Reg):
        with fn.loop(length, step=width) as start:
            yield start, fn.minimum(length - start, width)
        return
    rest = length % width
    if length > rest:
        with fn.loop(length - rest, step=width) as start:
            yield start, width
    if rest:
        yield length - rest, rest


def _widths(target: Target, dtype: str) -> tuple[int, int]:
    """The columns in a vector, and in a panel: as many vectors as leave registers for six rows of sums."""
    lanes = target.vector_bytes // DTYPES[dtype].itemsize
    return lanes, lanes * target.registers // 8
