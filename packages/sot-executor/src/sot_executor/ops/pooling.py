"""Pooling and unpooling."""

from __future__ import annotations

from typing import Any

from sot_executor.graph import Sizes, Var
from sot_executor.ops.convolution import count_windows
from sot_executor.ops.registry import define, shape_of
from sot_executor.ops.shape_rules import Ints, Shape, as_image, at_least, image_of

_POOL = "x; taps strides pads ceil_mode exclusive layout kind is_global is_adaptive how"


@shape_of("pool2d pool3d", _POOL, symbolic=True)
@shape_of("lp_pool2d", f"{_POOL} order", symbolic=True, checks="order")
def pool(s: Sizes, x: Var, layout: str = "NCHW", how: str = "EXPLICIT", **others: Any) -> Shape:
    taps, strides, pads = ([*map(s.setting, others[name])] for name in ("taps", "strides", "pads"))
    channels, sizes = image_of(x, layout)
    if others["is_global"] or others["is_adaptive"]:
        return at_least(s, 1, as_image(x, layout, channels, [1] * len(sizes) if others["is_global"] else taps))
    return as_image(x, layout, channels, count_windows(s, sizes, taps, strides, pads, how, others["ceil_mode"]))


define(
    "max_pool2d_with_index max_pool3d_with_index",
    "x; taps strides pads is_global is_adaptive ceil_mode",
    lambda s, **arguments: [pool(s, **arguments)] * 2,
    symbolic=True,
)


@shape_of("fractional_max_pool2d fractional_max_pool3d", "x; sizes taps", fallible=True, random=True)
def fractional_pool(s: Sizes, x: Var, sizes: Ints) -> list[Shape]:
    return [(*x.shape[:2], *sizes)] * 2


@shape_of("unpool unpool3d", "x index; taps strides pads sizes layout", symbolic=True, fallible=True)
def unpool(s: Sizes, x: Var, sizes: Ints, layout: str) -> Shape:
    return as_image(x, layout, image_of(x, layout)[0], at_least(s, 1, sizes))
