"""Ops that create, rearrange, join and split. Some give views, and others that look alike give copies."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from sot_executor.backends.native.rules.registry import Context, Ints, Number, View, axis_of, lowers, need
from sot_kernels import Size, Value, ops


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
def expand(context: Context, x: Value, shape: Sequence[Size], /) -> Value:
    return ops.broadcast(x, context.shape)


@lowers("expand_as")
def expand_as(context: Context, x: Value, y: Value, shape: object = None, /) -> Value:
    return ops.broadcast(x, context.shape)


@lowers("tile")
def tile(context: Context, x: Value, repeats: Sequence[Size], /) -> Value:
    rank = len(context.shape)
    pairs = list(zip(*((*[1] * (rank - len(sizes)), *sizes) for sizes in (repeats, x.shape)), strict=True))
    spread = ops.reshape(x, (size for _, length in pairs for size in (1, length)))
    return ops.reshape(ops.broadcast(spread, (size for pair in pairs for size in pair)), context.shape)


@lowers("flip")
def flip(_: Context, x: Value, axes: Ints, /) -> Value:
    flipped = {axis_of(x, axis) for axis in axes}
    return ops.window(x, (ops.Span(n - 1, n, -1) if i in flipped else ops.Span(0, n) for i, n in enumerate(x.shape)))


@lowers("pad")
def pad(context: Context, x: Value, widths: Ints, value: float, /) -> Value:
    need(min(widths, default=0) >= 0 and len(widths) == 2 * len(x.shape))
    filled = ops.broadcast(context.scalar(value, x.dtype), context.shape)
    return ops.update(filled, map(ops.Span, widths[::2], x.shape), x)


@lowers("triu")
def triu(_: Context, x: Value, diagonal: Size = 0) -> Value:
    return ops.where(_diagonals(x) >= diagonal, x, 0)


@lowers("tril")
def tril(_: Context, x: Value, diagonal: Size = 0) -> Value:
    return ops.where(_diagonals(x) <= diagonal, x, 0)


def _diagonals(x: Value) -> Value:
    return ops.positions(x, axis_of(x, -1)) - ops.positions(x, axis_of(x, -2))


@lowers("full")
def full(context: Context, shape: Sequence[Size], value: Number, dtype: object, place: object, /) -> Value:
    return ops.broadcast(context.scalar(value, context.dtype), context.shape)


@lowers("full_like")
def full_like(context: Context, x: Value, value: Number, dtype: object, place: object, /) -> Value:
    return full(context, x.shape, value, dtype, place)


@lowers(in_place=["fill_"])
def fill(context: Context, x: Value, value: Number, /) -> Value:
    return full(context, x.shape, value, None, None)


@lowers("numel")
def numel(_: Context, x: Value, /) -> Value:
    return ops.as_value(x.size, "int64")


@lowers("arange")
def arange(context: Context, start: Value, end: Value, step: Value, dtype: object, place: object, /) -> Value:
    need(not start.is_float)  # Paddle adds a float step again and again, so its rounding errors pile up
    return start + ops.cast(ops.iota(context.shape[0]), context.dtype) * step
