"""Convolution, and the placing of windows that pooling shares with it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, cast

from sot_executor.backends.native.rules.context import Context, Ints, constant, need
from sot_executor.backends.native.rules.registry import Gradients, derives, lowers, pulled_back
from sot_kernels import Size, Value, ops, volume
from sot_kernels.autodiff import gradients

Layout: TypeAlias = Literal["NCHW", "NHWC", "NCDHW", "NDHWC"]
Padding: TypeAlias = Literal["EXPLICIT", "SAME", "VALID"]

_FEW_PIXELS = 64
_SMALL_FILTERS = 1 << 14  # elements


def channels_first(x: Value, layout: Layout) -> Value:
    """From `layout` to `[batch, channels, *space]`."""
    last = len(x.shape) - 1
    return ops.transpose(x, (0, last, *range(1, last))) if layout.endswith("C") else x


def in_layout(image: Value, layout: Layout) -> Value:
    """The inverse of `channels_first`."""
    return ops.transpose(image, (0, *range(2, len(image.shape)), 1)) if layout.endswith("C") else image


def result_space(context: Context, layout: Layout) -> Sequence[Size]:
    return context.shape[1:-1] if layout.endswith("C") else context.shape[2:]


def place_windows(image: Sequence[Size], unplaced: Sequence[ops.Slide], pads: Ints, how: Padding) -> list[ops.Slide]:
    if how == "SAME":  # Paddle then ignores the dilation
        return [_centred(slide._replace(dilation=1), extent) for slide, extent in zip(unplaced, image, strict=True)]
    if how == "VALID":
        return list(unplaced)
    need(len(pads) in (len(unplaced), 2 * len(unplaced)), "its padding does not match its axes")
    need(min(pads) >= 0, "its padding is negative")
    befores = pads if len(pads) == len(unplaced) else pads[::2]
    return [slide._replace(before=before) for slide, before in zip(unplaced, befores, strict=True)]


def _centred(slide: ops.Slide, extent: Size) -> ops.Slide:
    """Half of what the windows overhang goes before the image, rounded down."""
    overhang = slide.reach - extent
    if isinstance(overhang, int):
        return slide._replace(before=max(0, overhang) // 2)
    # The overhang is then from `taps - stride` to `taps - 1`. Its half is a linear function if it takes two values.
    most = constant(slide.taps) - 1
    need(slide.stride == 2 or most <= 1, "its SAME padding depends on the remainder of a size that varies")
    slope = most // 2 - max(0, most - 1) // 2
    return slide._replace(before=most // 2 - slope * (most - overhang))


@lowers("conv2d", "conv3d", "depthwise_conv2d")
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
) -> Value:
    image = channels_first(x, layout)
    unplaced = list(map(ops.Slide, filters.shape[2:], result_space(context, layout), strides, dilations))
    return in_layout(ops.convolve(image, filters, place_windows(image.shape[2:], unplaced, pads, how), groups), layout)


@derives("conv2d conv3d depthwise_conv2d", keeps="x filters")
def conv_grad(
    context: Context, g: Value, out: Value, x: Value, filters: Value, strides: Ints, **others: Any
) -> Gradients:
    _check_transposable(context, filters, strides)
    result = conv(context, x, filters, strides, **others)
    return cast(Gradients, dict(zip((x, filters), gradients(result, g, [x, filters]), strict=True)))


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
) -> Value:
    image, space = channels_first(x, layout), result_space(context, layout)
    is_slower = _is_mostly_filters(context, image, filters, volume(space), volume(strides))
    need(not is_slower, "Paddle's kernel is faster for large filters on a tiny image")
    _check_transposable(context, filters, strides)
    slides = place_windows(
        space, list(map(ops.Slide, filters.shape[2:], image.shape[2:], strides, dilations)), pads, how
    )
    return in_layout(ops.convolve_transposed(image, filters, slides, space, groups), layout)


@derives("conv2d_transpose conv3d_transpose depthwise_conv2d_transpose", keeps="x filters")
def conv_transpose_grad(
    context: Context,
    g: Value,
    out: Value,
    x: Value,
    filters: Value,
    strides: Ints,
    pads: Ints,
    how: Padding,
    groups: int,
    dilations: Ints,
    layout: Layout,
    **others: object,
) -> Gradients:
    """The convolution of `g` is the input's gradient, and the filters have the gradient that it would give them."""
    image = channels_first(g, layout)
    unplaced = list(map(ops.Slide, filters.shape[2:], channels_first(x, layout).shape[2:], strides, dilations))
    by_x = in_layout(ops.convolve(image, filters, place_windows(image.shape[2:], unplaced, pads, how), groups), layout)
    return {x: by_x, filters: pulled_back(by_x, x, filters)}


def _check_transposable(context: Context, filters: Value, strides: Ints) -> None:
    """Our transposed convolution multiplies the filters by padding, where Paddle skips those products."""
    if volume((*filters.shape[2:], *strides)) != 1:
        context.checks.append(ops.everywhere(abs(filters) < math.inf))


def _is_mostly_filters(context: Context, image: Value, filters: Value, results: Size, phases: Size) -> bool:
    """On a tiny image, sorting large filters into phases and multiplying padding cost more than Paddle's way."""
    pixels = context.hint(volume(image.shape[2:]))
    is_tiny = pixels * context.hint(image.shape[0]) < _FEW_PIXELS or context.hint(results - 2 * pixels * phases) > 0
    return is_tiny and context.hint(filters.size) > _SMALL_FILTERS
