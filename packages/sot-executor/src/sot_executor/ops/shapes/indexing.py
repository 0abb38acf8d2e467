"""Subscripts, slices and gathers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sot_executor.capture.trace.symbols import Symbols
from sot_executor.graph import Opaque, Size, Var
from sot_executor.graph.sizes import product
from sot_executor.ops.shapes.common import (
    Shape,
    agree,
    axes_of,
    axis_of,
    broadcast_shapes,
    replaced,
    require,
    shapes_in,
    single,
)


def _slice_length(s: Symbols, size: Size, where: slice) -> Size:
    step = 1 if where.step is None else s.static(single(where.step))
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamp(given: Size | None, default: Size) -> Size:
        if given is None:
            return default
        bound = single(given)
        if s.less(bound, 0):
            return low if s.less(bound + size, low) else bound + size
        return high if s.less(high, bound) else bound

    if step > 0:
        span = clamp(where.stop, high) - clamp(where.start, low)
    else:
        span = clamp(where.start, high) - clamp(where.stop, low)
    return 0 if s.less(span, 0) else s.floordiv(span + abs(step) - 1, abs(step))


def get_item(s: Symbols, x: Var, index: tuple[Any, ...]) -> Shape:
    """Unlike NumPy, Paddle takes away the axes with an int before it asks whether the arrays are adjacent."""
    arrays = shapes_in([item for item in index if not isinstance(item, slice)])
    require(not any(isinstance(item, bool) for item in index) and (len(arrays) < 2 or all(arrays)))
    sizes = list(x.shape)
    skipped = len(sizes) - sum(item is not None and item is not Ellipsis for item in index)
    shape: list[Size] = []
    places: set[int] = set()
    for item in index:
        if item is None:
            shape.append(1)
        elif item is Ellipsis:
            shape += [sizes.pop(0) for _ in range(skipped)]
        elif isinstance(item, slice):
            shape.append(_slice_length(s, sizes.pop(0), item))
        elif isinstance(item, (Var, Opaque)):
            sizes.pop(0)
            places.add(len(shape))
        else:
            size = sizes.pop(0)
            require(not s.less(item + size, 0) if s.less(item, 0) else s.less(item, size))
    at = places.pop() if len(places) == 1 else 0
    return (*shape[:at], *broadcast_shapes(s, *arrays), *shape[at:], *sizes)


def set_item(s: Symbols, x: Var, index: tuple[Any, ...], value: Any) -> list[Shape]:
    require(not isinstance(value, (list, tuple)))
    if any(isinstance(item, Var) and item.dtype == "bool" for item in index):
        require(len(index) == 1)
        agree(s, x.shape[: len(index[0].shape)], index[0].shape)
    else:
        target = get_item(s, x, index)
        agree(s, target, broadcast_shapes(s, target, *shapes_in(value)))
    return []


def strided_slice(s: Symbols, x: Var, axes: Any, starts: Any, ends: Any, steps: Sequence[Size]) -> Shape:
    require(all(s.less(0, step) for step in steps))
    shape = x.shape
    for axis, *bounds in zip(axes_of(s, axes, len(shape)), starts, ends, steps, strict=True):
        shape = replaced(shape, axis, _slice_length(s, shape[axis], slice(*bounds)))
        require(s.less(0, shape[axis]))
    return shape


def slice_op(s: Symbols, x: Var, axes: Any, starts: Any, ends: Any, flags: Any, dropped: Sequence[int]) -> Shape:
    require(not dropped)
    return strided_slice(s, x, axes, starts, ends, [1] * len(axes))


def set_value(
    s: Symbols, x: Var, value: Var, starts: Any, ends: Any, steps: Any, axes: Any, dropped: Any, added: Any
) -> Shape:
    require(not added)
    region = strided_slice(s, x, axes, starts, ends, steps)
    target = tuple(size for at, size in enumerate(region) if at not in dropped)
    agree(s, target, broadcast_shapes(s, target, value.shape))
    return x.shape


def embedding(s: Symbols, ids: Var, weight: Var, *_: Any) -> Shape:
    return (*ids.shape, weight.shape[1])


def one_hot(s: Symbols, x: Var, classes: Size, *_: Any) -> Shape:
    require(s.less(0, single(classes)))
    return (*x.shape, single(classes))


def gather(s: Symbols, x: Var, index: Var, axis: int = 0) -> Shape:
    return replaced(x.shape, axis_of(s, axis, len(x.shape)), *([product(index.shape)] if index.shape else []))


def gather_nd(s: Symbols, x: Var, index: Var) -> Shape:
    return (*index.shape[:-1], *x.shape[s.static(index.shape[-1]) :])


def search_sorted(s: Symbols, edges: Var, values: Var, *_: Any) -> Shape:
    if len(edges.shape) > 1:
        agree(s, edges.shape[:-1], values.shape[:-1])
    return values.shape
