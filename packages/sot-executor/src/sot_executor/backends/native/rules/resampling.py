"""Interpolation and shuffles.

Interpolation goes one axis at a time. Paddle finds the source of each pixel in float32, and so must these rules.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal

from sot_executor.backends.native.rules.context import Context, constant, need
from sot_executor.backends.native.rules.convolution import Layout, channels_first, in_layout, result_space
from sot_executor.backends.native.rules.registry import as_spelt, lowers
from sot_executor.paddle_abi.version import PADDLE_3_2
from sot_kernels import Size, Value, ops, volume


@dataclass(frozen=True)
class _Grid:
    """The new pixels along one axis."""

    axis: int
    pixels: Value  # their numbers
    ratio: Value  # of old pixels to new
    align_corners: bool
    align_mode: int
    is_copy: Value | None  # whether no size changes, if only the run can tell


def _nearest(x: Value, grid: _Grid) -> Value:
    places = grid.pixels * grid.ratio
    places = ops.cast(places, "float64") + 0.5 if grid.align_corners else places
    return ops.take(x, ops.cast(places, "int64"), grid.axis)


def _linear(x: Value, grid: _Grid) -> Value:
    pixels, ratio, axis = grid.pixels, grid.ratio, grid.axis
    places = whole = pixels * ratio
    if grid.align_mode == 0 and not grid.align_corners:
        # For an image, Paddle chooses the pixel in doubles and its weight in floats. For a line it keeps to one type.
        places, whole = (_centres(pixels, ratio, dtype) for dtype in ("float32", "float64"))
        if len(x.shape) == 3:
            places = whole = places if PADDLE_3_2 else whole
    lower = ops.cast(whole, "int64")
    fraction = ops.cast(places, ratio.dtype) - ops.cast(lower, ratio.dtype)
    weight = ops.reshape(fraction, (*pixels.shape, *[1] * (len(x.shape) - axis - 1)))
    first = ops.take(x, lower, axis)
    blend = first * (1 - weight) + ops.take(x, lower + 1, axis) * weight
    return blend if grid.is_copy is None else ops.where(grid.is_copy, first, blend)  # 0 * inf would show


def _centres(pixels: Value, ratio: Value, dtype: str) -> Value:
    return ops.apply("max", ops.cast(ratio, dtype) * (ops.cast(pixels, dtype) + 0.5) - 0.5, 0)


def _ratio(context: Context, old: Size, new: Size, scale: float, align_corners: bool) -> Value:
    if old == new == 1:
        return ops.const(0, "float32")
    need(context.at_most(2, new), "it leaves one pixel along an axis")  # Paddle's kernels do not agree on which
    if scale > 0 and not align_corners:
        return 1 / ops.const(scale, "float32") if PADDLE_3_2 else ops.const(1 / scale, "float32")
    return ops.as_value(old - align_corners, "float32") / (new - align_corners)


@lowers("nearest_interp", "linear_interp", "bilinear_interp", "trilinear_interp")
def interpolate(
    context: Context,
    x: Value,
    size_tensor: None,
    size_tensors: None,
    scale_tensor: None,
    layout: Layout,
    depth: Size,
    height: Size,
    width: Size,
    scales: Sequence[float],
    method: Literal["nearest", "linear", "bilinear", "trilinear"],
    align_corners: bool,
    align_mode: int,
) -> Value:
    image, space = channels_first(x, layout), result_space(context, layout)
    need(x.dtype == "float32", "its input is not float32")
    need(len(scales) in (0, len(space)), "its scales do not match its axes")
    sizes = list(zip(image.shape[2:], space, scales or [0] * len(space), strict=True))
    # Paddle copies an image whose size stays, whatever the scales.
    changes = [new - old for old, new, _ in sizes if new != old]
    if not changes:
        return x
    is_copy = None
    if not any(isinstance(change, int) for change in changes):
        is_copy = reduce(operator.and_, (ops.equal(ops.as_value(change, "int64"), 0) for change in changes))
    resample = _nearest if method == "nearest" else _linear
    grows = context.hint(x.size) < context.hint(volume(context.shape))
    # The last axis needs a gather, so it goes while the image is small.
    for axis, (old, new, scale) in sorted(enumerate(sizes, 2), reverse=grows):
        ratio = _ratio(context, old, new, scale, align_corners)
        ratio = ratio if is_copy is None else ops.where(is_copy, 1, ratio)
        pixels = ops.cast(ops.iota(new), ratio.dtype)
        image = resample(image, _Grid(axis, pixels, ratio, align_corners, align_mode, is_copy))
    return in_layout(image, layout)


as_spelt("nearest_interp linear_interp bilinear_interp trilinear_interp")


@lowers("channel_shuffle")
def channel_shuffle(context: Context, x: Value, groups: int, layout: Literal["NCHW"]) -> Value:
    batch, channels, *space = x.shape
    grouped = ops.reshape(x, (batch, groups, constant(channels) // groups, *space))
    return ops.reshape(ops.transpose(grouped, (0, 2, 1, 3, 4)), x.shape)


@lowers("pixel_shuffle")
def pixel_shuffle(context: Context, x: Value, factor: int, layout: Literal["NCHW"]) -> Value:
    blocks = ops.reshape(x, (*context.shape[:2], factor, factor, *x.shape[2:]))
    return ops.reshape(ops.transpose(blocks, (0, 1, 4, 2, 5, 3)), context.shape)


@lowers("pixel_unshuffle")
def pixel_unshuffle(context: Context, x: Value, factor: int, layout: Literal["NCHW"]) -> Value:
    blocks = ops.reshape(x, (*x.shape[:2], context.shape[2], factor, context.shape[3], factor))
    return ops.reshape(ops.transpose(blocks, (0, 1, 3, 5, 2, 4)), context.shape)


as_spelt("channel_shuffle pixel_shuffle pixel_unshuffle")
