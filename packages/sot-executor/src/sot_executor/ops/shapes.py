"""Shape rules, which are consulted only when a size is symbolic.

A rule takes the op's own arguments, after the op has succeeded on this call's sizes. It gives the
result's shape, or a list of shapes, and asks `Symbols` whatever must stay true for the op to be
valid. A rule that gives up, or disagrees with the real result, makes the sizes static.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from sot_executor.graph import Opaque, Poly, Size, Var
from sot_executor.graph.sizes import product
from sot_executor.trace.symbols import Symbols

Shape: TypeAlias = tuple[Size, ...]


class NoRuleError(Exception):
    """The rule does not cover these arguments."""


def _require(condition: object) -> None:
    if not condition:
        raise NoRuleError


def _agree(s: Symbols, left: Sequence[Size], right: Sequence[Size]) -> None:
    _require(len(left) == len(right) and all(map(s.equal, left, right)))


def _axis(s: Symbols, axis: Size, rank: int) -> int:
    return s.static(axis) % max(rank, 1)


def _axes(s: Symbols, axes: Any, rank: int) -> list[int]:
    return [_axis(s, axis, rank) for axis in (axes if isinstance(axes, (list, tuple)) else [axes])]


def _replaced(shape: Shape, axis: int, *sizes: Size) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def broadcast_shapes(s: Symbols, left: Shape, right: Shape) -> Shape:
    def merge(a: Size, b: Size) -> Size:
        a, b = s.simplify(a), s.simplify(b)
        if a == 1 or b == 1 or s.equal(a, b):
            return b if a == 1 else a
        one, other = (a, b) if s.equal(a, 1) else (b, a)
        _require(s.static(one) == 1)
        return other

    rank = max(len(left), len(right))
    return tuple(map(merge, (1,) * (rank - len(left)) + left, (1,) * (rank - len(right)) + right))


def like_first(s: Symbols, x: Var | Opaque, *_: Any, **__: Any) -> Shape:
    return x.shape


def all_like_first(s: Symbols, x: Var, *rest: Any, **named: Any) -> Shape:
    """For ops whose other tensors must have the first one's shape."""
    for other in (*rest, *named.values()):
        if isinstance(other, Var):
            _agree(s, x.shape, other.shape)
    return x.shape


def broadcast(s: Symbols, *args: Any, **named: Any) -> Shape:
    shape: Shape = ()
    for arg in (*args, *named.values()):
        if isinstance(arg, (Var, Opaque)):
            shape = broadcast_shapes(s, shape, arg.shape)
    return shape


def in_place(s: Symbols, x: Var, *args: Any, **named: Any) -> Shape:
    _agree(s, x.shape, broadcast(s, x, *args, **named))
    return x.shape


def scalar(s: Symbols, *_: Any, **__: Any) -> Shape:
    return ()


def nothing(s: Symbols, *_: Any) -> list[Shape]:
    return []


def one_for_each_axis(s: Symbols, x: Var) -> Shape:
    return (len(x.shape),)


def given(s: Symbols, shape: Sequence[Size], *_: Any, **__: Any) -> Shape:
    _require(not any(s.less(size, 0) for size in shape))
    return tuple(shape)


def from_array(s: Symbols, value: Opaque, **_: Any) -> Shape:
    return value.shape


def randint(s: Symbols, low: Size, high: Size, shape: Sequence[Size], *_: Any) -> Shape:
    _require(s.less(low, high))
    return given(s, shape)


def arange(s: Symbols, start: Any, end: Any, step: Any, *_: Any, **__: Any) -> Shape:
    _require(all(isinstance(bound, (int, Poly)) for bound in (start, end, step)) and s.static(step) > 0)
    _require(s.less(start, end) and s.less(end, 1 << 24) and s.less(-(1 << 24), start))  # exact in any dtype
    return (s.floordiv(end - start + s.static(step) - 1, step),)


def _reduced(s: Symbols, x: Var, axis: Any, keepdim: bool) -> Shape:
    rank = len(x.shape)
    axes = range(rank) if axis is None or axis in ([], ()) else _axes(s, axis, rank)
    return tuple(1 if at in axes else size for at, size in enumerate(x.shape) if keepdim or at not in axes)


def reduce(s: Symbols, x: Var, axis: Any = None, keepdim: bool = False, reduce_all: bool = False) -> Shape:
    _require(all(s.less(0, size) for size in x.shape))
    return _reduced(s, x, None if reduce_all else axis, keepdim)


def sum_(s: Symbols, x: Var, axis: Any = None, dtype: Any = None, keepdim: bool = False) -> Shape:
    return _reduced(s, x, axis, keepdim)


def arg_reduce(
    s: Symbols, x: Var, axis: Any = None, keepdim: bool = False, flatten: Any = False, dtype: Any = None
) -> Shape:
    return reduce(s, x, axis, keepdim, flatten is True)


def p_norm(s: Symbols, x: Var, order: float, axis: int, epsilon: float, keepdim: bool, as_vector: bool) -> Shape:
    return reduce(s, x, axis, keepdim, as_vector)


def cumulative(s: Symbols, x: Var, axis: Any, flatten: bool, *_: Any) -> Shape:
    return (product(x.shape),) if flatten else x.shape


def topk(s: Symbols, x: Var, k: Size, axis: Size, *_: Any, **__: Any) -> list[Shape]:
    at = _axis(s, axis, len(x.shape))
    _require(not s.less(x.shape[at], k))
    return [_replaced(x.shape, at, k)] * 2


def twice_like_first(s: Symbols, x: Var, *_: Any, **__: Any) -> list[Shape]:
    return [x.shape] * 2


def matmul(s: Symbols, x: Var, y: Var, transpose_x: bool = False, transpose_y: bool = False) -> Shape:
    def split(shape: Shape, flipped: bool) -> tuple[Shape, Shape, Size]:
        """The batch, the free size if there is one, and the contracted size."""
        if len(shape) == 1:
            return (), (), shape[0]
        free, contracted = shape[-2:][:: -1 if flipped else 1]
        return shape[:-2], (free,), contracted

    (left_batch, rows, left), (right_batch, columns, right) = (
        split(x.shape, transpose_x),
        split(y.shape, not transpose_y),
    )
    _require(s.equal(left, right))
    return (*broadcast_shapes(s, left_batch, right_batch), *rows, *columns)


def linear(s: Symbols, x: Var, weight: Var, bias: Var | None) -> Shape:
    return broadcast_shapes(s, matmul(s, x, weight), bias.shape if bias else ())


def reshape(s: Symbols, x: Var, shape: Sequence[Size]) -> Shape:
    _require(all(s.less(0, size) for size in x.shape))
    sizes = [x.shape[at] if s.equal(size, 0) else size for at, size in enumerate(shape)]
    free = [at for at, size in enumerate(sizes) if s.less(size, 0)]
    for at in free:
        s.static(sizes[at])
        sizes[at] = s.floordiv(product(x.shape), product(sizes[:at] + sizes[at + 1 :]))
    _require(s.equal(product(sizes), product(x.shape)))
    return tuple(sizes)


def flatten(s: Symbols, x: Var, start: Size, stop: Size) -> Shape:
    first, last = _axes(s, [start, stop], len(x.shape))
    return (*x.shape[:first], product(x.shape[first : last + 1]), *x.shape[last + 1 :])


def transpose(s: Symbols, x: Var, perm: Sequence[Size]) -> Shape:
    return tuple(x.shape[axis] for axis in _axes(s, perm, len(x.shape)))


def squeeze(s: Symbols, x: Var, axis: Any) -> Shape:
    axes = _axes(s, axis, len(x.shape)) or range(len(x.shape))
    return tuple(size for at, size in enumerate(x.shape) if not (at in axes and s.equal(size, 1) and s.static(size)))


def unsqueeze(s: Symbols, x: Var, axis: Any) -> Shape:
    shape = list(x.shape)
    for each in axis if isinstance(axis, (list, tuple)) else [axis]:
        shape.insert(_axis(s, each, len(shape) + 1), 1)
    return tuple(shape)


def expand(s: Symbols, x: Var, shape: Sequence[Size]) -> Shape:
    padded = (1,) * (len(shape) - len(x.shape)) + x.shape
    wanted = tuple(own if s.less(size, 0) and s.static(size) else size for own, size in zip(padded, shape, strict=True))
    _agree(s, wanted, broadcast_shapes(s, padded, wanted))
    return wanted


def tile(s: Symbols, x: Var, times: Sequence[Size]) -> Shape:
    rank = max(len(x.shape), len(times))
    _require(all(s.less(0, count) for count in times))
    pairs = zip((1,) * (rank - len(x.shape)) + x.shape, (1,) * (rank - len(times)) + tuple(times), strict=True)
    return tuple(size * count for size, count in pairs)


def concat(s: Symbols, xs: Sequence[Var], axis: Size = 0, out: None = None) -> Shape:
    at = _axis(s, axis, len(xs[0].shape))
    for x in xs:
        _agree(s, _replaced(xs[0].shape, at), _replaced(x.shape, at))
    return _replaced(xs[0].shape, at, sum(x.shape[at] for x in xs))


def add_n(s: Symbols, xs: Sequence[Var]) -> Shape:
    return all_like_first(s, *xs)


def stack(s: Symbols, xs: Sequence[Var], axis: Size = 0, out: None = None) -> Shape:
    shape, at = add_n(s, xs), _axis(s, axis, len(xs[0].shape) + 1)
    return (*shape[:at], len(xs), *shape[at:])


def split(s: Symbols, x: Var, sections: Sequence[Size], axis: Size) -> list[Shape]:
    at = _axis(s, axis, len(x.shape))
    rest = x.shape[at] - sum(size for size in sections if not s.less(size, 0))
    sizes = [rest if s.less(size, 0) and s.static(size) else size for size in sections]
    _require(not s.less(rest, 0) and s.equal(sum(sizes), x.shape[at]))
    return [_replaced(x.shape, at, size) for size in sizes]


def split_evenly(s: Symbols, x: Var, count: int, axis: int) -> list[Shape]:
    return split(s, x, [s.floordiv(x.shape[axis], count)] * count, axis)


def unbind(s: Symbols, x: Var, axis: int, *_: Any) -> list[Shape]:
    return [_replaced(x.shape, _axis(s, axis, len(x.shape)))] * s.static(x.shape[axis])


def pad(s: Symbols, x: Var, paddings: Sequence[Size], value: Any) -> Shape:
    given(s, paddings)
    return tuple(size + paddings[2 * at] + paddings[2 * at + 1] for at, size in enumerate(x.shape))


def _slice_length(s: Symbols, size: Size, where: slice) -> Size:
    step = 1 if where.step is None else s.static(where.step)
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamp(bound: Size | None, default: Size) -> Size:
        if bound is None:
            return default
        if s.less(bound, 0):
            return low if s.less(bound + size, low) else bound + size
        return high if s.less(high, bound) else bound

    span = (
        clamp(where.stop, high) - clamp(where.start, low)
        if step > 0
        else clamp(where.start, high) - clamp(where.stop, low)
    )
    return 0 if s.less(span, 0) else s.floordiv(span + abs(step) - 1, abs(step))


def get_item(s: Symbols, x: Var, index: tuple[Any, ...]) -> Shape:
    arrays = [item for item in index if isinstance(item, (Var, Opaque))]
    positions = [item for item in index if not (item is None or item is Ellipsis or isinstance(item, slice))]
    _require(not any(isinstance(item, bool) for item in index) and (not arrays or len(positions) == 1))
    sizes = list(x.shape)
    skipped = len(sizes) - sum(item is not None and item is not Ellipsis for item in index)
    shape: list[Size] = []
    for item in index:
        if item is None:
            shape.append(1)
        elif item is Ellipsis:
            shape += [sizes.pop(0) for _ in range(skipped)]
        elif isinstance(item, slice):
            shape.append(_slice_length(s, sizes.pop(0), item))
        elif isinstance(item, (Var, Opaque)):
            sizes.pop(0)
            shape += item.shape
        else:
            size = sizes.pop(0)
            _require(not s.less(item + size, 0) if s.less(item, 0) else s.less(item, size))
    return (*shape, *sizes)


def set_item(s: Symbols, x: Var, index: tuple[Any, ...], value: Any) -> list[Shape]:
    if any(isinstance(item, Var) and item.dtype == "bool" for item in index):
        _require(len(index) == 1 and not isinstance(value, (Var, Opaque)))
        _agree(s, x.shape[: len(index[0].shape)], index[0].shape)
        return []
    target = get_item(s, x, index)
    _agree(s, target, broadcast_shapes(s, target, value.shape if isinstance(value, (Var, Opaque)) else ()))
    return []


def slice_op(s: Symbols, x: Var, axes: Any, starts: Any, ends: Any, flags: Any, dropped: Sequence[int]) -> Shape:
    _require(not dropped)
    shape = x.shape
    for axis, start, end in zip(_axes(s, axes, len(shape)), starts, ends, strict=True):
        shape = _replaced(shape, axis, _slice_length(s, shape[axis], slice(start, end)))
    return shape


def embedding(s: Symbols, ids: Var, weight: Var, *_: Any) -> Shape:
    return (*ids.shape, weight.shape[1])


def one_hot(s: Symbols, x: Var, classes: Size) -> Shape:
    return (*x.shape, classes)


def gather(s: Symbols, x: Var, index: Var, axis: int = 0) -> Shape:
    return _replaced(x.shape, _axis(s, axis, len(x.shape)), *index.shape[:1])


def like_second(s: Symbols, x: Var, index: Var, *_: Any, **__: Any) -> Shape:
    return index.shape


def cross_entropy(
    s: Symbols, logits: Var, label: Var, soft: bool, softmax: bool, stable: bool, ignored: int, axis: int
) -> list[Shape]:
    at = _axis(s, axis, len(logits.shape))
    _agree(s, logits.shape if soft else _replaced(logits.shape, at, 1), label.shape)
    return [logits.shape, _replaced(logits.shape, at, 1)]


def layer_norm(s: Symbols, x: Var, weight: Var | None, bias: Var | None, epsilon: float, begin: int) -> Shape:
    _require(all(s.equal(product(x.shape[begin:]), product(p.shape)) for p in (weight, bias) if p))
    return x.shape


def channel_norm(s: Symbols, x: Var, *rest: Any) -> Shape:
    """Batch, group and instance norm. The sizes of further results, if any, are static."""
    channels_last = any(isinstance(arg, str) and arg.endswith("C") and len(arg) > 2 for arg in rest)
    channels = s.static(x.shape[-1 if channels_last else 1])
    _require(all(s.equal(arg.shape[0], channels) for arg in rest if isinstance(arg, Var)))
    return x.shape


def _windows(
    s: Symbols, sizes: Shape, windows: Sequence[Size], strides: Sequence[int], pads: Sequence[int], how: str
) -> Shape:
    if how == "SAME":
        return tuple(s.floordiv(size + stride - 1, stride) for size, stride in zip(sizes, strides, strict=True))
    both = (
        [2 * pad for pad in pads] if len(pads) == len(sizes) else [*map(sum, zip(pads[::2], pads[1::2], strict=True))]
    )
    spans = [
        size + (0 if how == "VALID" else pad) - window for size, pad, window in zip(sizes, both, windows, strict=True)
    ]
    given(s, spans)
    return tuple(s.floordiv(span, stride) + 1 for span, stride in zip(spans, strides, strict=True))


def _image(x: Var, layout: str) -> tuple[Size, Shape]:
    return (x.shape[-1], x.shape[1:-1]) if layout.endswith("C") else (x.shape[1], x.shape[2:])


def _as_image(x: Var, layout: str, channels: Size, sizes: Sequence[Size]) -> Shape:
    return (x.shape[0], *sizes, channels) if layout.endswith("C") else (x.shape[0], channels, *sizes)


def conv(
    s: Symbols, x: Var, weight: Var, strides: Any, pads: Any, how: str, first: Any, second: Any, layout: str
) -> Shape:
    dilations, groups = (second, first) if isinstance(first, int) else (first, second)  # the ops differ in this
    channels, sizes = _image(x, layout)
    _require(s.equal(channels, weight.shape[1] * groups))
    windows = [(size - 1) * dilation + 1 for size, dilation in zip(weight.shape[2:], dilations, strict=True)]
    return _as_image(x, layout, weight.shape[0], _windows(s, sizes, windows, strides, pads, how))


def pool(
    s: Symbols, x: Var, window: Any, strides: Any, pads: Any, ceil: bool, exclusive: bool, layout: str, *rest: Any
) -> Shape:
    _, whole, adaptive, how = rest
    channels, sizes = _image(x, layout)
    if whole or adaptive:
        return _as_image(x, layout, channels, [1] * len(sizes) if whole else window)
    _require(not ceil)
    return _as_image(x, layout, channels, _windows(s, sizes, window, strides, pads, how))
