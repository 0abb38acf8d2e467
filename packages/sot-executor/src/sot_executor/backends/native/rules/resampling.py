"""Interpolation, one axis at a time. Paddle finds the source of each pixel in float32, and so must these rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from sot_executor.backends.native.rules.registry import PADDLE_3_2, Context, lowers, need
from sot_executor.backends.native.rules.windows import Layout, channels_first
from sot_kernels import Size, Value, ops, volume

# From the image, its axis, each new pixel's number, the ratio of old pixels to new, align_corners and align_mode.
_Resample: TypeAlias = Callable[[Value, int, Value, Value, bool, int], Value]


def _nearest(x: Value, axis: int, pixels: Value, ratio: Value, align_corners: bool, align_mode: int) -> Value:
    places = ops.cast(pixels * ratio, "float64") + 0.5 if align_corners else pixels * ratio
    return ops.take(x, ops.cast(places, "int64"), axis)


def _linear(x: Value, axis: int, pixels: Value, ratio: Value, align_corners: bool, align_mode: int) -> Value:
    places = pixels * ratio
    if align_mode == 0 and not align_corners:
        centres = ops.cast(ratio, "float64") * (ops.cast(pixels, "float64") + 0.5) - 0.5
        places = ops.cast(ops.apply("max", centres, 0), ratio.dtype)
    lower = ops.cast(places, "int64")
    weight = ops.reshape(places - ops.cast(lower, ratio.dtype), (*pixels.shape, *[1] * (len(x.shape) - axis - 1)))
    return ops.take(x, lower, axis) * (1 - weight) + ops.take(x, lower + 1, axis) * weight


def _ratio(context: Context, old: Size, new: Size, scale: float, align_corners: bool) -> Value:
    if old == new == 1:
        return ops.const(0, "float32")
    need(context.at_most(2, new))  # Paddle's kernels do not agree on where a lone pixel comes from
    if scale > 0 and not align_corners:
        return 1 / ops.const(scale, "float32") if PADDLE_3_2 else ops.const(1 / scale, "float32")
    return ops.as_value(old - align_corners, "float32") / (new - align_corners)


def _register(resample: _Resample, *names: str) -> None:
    @lowers(*names)
    def interpolate(
        context: Context,
        x: Value,
        size_tensor: None,
        size_tensors: None,
        scale_tensor: None,
        layout: Layout,
        depth: int,
        height: int,
        width: int,
        scales: Sequence[float],
        method: str,
        align_corners: bool,
        align_mode: int,
        /,
    ) -> Value:
        def function(image: Value, space: Sequence[Size]) -> Value:
            sizes = list(zip(image.shape[2:], space, scales or [0] * len(space), strict=False))
            need(x.dtype == "float32" and len(sizes) == len(space))
            if context.at_most(sum((new - old) * (new - old) for old, new, _ in sizes), 0):
                return image  # Paddle copies, whatever the scales
            grows = context.hint(x.size) < context.hint(volume(context.shape))
            # The last axis needs a gather, so it goes while the image is small.
            for axis, (old, new, scale) in sorted(enumerate(sizes, 2), reverse=grows):
                ratio = _ratio(context, old, new, scale, align_corners)
                image = resample(image, axis, ops.cast(ops.iota(new), ratio.dtype), ratio, align_corners, align_mode)
            return image

        return channels_first(context, x, layout, function)


_register(_nearest, "nearest_interp")
_register(_linear, "linear_interp", "bilinear_interp", "trilinear_interp")
