"""Channel-last convolutions that copy no patches: tiles find each window's pixels through a table of addresses.

A tap outside the image gets the address of a pixel of zeros.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

from sot_kernels.codegen.emitter import Function, Int, Reg, Variable, joined
from sot_kernels.codegen.epilogue import emit_epilogue
from sot_kernels.codegen.nest import Frame
from sot_kernels.codegen.prefetching import prefetch_epilogue
from sot_kernels.codegen.threads import ceil_div
from sot_kernels.ir.sizes import volume
from sot_kernels.loops.steps import Patches
from sot_kernels.schedule import conv_costs
from sot_kernels.schedule.channels_last import TABLE_SLACK
from sot_kernels.schedule.costs import LINE_BYTES
from sot_kernels.schedule.plan import Indirect, Product
from sot_kernels.target import Target

_KIND, _BYTES = "float", 4


@dataclass(frozen=True)
class IndirectTile:
    """`rows` windows by `vectors` of filters, summed over some taps and channels. Each step prefetches one address."""

    rows: int
    vectors: int

    @property
    def name(self) -> str:
        return f"indirect_tile_{self.rows}_{self.vectors}"

    def emit(self, target: Target) -> Function:
        fn, lanes = Function("void", ["ptr", *["i64"] * 4, "ptr", "ptr", "i64", "ptr", "i64"]), conv_costs.lanes(target)
        table, pitch, taps, first, stop, filters, block, adds, ahead, gap = fn.parameters
        starts = range(0, self.vectors * lanes, lanes)
        sums = [[Variable(fn.reg(0, _KIND).splat(lanes)) for _ in starts] for _ in range(self.rows)]
        line, later = Variable(filters), Variable(ahead)
        with fn.loop(taps) as tap:
            pixels = [table.at(tap * pitch + row, "ptr").load("ptr") for row in range(self.rows)]
            with fn.loop(stop, first) as channel:
                vectors = [line.get().at(start, _KIND).load(_KIND, lanes) for start in starts]
                for pixel, totals in zip(pixels, sums, strict=True):
                    factor = pixel.at(channel, _KIND).load(_KIND).splat(lanes)
                    for vector, total in zip(vectors, totals, strict=True):
                        total.set(factor.intrinsic("fmuladd", vector, total.get()))
                later.get().prefetch(2)
                line.set(line.get().at(starts.stop, _KIND))
                later.set(later.get().at(gap))
        places = joined([block.at(start, _KIND) for start in range(0, self.rows * starts.stop, lanes)])
        results = joined([total.get() for totals in sums for total in totals])
        with fn.when(adds.ne(0)):
            places.store(results + places.load(_KIND, lanes))
            fn.ret()
        places.store(results)
        return fn


def emit_indirect(frame: Frame, loop: Product, schedule: Indirect) -> None:
    _Indirect(frame, loop, schedule).emit(frame)


def clear(frame: Frame, place: Reg, length: Int) -> None:
    """Whole vectors, so there must be room for a little more."""
    lanes = conv_costs.lanes(frame.target)
    with frame.fn.loop(length, step=lanes) as start:
        place.at(start, _KIND).store(frame.fn.reg(0, _KIND).splat(lanes))


class _Indirect:
    def __init__(self, frame: Frame, loop: Product, schedule: Indirect) -> None:
        self.fn, self.loop, self.schedule, self.lanes = frame.fn, loop, schedule, conv_costs.lanes(frame.target)
        self.filters, self.image = loop.product.accesses
        self.patches: Patches = loop.product.attr.patches
        self.panel, self.depth = loop.product.attr.left_stride, loop.product.attr.length
        self.table, self.pitch = frame.scratch["table"], schedule.row_block + TABLE_SLACK

    def emit(self, frame: Frame) -> None:
        fn, block, (height, width) = self.fn, self.schedule.row_block, map(frame.size, self.loop.shape[-2:])
        assert isinstance(width, int)
        if "zeros" in frame.scratch:
            clear(frame, frame.scratch["zeros"], frame.size(self.patches.channels))
        panels, batches = -(-width // self.panel), frame.size(volume(self.loop.shape[:-2]))
        blocks = 1 if self.schedule.stores_directly else ceil_div(height, block)
        with frame.batches(self.loop.shape[:-2]) as (batch, number):
            start, stop = frame.share.of_batch(fn, number, batches, blocks * panels, 1)
            with fn.loop(ceil_div(stop, panels), start // panels) as index:
                top = index * block
                rows = fn.minimum(height - top, block)
                self._tabulate(batch, top, rows)
                first, last = fn.maximum(start - index * panels, 0), fn.minimum(stop - index * panels, panels)
                for panel, columns in self._panels(width, first, last):
                    self._emit_panel(batch.moved(-2, top).moved(-1, panel * self.panel), panel, rows, columns)

    def _panels(self, width: int, first: Int, stop: Int) -> Iterator[tuple[Int, int]]:
        whole, rest = divmod(width, self.panel)
        if whole:
            with self.fn.loop(self.fn.minimum(stop, whole), first) as panel:
                yield panel, self.panel
        if rest:
            with self.fn.loop(stop, self.fn.maximum(first, whole)):
                yield whole, rest

    def _emit_panel(self, frame: Frame, panel: Int, rows: Int, columns: int) -> None:
        """Tiles of two heights cover the rows. Together they prefetch the next K block of the filters."""
        fn, schedule, height = self.fn, self.schedule, self.schedule.tile_rows
        taps, channels = frame.size(self.patches.taps), frame.size(self.patches.channels)
        sums = frame.origins[self.loop.stores[0].access] if schedule.stores_directly else frame.scratch["sums"]
        count = ceil_div(rows, height)
        tall = fn.maximum(rows - count * (height - 1), 0)
        gap = fn.minimum(ceil_div(self.panel * _BYTES, count), LINE_BYTES)
        with fn.loop(taps, step=schedule.taps) as tap, fn.loop(channels, step=schedule.channels) as channel:
            some, stop = fn.minimum(taps - tap, schedule.taps), fn.minimum(channel + schedule.channels, channels)
            done, steps = tap * channels + channel, some * (stop - channel)
            filters = frame.origins[self.filters].at((panel * self.depth + done) * self.panel, _KIND)
            following = filters.at(steps * self.panel, _KIND)
            for rows_each, first, last in ((height, 0, tall), (height - 1, tall, count)):
                if isinstance(first, int) and isinstance(last, int) and first == last:
                    continue
                with fn.loop(last, first) as tile:
                    row = tile * rows_each + first
                    if not schedule.stores_directly:
                        with fn.when(fn.reg(done + steps).eq(self.depth)):
                            prefetch_epilogue(frame.moved(-2, row), self.loop, rows_each, columns)
                    frame.call(
                        IndirectTile(rows_each, self.panel // self.lanes),
                        *(self.table.at(tap * self.pitch + row, "ptr"), self.pitch, some, channel, stop, filters),
                        *(sums.at(row * self.panel, _KIND), 1 if schedule.accumulates else done),
                        *(following.at(tile * steps * gap), gap),
                    )
        if not schedule.stores_directly:
            emit_epilogue(frame, self.loop, sums, self.panel, rows, columns)

    def _tabulate(self, frame: Frame, top: Int, rows: Int) -> None:
        """A run of windows along the last axis at a time. What a vector overshoots, the next run overwrites."""
        fn, patches, lanes = self.fn, self.patches, frame.target.vector_bytes // 8
        image, numbers = frame.origins[self.image].convert("ptrtoint", "i64"), fn.vector(range(lanes), "i64")
        extents, strides = ([frame.size(size) for size in sizes] for sizes in (patches.extents, patches.strides))
        end = top + rows + self.schedule.tile_rows  # the last tile may overshoot
        if "zeros" not in frame.scratch:
            with fn.loop(end, top, lanes) as first:
                row = (numbers + first).intrinsic("smin", extents[0] - 1)
                self.table.at(first - top, "i64").store(row * (strides[0] * _BYTES) + image)
            return
        outside, width = frame.scratch["zeros"].convert("ptrtoint", "i64"), frame.size(patches.lengths[-1])
        with fn.loop(ceil_div(end, width), top // width) as run, ExitStack() as loops:
            line, tap, inside = Variable(image), fn.reg(0), fn.reg(1, "i1")
            for axis, window in enumerate(unravelled(frame, run, patches.lengths[:-1])):
                place, tap = self._each_tap(frame, loops, axis, window, tap)
                inside &= fn.reg(place).within(extents[axis])
                line = Variable(line.get() + place * (strides[axis] * _BYTES))
            shift, tap = self._each_tap(frame, loops, -1, 0, tap)
            origin, slide = run * width, patches.slides[-1]
            with fn.loop(fn.minimum(end - origin, width), fn.maximum(top - origin, 0), lanes) as first:
                start = first * slide.stride + shift
                places = numbers * slide.stride + start
                step = strides[-1] * _BYTES
                addresses = numbers * (slide.stride * step) + (line.get() + start * step)
                entries = places.within(inside.select(fn.reg(extents[-1]), 0)).select(addresses, outside)
                self.table.at(tap * self.pitch + origin + first - top, "i64").store(entries)

    def _each_tap(self, frame: Frame, loops: ExitStack, axis: int, window: Int, outer: Reg) -> tuple[Int, Reg]:
        """Loop over the taps along an axis. Gives the pixel, and the number among the taps of all the axes so far."""
        slide = self.patches.slides[axis]
        tap = loops.enter_context(self.fn.loop(taps := frame.size(slide.taps)))
        return window * slide.stride + tap * slide.dilation - frame.size(slide.before), outer * taps + tap


def unravelled(frame: Frame, number: Int, lengths: tuple[object, ...]) -> list[Int]:
    """The first index is not reduced, so a number past the end gives a point outside."""
    indices: list[Int] = []
    for length in map(frame.size, reversed(lengths[1:])):
        indices.insert(0, number % length)
        number //= length
    return [number, *indices][: len(lengths)]
