"""What rules are written with, and the rules of elementwise ops."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from sot_executor.capture.trace.symbols import Symbols
from sot_executor.graph import Opaque, Size, Var
from sot_executor.graph.ir import leaves

Shape: TypeAlias = tuple[Size, ...]


class NoRuleError(Exception):
    """The rule does not cover these arguments."""


def require(condition: object) -> None:
    if not condition:
        raise NoRuleError


def agree(s: Symbols, left: Sequence[Size], right: Sequence[Size]) -> None:
    require(len(left) == len(right) and all(map(s.equal, left, right)))


def at_least(s: Symbols, least: int, sizes: Iterable[Size]) -> Shape:
    shape = tuple(sizes)
    require(not any(s.less(size, least) for size in shape))
    return shape


def single(size: Size | list[Size]) -> Size:
    """A tensor of one element may stand for a number."""
    (only,) = size if isinstance(size, list) else [size]
    return only


def axis_of(s: Symbols, axis: Size | list[Size], rank: int) -> int:
    return s.static(single(axis)) % max(rank, 1)


def axes_of(s: Symbols, axes: Any, rank: int) -> list[int]:
    return [axis_of(s, axis, rank) for axis in leaves(axes)]


def replaced(shape: Shape, axis: int, *sizes: Size) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def padded(shape: Sequence[Size], rank: int) -> Shape:
    return (*[1] * (rank - len(shape)), *shape)


def smaller(s: Symbols, left: Size, right: Size) -> Size:
    return left if s.simplify(left - right) == 0 else s.apply(min, left, right, least=0)


def broadcast_shapes(s: Symbols, *shapes: Shape) -> Shape:
    def merge(a: Size, b: Size) -> Size:
        a, b = s.simplify(a), s.simplify(b)
        if a == 1 or b == 1 or s.equal(a, b):
            return b if a == 1 else a
        one, other = (a, b) if s.equal(a, 1) else (b, a)
        require(s.static(one) == 1)
        return other

    merged = padded((), max(map(len, shapes), default=0))
    for shape in shapes:
        merged = tuple(map(merge, merged, padded(shape, len(merged))))
    return merged


def shapes_in(*args: Any) -> list[Shape]:
    return [leaf.shape for leaf in leaves(args) if isinstance(leaf, (Var, Opaque))]


def like_first(s: Symbols, x: Var | Opaque, *_: Any, **__: Any) -> Shape:
    return x.shape


def like_second(s: Symbols, x: Var, other: Var, *_: Any, **__: Any) -> Shape:
    return other.shape


def twice_like_first(s: Symbols, x: Var, *_: Any, **__: Any) -> list[Shape]:
    return [x.shape] * 2


def all_alike(s: Symbols, *args: Any, **named: Any) -> Shape:
    """For ops whose tensors must all have one shape."""
    first, *others = shapes_in(*args, *named.values())
    for other in others:
        agree(s, first, other)
    return first


def broadcast(s: Symbols, *args: Any, **named: Any) -> Shape:
    return broadcast_shapes(s, *shapes_in(*args, *named.values()))


def in_place(s: Symbols, x: Var, *args: Any, **named: Any) -> Shape:
    agree(s, x.shape, broadcast(s, x, *args, **named))
    return x.shape


def where_in_place(s: Symbols, condition: Var, x: Var, y: Var) -> Shape:
    return in_place(s, x, condition, y)


def scalar(s: Symbols, *_: Any, **__: Any) -> Shape:
    return ()


def nothing(s: Symbols, *_: Any) -> list[Shape]:
    return []


def each_of_first(s: Symbols, tensors: Any, *_: Any) -> list[Shape]:
    return shapes_in(tensors)
