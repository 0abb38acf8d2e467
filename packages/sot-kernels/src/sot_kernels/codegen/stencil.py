"""Convolutions in which each filter reads one channel: a row that is loaded serves every window that covers it."""

from __future__ import annotations

from sot_kernels.codegen.emitter import Int, Variable
from sot_kernels.codegen.epilogue import emit_epilogue
from sot_kernels.codegen.lanes import fewest_lanes
from sot_kernels.codegen.nest import Frame
from sot_kernels.codegen.patches import Image
from sot_kernels.ir.primitives import Slide
from sot_kernels.ir.sizes import Size
from sot_kernels.schedule.convolutions import stencil_pitch
from sot_kernels.schedule.costs import STENCIL_ROWS
from sot_kernels.schedule.plan import Product, Stencil


def emit_stencil(frame: Frame, loop: Product, schedule: Stencil) -> None:
    _Stencil(frame, loop, schedule).emit(frame)


class _Stencil:
    def __init__(self, frame: Frame, loop: Product, schedule: Stencil) -> None:
        self.fn, self.loop, self.sums, self.dot = frame.fn, loop, frame.scratch["sums"], loop.product
        self.image = Image(frame, loop.product.dtype, loop.product.attr)
        self.down, self.across = (Slide(1, 1), *self.image.patches.slides)[-2:]
        self.planes, self.pitch = schedule.planes, stencil_pitch(self.image.patches)
        self.height, self.lanes = _even_height(self.down.length), fewest_lanes(self.image.lanes, self.across.length)

    def emit(self, frame: Frame) -> None:
        fn, loop = self.fn, self.loop
        count, width = frame.size(loop.shape[-2]), frame.size(self.across.length)
        start, stop = frame.share.of(fn, count)
        strips = (width + (self.lanes - 1)) // self.lanes
        with frame.batches(loop.shape[:-2]) as (batch, _), fn.loop(stop, start, self.planes) as first:
            block, planes = batch.moved(-2, first), fn.minimum(stop - first, self.planes)
            # From the right, so that what a vector spills into the next row is overwritten afterwards.
            with fn.loop(frame.size(self.down.length), step=self.height) as top, fn.loop(strips) as strip:
                self._emit_tiles(block, planes, top, (strips - 1 - strip) * self.lanes)
            emit_epilogue(block, loop, self.sums, self.pitch, planes, frame.size(loop.shape[-1]))

    def _emit_tiles(self, frame: Frame, planes: Int, top: Int, left: Int) -> None:
        """The same few rows of one vector of windows, in each plane."""
        fn, image, kind, down = self.fn, self.image, self.image.kind, self.down
        assert isinstance(down.taps, int)
        readers: dict[int, list[tuple[int, int]]] = {}
        for row in range(self.height):
            for tap in range(down.taps):
                readers.setdefault(row * down.stride + tap * down.dilation, []).append((row, tap))
        is_plane = len(image.patches.slides) == 2
        upper = image.place(0, top, 0) if is_plane else 0
        widths = {line: image.width_at([upper + line] if is_plane else []) for line in readers}
        pitch, taps, step = map(frame.size, (image.patches.strides[0], self.across.taps, self.dot.attr.left_stride))
        with fn.loop(planes) as plane:
            weights, source = (frame.advance(x, frame.origins[x], -2, plane) for x in self.dot.accesses)
            source = source.at(upper * pitch, kind)
            sums = [Variable(fn.reg(0, kind).splat(self.lanes)) for _ in range(self.height)]
            with fn.loop(taps) as column:
                start = weights.at(column * step, kind)
                factors = [start.at(tap * taps * step, kind).load(kind).splat(self.lanes) for tap in range(down.taps)]
                first = image.place(-1, left, column)
                for line in sorted(readers):
                    pixels = image.reader(widths[line], first, self.lanes)(source.at(line * pitch, kind))
                    for row, tap in readers[line]:
                        sums[row].set(factors[tap].intrinsic("fmuladd", pixels, sums[row].get()))
            width = frame.size(self.across.length)
            target = self.sums.at(plane * frame.size(self.pitch) + top * width + left, kind)
            for row, total in enumerate(sums):
                target.at(row * width, kind).store(total.get())


def _even_height(rows: Size) -> int:
    return -(-rows // -(-rows // STENCIL_ROWS)) if isinstance(rows, int) else STENCIL_ROWS
