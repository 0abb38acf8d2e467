"""Reading the patches of an image. Padding is never stored: taps outside the image are masked, and read as 0."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from sot_kernels.codegen.arithmetic import IN_MEMORY
from sot_kernels.codegen.emitter import Int, Reg, Variable, joined
from sot_kernels.codegen.lanes import fewest_lanes, lane_mask, store_first
from sot_kernels.codegen.nest import Frame
from sot_kernels.ir.primitives import DTYPES
from sot_kernels.ir.sizes import dense_strides, inner_product
from sot_kernels.loops.steps import Depth
from sot_kernels.schedule.costs import WIDEST_SHUFFLE

_ROWS_AHEAD = 2


class Image:
    """The right operand of a convolution's "dot", or some of its channels."""

    def __init__(self, frame: Frame, dtype: str, depth: Depth, channels: Int = 1) -> None:
        assert depth.patches is not None
        self.fn, self.target, self.size, self.patches = frame.fn, frame.target, frame.size, depth.patches
        self.kind, self.lanes = IN_MEMORY[dtype], frame.target.vector_bytes // DTYPES[dtype].itemsize
        self._channel_stride, self._channels = depth.right_stride, channels

    def place(self, axis: int, window: Int, tap: Int) -> Int:
        slide = self.patches.slides[axis]
        return window * slide.stride + (tap * slide.dilation - self.size(slide.before))

    def width_at(self, places: Sequence[Int]) -> Reg:
        """The length of the row at these places along the outer axes: 0 if it is outside the image."""
        width = self._narrow(self.size(self.patches.extents[-1]))
        for place, extent in zip(places, self.patches.extents, strict=False):
            width = self.fn.reg(place).within(self.size(extent)).select(width, 0)
        return width

    def reader(self, width: Reg, first: Int, lanes: int) -> Callable[[Reg], Reg]:
        """A function that loads one tap of neighbouring windows from a row of the image. `first` is lane 0's pixel."""
        fn, stride, kind = self.fn, self.patches.slides[-1].stride, self.kind
        steps = range(0, lanes * stride, stride)
        span = steps if stride > WIDEST_SHUFFLE else range(lanes << (stride - 1).bit_length())
        inside = (fn.vector(span, "i32") + self._narrow(first)).within(width)

        def read(row: Reg) -> Reg:
            if stride > WIDEST_SHUFFLE:
                return row.at(first, kind).at(fn.vector(steps, "i64"), kind).load(kind, lanes, inside)
            run = row.at(first, kind).load(kind, len(span), inside)
            return run if stride == 1 else run.shuffled(steps)

        return read

    def pack(self, origin: Reg, start: Int, columns: Int, panel: Reg, pitch: int) -> None:
        """Copy the patches of some windows into the columns of a panel."""
        patches = self.patches
        if all(slide.stride == 1 for slide in patches.slides) and patches.strides == dense_strides(patches.lengths):
            vectors = -(-columns // self.lanes) if isinstance(columns, int) else pitch // self.lanes
            self._pack_shifted(origin, start, vectors, panel, pitch)
            return
        fn, width, end = self.fn, self.size(patches.lengths[-1]), start + columns
        with fn.loop((end + width - 1) // width, start // width) as row:
            stop = fn.minimum(end - row * width, width)
            with fn.loop(stop, fn.maximum(start - row * width, 0), self.lanes) as first:
                target = panel.at(row * width + first - start, self.kind)
                self._pack_run(origin, [*self._unravelled(row), first], stop - first, target, pitch)

    def _pack_run(self, origin: Reg, window: Sequence[Int], count: Int, panel: Reg, pitch: int) -> None:
        """Pack up to a vector of windows from one row. Channels are innermost, since they share their masks."""
        fn, slides = self.fn, self.patches.slides
        lanes = fewest_lanes(self.lanes, slides[-1].length)
        mask, target = lane_mask(fn, lanes, count), Variable(panel)
        ahead: Int = 0  # to the same run, a few rows of windows further on
        for slide, stride in zip(slides[-2:-1], self.patches.strides[-2:-1], strict=True):
            ahead = _ROWS_AHEAD * slide.stride * self.size(stride)
        with ExitStack() as loops:
            row, places = origin, []
            for axis, stride in enumerate(self.patches.strides[:-1]):
                places.append(self.place(axis, window[axis], self._each_tap(loops, axis)))
                row = row.at(places[-1] * self.size(stride), self.kind)
            width = self.width_at(places)
            first = self.place(-1, window[-1], self._each_tap(loops, -1))
            read, lines = self.reader(width, first, lanes), target.get()
            target.set(lines.at(pitch, self.kind))
            with fn.loop(self._channels) as channel:
                source = row.at(channel * self.size(self._channel_stride), self.kind)
                source.at(first + ahead, self.kind).prefetch(2)
                line = lines.at(channel * self.size(self.patches.taps * pitch), self.kind)
                store_first(self.target, line, read(source), mask, count)

    def _pack_shifted(self, origin: Reg, start: Int, vectors: int, panel: Reg, pitch: int) -> None:
        """With stride 1 and an output of the image's shape, each tap is a shifted copy of the flattened image."""
        fn, target = self.fn, Variable(panel)
        firsts = range(0, vectors * self.lanes, self.lanes)
        numbers = joined([fn.vector(range(first, first + self.lanes), "i32") for first in firsts])
        ends = (slide.dilation * (slide.taps - 1) - slide.before for slide in self.patches.slides)
        last_tap = self.size(inner_product(ends, self.patches.strides))
        window = self._unravelled_lanes(numbers + self._narrow(start))
        with ExitStack() as loops:
            source, inside = self._each_channel(loops, origin.at(start, self.kind)), fn.reg(1, "i1")
            for first in firsts:  # there are too many channels for the processor to follow
                source.at(last_tap + pitch + first, self.kind).prefetch(2)
            for axis, (extent, stride) in enumerate(zip(self.patches.extents, self.patches.strides, strict=True)):
                shift = self.place(axis, 0, self._each_tap(loops, axis))
                inside &= (window[axis] + self._narrow(shift)).within(self._narrow(self.size(extent)))
                source = source.at(shift * self.size(stride), self.kind)
            sources, targets = (joined([x.at(first, self.kind) for first in firsts]) for x in (source, target.get()))
            targets.store(sources.load(self.kind, self.lanes, inside))
            target.set(target.get().at(pitch, self.kind))

    def _each_channel(self, loops: ExitStack, origin: Reg) -> Reg:
        channel = loops.enter_context(self.fn.loop(self._channels))
        return origin.at(channel * self.size(self._channel_stride), self.kind)

    def _each_tap(self, loops: ExitStack, axis: int) -> Int:
        return loops.enter_context(self.fn.loop(self.size(self.patches.slides[axis].taps)))

    def _unravelled(self, number: Int) -> list[Int]:
        indices: list[Int] = []
        for length in map(self.size, reversed(self.patches.lengths[:-1])):
            indices.insert(0, number % length)
            number //= length
        return indices

    def _unravelled_lanes(self, numbers: Reg) -> list[Reg]:
        indices: list[Reg] = []
        for length in (self._narrow(self.size(length)) for length in reversed(self.patches.lengths[1:])):
            # Doubles divide these exactly, and no processor divides vectors of integers.
            quotients = (numbers.convert("sitofp", "double") / length.convert("sitofp", "double")).convert(
                "fptosi", "i32"
            )
            indices.insert(0, numbers - quotients * length)
            numbers = quotients
        return [numbers, *indices]

    def _narrow(self, number: Int) -> Reg:
        return self.fn.reg(number, "i32").convert("trunc", "i32")
