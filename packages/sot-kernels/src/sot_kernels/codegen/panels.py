"""The right operand of a product, made ready for tiles: a panel of columns, and a slab of its depth, at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from sot_kernels.codegen.arithmetic import IN_MEMORY
from sot_kernels.codegen.emitter import Int, Reg
from sot_kernels.codegen.epilogue import block_access, emit_block
from sot_kernels.codegen.folding import tabulate
from sot_kernels.codegen.nest import Frame
from sot_kernels.codegen.patches import Image
from sot_kernels.codegen.tiles import widths
from sot_kernels.codegen.zeros import Lines, Skipper
from sot_kernels.loops.steps import Access, Depth, Instr, Loop, Store
from sot_kernels.schedule.axes import DEEPEST_SLAB, packed_lines, slab_depth, thin_remainder


class Slab(NamedTuple):
    """Some rows of a panel: where they start and how many they are, where they lie, and where tiles read them."""

    above: Int
    length: Int
    source: Reg
    right: Reg
    stride: Int
    kept: Int  # the rows that tiles read
    columns: Int


class Panels:
    def __init__(self, frame: Frame, loop: Loop, workspace: Reg | None) -> None:
        assert loop.dot is not None
        self.fn, self.workspace, self.right = frame.fn, workspace, loop.dot.accesses[1]
        self.dtype, self.kind = loop.dot.dtype, IN_MEMORY[loop.dot.dtype]
        self.depth: Depth = loop.dot.attr
        self.lanes, self.panel = widths(frame.target, self.dtype)
        self.packed, self.slab = packed_lines(loop), slab_depth(loop)
        self.thin = thin_remainder(loop, self.lanes) if self.packed != 0 and not self.slab else 0
        if self.depth.needs_tables:
            self.depth_table = frame.fn.stack("i64", DEEPEST_SLAB)  # the left operand's offset for each row of a slab
        if self.depth.gradient:
            self.skipper = self._skipper(frame, loop.dot.accesses[0], *map(frame.size, loop.shape))

    def _skipper(self, frame: Frame, left: Access, rows: Int, columns: Int) -> Skipper:
        depth = frame.size(self.depth.length)
        if self.depth.left_stride == 1:
            lines = Lines(frame.origins[left], rows, frame.size(left.strides[0]), depth)
        else:
            lines = Lines(frame.origins[left], depth, frame.size(self.depth.left_stride), rows)
        if self.depth.gradient == "left":
            return Skipper(lines, self.kind, self.lanes)
        right = Lines(frame.origins[self.right], depth, frame.size(self.depth.right_stride), columns)
        skipper = Skipper(right, self.kind, self.lanes)
        skipper.allow(lines)
        return skipper

    def spans(self, width: Int) -> Iterator[tuple[Int, Int]]:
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

    def slabs(self, frame: Frame, start: Int, columns: Int) -> Iterator[Slab]:
        depth = frame.size(self.depth.length)
        if not self.slab:
            yield self._prepared(frame, start, columns, 0, depth)
            return
        with self.fn.loop(depth, step=self.slab) as above:
            yield self._prepared(frame, start, columns, above, self.fn.minimum(depth - above, self.slab))

    def _prepared(self, frame: Frame, start: Int, columns: Int, above: Int, length: Int) -> Slab:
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
        return Slab(above, length, source, right, stride, kept, columns)

    def _channels(self, frame: Frame, lines: Int) -> Int:
        return lines // frame.size(self.depth.patches.taps) if self.depth.patches else lines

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
