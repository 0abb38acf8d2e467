"""What shape rules are written with.

A rule is consulted only when a size or a number is symbolic, after the op has succeeded on this call's sizes. It gives
the result's shape, or a list for several results, and asks `Sizes` whatever must stay true for the op to be valid.
It should ask nothing else, since each call that would answer differently is translated again. A result that only
`backward` needs may be left out, or be None. A rule that gives up, or disagrees with the real result, makes the
sizes static.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from sot_executor.graph import Opaque, Poly, Size, Sizes, Symbol, Var
from sot_executor.graph.ir import leaves

Shape: TypeAlias = tuple[Size, ...]
Ints: TypeAlias = Sequence[Size]
Known: TypeAlias = Callable[[Any], list[Size]]  # the elements of some numbers or tensors; it gives up on unknown ones

COUNT = Poly.of(Symbol("count", 0))  # in a result: the size that only data can tell. A rule may ask nothing about it.


class NoRuleError(Exception):
    """The rule does not cover these arguments."""


def require(condition: object) -> None:
    if not condition:
        raise NoRuleError


def agree(s: Sizes, left: Ints, right: Ints) -> None:
    require(len(left) == len(right) and all(map(s.equal, left, right)))


def at_least(s: Sizes, least: int, sizes: Iterable[Size]) -> Shape:
    shape = tuple(sizes)
    require(not any(s.less(size, least) for size in shape))
    return shape


def divided(s: Sizes, size: Size, count: Size) -> Size:
    quotient = s.floordiv(size, count)
    require(s.equal(quotient * count, size))
    return quotient


def single(size: Size | list[Size]) -> Size:
    """A tensor of one element may stand for a number."""
    (only,) = size if isinstance(size, list) else [size]
    return only


def axis_of(s: Sizes, axis: Size | list[Size], rank: int) -> int:
    return s.static(single(axis)) % max(rank, 1)


def axes_of(s: Sizes, axes: Any, rank: int) -> list[int]:
    return [axis_of(s, axis, rank) for axis in leaves(axes)]


def replaced(shape: Shape, axis: int, *sizes: Size) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def padded(shape: Ints, rank: int) -> Shape:
    return (*[1] * (rank - len(shape)), *shape)


def image_of(x: Var, layout: str) -> tuple[Size, Shape]:
    """The channels, and the spatial sizes."""
    return (x.shape[-1], x.shape[1:-1]) if layout.endswith("C") else (x.shape[1], x.shape[2:])


def as_image(x: Var, layout: str, channels: Size, sizes: Ints) -> Shape:
    return (x.shape[0], *sizes, channels) if layout.endswith("C") else (x.shape[0], channels, *sizes)


def shapes_in(*args: Any) -> list[Shape]:
    return [leaf.shape for leaf in leaves(args) if isinstance(leaf, (Var, Opaque))]


def common_shape(s: Sizes, *args: Any) -> Shape:
    first, *others = shapes_in(args)
    for other in others:
        agree(s, first, other)
    return first


def broadcast_shapes(s: Sizes, *shapes: Shape) -> Shape:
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


def labelled(pattern: str, shape: Shape) -> list[tuple[str, Shape]] | None:
    """The sizes under each character: any number for the `*`, and one for each of the rest."""
    extra = len(shape) - len(pattern.replace("*", ""))
    if extra < 0 or (extra and "*" not in pattern):
        return None
    sizes = iter(shape)
    return [(label, tuple(next(sizes) for _ in range(extra if label == "*" else 1))) for label in pattern]


# Rules that several families use


def like_x(s: Sizes, x: Var | Opaque) -> Shape:
    return x.shape


def all_alike(s: Sizes, /, **arguments: Any) -> Shape:
    return common_shape(s, *arguments.values())


def broadcast(s: Sizes, /, **arguments: Any) -> Shape:
    return broadcast_shapes(s, *shapes_in(*arguments.values()))


def broadcast_in_place(s: Sizes, /, **arguments: Any) -> Shape:
    agree(s, arguments["x"].shape, shape := broadcast(s, **arguments))
    return shape


def given(s: Sizes, shape: Ints) -> Shape:
    return at_least(s, 0, shape)


def scalar(s: Sizes) -> Shape:
    return ()


def nothing(s: Sizes) -> list[Shape]:
    return []


def elements_of_x(s: Sizes, known: Known, x: Any) -> list[Size]:
    return known(x)


def pattern(text: str) -> Callable[..., list[Shape]]:
    """A rule from forms such as `"*nn,*nm->*nm | *nn,n->*n"`: the tensors in the order of the call, then the results.

    Sizes under one letter must agree, a digit is itself, `*` is a batch, and `^` is the smaller of `m` and `n`.
    """
    forms = [[side.split(",") for side in form.strip().split("->")] for form in text.split("|")]

    def rule(s: Sizes, /, **arguments: Any) -> list[Shape]:
        shapes = shapes_in(*arguments.values())
        for patterns, results in forms:
            bindings = list(map(labelled, patterns, shapes))
            if len(shapes) <= len(patterns) and None not in bindings:
                sizes: dict[str, Shape] = {digit: (int(digit),) for digit in "1234"}
                for label, found in (pair for binding in bindings for pair in binding or ()):
                    agree(s, sizes.setdefault(label, found), at_least(s, 1, found))
                if "^" in text:
                    sizes["^"] = (s.minimum(*sizes["m"], *sizes["n"]),)
                return [tuple(size for label in result for size in sizes[label]) for result in results]
        raise NoRuleError

    return rule
