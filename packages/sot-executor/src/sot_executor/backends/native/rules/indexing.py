"""Reading and assigning by index."""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Literal, cast

from sot_executor.backends.native.rules.context import Context, Number, UnsupportedError, View, axis_of, constant, need
from sot_executor.backends.native.rules.registry import Arguments, Gradients, as_spelt, derives, lowers, pulled_back
from sot_kernels import Dim, Size, Value, ops, volume

_SMALL = 1 << 14  # elements, so few that visiting them all costs less than a call of Paddle's


@dataclass(frozen=True)
class _Selection:
    """What an index of ints, slices, None and Ellipsis picks."""

    spans: Sequence[ops.Span]
    shape: Sequence[Size]

    def read(self, x: Value) -> Value:
        return ops.reshape(ops.window(x, self.spans), self.shape)

    def write(self, x: Value, part: Value) -> Value:
        return ops.update(x, self.spans, ops.reshape(part, (span.length for span in self.spans)))


def _items(x: Value, index: object) -> list[object]:
    """One item for each axis, and each None."""
    items = list(index) if isinstance(index, tuple) else [index]
    if Ellipsis not in items:
        items.append(Ellipsis)
    missing = len(x.shape) - sum(item is not None for item in items) + 1
    need(missing >= 0, "it has more indices than axes")
    gap = items.index(Ellipsis)
    return [*items[:gap], *[slice(None)] * missing, *items[gap + 1 :]]


def _select(context: Context, x: Value, items: Sequence[object], observed: Sequence[Size] = ()) -> _Selection:
    """The `observed` shape of the selection, if there is one, gives the lengths that are no polynomials."""
    spans: list[ops.Span] = []
    shape: list[Size] = []
    for item in items:
        if item is None:
            shape.append(1)
        elif isinstance(item, slice):
            spans.append(_span(context, item, x.shape[len(spans)], *observed[len(shape) :][:1]))
            shape.append(spans[-1].length)
        else:
            spans.append(ops.Span(_from_start(context, item, x.shape[len(spans)]), 1))
    return _Selection(spans, shape)


def _from_start(context: Context, position: object, size: Size) -> Size:
    if isinstance(position, bool) or not isinstance(position, (int, Dim)):
        raise UnsupportedError("an index is not an int, a slice of ints, None, Ellipsis or one tensor")
    return position if context.at_most(0, position) else position + size


def _span(context: Context, item: slice, size: Size, observed: Size | None = None) -> ops.Span:
    step = 1 if item.step is None else item.step
    need(type(step) is int and step != 0, "the step of a slice is not a constant")
    if step < 0:  # Paddle clamps the bounds of a backward slice in its own way
        need(item == slice(None, None, -1), "a backward slice has bounds or a step other than -1")
        return ops.Span(size - 1, size, -1)

    def bound(given: object, default: Size) -> Size:
        if given is None:
            return default
        position = _from_start(context, given, size)
        return 0 if not context.at_most(0, position) else position if context.at_most(position, size) else size

    start = bound(item.start, 0)
    extent = bound(item.stop, size) - start
    if isinstance(extent, int):
        return ops.Span(start, -(-extent // step), step)
    if step == 1:
        return ops.Span(start, extent)
    if observed is None:
        raise UnsupportedError("it assigns to a stepped slice whose length varies")
    return ops.Span(start, observed, step)


@lowers("Tensor._getitem_dygraph")
def getitem(context: Context, x: Value, index: object) -> Value | View:
    items = _items(x, index)
    tensors = [(axis, item) for axis, item in enumerate(items) if isinstance(item, Value)]
    if not tensors:
        selection = _select(context, x, items, context.shape)
        return View(selection.read, selection.write)
    (axis, indices), *_ = tensors
    items[axis] = slice(None)
    need(bool(indices.shape), "an index is a scalar tensor")  # Paddle then gives a view
    need(all(isinstance(item, slice) for item in items), "a tensor stands beside indices that are not slices")
    return gather(context, _select(context, x, items).read(x), indices, axis)


as_spelt("Tensor._getitem_dygraph", keeps="index", any_order=True)


@lowers(in_place=["Tensor._setitem_dygraph"])
def setitem(context: Context, x: Value, index: object, value: Value | Number) -> Value:
    part = value if isinstance(value, Value) else context.scalar(value, x.dtype)
    if x.dtype == "int32" and part is not value:  # Paddle passes the number through a C float
        part = ops.cast(ops.cast(part, "float32"), x.dtype)
    mask = index[0] if isinstance(index, tuple) and len(index) == 1 else index
    if isinstance(mask, Value):
        need(mask.type == ("bool", x.shape) and bool(x.shape), "its index is not a mask of the same shape")
        need(not isinstance(value, Value), "it assigns a tensor through a mask")
        return ops.where(mask, part, x)
    items = _items(x, index)
    spans = _select(replace(context, nonnegative=[]), x, items).spans  # a mask needs none of their conditions
    may_be_empty = any(isinstance(span.length, Dim) or span.length <= 0 for span in spans)
    if may_be_empty and not part.shape and context.hint(x.size) <= _SMALL and all(span.step == 1 for span in spans):
        return ops.where(_mask(context, x, items), part, x)
    selection = _select(context, x, items)
    return selection.write(x, ops.broadcast(part, selection.shape))


def _mask(context: Context, x: Value, items: Sequence[object]) -> Value:
    """What ints and slices of step 1 pick. Unlike a window it can be empty, and its bounds need no clamping."""
    inside = ops.const(True, "bool")
    for axis, item in enumerate(item for item in items if item is not None):
        places, size = ops.positions(x, axis), x.shape[axis]
        if isinstance(item, slice):
            start, stop = item.start or 0, size if item.stop is None else item.stop
            inside &= (places >= _from_start(context, start, size)) & (places < _from_start(context, stop, size))
        else:
            inside &= ops.equal(places, _from_start(context, item, size))
    return inside


@lowers("slice")
def slice_axes(
    context: Context,
    x: Value,
    axes: Sequence[int],
    starts: Sequence[Size],
    ends: Sequence[Size],
    flags: object,
    dropped: Sequence[int],
) -> View:
    bounds: dict[int, slice | Size] = {
        axis_of(x, axis): start if axis in dropped else slice(start, end)
        for axis, start, end in zip(axes, starts, ends, strict=True)
    }
    need(set(dropped) <= set(axes), "it drops an axis that it does not cut")
    return View(_select(context, x, [bounds.get(axis, slice(None)) for axis in range(len(x.shape))]).read)


as_spelt("slice")


@lowers("gather", "index_select")
def gather(context: Context, x: Value, index: Value, axis: int = 0) -> Value:
    axis = axis_of(x, axis)
    return ops.take(x, _places(context, index, x.shape[axis]), axis)


def _is_scalar_on_a_later_axis(arguments: Arguments, wanted: Container[str]) -> bool:
    x, index = cast(Value, arguments["x"]), cast(Value, arguments["index"])
    return not index.shape and arguments.get("axis", 0) not in (0, -len(x.shape))


as_spelt("gather", keeps="index", faulty=_is_scalar_on_a_later_axis)


@derives("index_select", keeps="index")
def index_select_grad(context: Context, g: Value, out: Value, x: Value, index: Value, axis: int = 0) -> Gradients:
    """Paddle's kernel counts a negative index from the end of the result, and not of the input."""
    return {x: pulled_back(gather(context, x, _not_negative(context, index), axis), g, x)}


@lowers("gather_nd")
def gather_points(context: Context, x: Value, index: Value) -> Value:
    return ops.take(*_points(context, x, index))


@lowers("take_along_axis")
def take_along_axis(context: Context, x: Value, index: Value, axis: int) -> Value:
    axis = axis_of(x, axis)
    aligned = (*x.shape[:axis], *index.shape[axis : axis + 1], *x.shape[axis + 1 :])
    need(index.shape == aligned, "its index differs from its input along another axis")
    return along_axis(x, _places(context, index, x.shape[axis]), axis)


def along_axis(x: Value, picked: Value, axis: int) -> Value:
    places = [picked if i == axis else ops.positions(x, i) for i in range(len(x.shape))]
    return ops.take(ops.reshape(x, [x.size]), _flat(places, x.shape))


@lowers("index_sample")
def index_sample(context: Context, x: Value, index: Value) -> Value:
    need(len(x.shape) == 2, "its input is not a matrix")
    return take_along_axis(context, x, _not_negative(context, index), 1)


@lowers("index_add")
def index_add(context: Context, x: Value, index: Value, part: Value, axis: int) -> Value:
    axis = axis_of(x, axis)
    return ops.scatter(x, _places(context, _not_negative(context, index), x.shape[axis]), part, axis)


@lowers("scatter", in_place=["scatter_"])
def scatter(context: Context, x: Value, index: Value, part: Value, overwrite: bool) -> Value:
    need(
        index.shape[1:] in ((), (1,)) and part.shape == (*index.shape[:1], *x.shape[1:]), "its rows are not its indices"
    )
    places = _places(context, ops.reshape(index, index.shape[:1]), x.shape[0])
    if overwrite:
        return ops.put(x, places, part)
    return ops.scatter(ops.put(x, places, ops.const(0, x.dtype, part.shape)), places, part)


@lowers("scatter_nd_add")
def add_at_points(context: Context, x: Value, index: Value, part: Value) -> Value:
    rows, places = _points(context, x, _not_negative(context, index))
    return ops.reshape(ops.scatter(rows, places, part), x.shape)


as_spelt("gather_nd take_along_axis index_sample index_add scatter_nd_add", keeps="index")


@lowers("embedding")
def embedding(context: Context, x: Value, weight: Value, padding_idx: int, sparse: bool) -> Value:
    ids = _widened(x)
    context.checks.append(ops.in_range(ids, 0, weight.shape[0]))
    rows = ops.take(weight, ids)
    return rows if padding_idx == -1 else ops.where(ops.reshape(ops.equal(ids, padding_idx), (*x.shape, 1)), 0, rows)


@derives("embedding", keeps="x")
def embedding_grad(
    context: Context, g: Value, out: Value, x: Value, weight: Value, padding_idx: int, sparse: Literal[False]
) -> Gradients:
    return {weight: pulled_back(embedding(context, x, weight, padding_idx, sparse), g, weight)}


@lowers("one_hot")
def one_hot(context: Context, x: Value, classes: Size) -> Value:
    ids = _widened(x)
    context.checks.append(ops.in_range(ids, 0, classes))
    return ops.cast(ops.equal(ops.reshape(ids, (*x.shape, 1)), ops.iota(classes)), context.dtype)


def _points(context: Context, x: Value, index: Value) -> tuple[Value, Value]:
    """`x` with the axes that the points index as one, and their places along it."""
    need(bool(index.shape), "its index is a scalar")
    *points, rank = index.shape
    sizes, rest = x.shape[: constant(rank)], x.shape[constant(rank) :]
    columns = (ops.reshape(ops.narrow(index, len(points), axis, 1), points) for axis in range(len(sizes)))
    places = [_places(context, column, size) for column, size in zip(columns, sizes, strict=True)]
    return ops.reshape(x, (volume(sizes), *rest)), _flat(places, sizes)


def _not_negative(context: Context, index: Value) -> Value:
    context.checks.append(ops.everywhere(index >= 0))
    return index


def _places(context: Context, index: Value, size: Size) -> Value:
    """Checked, and counted from the start."""
    index = _widened(index)
    context.checks.append(ops.in_range(index, 0 - size, size))
    return ops.where(index < 0, index + size, index)


def _widened(index: Value) -> Value:
    need(index.dtype in ("int32", "int64"), "its index is not int32 or int64")
    return ops.cast(index, "int64")


def _flat(places: Sequence[Value], sizes: Sequence[Size]) -> Value:
    need(bool(places), "its points have no coordinates")
    return functools.reduce(lambda outer, i: outer * sizes[i] + places[i], range(1, len(places)), places[0])
