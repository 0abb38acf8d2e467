"""Maximum and average pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from sot_executor.backends.native.rules.context import (
    Context,
    Ints,
    need,
)
from sot_executor.backends.native.rules.convolution import Layout, Padding, channels_first, place_windows
from sot_executor.backends.native.rules.registry import (
    Gradients,
    Rule,
    derives,
    lowers,
    pulled_back,
)
from sot_kernels import Size, Value, ops, volume
from sot_kernels.autodiff import ancestors

_FEW_BINS = 8  # along a symbolic size, where each must look as far as the whole of it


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
        slides = place_windows(image.shape[2:], list(map(ops.Slide, taps, space, strides)), pads, how)
        return _maximum(context, image, slides) if kind == "max" else _average(image, slides, exclusive)

    return channels_first(context, x, layout, function)


# An adaptive pool is given a copy of its operand, which has a version of its own.
@derives("pool2d pool3d", keeps=lambda arguments: "out" if arguments["is_adaptive"] else "x out")
def pool_grad(context: Context, g: Value, out: Value, x: Value, *settings: object) -> Gradients:
    spelt = Rule(pool, in_place=False)(context, (x, *settings), {})
    assert isinstance(spelt, Value)
    for largest in ancestors([spelt]):
        if largest.op == "reduce" and largest.attrs[0] == "max":
            # Paddle gives all of the gradient to the first tap that holds the maximum.
            (patches,), (_, axes) = largest.operands, largest.attrs
            taps = patches.shape[axes[0] :]
            order = ops.reshape(ops.cast(ops.iota(volume(taps)), "int32"), taps)
            first = ops.reduce("min", ops.where(ops.equal(patches, largest), order, volume(taps)), axes)
            spelt, g = patches, ops.where(ops.equal(order, first), pulled_back(spelt, g, largest), 0)
    return {x: pulled_back(spelt, g, x)}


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
