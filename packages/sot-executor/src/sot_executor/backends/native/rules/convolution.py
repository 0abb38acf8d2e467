"""Convolution, and the placing of windows that pooling shares with it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from sot_executor.backends.native.rules.context import (
    Context,
    Ints,
    constant,
    need,
)
from sot_executor.backends.native.rules.registry import (
    as_spelt,
    lowers,
)
from sot_kernels import Size, Value, ops, volume

Layout: TypeAlias = Literal["NCHW", "NHWC", "NCDHW", "NDHWC"]
Padding: TypeAlias = Literal["EXPLICIT", "SAME", "VALID"]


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


def place_windows(image: Sequence[Size], unplaced: Sequence[ops.Slide], pads: Ints, how: Padding) -> list[ops.Slide]:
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
        return ops.convolve(image, filters, place_windows(image.shape[2:], unplaced, pads, how), groups)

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


as_spelt("conv2d conv3d depthwise_conv2d", keeps="x filters")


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
        return ops.convolve_transposed(image, filters, place_windows(space, unplaced, pads, how), space, groups)

    return channels_first(context, x, layout, function)


as_spelt("conv2d_transpose conv3d_transpose depthwise_conv2d_transpose", keeps="x filters")


def _is_mostly_filters(context: Context, image: Value, filters: Value, results: Size, phases: Size) -> bool:
    """On a tiny image, sorting large filters into phases and multiplying padding cost more than Paddle's way."""
    pixels = context.hint(volume(image.shape[2:]))
    is_tiny = pixels * context.hint(image.shape[0]) < _FEW_PIXELS or context.hint(results - 2 * pixels * phases) > 0
    return is_tiny and context.hint(filters.size) > _SMALL_FILTERS
