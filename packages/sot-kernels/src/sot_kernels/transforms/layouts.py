"""Keeping channels last between convolutions: transpositions move down the program until they meet and cancel."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias, TypeVar

from sot_kernels.ir.primitives import PRIMITIVES, VIEWS, Slide
from sot_kernels.ir.program import Program, rebuild, with_operands
from sot_kernels.ir.sizes import Shape, quotient, volume
from sot_kernels.ir.sliding import windows
from sot_kernels.ir.values import (
    Value,
    broadcast,
    concat,
    contract,
    make,
    reduce,
    reshape,
    take,
    transpose,
    update,
    window,
)

Order: TypeAlias = tuple[int, ...]  # the axes of a value, from the outermost in memory to the innermost
_Item = TypeVar("_Item")

_READ_STRIDES = ("matmul", "contract")  # a product packs a transposed operand for itself


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


class Layouts:
    """Rewrites a program. A value that lies in another order is a `transpose` of the one that is computed."""

    def __init__(self, convert: Callable[[Layouts, Value, Value, Value], Value | None]) -> None:
        """`convert` is given each convolution with its new operands, and may give a channel-last one for it."""
        self._convert = convert
        self._orders: dict[Value, Order] = {}
        self._copies: dict[tuple[Value, Order], Value] = {}
        self._spread: set[Value] = set()  # computed from broadcasts alone, and so as cheap to read in any order

    def rewrite(self, program: Program) -> Program:
        new = rebuild(program, self._rewritten)
        updates = {target: self._dense(value) for target, value in new.updates.items()}
        return replace(new, outputs=[*map(self._dense, new.outputs)], updates=updates)

    def is_laid(self, x: Value) -> bool:
        return x in self._orders

    def is_channels_last(self, x: Value) -> bool:
        return _keeps_order(self._order(x), channels_last(len(x.shape)), x.shape)

    def ordered(self, x: Value, order: Order) -> Value:
        """`transpose(x, order)`, in a spelling that is cheap to read along its last axis."""
        if x.op == "transpose":
            x, order = x.operands[0], _permuted(x.attrs[0], order)
        if x.op == "const":
            return make("const", (), x.dtype, _permuted(x.shape, order), x.attrs[-1])
        if x.op == "broadcast":
            return broadcast(self.ordered(x.operands[0], order), _permuted(x.shape, order))
        if _keeps_order(order, range(len(order)), x.shape):
            return reshape(x, _permuted(x.shape, order))
        if x in self._spread or [axis for axis in order if x.shape[axis] != 1][-1] == len(order) - 1:
            return transpose(x, order)
        if (x, order) not in self._copies:
            self._copies[x, order] = make("contiguous", [transpose(x, order)])
        return self._copies[x, order]

    def _order(self, x: Value) -> Order:
        return self._orders.get(x, tuple(range(len(x.shape))))

    def _dense(self, x: Value) -> Value:
        return self.ordered(x, tuple(range(len(x.shape)))) if x in self._orders else x

    def _laid(self, computed: Value, order: Order) -> Value:
        """The value whose axes, in this order, are those of `computed`."""
        inverse = _inverse(order)
        if _keeps_order(inverse, range(len(order)), computed.shape):
            return reshape(computed, _permuted(computed.shape, inverse))
        self._orders[result := transpose(computed, inverse)] = order
        return result

    def _rewritten(self, value: Value, operands: Sequence[Value]) -> Value:
        if value.op == "conv" and (conv := self._convert(self, value, *operands)) is not None:
            return self._laid(conv, channels_last(len(value.shape)))
        laid = [x for x in operands if x in self._orders]
        is_image = (
            value.op == "transpose"
            and len(value.shape) > 3
            and value.attrs[0] == _inverse(channels_last(len(value.shape)))
        )
        if value.op == "transpose" and (laid or is_image):
            source = operands[0].operands[0] if laid else operands[0]
            return self._laid(source, _permuted(_inverse(value.attrs[0]), self._order(operands[0])))
        # The newest operand decides, since this value may become its epilogue.
        leaders = [x for x in operands if x not in self._spread] or operands
        rule = _elementwise if PRIMITIVES[value.op].elementwise else _RULES.get(value.op)
        if laid and rule:
            leader = max(leaders, key=lambda x: x.serial) if rule is _elementwise else laid[0]
            if found := rule(self, value, operands, self._order(leader)):
                return self._laid(*found)
        result = with_operands(value, operands if value.op in _READ_STRIDES else [*map(self._dense, operands)])
        is_inlined = PRIMITIVES[value.op].elementwise or value.op in VIEWS
        if value.op in ("const", "iota", "broadcast") or (is_inlined and self._spread.issuperset(operands)):
            self._spread.add(result)
        return result


def _permuted(items: Sequence[_Item], order: Iterable[int]) -> tuple[_Item, ...]:
    return tuple(items[axis] for axis in order)


def _inverse(order: Order) -> Order:
    return tuple(order.index(axis) for axis in range(len(order)))


def _keeps_order(order: Iterable[int], other: Iterable[int], shape: Shape) -> bool:
    return [axis for axis in order if shape[axis] != 1] == [axis for axis in other if shape[axis] != 1]


# Each rule gives what is computed in place of a value, and the order of that value's axes in it.
_Found: TypeAlias = tuple[Value, Order] | None


def _elementwise(layouts: Layouts, value: Value, operands: Sequence[Value], order: Order) -> _Found:
    ordered = [layouts.ordered(x, order) for x in operands]
    shuffled = _before_shuffle(value, ordered)
    return make(value.op, ordered, *value.attrs) if shuffled is None else shuffled, order


class _Shuffle(NamedTuple):
    """Pixels are cut into shorter ones, which move."""

    source: Shape
    split: Shape
    order: Order

    @staticmethod
    def behind(x: Value) -> tuple[_Shuffle, Value] | None:
        views = [x]
        for op in ("reshape", "transpose", "reshape"):
            if views[-1].op != op:
                return None
            views.append(views[-1].operands[0])
        _, turned, split, source = views
        keeps_pixels = turned.attrs[0][-1] == len(split.shape) - 1 and split.shape[-1] == x.shape[-1]
        return (_Shuffle(source.shape, split.shape, turned.attrs[0]), source) if keeps_pixels else None


def _before_shuffle(value: Value, operands: Sequence[Value]) -> Value | None:
    """Work on each channel goes before a pixel shuffle, where it may be the epilogue of a convolution."""
    found = {x: _Shuffle.behind(x) for x in operands if not _is_by_channel(x)}
    shuffles = {pair and pair[0] for pair in found.values()}
    if len(shuffles) != 1 or (shuffle := shuffles.pop()) is None:
        return None
    merged = operands[0].shape
    if (repeats := quotient(shuffle.source[-1], merged[-1])) is None:
        return None

    def earlier(x: Value) -> Value:
        if pair := found.get(x):
            return pair[1]
        if x.op == "const":
            return make("const", (), x.dtype, shuffle.source, x.attrs[-1])
        tiled = broadcast(reshape(x.operands[0], x.operands[0].shape[-1:]), (repeats, merged[-1]))
        return broadcast(reshape(tiled, shuffle.source[-1:]), shuffle.source)

    result = make(value.op, [*map(earlier, operands)], *value.attrs)
    return reshape(transpose(reshape(result, shuffle.split), shuffle.order), merged)


def _is_by_channel(x: Value) -> bool:
    return x.op == "const" or (x.op == "broadcast" and volume(x.operands[0].shape[:-1]) == 1)


def _broadcast(layouts: Layouts, value: Value, operands: Sequence[Value], order: Order) -> _Found:
    return broadcast(layouts.ordered(operands[0], order), _permuted(value.shape, order)), order


def _slice(layouts: Layouts, value: Value, operands: Sequence[Value], order: Order) -> _Found:
    return window(layouts.ordered(operands[0], order), _permuted(value.attrs[0], order)), order


def _update(layouts: Layouts, value: Value, operands: Sequence[Value], order: Order) -> _Found:
    base, part = (layouts.ordered(x, order) for x in operands)
    return update(base, _permuted(value.attrs[0], order), part), order


def _concat(layouts: Layouts, value: Value, operands: Sequence[Value], order: Order) -> _Found:
    return concat([layouts.ordered(x, order) for x in operands], order.index(value.attrs[0])), order


def _reduce(layouts: Layouts, value: Value, operands: Sequence[Value], order: Order) -> _Found:
    combine, axes = value.attrs
    return reduce(combine, layouts.ordered(operands[0], order), map(order.index, axes)), order


def _take(layouts: Layouts, value: Value, operands: Sequence[Value], order: Order) -> _Found:
    (source, indices), (axis,) = operands, value.attrs
    return (
        (take(layouts.ordered(source, order), indices, order.index(axis)), order) if len(indices.shape) == 1 else None
    )


def _windows(layouts: Layouts, value: Value, operands: Sequence[Value], order: Order) -> _Found:
    """Axes that now lie among the sliding ones get windows of one tap."""
    (image,), (slides,), rank = operands, value.attrs, len(order)
    sliding = dict(enumerate(slides, rank - len(slides)))
    slid = list(itertools.dropwhile(lambda axis: axis not in sliding, order))
    patches = windows(layouts.ordered(image, order), (sliding.get(x, Slide(1, image.shape[x])) for x in slid))
    longer = (*order, *(axis + len(slides) for axis in slid if axis in sliding))
    # Taps step through memory as their windows do, so they go before the axes that lie inside those.
    cut = max(map(order.index, sliding)) + 1
    moved = (*range(cut), *range(rank, len(longer)), *range(cut, rank))
    return transpose(reshape(patches, _permuted(value.shape, longer)), moved), _permuted(longer, moved)


def _contract(layouts: Layouts, value: Value, operands: Sequence[Value], order: Order) -> _Found:
    """Rows go in the order of memory, so that those of a tile share their cache lines."""
    (left, right), (count,) = operands, value.attrs
    rows = [axis for axis in order if 0 < axis <= count]
    if not layouts.is_laid(left) or rows == sorted(rows):
        return None
    axes = 0, *rows, *range(count + 1, len(order))
    product = contract(transpose(left, axes), layouts.ordered(right, (0, 1, 2)), count)
    split = reshape(product, (*_permuted(left.shape, axes[: count + 1]), value.shape[-1]))
    return reshape(transpose(split, _inverse((*axes[: count + 1], count + 1))), value.shape), (0, 1, 2)


def _reshape(layouts: Layouts, value: Value, operands: Sequence[Value], order: Order) -> _Found:
    """Each run of axes that is cut up anew goes where its last axis lay."""
    (x,), runs = operands, _runs(operands[0].shape, value.shape)
    runs.sort(key=lambda run: order.index(max(run[0], key=lambda axis: (x.shape[axis] != 1, axis))))
    old, new = (tuple(itertools.chain(*axes)) for axes in zip(*runs, strict=True))
    return reshape(layouts.ordered(x, old), _permuted(value.shape, new)), new


def _runs(old: Shape, new: Shape) -> list[tuple[range, range]]:
    """The shortest runs of axes that have the same volume in both shapes."""
    starts = [{volume(shape[:axis]): axis for axis, n in enumerate(shape) if n != 1} for shape in (old, new)]
    cuts = [(axis, starts[1][size]) for size, axis in starts[0].items() if size in starts[1]]
    ends = itertools.pairwise([(0, 0), *(cut for cut in cuts if min(cut) > 0), (len(old), len(new))])
    return [(range(a, c), range(b, d)) for (a, b), (c, d) in ends]


_RULES: dict[str, Callable[[Layouts, Value, Sequence[Value], Order], _Found]] = {
    "broadcast": _broadcast,
    "slice": _slice,
    "update": _update,
    "concat": _concat,
    "reduce": _reduce,
    "take": _take,
    "windows": _windows,
    "contract": _contract,
    "reshape": _reshape,
}
