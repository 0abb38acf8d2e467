"""Subscripts, slices, gathers and scatters."""

from __future__ import annotations

from typing import Any

from sot_executor.graph import Opaque, Poly, Size, Sizes, Var
from sot_executor.graph.ir import leaves, tensors_in
from sot_executor.graph.sizes import hint, product
from sot_executor.ops.registry import composite, define, shape_of
from sot_executor.ops.shape_rules import (
    COUNT,
    Known,
    Shape,
    agree,
    at_least,
    axes_of,
    axis_of,
    broadcast_shapes,
    like_x,
    replaced,
    require,
    shapes_in,
    single,
)

GET_ITEM, SET_ITEM = "Tensor._getitem_dygraph", "Tensor._setitem_dygraph"
# Hardly a size is below a smaller bound, and kernels gain by a constant length. A larger one means "to the end".
_WORTH_CLAMPING = range(3, 1 << 24)


def _items(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _is_array(item: Any) -> bool:
    return isinstance(item, (Var, Opaque))


def _is_mask(item: Any) -> bool:
    return _is_array(item) and item.dtype == "bool"


def _masked_axis(index: Any) -> int | None:
    items = _items(index)
    first = next((at for at, item in enumerate(items) if _is_mask(item)), None)
    return None if first is None else sum(item is None or isinstance(item, slice) for item in items[:first])


def _may_be_out_of_range(index: Any, value: Any = None) -> bool:
    """A mask cannot be, but an array that is assigned through one must have as many elements as it selects."""
    return any(_is_array(leaf) and (_is_array(value) or not _is_mask(leaf)) for leaf in leaves(index))


def _with_sizes(x: Var, index: tuple[Any, ...]) -> list[tuple[Any, Size]]:
    """Each item with the size of its axis, and with whole slices for the axes that the index passes over."""
    index = index if any(item is Ellipsis for item in index) else (*index, Ellipsis)
    skipped = [slice(None)] * (len(x.shape) + 1 - sum(item is not None for item in index))
    items = [each for item in index for each in (skipped if item is Ellipsis else [item])]
    sizes = iter(x.shape)
    return [(item, 1 if item is None else next(sizes)) for item in items]


def _clamped_slice(s: Sizes, size: Size, where: Any) -> Any:
    """`[-j:k]` with `j` and `k` at most `size`, so that no guard has to compare them with it."""

    def clamped(bound: Any, sign: int) -> Any:
        is_worth_it = isinstance(bound, Poly) or (type(bound) is int and abs(bound) in _WORTH_CLAMPING)
        return sign * s.minimum(sign * bound, size) if is_worth_it and s.less(0, sign * bound) else bound

    if type(where) is not slice or not isinstance(size, Poly) or type(step := where.step or 1) is not int or step < 0:
        return where
    return slice(clamped(where.start, -1), clamped(where.stop, 1), where.step)


def _clamped_index(s: Sizes, x: Var, index: Any) -> dict[str, Any]:
    if type(index) is not tuple or any(type(item) is bool or _is_mask(item) for item in index):
        return {}
    return {"index": tuple(_clamped_slice(s, size, item) for item, size in _with_sizes(x, index))}


def _clamped_bounds(s: Sizes, x: Var, axes: Any, starts: Any, ends: Any, steps: Any = None) -> dict[str, Any]:
    if tensors_in([axes, starts, ends, steps]):
        return {}
    slices = map(slice, starts, ends, steps or [1] * len(axes))
    sizes = [x.shape[at] for at in axes_of(s, axes, len(x.shape))]
    clamped = [_clamped_slice(s, size, where) for size, where in zip(sizes, slices, strict=True)]
    return {"starts": [where.start for where in clamped], "ends": [where.stop for where in clamped]}


def _slice_length(s: Sizes, size: Size, where: slice) -> Size:
    step = 1 if where.step is None else s.static(single(where.step))

    def position(given: Size | None, limit: Size, sign: int) -> Size:
        if given is None:
            return limit
        bound = single(given) + (size if s.less(single(given), 0) else 0)
        return limit if s.less(sign * limit, sign * bound) else bound

    # A bound that is out of range on its other side leaves the slice empty, whether it is clamped or not.
    lower, upper, first = (where.start, where.stop, 0) if step > 0 else (where.stop, where.start, -1)
    span = position(upper, size + first, 1) - position(lower, first, -1)
    return s.floordiv(span + abs(step) - 1, abs(step)) if s.less(0, span) else 0


def _selected_elements(s: Sizes, known: Known, x: Var, index: Any) -> list[Size]:
    require(len(x.shape) == len(_items(index)) == 1)
    (item,) = _items(index)
    is_slice = type(item) is slice and item.step is None and all(type(end or 0) is int for end in leaves(item))
    require(is_slice or type(item) is int)
    return known(x)[item] if is_slice else [known(x)[item]]


@shape_of(
    GET_ITEM,
    "x index",
    symbolic=True,
    clamped=_clamped_index,
    data_dependent_axis=_masked_axis,
    view=True,
    # Paddle mixes up the axes of a transposed tensor when an array indexes any but the first.
    by_strides=lambda index: any(map(_is_array, _items(index)[1:])),
    elements=_selected_elements,
    fallible=_may_be_out_of_range,
)
def get_item(s: Sizes, x: Var, index: tuple[Any, ...]) -> Shape:
    """Unlike NumPy, Paddle takes away the axes with an int before it asks whether the arrays are adjacent."""
    if any(map(_is_mask, index)):
        return _masked(s, x, index)
    arrays = shapes_in([item for item in index if not isinstance(item, slice)])
    require(not any(isinstance(item, bool) for item in index) and (len(arrays) < 2 or all(arrays)))
    shape: list[Size] = []
    places: set[int] = set()
    for item, size in _with_sizes(x, index):
        if item is None or isinstance(item, slice):
            shape.append(_slice_length(s, size, item or slice(None)))
        elif _is_array(item):
            places.add(len(shape))
        else:
            _require_within(s, item, size)
    at = places.pop() if len(places) == 1 else 0
    return (*shape[:at], *broadcast_shapes(s, *arrays), *shape[at:])


def _require_within(s: Sizes, position: Size, size: Size) -> None:
    require(not s.less(position + size, 0) if s.less(position, 0) else s.less(position, size))


def _around_mask(s: Sizes, x: Var, index: tuple[Any, ...]) -> list[tuple[Any, Size]]:
    """As `_with_sizes`. A mask takes as many axes as it has."""
    (mask,) = (item for item in index if _is_array(item))
    require(mask.shape and not any(item is None or type(item) is bool for item in index))
    spread = tuple(each for item in index for each in ([mask] * len(mask.shape) if item is mask else [item]))
    pairs = _with_sizes(x, spread)
    agree(s, [size for item, size in pairs if item is mask], mask.shape)
    return pairs


def _masked(s: Sizes, x: Var, index: tuple[Any, ...]) -> Shape:
    """A mask gives one axis."""
    require(all(_is_array(item) or item is Ellipsis or isinstance(item, slice) for item in index))
    shape = [COUNT if _is_array(item) else _slice_length(s, size, item) for item, size in _around_mask(s, x, index)]
    return tuple(size for at, size in enumerate(shape) if size != COUNT or at == shape.index(COUNT))


@shape_of(SET_ITEM, "x index value", symbolic=True, clamped=_clamped_index, writes="x", fallible=_may_be_out_of_range)
def set_item(s: Sizes, x: Var, index: tuple[Any, ...], value: Any) -> list[Shape]:
    require(not isinstance(value, (list, tuple)))
    if len(index) == 1 and _is_mask(index[0]):
        agree(s, x.shape[: len(index[0].shape)], index[0].shape)
    elif any(map(_is_mask, index)):
        require(_is_array(value))  # so the node is fallible, and checks the shape of the value itself
        for item, size in _around_mask(s, x, index):
            if isinstance(item, (int, Poly)):
                _require_within(s, item, size)
    else:
        target = get_item(s, x, index)
        agree(s, target, broadcast_shapes(s, target, *shapes_in(value)))
    return []


def _sliced_elements(s: Sizes, known: Known, x: Var, starts: Any, ends: Any) -> list[Size]:
    require(len(x.shape) == 1 and [*map(type, leaves([starts, ends]))] == [int, int])
    return known(x)[slice(*leaves([starts, ends]))]


@shape_of(
    "slice",
    "x; axes starts ends flags dropped",
    symbolic=True,
    clamped=_clamped_bounds,
    view=True,
    elements=_sliced_elements,
)
@shape_of("strided_slice", "x; axes starts ends steps", symbolic=True, clamped=_clamped_bounds, view=True)
def sliced(s: Sizes, x: Var, axes: Any, starts: Any, ends: Any, steps: Any = None, dropped: Any = ()) -> Shape:
    steps, shape = at_least(s, 1, steps or [1] * len(starts)), x.shape
    for axis, *bounds in zip(axes_of(s, axes, len(shape)), starts, ends, steps, strict=True):
        shape = replaced(shape, axis, *at_least(s, 1, [_slice_length(s, shape[axis], slice(*bounds))]))
    agree(s, [shape[at] for at in dropped], [1] * len(dropped))
    return tuple(size for at, size in enumerate(shape) if at not in dropped)


@shape_of("set_value_with_tensor", "x value; starts ends steps axes dropped added", symbolic=True)
def set_value(s: Sizes, x: Var, added: Any, value: Var, **bounds: Any) -> Shape:
    require(not added)
    target = sliced(s, x, **bounds)
    agree(s, target, broadcast_shapes(s, target, value.shape))
    return x.shape


@shape_of("embedding", "x weight; padding_idx sparse", fallible=True, sparse_gradient=lambda sparse: sparse)
def embedding(s: Sizes, x: Var, weight: Var) -> Shape:
    return (*x.shape, weight.shape[1])


def _longest_sequence(x: Var, classes: Any) -> int | None:
    """A negative length stands for the largest in `x`."""
    return len(x.shape) if not isinstance(classes, Var) and hint(classes) < 0 else None


@shape_of("one_hot", "x; classes", symbolic=True, fallible=True)
@shape_of("sequence_mask", "x; classes dtype", symbolic=True, fallible=True, data_dependent_axis=_longest_sequence)
def one_hot(s: Sizes, x: Var, classes: Size) -> Shape:
    if classes == -1:
        return (*x.shape, COUNT)
    return (*x.shape, *at_least(s, 1, [single(classes)]))


@shape_of("gather index_select", "x index; axis", fallible=True)
def gather(s: Sizes, x: Var, index: Var, axis: int) -> Shape:
    return replaced(x.shape, axis_of(s, axis, len(x.shape)), *([product(index.shape)] if index.shape else []))


@shape_of("gather_nd", "x index", fallible=True)
def gather_nd(s: Sizes, x: Var, index: Var) -> Shape:
    return (*index.shape[:-1], *x.shape[s.static(index.shape[-1]) :])


define("take_along_axis", "x index; axis", lambda s, index: index.shape, fallible=True)
define("index_sample", "x index", lambda s, index: index.shape, fallible=True)
define("multiplex", "x index", lambda s, x, index: (index.shape[0], *x[0].shape[1:]), fallible=True)


@shape_of("nonzero", "x", data_dependent_axis=0)
def nonzero(s: Sizes, x: Var) -> Shape:
    return (COUNT, len(x.shape))


@shape_of("masked_select", "x mask", data_dependent_axis=0)
def masked_select(s: Sizes, x: Var, mask: Var) -> Shape:
    broadcast_shapes(s, x.shape, mask.shape)
    return (COUNT,)


define("scatter", "x index part overwrite", like_x, fallible=True)
define("scatter_nd_add", "x index part", like_x, fallible=True)
define("index_add", "x index part axis", like_x, fallible=True)
define("index_put", "x indices value accumulate=False", like_x, fallible=True)
define("set_value", "x;")
define("put_along_axis gather_tree shard_index", "x", like_x, fallible=True)
composite("masked_scatter scatter_add scatter_reduce", "x", like_x)


@shape_of("send_u_recv", "x sources targets; reduction count", symbolic=True, fallible=True)
@shape_of("send_ue_recv", "x y sources targets; message reduction count", symbolic=True, fallible=True)
def pass_messages(s: Sizes, x: Var, count: Any, y: Var | None = None) -> Shape:
    """Along the edges of a graph, to `count` nodes, or by default to as many as there are in `x`."""
    rows = single(count) if s.less(0, single(count)) else x.shape[0]
    return (rows, *broadcast_shapes(s, *(shape[1:] for shape in shapes_in(x, y))))


@shape_of("send_uv", "x y sources targets; message", fallible=True)
def edge_features(s: Sizes, x: Var, y: Var, sources: Var) -> Shape:
    return (sources.shape[0], *broadcast_shapes(s, x.shape[1:], y.shape[1:]))
