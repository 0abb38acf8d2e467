"""Ops that rearrange, join, cut and repeat."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sot_executor.capture.trace.symbols import Symbols
from sot_executor.graph import Size, Var
from sot_executor.graph.ir import leaves
from sot_executor.graph.sizes import product
from sot_executor.ops.shapes.common import (
    Shape,
    agree,
    all_alike,
    at_least,
    axes_of,
    axis_of,
    broadcast,
    broadcast_shapes,
    padded,
    replaced,
    require,
    smaller,
)


def _is_free(s: Symbols, size: Size) -> bool:
    """Whether a requested size is the -1 that leaves it to the op."""
    return s.less(size, 0) and s.static(size) < 0


def reshape(s: Symbols, x: Var, shape: Sequence[Size]) -> Shape:
    at_least(s, 1, x.shape)
    sizes = [x.shape[at] if s.equal(size, 0) else size for at, size in enumerate(shape)]
    for at in [at for at, size in enumerate(sizes) if _is_free(s, size)]:
        sizes[at] = s.floordiv(product(x.shape), product(sizes[:at] + sizes[at + 1 :]))
    require(s.equal(product(sizes), product(x.shape)))
    return tuple(sizes)


def flatten(s: Symbols, x: Var, start: Size, stop: Size) -> Shape:
    first, last = axes_of(s, [start, stop], len(x.shape))
    return (*x.shape[:first], product(x.shape[first : last + 1]), *x.shape[last + 1 :])


def transpose(s: Symbols, x: Var, perm: Sequence[Size]) -> Shape:
    return tuple(x.shape[axis] for axis in axes_of(s, perm, len(x.shape)))


def squeeze(s: Symbols, x: Var, axis: Any) -> Shape:
    axes = axes_of(s, axis, len(x.shape)) or range(len(x.shape))
    return tuple(size for at, size in enumerate(x.shape) if not (at in axes and s.equal(size, 1) and s.static(size)))


def unsqueeze(s: Symbols, x: Var, axis: Any) -> Shape:
    shape = list(x.shape)
    for each in leaves(axis):
        shape.insert(axis_of(s, each, len(shape) + 1), 1)
    return tuple(shape)


def expand(s: Symbols, x: Var, shape: Sequence[Size]) -> Shape:
    own = padded(x.shape, len(shape))
    wanted = tuple(kept if _is_free(s, size) else size for kept, size in zip(own, shape, strict=True))
    for size in wanted:
        s.equal(size, 0)
    agree(s, wanted, broadcast_shapes(s, own, wanted))
    return wanted


def expand_as(s: Symbols, x: Var, y: Var | None, shape: Sequence[Size] = ()) -> Shape:
    return expand(s, x, y.shape if y else shape)


def broadcast_all(s: Symbols, xs: Sequence[Var]) -> list[Shape]:
    return [broadcast(s, xs)] * len(xs)


def meshgrid(s: Symbols, xs: Sequence[Var]) -> list[Shape]:
    return [tuple(product(x.shape) for x in xs)] * len(xs)


def tile(s: Symbols, x: Var, times: Sequence[Size]) -> Shape:
    rank = max(len(x.shape), len(times))
    pairs = zip(padded(x.shape, rank), padded(at_least(s, 1, times), rank), strict=True)
    return tuple(size * count for size, count in pairs)


def kron(s: Symbols, x: Var, y: Var) -> Shape:
    return tile(s, x, y.shape)


def repeat_interleave(s: Symbols, x: Var, times: Size, axis: Size, total: Size = -1) -> Shape:
    at = axis_of(s, axis, len(x.shape))
    require(s.less(0, times) and (_is_free(s, total) or s.equal(total, x.shape[at] * times)))
    return replaced(x.shape, at, x.shape[at] * times)


def concat(s: Symbols, xs: Sequence[Var], axis: Size = 0) -> Shape:
    at = axis_of(s, axis, len(xs[0].shape))
    for x in xs:
        agree(s, replaced(xs[0].shape, at), replaced(x.shape, at))
    return replaced(xs[0].shape, at, sum(x.shape[at] for x in xs))


def stack(s: Symbols, xs: Sequence[Var], axis: Size = 0) -> Shape:
    shape, at = all_alike(s, xs), axis_of(s, axis, len(xs[0].shape) + 1)
    return (*shape[:at], len(xs), *shape[at:])


def split(s: Symbols, x: Var, sections: Sequence[Size], axis: Size) -> list[Shape]:
    at = axis_of(s, axis, len(x.shape))
    rest = x.shape[at] - sum(size for size in sections if not _is_free(s, size))
    require(s.less(0, rest) if any(_is_free(s, size) for size in sections) else s.equal(rest, 0))
    return [replaced(x.shape, at, rest if _is_free(s, size) else size) for size in sections]


def split_evenly(s: Symbols, x: Var, count: int, axis: Size) -> list[Shape]:
    return split(s, x, [s.floordiv(x.shape[axis_of(s, axis, len(x.shape))], count)] * count, axis)


def unbind(s: Symbols, x: Var, axis: int, *_: Any) -> list[Shape]:
    return [replaced(x.shape, axis_of(s, axis, len(x.shape)))] * s.static(x.shape[axis])


def pad(s: Symbols, x: Var, paddings: Sequence[Size], value: Any) -> Shape:
    at_least(s, 0, paddings)
    return tuple(size + paddings[2 * at] + paddings[2 * at + 1] for at, size in enumerate(x.shape))


def crop(s: Symbols, x: Var, shape: Sequence[Size], offsets: Sequence[Size]) -> Shape:
    at_least(
        s, 0, [*offsets, *(size - kept - skipped for size, kept, skipped in zip(x.shape, shape, offsets, strict=True))]
    )
    return at_least(s, 1, shape)


def _window_count(s: Symbols, size: Size, window: int, step: int) -> Size:
    require(not s.less(size, window))
    return s.floordiv(size - window, step) + 1


def windows(s: Symbols, x: Var, axis: int, window: int, step: int) -> Shape:
    at = axis_of(s, axis, len(x.shape))
    return (*replaced(x.shape, at, _window_count(s, x.shape[at], window, step)), window)


def frame(s: Symbols, x: Var, window: int, step: int, axis: int) -> Shape:
    require(axis == -1)
    return (*x.shape[:-1], window, _window_count(s, x.shape[-1], window, step))


def overlap_add(s: Symbols, x: Var, step: int, axis: int) -> Shape:
    require(axis == -1)
    return (*x.shape[:-2], (x.shape[-1] - 1) * step + x.shape[-2])


def diagonal(s: Symbols, x: Var, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Shape:
    row, column = axes_of(s, [axis1, axis2], len(x.shape))
    rows, columns = at_least(s, 1, [x.shape[row] + min(offset, 0), x.shape[column] - max(offset, 0)])
    return (*(size for at, size in enumerate(x.shape) if at not in (row, column)), smaller(s, rows, columns))


def trace(s: Symbols, x: Var, offset: int, axis1: int, axis2: int) -> Shape:
    return diagonal(s, x, offset, axis1, axis2)[:-1]


def diag(s: Symbols, x: Var, offset: int, padding: float) -> Shape:
    return (x.shape[0] + abs(offset),) * 2 if len(x.shape) == 1 else diagonal(s, x, offset)


def diag_embed(s: Symbols, x: Var, offset: int, axis1: int, axis2: int) -> Shape:
    shape = list(x.shape[:-1])
    for at in sorted(axes_of(s, [axis1, axis2], len(x.shape) + 1)):
        shape.insert(at, x.shape[-1] + abs(offset))
    return tuple(shape)


def fill_diagonal(s: Symbols, x: Var, *_: Any) -> Shape:
    require(len(x.shape) == 2)  # with more axes, they must be of one length
    return x.shape


def fill_diagonal_tensor(s: Symbols, x: Var, y: Var, offset: int, axis1: int, axis2: int) -> Shape:
    *batch, length = diagonal(s, x, offset, axis1, axis2)
    agree(s, [product(batch), length], [product(y.shape[:-1]), y.shape[-1]])
    return x.shape
