"""Convolution, and the patches that it slides over."""

from __future__ import annotations

import operator
from typing import Any

from sot_executor.graph import Size, Sizes, Var
from sot_executor.graph.sizes import product
from sot_executor.ops.registry import shape_of
from sot_executor.ops.shape_rules import Ints, Shape, agree, as_image, at_least, divided, image_of, require, shapes_in


def _margins(s: Sizes, pads: Ints, rank: int, how: str = "EXPLICIT") -> list[tuple[Size, Size]]:
    """The padding before and after each axis."""
    at_least(s, 0, pads)
    if how == "VALID":
        return [(0, 0)] * rank
    return list(zip(pads, pads, strict=True) if len(pads) == rank else zip(pads[::2], pads[1::2], strict=True))


def count_windows(
    s: Sizes, sizes: Ints, taps: Ints, strides: Ints, pads: Ints, how: str = "EXPLICIT", ceil_mode: bool = False
) -> Shape:
    def count(size: Size, window: Size, stride: Size, margin: tuple[Size, Size]) -> Size:
        if how == "SAME":
            return s.floordiv(size + stride - 1, stride)
        span = size + sum(margin) - window + (stride - 1 if ceil_mode else 0)
        require(s.less(-stride, span))
        # Paddle's division rounds towards zero, so a window that is a little too large still counts as one.
        return s.maximum(s.floordiv(span, stride) + 1, 1) if stride != 1 else span + 1

    at_least(s, 1, [*sizes, *taps, *strides])
    require(not (ceil_mode and how == "SAME") and len(taps) == len(strides) == len(sizes))
    return tuple(map(count, sizes, taps, strides, _margins(s, pads, len(sizes), how)))


def _dilated(taps: Ints, dilations: Ints) -> list[Size]:
    return [(size - 1) * dilation + 1 for size, dilation in zip(taps, dilations, strict=True)]


@shape_of("conv2d", "x filters; strides pads how dilations groups layout")
@shape_of("conv3d depthwise_conv2d", "x filters; strides pads how groups dilations layout")
@shape_of("depthwise_conv2d_bias depthwise_conv3d_bias", "x filters bias; strides pads how groups dilations layout")
def conv(
    s: Sizes, x: Var, filters: Var, strides: Ints, pads: Ints, how: str, groups: int, dilations: Ints, **others: Any
) -> Shape:
    layout, count = others["layout"], filters.shape[0]
    channels, sizes = image_of(x, layout)
    require(s.equal(channels, filters.shape[1] * groups) and s.equal(s.mod(count, groups), 0))
    require(all(s.equal(product(shape), count) for shape in shapes_in(others.get("bias"))))
    taps = _dilated(filters.shape[2:], dilations)
    return as_image(x, layout, count, count_windows(s, sizes, taps, strides, pads, how))


@shape_of(
    "conv2d_transpose conv3d_transpose depthwise_conv2d_transpose",
    "x filters; strides pads output_padding output_size how groups dilations layout",
    symbolic=True,
)
def conv_transpose(
    s: Sizes, x: Var, filters: Var, strides: Ints, pads: Ints, how: str, layout: str, **others: Any
) -> Shape:
    channels, sizes = image_of(x, layout)
    require(s.equal(channels, filters.shape[0]))
    at_least(s, 1, strides)
    if how == "SAME":  # the padding is that of a convolution of the input, with no dilation
        taps = list(filters.shape[2:])
        axes = zip(sizes, strides, taps, strict=True)
        cuts = [s.maximum(k - 1 - s.mod(size - 1, stride), 0) for size, stride, k in axes]
    else:
        taps = _dilated(filters.shape[2:], others["dilations"])
        cuts = [before + after for before, after in _margins(s, pads, len(sizes), how)]
    least = [(size - 1) * stride + k - cut for size, stride, k, cut in zip(sizes, strides, taps, cuts, strict=True)]
    found = others["output_size"] or [*map(operator.add, least, others["output_padding"] or [0] * len(least))]
    for size, low, stride in zip(found, at_least(s, 1, least), strides, strict=True):
        at_least(s, 0, [size - low, low + stride - 1 - size])
    return as_image(x, layout, filters.shape[1] * others["groups"], found)


@shape_of("deformable_conv", "x offset filters mask; strides pads dilations", fallible=True)
def deformable_conv(s: Sizes, x: Var, offset: Var, filters: Var) -> Shape:
    return (x.shape[0], filters.shape[0], *offset.shape[2:])


def _patches(s: Sizes, sizes: Ints, taps: Ints, strides: Ints, pads: Ints, dilations: Ints) -> Size:
    top, left, bottom, right = pads
    return product(count_windows(s, sizes, _dilated(taps, dilations), strides, [top, bottom, left, right]))


@shape_of("unfold", "x; taps strides pads dilations")
def unfold(s: Sizes, x: Var, taps: Ints, strides: Ints, pads: Ints, dilations: Ints) -> Shape:
    return (x.shape[0], x.shape[1] * product(taps), _patches(s, x.shape[2:], taps, strides, pads, dilations))


@shape_of("fold", "x; sizes taps strides pads dilations", symbolic=True)
def fold(s: Sizes, x: Var, sizes: Ints, taps: Ints, strides: Ints, pads: Ints, dilations: Ints) -> Shape:
    agree(s, x.shape[2:], [_patches(s, sizes, taps, strides, pads, dilations)])
    return (x.shape[0], divided(s, x.shape[1], product(taps)), *sizes)
