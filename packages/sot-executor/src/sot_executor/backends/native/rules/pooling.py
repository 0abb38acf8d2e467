"""Maximum and average pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from sot_executor.backends.native.rules.context import NOT_FLOAT, Context, Ints, need
from sot_executor.backends.native.rules.convolution import (
    Layout,
    Padding,
    channels_first,
    in_layout,
    place_windows,
    result_space,
)
from sot_executor.backends.native.rules.registry import Gradients, derives, lowers, pulled_back
from sot_kernels import Size, Value, ops, volume
from sot_kernels.autodiff.sliding import margin

_FEW_BINS = 8  # along a symbolic size, where each bin must look at the whole axis
_LOWEST = float(np.finfo("float32").min)  # where Paddle's search for a maximum starts, for float64 too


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
) -> Value:
    need(x.is_float, NOT_FLOAT)
    need(kind == "avg" or not is_adaptive, "it is an adaptive maximum")
    need(not (ceil_mode and how == "SAME"), "it has both ceil_mode and SAME padding")
    image = channels_first(x, layout)
    slides = [] if is_adaptive else _slides(context, image, taps, strides, pads, how, layout)
    if kind == "avg":
        sums, counts = _adaptive_sums(image, taps) if is_adaptive else _sums(image, slides, exclusive)
        return in_layout(sums / ops.cast(counts, x.dtype), layout)
    largest = _pooled("max", image, slides, -math.inf)
    # Paddle forgets a NaN, and all before it, at the next tap of the window.
    context.checks.append(ops.everywhere(ops.equal(largest, largest)))
    return in_layout(ops.where(largest < _LOWEST, _LOWEST, largest), layout)


# An adaptive pool is given a copy of its operand, which has a version of its own.
@derives("pool2d pool3d", keeps=lambda arguments: "out" if arguments["is_adaptive"] else "x out")
def pool_grad(
    context: Context,
    g: Value,
    out: Value,
    x: Value,
    taps: Ints,
    strides: Ints,
    pads: Ints,
    exclusive: bool,
    layout: Layout,
    kind: str,
    is_adaptive: bool,
    how: Padding,
    **others: object,
) -> Gradients:
    image, g = channels_first(x, layout), channels_first(g, layout)
    slides = [] if is_adaptive else _slides(context, image, taps, strides, pads, how, layout)
    if kind == "avg":
        sums, counts = _adaptive_sums(image, taps) if is_adaptive else _sums(image, slides, exclusive)
        share = 1 / ops.cast(counts, "float32")  # a C float in Paddle, even for float64 tensors
        return {x: pulled_back(sums, g * ops.cast(share, x.dtype), x)}
    # All of the gradient goes to the first tap that equals the result.
    patches, aligned = _patches(image, slides, -math.inf), (*g.shape, *[1] * len(slides))
    order = ops.reshape(ops.cast(ops.iota(volume(taps)), "int32"), taps)
    is_largest = ops.equal(patches, ops.reshape(channels_first(out, layout), aligned))
    first = ops.reduce("min", ops.where(is_largest, order, volume(taps)), range(len(g.shape), len(aligned)))
    return {x: pulled_back(patches, ops.where(ops.equal(order, first), ops.reshape(g, aligned), 0), x)}


def _slides(
    context: Context, image: Value, taps: Ints, strides: Ints, pads: Ints, how: Padding, layout: Layout
) -> list[ops.Slide]:
    return place_windows(image.shape[2:], list(map(ops.Slide, taps, result_space(context, layout), strides)), pads, how)


def _patches(image: Value, slides: Sequence[ops.Slide], fill: float) -> Value:
    margins = [margin(slide, extent) for slide, extent in zip(slides, image.shape[2:], strict=True)]
    return ops.windows(ops.pad(image, margins, fill), (slide._replace(before=0) for slide in slides))


def _pooled(combine: str, image: Value, slides: Sequence[ops.Slide], fill: float) -> Value:
    patches, rank = _patches(image, slides, fill), len(image.shape)
    return ops.reshape(ops.reduce(combine, patches, range(rank, len(patches.shape))), patches.shape[:rank])


def _sums(image: Value, slides: Sequence[ops.Slide], exclusive: bool) -> tuple[Value, Value]:
    """The sum of each window, and the number of elements that Paddle divides it by."""
    sums, counts = _pooled("add", image, slides, 0), ops.const(1, "int64")
    for axis, (slide, extent) in enumerate(zip(slides, image.shape[2:], strict=True), 2):
        counted = 0 if exclusive else slide.before  # of the padding on each side
        start = ops.positions(sums, axis) * slide.stride - slide.before
        counts *= ops.apply("min", start + slide.taps, extent + counted) - ops.apply("max", start, 0 - counted)
    return sums, counts


def _adaptive_sums(image: Value, bins: Ints) -> tuple[Value, Value]:
    extents = image.shape[2:]
    if all(count == 1 for count in bins):
        return ops.total(image, range(2, len(image.shape))), ops.as_value(volume(extents), "int64")
    widths = [n // count for n, count in zip(extents, bins, strict=True) if isinstance(n, int) and n % count == 0]
    if len(widths) == len(bins):
        return _sums(image, list(map(ops.Slide, widths, bins, widths)), exclusive=True)
    counts = ops.const(1, "int64")
    for axis, (extent, count) in enumerate(zip(extents, bins, strict=True), 2):
        image, lengths = _uneven_sums(image, axis, extent, count)
        counts *= lengths
    return image, counts


def _uneven_sums(x: Value, axis: int, extent: Size, count: int) -> tuple[Value, Value]:
    """Bin `i` runs from `floor(i * extent / count)` up to `ceil((i + 1) * extent / count)`."""
    need(isinstance(extent, int) or count <= _FEW_BINS, f"it has more than {_FEW_BINS} bins along a size that varies")
    trailing = (1,) * (len(x.shape) - axis - 1)
    bins = ops.reshape(ops.iota(count), (count, 1))
    start, stop = bins * extent / count, ((bins + 1) * extent + (count - 1)) / count
    places = start + ops.iota(-(-extent // count) + 1 if isinstance(extent, int) else extent)
    terms = ops.where(ops.reshape(places < stop, places.shape + trailing), ops.take(x, places, axis), 0)
    sums = ops.reshape(ops.total(terms, [axis + 1]), (*x.shape[:axis], count, *x.shape[axis + 1 :]))
    return sums, ops.reshape(stop - start, (count, *trailing))
