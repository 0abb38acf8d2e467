"""The right operand of a product, made ready for tiles: a panel of columns, and a K block of its depth, at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from sot_kernels.codegen.arithmetic import IN_MEMORY
from sot_kernels.codegen.emitter import Int, Reg
from sot_kernels.codegen.epilogue import block_access, call_block, emit_block
from sot_kernels.codegen.folding import tabulate
from sot_kernels.codegen.nest import Frame
from sot_kernels.codegen.patches import Image
from sot_kernels.codegen.zeros import Lines, Skipper
from sot_kernels.ir.sizes import estimate
from sot_kernels.loops.steps import Access, Depth, copy_loop
from sot_kernels.schedule import costs
from sot_kernels.schedule.plan import Gemm, Product


class KBlock(NamedTuple):
    """Some rows of a panel."""

    start: Int
    length: Int
    columns: Int
    source: Reg  # where they lie in the operand
    right: Reg  # where tiles read them
    stride: Int
    kept: Int  # the rows that tiles read, if some are skipped
    is_transposed: bool = False  # for dot tiles: each column is dense


class Panels:
    def __init__(self, frame: Frame, loop: Product, schedule: Gemm) -> None:
        self.fn, self.schedule, self.right = frame.fn, schedule, loop.product.accesses[1]
        self.dtype, self.kind = loop.product.dtype, IN_MEMORY[loop.product.dtype]
        self.depth: Depth = loop.product.attr
        self.lanes = costs.lanes(frame.target, self.dtype)
        self._emit_block = call_block if loop.is_outlined else emit_block
        self.has_tables = bool(self.depth.folds) or schedule.skips_zeros == "right"
        if self.has_tables:  # of the left operand's offset for each row of a K block
            self.depth_table = frame.fn.stack("i64", schedule.k_block or estimate(self.depth.length))
        if schedule.skips_zeros:
            self.skipper = self._skipper(frame, loop.product.accesses[0], *map(frame.size, loop.shape))

    def _skipper(self, frame: Frame, left: Access, rows: Int, columns: Int) -> Skipper:
        depth = frame.size(self.depth.length)
        if self.depth.left_stride == 1:
            lines = Lines(frame.origins[left], rows, frame.size(left.strides[0]), depth)
        else:
            lines = Lines(frame.origins[left], depth, frame.size(self.depth.left_stride), rows)
        if self.schedule.skips_zeros == "left":
            return Skipper(lines, self.kind, self.lanes)
        right = Lines(frame.origins[self.right], depth, frame.size(self.depth.right_stride), columns)
        skipper = Skipper(right, self.kind, self.lanes)
        skipper.allow(lines)
        return skipper

    def spans(self, width: Int, first: Int, stop: Int) -> Iterator[tuple[Int, Int]]:
        """The start and width of each panel in a range of columns. If the whole width is known, so is each panel's."""
        fn, panel, dots = self.fn, self.schedule.panel, self.schedule.dot_columns
        if isinstance(width, Reg):
            with fn.loop(stop, first, panel) as start:
                yield start, fn.minimum(width - start, panel)
            return
        rest = width % panel
        if width > rest:
            with fn.loop(fn.minimum(stop, width - rest), first, panel) as start:
                yield start, panel
        if rest:
            with fn.loop(stop, fn.maximum(first, width - rest), panel):
                if rest > dots:
                    yield width - rest, rest - dots
                if dots:
                    yield width - dots, dots

    def k_blocks(self, frame: Frame, start: Int, columns: Int) -> Iterator[KBlock]:
        depth, step = frame.size(self.depth.length), self.schedule.k_block
        if not step:
            yield self._prepared(frame, start, columns, 0, depth)
            return
        with self.fn.loop(depth, step=step) as first:
            yield self._prepared(frame, start, columns, first, self.fn.minimum(depth - first, step))

    def _prepared(self, frame: Frame, start: Int, columns: Int, first: Int, length: Int) -> KBlock:
        stride, origin = frame.size(self.depth.right_stride), frame.origins[self.right]
        origin = frame.advance(
            self.right, origin, -1, start * frame.size(self.depth.length) if self.depth.is_packed else start
        )
        source = origin.at(self._channels(frame, first) * stride, self.kind)
        k_block = KBlock(first, length, columns, source, source, stride, length)
        if self.schedule.packs:
            pitch = columns + -columns % self.lanes if isinstance(columns, int) else self.schedule.panel
            packed = frame.scratch["packed"]
            kept = self._pack(frame, source, start, length, columns, packed, pitch)
            k_block = k_block._replace(right=packed, stride=pitch, kept=kept)
        if self.schedule.skips_zeros == "left":
            self.skipper.allow(Lines(k_block.right, length, k_block.stride, columns))
        if self.depth.folds:
            tabulate(frame, self.depth.folds[1], first, length, self.depth_table)
        return self._transposed(frame, k_block) if columns == self.schedule.dot_columns else k_block

    def _channels(self, frame: Frame, lines: Int) -> Int:
        return lines // frame.size(self.depth.patches.taps) if self.depth.patches else lines

    def _pack(self, frame: Frame, origin: Reg, start: Int, lines: Int, columns: Int, panel: Reg, pitch: int) -> Int:
        """Returns how many lines the panel has."""
        if self.schedule.skips_zeros == "right":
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

    def _transposed(self, frame: Frame, k_block: KBlock) -> KBlock:
        """Copy each column of a packed panel, which is one vector wide, into a row."""
        lines, rows = self.schedule.k_block or self.depth.length, frame.scratch["transposed"]
        pitch = lines + -lines % self.lanes if isinstance(lines, int) else lines
        source = block_access(self.dtype, 1)._replace(strides=(1, self.lanes))
        origins = {source: k_block.right, block_access(self.dtype, pitch): rows}
        self._copy(frame, origins, k_block.columns, k_block.length)
        return k_block._replace(right=rows, stride=frame.size(pitch), is_transposed=True)

    def _copy(self, frame: Frame, origins: dict[Access, Reg], rows: Int, columns: Int) -> None:
        self._emit_block(replace(frame, origins=origins), copy_loop((), *origins), rows, columns)
