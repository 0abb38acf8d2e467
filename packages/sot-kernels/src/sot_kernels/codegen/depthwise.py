"""Depthwise convolutions with channels last: a pixel that is loaded serves every window of a strip that covers it."""

from __future__ import annotations

from contextlib import ExitStack
from typing import cast

from sot_kernels.codegen.emitter import Int, Reg, Variable
from sot_kernels.codegen.epilogue import emit_epilogue
from sot_kernels.codegen.indirect import clear, unravelled
from sot_kernels.codegen.lanes import lane_mask
from sot_kernels.codegen.nest import Frame
from sot_kernels.codegen.prefetching import prefetch_epilogue
from sot_kernels.ir.sizes import volume
from sot_kernels.loops.steps import Patches
from sot_kernels.schedule import conv_costs
from sot_kernels.schedule.plan import Depthwise, Product

_KIND = "float"


def emit_depthwise(frame: Frame, loop: Product, schedule: Depthwise) -> None:
    fn, patches, panel = frame.fn, loop.product.attr.patches, loop.product.attr.left_stride
    width, sums = frame.size(patches.lengths[-1]), frame.scratch["sums"]
    clear(frame, frame.scratch["zeros"], panel)
    first, stop = frame.share.of(fn, frame.size(volume(patches.lengths[:-1])))
    with fn.loop(stop, first) as row:
        outer = unravelled(frame, row, patches.lengths[:-1])
        with fn.loop(width, step=schedule.block) as left:
            count, here = fn.minimum(width - left, schedule.block), frame.moved(-2, row * width + left)
            with (
                fn.loop(count, step=schedule.strip) as start,
                fn.loop(panel, step=conv_costs.lanes(frame.target)) as channel,
            ):
                prefetch_epilogue(here.moved(-2, start).moved(-1, channel), loop, schedule.strip, 1)
                totals = _strip(frame, loop, schedule.strip, [*outer, left + start], channel)
                for window, total in enumerate(totals):
                    sums.at((start + window) * panel + channel, _KIND).store(total)
            emit_epilogue(here, loop, sums, panel, count, frame.size(loop.shape[-1]))


def _strip(frame: Frame, loop: Product, length: int, window: list[Int], channel: Int) -> list[Reg]:
    """One vector of channels, for some windows along the last axis. The taps along that axis are unrolled."""
    fn, lanes, panel = frame.fn, conv_costs.lanes(frame.target), loop.product.attr.left_stride
    patches: Patches = loop.product.attr.patches
    filters, line = (frame.origins[access].at(channel, _KIND) for access in loop.product.accesses)
    last, channels = patches.slides[-1], cast(int, loop.shape[-1])
    mask = lane_mask(fn, lanes, channels - channel) if channels % lanes else None
    readers: dict[int, list[tuple[int, int]]] = {}
    for position in range(length):
        for tap in range(cast(int, last.taps)):
            readers.setdefault(position * last.stride + tap * last.dilation, []).append((position, tap))
    sums = [Variable(fn.reg(0, _KIND).splat(lanes)) for _ in range(length)]
    with ExitStack() as loops:
        width = fn.reg(frame.size(patches.extents[-1]))
        number: Int = 0
        for slide, at, extent, stride in zip(
            patches.slides[:-1], window, patches.extents, patches.strides, strict=False
        ):
            outer = loops.enter_context(fn.loop(frame.size(slide.taps)))
            place = at * slide.stride + outer * slide.dilation - frame.size(slide.before)
            width = fn.reg(place).within(frame.size(extent)).select(width, 0)
            line, number = line.at(place * frame.size(stride), _KIND), number * frame.size(slide.taps) + outer
        taps = cast(int, last.taps)
        factors = [filters.at((number * taps + tap) * panel, _KIND).load(_KIND, lanes) for tap in range(taps)]
        first, step = fn.reg(window[-1] * last.stride - frame.size(last.before)), frame.size(patches.strides[-1])
        line = line.at(first * step, _KIND)
        for offset in sorted(readers):
            pixel = (first + offset).within(width).select(line.at(offset * step, _KIND), frame.scratch["zeros"])
            vector = pixel.load(_KIND, lanes, mask)
            for position, tap in readers[offset]:
                sums[position].set(factors[tap].intrinsic("fmuladd", vector, sums[position].get()))
    return [total.get() for total in sums]
