"""Convolution, pooling, resampling, normalisation and losses."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sot_executor.capture.trace.symbols import Symbols
from sot_executor.graph import Size, Var
from sot_executor.graph.sizes import product
from sot_executor.ops.shapes.common import (
    Shape,
    agree,
    all_alike,
    at_least,
    axis_of,
    replaced,
    require,
    shapes_in,
)

Sizes = Sequence[Size]


def _image(x: Var, layout: str) -> tuple[Size, Shape]:
    """The channels, and the spatial sizes."""
    return (x.shape[-1], x.shape[1:-1]) if layout.endswith("C") else (x.shape[1], x.shape[2:])


def _as_image(x: Var, layout: str, channels: Size, sizes: Sizes) -> Shape:
    return (x.shape[0], *sizes, channels) if layout.endswith("C") else (x.shape[0], channels, *sizes)


def _margins(s: Symbols, pads: Sizes, rank: int, how: str = "EXPLICIT") -> list[tuple[Size, Size]]:
    """The padding before and after each axis."""
    at_least(s, 0, pads)
    if how == "VALID":
        return [(0, 0)] * rank
    return list(zip(pads, pads, strict=True) if len(pads) == rank else zip(pads[::2], pads[1::2], strict=True))


def _dilated(windows: Sizes, dilations: Sizes) -> list[Size]:
    return [(size - 1) * dilation + 1 for size, dilation in zip(windows, dilations, strict=True)]


def _slide(
    s: Symbols, sizes: Sizes, windows: Sizes, strides: Sizes, pads: Sizes, how: str = "EXPLICIT", ceil: bool = False
) -> Shape:
    def count(size: Size, window: Size, stride: Size, margin: tuple[Size, Size]) -> Size:
        if how == "SAME":
            return s.floordiv(size + stride - 1, stride)
        (span,) = at_least(s, 0, [size + sum(margin) - window])
        steps = s.floordiv(span + (stride - 1 if ceil else 0), stride)
        require(not ceil or s.less(steps * stride, size + margin[0]))  # ops differ on a window that is all padding
        return steps + 1

    at_least(s, 1, [*sizes, *windows, *strides])
    require(not (ceil and how == "SAME") and len(windows) == len(strides) == len(sizes))
    return tuple(map(count, sizes, windows, strides, _margins(s, pads, len(sizes), how)))


def conv(
    s: Symbols, x: Var, weight: Var, strides: Sizes, pads: Sizes, how: str, first: Any, second: Any, layout: str
) -> Shape:
    dilations, groups = (second, first) if isinstance(first, int) else (first, second)  # the ops differ in this
    channels, sizes = _image(x, layout)
    require(s.equal(channels, weight.shape[1] * groups) and s.equal(s.mod(weight.shape[0], groups), 0))
    windows = _dilated(weight.shape[2:], dilations)
    return _as_image(x, layout, weight.shape[0], _slide(s, sizes, windows, strides, pads, how))


def conv_with_bias(s: Symbols, x: Var, weight: Var, bias: Var | None, *rest: Any) -> Shape:
    require(bias is None or s.equal(product(bias.shape), weight.shape[0]))
    return conv(s, x, weight, *rest)


def deformable_conv(s: Symbols, x: Var, offset: Var, weight: Var, *_: Any) -> Shape:
    return (x.shape[0], weight.shape[0], *offset.shape[2:])


def conv_transpose(
    s: Symbols, x: Var, weight: Var, strides: Sizes, pads: Sizes, extra: Sizes, wanted: Sizes, how: str, *rest: Any
) -> Shape:
    groups, dilations, layout = rest
    channels, sizes = _image(x, layout)
    require(how != "SAME" and s.equal(channels, weight.shape[0]))
    at_least(s, 1, strides)
    margins, windows = _margins(s, pads, len(sizes), how), _dilated(weight.shape[2:], dilations)
    parts = zip(sizes, strides, windows, margins, strict=True)
    least = [(size - 1) * stride + window - sum(margin) for size, stride, window, margin in parts]
    found = wanted or [size + more for size, more in zip(least, extra or [0] * len(least), strict=True)]
    for size, low, stride in zip(found, at_least(s, 1, least), strides, strict=True):
        at_least(s, 0, [size - low, low + stride - 1 - size])
    return _as_image(x, layout, weight.shape[1] * groups, found)


def pool(
    s: Symbols, x: Var, window: Sizes, strides: Sizes, pads: Sizes, ceil: bool, exclusive: bool, layout: str, *rest: Any
) -> Shape:
    _, whole, adaptive, how, *_ = rest
    window, strides, pads = ([s.setting(size) for size in sizes] for sizes in (window, strides, pads))
    channels, sizes = _image(x, layout)
    if whole or adaptive:
        return at_least(s, 1, _as_image(x, layout, channels, [1] * len(sizes) if whole else window))
    return _as_image(x, layout, channels, _slide(s, sizes, window, strides, pads, how, ceil))


def pool_with_index(s: Symbols, x: Var, window: Sizes, strides: Sizes, pads: Sizes, *flags: bool) -> list[Shape]:
    whole, adaptive, ceil = flags
    return [pool(s, x, window, strides, pads, ceil, True, "NCHW", "max", whole, adaptive, "EXPLICIT")] * 2


def fractional_pool(s: Symbols, x: Var, sizes: Sizes, *_: Any) -> list[Shape]:
    return [(*x.shape[:2], *sizes)] * 2


def unpool(
    s: Symbols, x: Var, index: Var, window: Sizes, strides: Sizes, pads: Sizes, sizes: Sizes, layout: str
) -> Shape:
    return _as_image(x, layout, _image(x, layout)[0], at_least(s, 1, sizes))


def _patches(s: Symbols, sizes: Sizes, window: Sizes, strides: Sizes, pads: Sizes, dilations: Sizes) -> Size:
    top, left, bottom, right = pads
    return product(_slide(s, sizes, _dilated(window, dilations), strides, [top, bottom, left, right]))


def unfold(s: Symbols, x: Var, window: Sizes, *rest: Sizes) -> Shape:
    return (x.shape[0], x.shape[1] * product(window), _patches(s, x.shape[2:], window, *rest))


def fold(s: Symbols, x: Var, sizes: Sizes, window: Sizes, *rest: Sizes) -> Shape:
    channels = s.floordiv(x.shape[1], product(window))
    agree(s, x.shape[1:], [channels * product(window), _patches(s, sizes, window, *rest)])
    return (x.shape[0], channels, *sizes)


def pad3d(s: Symbols, x: Var, pads: Sizes, mode: str, value: Any, layout: str) -> Shape:
    channels, sizes = _image(x, layout)
    pairs = list(zip(at_least(s, 1, sizes), _margins(s, pads, 3)[::-1], strict=True))
    if mode == "reflect":
        at_least(s, 1, [size - side for size, margin in pairs for side in margin])
    return _as_image(x, layout, channels, [size + sum(margin) for size, margin in pairs])


@functools.cache
def _scaler(scale: float) -> Callable[[int], int]:
    def scaled(size: int) -> int:
        """It refuses a size at which the precision of Paddle's arithmetic could matter."""
        single = np.float32(scale)
        (result,) = {int(size * scale), int(size * float(single)), int(np.float32(size) * single)}
        return result

    return scaled


def interpolate(
    s: Symbols, x: Var, whole: Sizes | None, parts: Sizes | None, factors: None, layout: str, *rest: Any
) -> Shape:
    *given, scales = rest[:4]
    channels, sizes = _image(x, layout)
    require(factors is None and all(type(scale) in (int, float) for scale in scales))
    scaled = [
        size * int(scale) if scale == int(scale) else s.apply(_scaler(scale), size, least=0)
        for size, scale in zip(sizes, scales, strict=False)
    ]
    return at_least(s, 1, _as_image(x, layout, channels, parts or whole or scaled or given[-len(sizes) :]))


def pixel_shuffle(s: Symbols, x: Var, factor: int, layout: str) -> Shape:
    channels, sizes = _image(x, layout)
    return _as_image(x, layout, _divided(s, channels, factor**2), [size * factor for size in sizes])


def pixel_unshuffle(s: Symbols, x: Var, factor: int, layout: str) -> Shape:
    channels, sizes = _image(x, layout)
    return _as_image(x, layout, channels * factor**2, [_divided(s, size, factor) for size in sizes])


def channel_shuffle(s: Symbols, x: Var, groups: int, layout: str) -> Shape:
    _divided(s, _image(x, layout)[0], groups)
    return x.shape


def temporal_shift(s: Symbols, x: Var, segments: int, *_: Any) -> Shape:
    _divided(s, x.shape[0], segments)
    return x.shape


def maxout(s: Symbols, x: Var, groups: int, axis: int) -> Shape:
    return replaced(x.shape, axis % len(x.shape), _divided(s, x.shape[axis], groups))


def swiglu(s: Symbols, x: Var, y: Var | None) -> Shape:
    return all_alike(s, x, y) if y else maxout(s, x, 2, -1)


def _divided(s: Symbols, size: Size, count: int) -> Size:
    quotient = s.floordiv(size, count)
    require(s.equal(quotient * count, size))
    return quotient


def affine_grid(s: Symbols, theta: Var, shape: Sizes, *_: Any) -> Shape:
    rank = len(at_least(s, 1, shape)) - 2
    agree(s, theta.shape, [shape[0], rank, rank + 1])
    return (shape[0], *shape[2:], rank)


def grid_sample(s: Symbols, x: Var, grid: Var, *_: Any, **__: Any) -> Shape:
    agree(s, [grid.shape[0], grid.shape[-1]], [x.shape[0], len(x.shape) - 2])
    return (*x.shape[:2], *grid.shape[1:-1])


def regions(s: Symbols, x: Var, boxes: Var, counts: Var | None, height: int, width: int, *_: Any) -> Shape:
    return (boxes.shape[0], x.shape[1], height, width)


def prelu(s: Symbols, x: Var, slopes: Var, layout: str, mode: str) -> Shape:
    require(s.equal(product(slopes.shape), {"all": 1, "channel": _image(x, layout)[0] if x.shape[1:] else 1}[mode]))
    return x.shape


def layer_norm(s: Symbols, x: Var, weight: Var | None, bias: Var | None, epsilon: float, begin: int) -> Shape:
    require(all(s.equal(product(x.shape[begin:]), product(shape)) for shape in shapes_in(weight, bias)))
    return x.shape


def rms_norm(s: Symbols, x: Var, weight: Var | None, sizes: Sizes, epsilon: float) -> Shape:
    for shape in (x.shape[-len(sizes) :], *shapes_in(weight)):
        agree(s, shape, sizes)
    return x.shape


def channel_norm(s: Symbols, x: Var, *rest: Any) -> Shape:
    """Batch, group and instance norm."""
    channels_last = any(isinstance(arg, str) and arg.endswith("C") and len(arg) > 2 for arg in rest)
    channels = s.static(x.shape[-1 if channels_last else 1])
    require(all(s.equal(shape[0], channels) for shape in shapes_in(rest)))
    return x.shape


def rnn(s: Symbols, x: Var, states: Sequence[Var], weights: Any, lengths: Var | None, *rest: Any) -> list[Shape | None]:
    _, _, both_ways, width, hidden, layers, *_ = rest
    steps, batch, _ = at_least(s, 1, x.shape)
    require(s.equal(x.shape[2], width) and (lengths is None or s.equal(lengths.shape[0], batch)))
    for state in states:
        agree(s, state.shape, [layers * (1 + both_ways), batch, hidden])
    return [(steps, batch, hidden * (1 + both_ways)), None, *shapes_in(states)]


def cross_entropy(
    s: Symbols, logits: Var, label: Var, soft: bool, softmax: bool, stable: bool, ignored: int, axis: int
) -> list[Shape]:
    at = axis_of(s, axis, len(logits.shape))
    agree(s, logits.shape if soft else replaced(logits.shape, at, 1), label.shape)
    return [logits.shape, replaced(logits.shape, at, 1)]


def nll_loss(s: Symbols, x: Var, label: Var, weight: Var | None, ignored: int, reduction: str) -> list[Shape]:
    return [replaced(x.shape, 1) if reduction == "none" else (), ()]


def kl_divergence(s: Symbols, x: Var, label: Var, reduction: str, *_: Any) -> Shape:
    shape = all_alike(s, x, label)
    return shape if reduction == "none" else ()


def reduced_loss(s: Symbols, *args: Any, **named: Any) -> Shape:
    require("none" not in (*args, *named.values()))
    return ()


def label_smooth(s: Symbols, label: Var, prior: Var | None, epsilon: float) -> Shape:
    require(prior is None or s.equal(product(prior.shape), label.shape[-1]))
    return label.shape
