"""Convolutions in which each filter reads one channel: a row that is loaded serves every window that covers it."""

from __future__ import annotations

from sot_kernels.codegen.arithmetic import IN_MEMORY
from sot_kernels.codegen.emitter import Int, Variable
from sot_kernels.codegen.epilogue import emit_epilogue
from sot_kernels.codegen.lanes import fewest_lanes
from sot_kernels.codegen.nest import Frame
from sot_kernels.codegen.patches import Image
from sot_kernels.codegen.threads import ceil_div
from sot_kernels.ir.primitives import DTYPES, Slide
from sot_kernels.ir.sizes import dim, may_exceed, volume
from sot_kernels.schedule.costs import LINE_BYTES
from sot_kernels.schedule.plan import Product, Stencil

_PITCH = dim("pitch")
_CACHED, _SMALL_PLANE = 1 << 17, 2048  # elements of a result, and of one of its planes, that need no prefetching
_LONGEST_RUN = 512  # elements that one tile prefetches


def emit_stencil(frame: Frame, loop: Product, schedule: Stencil) -> None:
    _Stencil(frame, loop, schedule).emit(frame)


class _Stencil:
    def __init__(self, frame: Frame, loop: Product, schedule: Stencil) -> None:
        fn = self.fn = frame.fn
        self.loop, self.sums, self.dot, self.height = loop, frame.scratch["sums"], loop.product, schedule.tile_rows
        self.image = Image(frame, self.dot.dtype, self.dot.attr)
        self.down, self.across = (Slide(1, 1), *self.image.patches.slides)[-2:]
        self.lanes, self.width = fewest_lanes(self.image.lanes, self.across.length), frame.size(self.across.length)
        # A block is some rows of one plane, or some whole planes. Its last rows and its last vector may overshoot.
        fitting = fn.maximum(schedule.capacity // (self.height * self.width), 1)
        self.rows = fn.minimum(fitting, ceil_div(frame.size(self.down.length), self.height)) * self.height
        self.pitch = (self.rows * self.width + (2 * self.image.lanes - 1)) & -self.image.lanes
        self.planes = fn.maximum(schedule.capacity // self.pitch, 1)

    def emit(self, frame: Frame) -> None:
        fn, loop, width = self.fn, self.loop, self.width
        count, height, batches = map(frame.size, (loop.shape[-2], self.down.length, volume(loop.shape[:-2])))
        strips = ceil_div(width, self.lanes)
        with frame.batches(loop.shape[:-2]) as (batch, number):
            start, stop = frame.share.of_batch(fn, number, batches, count, 1)
            with fn.loop(ceil_div(stop - start, self.planes)) as i, fn.loop(ceil_div(height, self.rows)) as j:
                first, top = start + i * self.planes, j * self.rows
                block = batch.moved(-2, first).moved(-1, top * width)
                planes, rows = fn.minimum(stop - first, self.planes), fn.minimum(height - top, self.rows)
                # From the right, so that what a vector spills into the next row is overwritten afterwards.
                with fn.loop(rows, step=self.height) as row, fn.loop(strips) as strip:
                    self._emit_tiles(block, planes, top, row, (strips - 1 - strip) * self.lanes)
                    self._prefetch(block, top, row, strip)
                emit_epilogue(block.knowing({_PITCH: self.pitch}), loop, self.sums, _PITCH, planes, rows * width)

    def _prefetch(self, frame: Frame, top: Int, row: Int, strip: Int) -> None:
        """Fetch the image's next rows and the epilogue's operands in order: tiles jump about too much for hardware."""
        if (
            len(self.image.patches.slides) == 1
            or not may_exceed(self.loop.shape[-1], _SMALL_PLANE)
            or not may_exceed(volume(self.loop.shape), _CACHED)
        ):
            return
        image, tile = self.dot.accesses[1], self.height * self.lanes
        area = tile * self.down.stride * self.across.stride
        below = self.image.place(0, top + row + self.height, self.image.size(self.down.taps) - 1)
        runs = {image: (below * frame.size(self.image.patches.strides[0]) + strip * area, area)}
        dense = (access for access in self.loop.accesses if access.buffer and access.strides[-1] == 1)
        runs |= dict.fromkeys(dense, (row * self.width + strip * tile, tile))
        for access, (start, length) in runs.items():
            dtype = access.buffer.dtype if access.buffer else ""
            for byte in range(0, min(length, _LONGEST_RUN) * DTYPES[dtype].itemsize, LINE_BYTES):
                frame.origins[access].at(start, IN_MEMORY[dtype]).at(byte).prefetch(2)

    def _emit_tiles(self, frame: Frame, planes: Int, top: Int, first_row: Int, left: Int) -> None:
        """The same few rows of one vector of windows, in each plane."""
        fn, image, kind, down = self.fn, self.image, self.image.kind, self.down
        assert isinstance(down.taps, int)
        readers: dict[int, list[tuple[int, int]]] = {}
        for row in range(self.height):
            for tap in range(down.taps):
                readers.setdefault(row * down.stride + tap * down.dilation, []).append((row, tap))
        is_plane = len(image.patches.slides) == 2
        upper = image.place(0, top + first_row, 0) if is_plane else 0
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
            target = self.sums.at(plane * self.pitch + first_row * self.width + left, kind)
            for row, total in enumerate(sums):
                target.at(row * self.width, kind).store(total.get())
