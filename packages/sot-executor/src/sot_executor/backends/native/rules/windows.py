"""Convolution and pooling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import numpy as np

from sot_executor.backends.native.rules.context import Context, Ints, constant, need
from sot_executor.backends.native.rules.registry import lowers
from sot_kernels import Size, Value, ops, volume

Layout: TypeAlias = Literal["NCHW", "NHWC", "NCDHW", "NDHWC"]
Padding: TypeAlias = Literal["EXPLICIT", "SAME", "VALID"]

_FEW_BINS = 8  # along a symbolic size, where each must look as far as the whole of it
_FEW_PIXELS = 64
_SMALL_FILTERS = 1 << 14  # elements


def channels_first(
    context: Context, x: Value, layout: Layout, function: Callable[[Value, Sequence[Size]], Value]
) -> Value:
    """Apply a function of `[batch, channels, *space]` and the result's space, in whichever layout."""
    if not layout.endswith("C"):
        return function(x, context.shape[2:])
    last = len(x.shape) - 1
    result = function(ops.transpose(x, (0, last, *range(1, last))), context.shape[1:-1])
    return ops.transpose(result, (0, *range(2, last + 1), 1))


def _slides(image: Sequence[Size], unplaced: Sequence[ops.Slide], pads: Ints, how: Padding) -> list[ops.Slide]:
    if how == "SAME":  # Paddle then ignores the dilation
        return [_centred(slide._replace(dilation=1), extent) for slide, extent in zip(unplaced, image, strict=True)]
    if how == "VALID":
        return list(unplaced)
    befores = pads if len(pads) == len(unplaced) else pads[::2]
    need(len(pads) in (len(unplaced), 2 * len(unplaced)) and min(pads) >= 0)
    return [slide._replace(before=before) for slide, before in zip(unplaced, befores, strict=True)]


def _centred(slide: ops.Slide, extent: Size) -> ops.Slide:
    """Half of what the windows overhang goes before the image, rounded down."""
    overhang = slide.reach - extent
    if isinstance(overhang, int):
        return slide._replace(before=max(0, overhang) // 2)
    # It depends on a remainder, and is from `taps - stride` to `taps - 1`. A line goes through any two halves.
    most = constant(slide.taps) - 1
    need(slide.stride == 2 or most <= 1)
    slope = most // 2 - max(0, most - 1) // 2
    return slide._replace(before=most // 2 - slope * (most - overhang))


@lowers("conv3d", "depthwise_conv2d")
def conv(
    context: Context,
    x: Value,
    filters: Value,
    strides: Ints,
    pads: Ints,
    how: Padding,
    groups: int,
    dilations: Ints,
    layout: Layout,
    /,
) -> Value:
    def function(image: Value, space: Sequence[Size]) -> Value:
        unplaced = list(map(ops.Slide, filters.shape[2:], space, strides, dilations))
        return ops.convolve(image, filters, _slides(image.shape[2:], unplaced, pads, how), groups)

    return channels_first(context, x, layout, function)


@lowers("conv2d")
def conv2d(
    context: Context,
    x: Value,
    filters: Value,
    strides: Ints,
    pads: Ints,
    how: Padding,
    dilations: Ints,
    groups: int,
    layout: Layout,
    /,
) -> Value:
    return conv(context, x, filters, strides, pads, how, groups, dilations, layout)


@lowers("conv2d_transpose", "conv3d_transpose", "depthwise_conv2d_transpose")
def conv_transpose(
    context: Context,
    x: Value,
    filters: Value,
    strides: Ints,
    pads: Ints,
    output_padding: Ints,
    output_size: Ints,
    how: Literal["EXPLICIT", "VALID"],
    groups: int,
    dilations: Ints,
    layout: Layout,
    /,
) -> Value:
    def function(image: Value, space: Sequence[Size]) -> Value:
        need(not _is_mostly_filters(context, image, filters, volume(space), volume(strides)))
        unplaced = list(map(ops.Slide, filters.shape[2:], image.shape[2:], strides, dilations))
        return ops.convolve_transposed(image, filters, _slides(space, unplaced, pads, how), space, groups)

    return channels_first(context, x, layout, function)


def _is_mostly_filters(context: Context, image: Value, filters: Value, results: Size, phases: Size) -> bool:
    """On a tiny image, sorting large filters into phases and multiplying padding cost more than Paddle's way."""
    pixels = context.hint(volume(image.shape[2:]))
    is_tiny = pixels * context.hint(image.shape[0]) < _FEW_PIXELS or context.hint(results - 2 * pixels * phases) > 0
    return is_tiny and context.hint(filters.size) > _SMALL_FILTERS


@lowers("pool2d", "pool3d")
def pool(
    context: Context,
    x: Value,
    taps: Ints,
    strides: Ints,
    pads: Ints,
    ceil_mode: bool,
    exclusive: bool,
    layout: Layout,
    kind: Literal["max", "avg"],
    is_global: Literal[False],
    is_adaptive: bool,
    how: Padding,
    /,
) -> Value:
    need(x.is_float and (kind == "avg" or not is_adaptive))
    need(not (ceil_mode and how == "SAME"))  # Paddle would pad for fewer windows than it then has

    def function(image: Value, space: Sequence[Size]) -> Value:
        if is_adaptive:
            return _adaptive_average(image, taps)
        slides = _slides(image.shape[2:], list(map(ops.Slide, taps, space, strides)), pads, how)
        return _maximum(context, image, slides) if kind == "max" else _average(image, slides, exclusive)

    return channels_first(context, x, layout, function)


def _pooled(combine: str, image: Value, slides: Sequence[ops.Slide], fill: float) -> Value:
    overhangs = (slide.reach - slide.before - extent for slide, extent in zip(slides, image.shape[2:], strict=True))
    # An overhang that depends on a remainder is less than a window.
    afters = [max(0, n) if isinstance(n, int) else slide.taps - 1 for slide, n in zip(slides, overhangs, strict=True)]
    padded = ops.pad(image, [(slide.before, after) for slide, after in zip(slides, afters, strict=True)], fill)
    patches = ops.windows(padded, (slide._replace(before=0) for slide in slides))
    rank = len(image.shape)
    return ops.reshape(ops.reduce(combine, patches, range(rank, len(patches.shape))), patches.shape[:rank])


def _maximum(context: Context, image: Value, slides: Sequence[ops.Slide]) -> Value:
    lowest = float(np.finfo("float32").min)  # where Paddle starts, for float64 too
    result = _pooled("max", image, slides, lowest)
    # Paddle forgets a NaN, and all before it, at the next tap of the window.
    context.checks.append(ops.everywhere(result >= lowest))
    return result


def _average(image: Value, slides: Sequence[ops.Slide], exclusive: bool) -> Value:
    sums = _pooled("add", image, slides, 0)
    divisor = ops.const(1, image.dtype)
    for axis, (slide, extent) in enumerate(zip(slides, image.shape[2:], strict=True), 2):
        margin = 0 if exclusive else slide.before
        start = ops.positions(sums, axis) * slide.stride - slide.before
        counted = ops.apply("min", start + slide.taps, extent + margin) - ops.apply("max", start, 0 - margin)
        divisor *= ops.cast(counted, image.dtype)
    return sums / divisor


def _adaptive_average(image: Value, counts: Ints) -> Value:
    if all(count == 1 for count in counts):
        return ops.mean(image, range(2, len(image.shape)))
    extents = image.shape[2:]
    bins = [n // count for n, count in zip(extents, counts, strict=True) if isinstance(n, int) and n % count == 0]
    if len(bins) == len(counts):
        return _average(image, list(map(ops.Slide, bins, counts, bins)), exclusive=True)
    for axis, (extent, count) in enumerate(zip(extents, counts, strict=True), 2):
        image = _uneven_average(image, axis, extent, count)
    return image


def _uneven_average(x: Value, axis: int, extent: Size, count: int) -> Value:
    """Bin `i` runs from `floor(i * extent / count)` up to `ceil((i + 1) * extent / count)`."""
    trailing = (1,) * (len(x.shape) - axis - 1)
    bins = ops.reshape(ops.iota(count), (count, 1))
    start, stop = bins * extent / count, ((bins + 1) * extent + (count - 1)) / count
    need(isinstance(extent, int) or count <= _FEW_BINS)
    places = start + ops.iota(-(-extent // count) + 1 if isinstance(extent, int) else extent)
    terms = ops.where(ops.reshape(places < stop, places.shape + trailing), ops.take(x, places, axis), 0)
    means = ops.total(terms, [axis + 1]) / ops.reshape(ops.cast(stop - start, x.dtype), (count, 1, *trailing))
    return ops.reshape(means, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
