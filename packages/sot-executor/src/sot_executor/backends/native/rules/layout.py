"""Ops that rearrange, join, split and pad. Paddle makes views for some of them, and copies for the others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, TypeAlias

from sot_executor.backends.native.rules.context import Context, Ints, View, axis_of, constant, need
from sot_executor.backends.native.rules.registry import as_spelt, lowers
from sot_executor.paddle_abi.version import PADDLE_3_2
from sot_kernels import Size, Value, ops

# A graph holds tensors as sizes only if guards determine their data, so the result's shape says it all.
AnySizes: TypeAlias = Sequence[Size | Value] | Value


def _reshaped(shape: Sequence[Size], may_copy: bool) -> View:
    return View(partial(ops.reshape, shape=shape), lambda old, new: ops.reshape(new, old.shape), True, may_copy)


@lowers("reshape")
def reshape(context: Context, x: Value, shape: Sequence[Size]) -> View:
    return _reshaped(context.shape, may_copy=True)


@lowers("flatten")
def flatten(context: Context, x: Value, start: int, stop: int) -> View:
    return _reshaped(context.shape, may_copy=True)


@lowers("squeeze", "unsqueeze")
def change_unit_axes(context: Context, x: Value, axes: int | Ints) -> View:
    return _reshaped(context.shape, may_copy=False)


@lowers("Tensor.detach", "Tensor._tensor_use_gpudnn")
def same_storage(_: Context, x: Value, use_cudnn: bool = False) -> View:
    return _reshaped(x.shape, may_copy=False)


@lowers("transpose")
def transpose(_: Context, x: Value, order: Ints) -> View:
    return View(partial(ops.transpose, order=[axis_of(x, axis) for axis in order]))


@lowers("unbind")
def unbind(context: Context, x: Value, axis: int) -> list[View]:
    axis = axis_of(x, axis)

    def plane(position: int, source: Value) -> Value:
        return ops.reshape(ops.narrow(source, axis, position, 1), context.shape)

    return [View(partial(plane, position)) for position in range(context.hint(x.shape[axis]))]


as_spelt("reshape squeeze unsqueeze transpose", any_order=True)
as_spelt("flatten unbind Tensor._tensor_use_gpudnn")


@lowers("unstack")
def unstack(context: Context, x: Value, axis: int, count: int) -> list[Value]:
    return [view.read(x) for view in unbind(context, x, axis)]


@lowers("split")
def split(_: Context, x: Value, sections: Sequence[Size], axis: int) -> list[Value]:
    axis = axis_of(x, axis)
    rest = x.shape[axis] - sum(size for size in sections if size != -1)
    lengths = [rest if size == -1 else size for size in sections]
    return [ops.narrow(x, axis, sum(lengths[:i]), length) for i, length in enumerate(lengths)]


@lowers("split_with_num")
def split_evenly(context: Context, x: Value, count: int, axis: int) -> list[Value]:
    return split(context, x, [context.shape[axis]] * count, axis)


@lowers("concat")
def concat(_: Context, x: Sequence[Value], axis: int = 0) -> Value:
    return ops.concat(x, axis_of(x[0], axis))


@lowers("stack")
def stack(_: Context, x: Sequence[Value], axis: int = 0) -> Value:
    axis = axis_of(x[0], axis, extra=1)
    return ops.concat([ops.reshape(part, (*part.shape[:axis], 1, *part.shape[axis:])) for part in x], axis)


as_spelt("split split_with_num concat", any_order=True)
as_spelt("unstack stack")


@lowers("expand")
def expand(context: Context, x: Value, shape: AnySizes) -> Value:
    return ops.broadcast(x, context.shape)


@lowers("expand_as")
def expand_as(context: Context, x: Value, y: Value, shape: object = None) -> Value:
    return ops.broadcast(x, context.shape)


@lowers("meshgrid")
def meshgrid(context: Context, lines: Sequence[Value]) -> list[Value]:
    rank = len(lines)
    spread = (ops.reshape(x, (x.size if i == axis else 1 for i in range(rank))) for axis, x in enumerate(lines))
    return [ops.broadcast(x, context.shape) for x in spread]


@lowers("tile")
def tile(context: Context, x: Value, repeats: AnySizes) -> Value:
    rank = len(context.shape)
    lengths = (*[1] * (rank - len(x.shape)), *x.shape)
    given = [repeats] * rank if isinstance(repeats, Value) else [*[1] * (rank - len(repeats)), *repeats]
    pairs = [
        (_quotient(whole, length) if isinstance(repeat, Value) else repeat, length)
        for repeat, whole, length in zip(given, context.shape, lengths, strict=True)
    ]
    spread = ops.reshape(x, (size for _, length in pairs for size in (1, length)))
    return ops.reshape(ops.broadcast(spread, (size for pair in pairs for size in pair)), context.shape)


def _quotient(whole: Size, part: Size) -> Size:
    return whole if part == 1 else 1 if whole == part else constant(whole) // constant(part)


@lowers("repeat_interleave")
def repeat_interleave(context: Context, x: Value, repeats: int, axis: int, output_size: Literal[-1] = -1) -> Value:
    cut = axis_of(x, axis) + 1
    spread = ops.reshape(x, (*x.shape[:cut], 1, *x.shape[cut:]))
    return ops.reshape(ops.broadcast(spread, (*x.shape[:cut], repeats, *x.shape[cut:])), context.shape)


as_spelt("expand expand_as tile")
as_spelt("repeat_interleave", keeps="x")


@lowers("flip")
def flip(_: Context, x: Value, axes: Ints) -> Value:
    flipped = {axis_of(x, axis) for axis in axes}
    return ops.window(x, (ops.Span(n - 1, n, -1) if i in flipped else ops.Span(0, n) for i, n in enumerate(x.shape)))


@lowers("roll")
def roll(context: Context, x: Value, shifts: int | Ints, axis: int | Ints) -> Value:
    shifts, axes = ([given] if isinstance(given, int) else given for given in (shifts, axis))
    need(len(shifts) == len(axes), "it has no axis for each shift")
    for shift, along in zip(shifts, (axis_of(x, each) for each in axes), strict=True):
        size = x.shape[along]
        cut = -shift % size if isinstance(size, int) else size - shift if shift > 0 else -shift
        if cut != 0:
            need(context.at_most(1, cut) and context.at_most(cut + 1, size), "its shift exceeds a varying size")
            x = ops.concat([ops.narrow(x, along, cut, size - cut), ops.narrow(x, along, 0, cut)], along)
    return x


as_spelt("flip roll")


@lowers("pad")
def pad(context: Context, x: Value, widths: Sequence[Size], value: float) -> Value:
    need(len(widths) == 2 * len(x.shape), "its padding does not match its axes")
    need(all(context.at_most(0, width) for width in widths), "its padding is negative")
    filled = ops.broadcast(context.scalar(value, x.dtype), context.shape)
    return ops.update(filled, map(ops.Span, widths[::2], x.shape), x)


_BEYOND_THE_EDGE: dict[str, Callable[[Value, Size], Value]] = {
    "reflect": lambda places, size: (last := ops.as_value(size - 1, "int64")) - abs(last - abs(places)),
    "replicate": lambda places, size: places,  # since `take` clamps
    "circular": lambda places, size: ops.remainder(places, ops.as_value(size, "int64")),
}


@lowers("pad3d")
def pad3d(
    context: Context, x: Value, widths: Ints, mode: str, value: float, layout: Literal["NCDHW", "NDHWC"]
) -> Value:
    pairs = [(widths[i], widths[i + 1]) for i in (4, 2, 0)]
    sides = [(0, 0), (0, 0), *pairs] if layout == "NCDHW" else [(0, 0), *pairs, (0, 0)]
    need(min(widths) >= 0, "its padding is negative")
    if mode == "constant":
        fill = context.scalar(value, x.dtype)
        return ops.pad(x, sides, ops.cast(ops.cast(fill, "float32"), x.dtype) if PADDLE_3_2 else fill)
    need(mode in _BEYOND_THE_EDGE, f"its mode is {mode!r}")
    result = ops.pad(x, sides)
    for axis, ((before, after), size) in enumerate(zip(sides, x.shape, strict=True)):
        need(mode != "reflect" or context.at_most(max(before, after) + 1, size), "it reflects more than the image")
        for start, length in ((0, before), (before + size, after)):
            if length:
                places = _BEYOND_THE_EDGE[mode](ops.iota(length, start - before), size)
                edge = ops.take(ops.narrow(result, axis, before, size), places, axis)
                spans = [ops.Span(start, length) if i == axis else ops.Span(0, n) for i, n in enumerate(result.shape)]
                result = ops.update(result, spans, edge)
    return result


as_spelt("pad pad3d")


@lowers("triu")
def triu(context: Context, x: Value, diagonal: Size = 0) -> Value:
    return ops.where(_above(context, x, diagonal) >= 0, x, 0)


@lowers("tril")
def tril(context: Context, x: Value, diagonal: Size = 0) -> Value:
    return ops.where(_above(context, x, diagonal) <= 0, x, 0)


def _above(context: Context, x: Value, diagonal: Size) -> Value:
    """How many places each element is above the diagonal, whose number Paddle takes as a C int."""
    rows = ops.positions(x, axis_of(x, -2)) + ops.cast(context.scalar(diagonal, "int32"), "int64")
    return ops.positions(x, axis_of(x, -1)) - rows


as_spelt("triu tril")
