"""Ops that create, rearrange, join and split. Some give views, and others that look alike give copies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, TypeAlias

import numpy as np

from sot_executor.backends.native.rules.context import (
    PADDLE_3_2,
    Context,
    Float,
    Ints,
    Number,
    View,
    axis_of,
    constant,
    need,
)
from sot_executor.backends.native.rules.registry import lowers
from sot_kernels import Size, Value, ops

# A graph holds tensors as sizes only if guards determine their data, so the result's shape says it all.
_AnySizes: TypeAlias = Sequence[Size | Value] | Value

_LARGEST_EXACT_FLOAT = 2**24


def _reshaped(shape: Sequence[Size], may_copy: bool) -> View:
    return View(partial(ops.reshape, shape=shape), lambda old, new: ops.reshape(new, old.shape), True, may_copy)


@lowers("reshape")
def reshape(context: Context, x: Value, shape: Sequence[Size], /) -> View:
    return _reshaped(context.shape, may_copy=True)


@lowers("flatten")
def flatten(context: Context, x: Value, start: int, stop: int, /) -> View:
    return _reshaped(context.shape, may_copy=True)


@lowers("squeeze", "unsqueeze")
def change_unit_axes(context: Context, x: Value, axes: int | Ints, /) -> View:
    return _reshaped(context.shape, may_copy=False)


@lowers("Tensor.detach")
def detach(_: Context, x: Value, /) -> View:
    return _reshaped(x.shape, may_copy=False)


@lowers("Tensor._tensor_use_gpudnn")
def choose_library(context: Context, x: Value, use_cudnn: bool, /) -> View:
    return detach(context, x)


@lowers("transpose")
def transpose(_: Context, x: Value, order: Ints, /) -> View:
    return View(partial(ops.transpose, order=[axis_of(x, axis) for axis in order]))


@lowers("unbind")
def unbind(context: Context, x: Value, axis: int, /) -> list[View]:
    axis = axis_of(x, axis)

    def plane(position: int, source: Value) -> Value:
        return ops.reshape(ops.narrow(source, axis, position, 1), context.shape)

    return [View(partial(plane, position)) for position in range(context.hint(x.shape[axis]))]


@lowers("unstack")
def unstack(context: Context, x: Value, axis: int, count: int, /) -> list[Value]:
    return [view.read(x) for view in unbind(context, x, axis)]


@lowers("split")
def split(_: Context, x: Value, sections: Sequence[Size], axis: int, /) -> list[Value]:
    axis = axis_of(x, axis)
    rest = x.shape[axis] - sum(size for size in sections if size != -1)
    lengths = [rest if size == -1 else size for size in sections]
    return [ops.narrow(x, axis, sum(lengths[:i]), length) for i, length in enumerate(lengths)]


@lowers("split_with_num")
def split_evenly(context: Context, x: Value, count: int, axis: int, /) -> list[Value]:
    return split(context, x, [context.shape[axis]] * count, axis)


@lowers("concat")
def concat(_: Context, x: Sequence[Value], axis: int = 0) -> Value:
    return ops.concat(x, axis_of(x[0], axis))


@lowers("stack")
def stack(_: Context, x: Sequence[Value], axis: int = 0) -> Value:
    axis = axis_of(x[0], axis, extra=1)
    return ops.concat([ops.reshape(piece, (*piece.shape[:axis], 1, *piece.shape[axis:])) for piece in x], axis)


@lowers("expand")
def expand(context: Context, x: Value, shape: _AnySizes, /) -> Value:
    return ops.broadcast(x, context.shape)


@lowers("expand_as")
def expand_as(context: Context, x: Value, y: Value, shape: object = None, /) -> Value:
    return ops.broadcast(x, context.shape)


@lowers("meshgrid")
def meshgrid(context: Context, lines: Sequence[Value], /) -> list[Value]:
    rank = len(lines)
    spread = (ops.reshape(x, (x.size if i == axis else 1 for i in range(rank))) for axis, x in enumerate(lines))
    return [ops.broadcast(x, context.shape) for x in spread]


@lowers("tile")
def tile(context: Context, x: Value, repeats: _AnySizes, /) -> Value:
    rank = len(context.shape)
    if isinstance(repeats, Value) or any(isinstance(repeat, Value) for repeat in repeats):
        repeats = list(map(_quotient, context.shape, (*[1] * (rank - len(x.shape)), *x.shape)))
    pairs = list(zip(*((*[1] * (rank - len(sizes)), *sizes) for sizes in (repeats, x.shape)), strict=True))
    spread = ops.reshape(x, (size for _, length in pairs for size in (1, length)))
    return ops.reshape(ops.broadcast(spread, (size for pair in pairs for size in pair)), context.shape)


def _quotient(whole: Size, part: Size) -> Size:
    return whole if part == 1 else 1 if whole == part else constant(whole) // constant(part)


@lowers("flip")
def flip(_: Context, x: Value, axes: Ints, /) -> Value:
    flipped = {axis_of(x, axis) for axis in axes}
    return ops.window(x, (ops.Span(n - 1, n, -1) if i in flipped else ops.Span(0, n) for i, n in enumerate(x.shape)))


@lowers("pad")
def pad(context: Context, x: Value, widths: Sequence[Size], value: float, /) -> Value:
    need(all(context.at_most(0, width) for width in widths) and len(widths) == 2 * len(x.shape))
    filled = ops.broadcast(context.scalar(value, x.dtype), context.shape)
    return ops.update(filled, map(ops.Span, widths[::2], x.shape), x)


_BEYOND_THE_EDGE: dict[str, Callable[[Value, Size], Value]] = {
    "reflect": lambda places, size: (last := ops.as_value(size - 1, "int64")) - abs(last - abs(places)),
    "replicate": lambda places, size: places,  # since `take` clamps
    "circular": lambda places, size: ops.remainder(places, ops.as_value(size, "int64")),
}


@lowers("pad3d")
def pad3d(
    context: Context, x: Value, widths: Ints, mode: str, value: float, layout: Literal["NCDHW", "NDHWC"], /
) -> Value:
    pairs = [(widths[i], widths[i + 1]) for i in (4, 2, 0)]
    sides = [(0, 0), (0, 0), *pairs] if layout == "NCDHW" else [(0, 0), *pairs, (0, 0)]
    need(min(widths) >= 0)
    if mode == "constant":
        return ops.pad(x, sides, context.single(value) if x.is_float and PADDLE_3_2 else context.scalar(value, x.dtype))
    need(mode in _BEYOND_THE_EDGE)
    result = ops.pad(x, sides)
    for axis, ((before, after), size) in enumerate(zip(sides, x.shape, strict=True)):
        need(mode != "reflect" or context.at_most(max(before, after) + 1, size))
        for start, length in ((0, before), (before + size, after)):
            if length:
                places = _BEYOND_THE_EDGE[mode](ops.iota(length, start - before), size)
                edge = ops.take(ops.narrow(result, axis, before, size), places, axis)
                spans = [ops.Span(start, length) if i == axis else ops.Span(0, n) for i, n in enumerate(result.shape)]
                result = ops.update(result, spans, edge)
    return result


@lowers("roll")
def roll(context: Context, x: Value, shifts: int | Ints, axis: int | Ints) -> Value:
    shifts, axes = ([given] if isinstance(given, int) else given for given in (shifts, axis))
    need(len(shifts) == len(axes))
    for shift, along in zip(shifts, (axis_of(x, each) for each in axes), strict=True):
        size = x.shape[along]
        cut = -shift % size if isinstance(size, int) else size - shift if shift > 0 else -shift
        if cut != 0:
            need(context.at_most(1, cut) and context.at_most(cut + 1, size))
            x = ops.concat([ops.narrow(x, along, cut, size - cut), ops.narrow(x, along, 0, cut)], along)
    return x


@lowers("repeat_interleave")
def repeat_interleave(context: Context, x: Value, repeats: int, axis: int, output_size: Literal[-1] = -1, /) -> Value:
    cut = axis_of(x, axis) + 1
    spread = ops.reshape(x, (*x.shape[:cut], 1, *x.shape[cut:]))
    return ops.reshape(ops.broadcast(spread, (*x.shape[:cut], repeats, *x.shape[cut:])), context.shape)


@lowers("channel_shuffle")
def channel_shuffle(context: Context, x: Value, groups: int, layout: Literal["NCHW"], /) -> Value:
    batch, channels, *space = x.shape
    grouped = ops.reshape(x, (batch, groups, constant(channels) // groups, *space))
    return ops.reshape(ops.transpose(grouped, (0, 2, 1, 3, 4)), x.shape)


@lowers("pixel_shuffle")
def pixel_shuffle(context: Context, x: Value, factor: int, layout: Literal["NCHW"], /) -> Value:
    blocks = ops.reshape(x, (*context.shape[:2], factor, factor, *x.shape[2:]))
    return ops.reshape(ops.transpose(blocks, (0, 1, 4, 2, 5, 3)), context.shape)


@lowers("pixel_unshuffle")
def pixel_unshuffle(context: Context, x: Value, factor: int, layout: Literal["NCHW"], /) -> Value:
    blocks = ops.reshape(x, (*x.shape[:2], context.shape[2], factor, context.shape[3], factor))
    return ops.reshape(ops.transpose(blocks, (0, 1, 3, 5, 2, 4)), context.shape)


@lowers("triu")
def triu(_: Context, x: Value, diagonal: Size = 0) -> Value:
    return ops.where(_diagonals(x) >= diagonal, x, 0)


@lowers("tril")
def tril(_: Context, x: Value, diagonal: Size = 0) -> Value:
    return ops.where(_diagonals(x) <= diagonal, x, 0)


def _diagonals(x: Value) -> Value:
    return ops.positions(x, axis_of(x, -1)) - ops.positions(x, axis_of(x, -2))


@lowers("full")
def full(context: Context, shape: _AnySizes, value: Number, dtype: object, place: object, /) -> Value:
    return ops.broadcast(context.scalar(value, context.dtype), context.shape)


@lowers("full_like")
def full_like(context: Context, x: Value, value: Number, dtype: object, place: object, /) -> Value:
    return full(context, x.shape, value, dtype, place)


@lowers(in_place=["full_"])
def full_in_place(context: Context, x: Value, shape: Sequence[Size], value: Number, /, *_: object) -> Value:
    return full(context, shape, value, None, None)


@lowers(in_place=["fill_"])
def fill(context: Context, x: Value, value: Number, /) -> Value:
    if isinstance(value, Float):
        context.checks.append(ops.equal(value.value, value.value))  # Paddle refuses NaN
    return full(context, x.shape, value, None, None)


@lowers("numel")
def numel(_: Context, x: Value, /) -> Value:
    return ops.as_value(x.size, "int64")


@lowers("shape", "shape64")
def shape_of(context: Context, x: Value, /) -> Value:
    need(bool(x.shape))
    return ops.concat([ops.reshape(ops.as_value(size, context.dtype), [1]) for size in x.shape], 0)


@lowers("arange")
def arange(context: Context, start: Value, end: Value, step: Value, dtype: object, place: object, /) -> Value:
    if start.is_float:  # Paddle adds the step again and again, which is the same only if no sum is rounded
        need(start.op == step.op == "const")
        first, stride = (float(np.frombuffer(x.attrs[-1], x.dtype)[0]) for x in (start, step))
        need(first.is_integer() and stride.is_integer() and stride != 0)
        need(context.at_most(int(abs(first)) + int(abs(stride)) * context.shape[0], _LARGEST_EXACT_FLOAT))
    return start + ops.cast(ops.iota(context.shape[0]), context.dtype) * step
