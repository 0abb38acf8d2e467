"""Channel-last convolutions that copy no patches: tiles find each window's pixels through a table of addresses.

A tap outside the image gets the address of a pixel of zeros.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from sot_kernels.codegen.emitter import Function, Int, Reg, Variable, joined
from sot_kernels.codegen.epilogue import emit_epilogue
from sot_kernels.codegen.nest import Frame
from sot_kernels.codegen.prefetching import prefetch_epilogue
from sot_kernels.codegen.threads import ceil_div
from sot_kernels.codegen.tiles import opaque, unrolled
from sot_kernels.ir.sizes import Shape, volume
from sot_kernels.loops.steps import Patches
from sot_kernels.schedule import conv_costs, costs
from sot_kernels.schedule.channels_last import TABLE_SLACK
from sot_kernels.schedule.costs import LINE_BYTES
from sot_kernels.schedule.plan import Indirect, Product
from sot_kernels.target import Target

_KIND, _BYTES = "float", 4
_FRACTION = 1 << 12  # of a byte


class _Stream(NamedTuple):
    """What some tiles prefetch."""

    start: Reg
    gap: Reg  # the bytes from each step to the next


@dataclass(frozen=True)
class IndirectTile:
    """`rows` windows by `vectors` of filters, summed over some taps and channels. Each step prefetches one address."""

    rows: int
    vectors: int

    def emit(self, target: Target) -> Function:
        fn, lanes = Function("void", ["ptr", *["i64"] * 4, "ptr", "ptr", "i64", "ptr", "i64"]), conv_costs.lanes(target)
        table, pitch, taps, first, stop, filters, block, adds, ahead, gap = fn.parameters
        starts = range(0, self.vectors * lanes, lanes)
        sums = [[Variable(fn.reg(0, _KIND).splat(lanes)) for _ in starts] for _ in range(self.rows)]
        line, later = Variable(filters), Variable(ahead)
        with fn.loop(taps) as tap:
            pixels = [table.at(tap * pitch + row, "ptr").load("ptr") for row in range(self.rows)]
            for channel, _ in unrolled(fn, first, stop, costs.unrolling(target, self.rows, self.vectors)):
                vectors = [line.get().at(start, _KIND).load(_KIND, lanes) for start in starts]
                for pixel, totals in zip(pixels, sums, strict=True):
                    factor = pixel.at(channel, _KIND).load(_KIND).splat(lanes)
                    for vector, total in zip(vectors, totals, strict=True):
                        total.set(factor.intrinsic("fmuladd", vector, total.get()))
                later.get().prefetch(2)
                line.set(line.get().at(starts.stop, _KIND))
                later.set(opaque(later.get().at(gap)))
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
        self.filters, self.image, *self.ahead = loop.product.accesses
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
                pixels = self._next_pixels(batch, top, rows, fn.reg(index) > start // panels)
                for panel, columns in self._panels(width, first, last):
                    self._emit_panel(batch.moved(-2, top).moved(-1, panel * self.panel), panel, rows, columns, pixels)

    def _panels(self, width: int, first: Int, stop: Int) -> Iterator[tuple[Int, int]]:
        whole, rest = divmod(width, self.panel)
        if whole:
            with self.fn.loop(self.fn.minimum(stop, whole), first) as panel:
                yield panel, self.panel
        if rest:
            with self.fn.loop(stop, self.fn.maximum(first, whole)):
                yield whole, rest

    def _emit_panel(self, frame: Frame, panel: Int, rows: Int, columns: int, pixels: _Stream | None) -> None:
        """Tiles of two heights cover the rows. They prefetch the next K block of the filters, or else `pixels`."""
        fn, schedule, height = self.fn, self.schedule, self.schedule.tile_rows
        taps, channels, depth = map(frame.size, (self.patches.taps, self.patches.channels, self.depth))
        taps_each, channels_each = schedule.taps, schedule.channels
        count = ceil_div(rows, height)
        tall = fn.maximum(rows - count * (height - 1), 0)
        gap = fn.reg(fn.minimum((self.panel * _BYTES + count - 1) // count, LINE_BYTES))
        with fn.loop(taps, step=taps_each) as tap, fn.loop(channels, step=channels_each) as channel:
            some, stop = fn.minimum(taps - tap, taps_each), fn.minimum(channel + channels_each, channels)
            done, steps = tap * channels + channel, some * (stop - channel)
            filters = frame.origins[self.filters].at((panel * depth + done) * self.panel, _KIND)
            ahead, is_last = _Stream(filters.at(steps * self.panel, _KIND), gap), fn.reg(done + steps).eq(depth)
            if pixels:
                start = pixels.start.at((panel * depth + done) * count * pixels.gap)
                ahead = _Stream(
                    *(pixels.gap.ne(0).select(a, b) for a, b in zip((start, pixels.gap), ahead, strict=True))
                )
            with fn.loop(count) as tile:
                row, is_tall = tile * (height - 1) + fn.minimum(tile, tall), fn.reg(tile) < tall
                here = frame.moved(-2, row)
                if schedule.stores_directly:
                    sums = here.origins[self.loop.stores[0].access]
                else:
                    sums = frame.scratch["sums"].at(fn.reg(steps).eq(depth).select(0, fn.reg(row * self.panel)), _KIND)
                    with fn.when(is_last):
                        prefetch_epilogue(here, self.loop, height, columns)
                windows = self.table.at(tap * self.pitch + row, "ptr"), self.pitch, some, channel, stop
                results = sums, 1 if schedule.accumulates else done
                later = ahead.start.at(tile * steps * ahead.gap), ahead.gap
                for rows_each, condition in ((height, is_tall), (height - 1, ~is_tall)):
                    with fn.when(condition):
                        frame.call(
                            IndirectTile(rows_each, self.panel // self.lanes), *windows, filters, *results, *later
                        )
                if not schedule.stores_directly:
                    with fn.when(is_last):
                        valid = fn.minimum(is_tall.select(fn.reg(height), height - 1), rows - row)
                        emit_epilogue(here, self.loop, sums, self.panel, valid, columns)

    def _next_pixels(self, frame: Frame, top: Int, rows: Int, is_warm: Reg) -> _Stream | None:
        """The part of the image that the next block is the first to read, once the filters are in the cache."""
        patches, fn, size = self.patches, self.fn, frame.size
        steps = (
            ceil_div(rows, self.schedule.tile_rows) * size(self.depth) * ceil_div(size(self.loop.shape[-1]), self.panel)
        )
        for access in self.ahead:  # the schedule has given each batch a run to prefetch
            return _Stream(
                frame.origins[access],
                fn.reg(fn.minimum(size(access.strides[-2]) * rows * _BYTES // steps + 1, LINE_BYTES)),
            )
        has_gaps = any(slide.taps == 1 < slide.stride for slide in patches.slides)
        if self.schedule.stores_directly or self.schedule.row_block > 2 * conv_costs.ROWS or has_gaps:
            return None
        height, length = size(self.loop.shape[-2]), size(patches.extents[0]) * size(patches.strides[0]) * _BYTES
        lead: Int = 0
        for slide, stride in zip(patches.slides, patches.strides, strict=True):
            lead += ((size(slide.taps) - 1) * slide.dilation - size(slide.before)) * size(stride) * _BYTES
        each = (length * _FRACTION) // height
        gap = fn.minimum(rows * each // (steps * _FRACTION) + 1, LINE_BYTES)
        start = frame.origins[self.image].at((top + rows) * each // _FRACTION + lead)
        return _Stream(start, is_warm.select(fn.reg(gap), 0))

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


def unravelled(frame: Frame, number: Int, lengths: Shape) -> list[Int]:
    """The first index is not reduced, so a number past the end gives a point outside."""
    indices: list[Int] = []
    for length in map(frame.size, reversed(lengths[1:])):
        indices.insert(0, number % length)
        number //= length
    return [number, *indices][: len(lengths)]
