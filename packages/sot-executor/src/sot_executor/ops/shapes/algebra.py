"""Products, factorisations and spectra."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from sot_executor.capture.trace.symbols import Symbols
from sot_executor.graph import Size, Var
from sot_executor.ops.shapes.common import (
    NoRuleError,
    Shape,
    agree,
    all_alike,
    at_least,
    broadcast_shapes,
    replaced,
    require,
    shapes_in,
    smaller,
)


def _bind(pattern: str, shape: Shape) -> list[tuple[str, Shape]] | None:
    """The sizes under each character: any number for the `*`, and one for each of the rest."""
    extra = len(shape) - len(pattern.replace("*", ""))
    if extra < 0 or (extra and "*" not in pattern):
        return None
    sizes = iter(shape)
    return [(label, tuple(next(sizes) for _ in range(extra if label == "*" else 1))) for label in pattern]


def signature(text: str) -> Callable[..., list[Shape]]:
    """A rule from forms such as `"*nn,*nm->*nm | *nn,n->*n"`: the tensor arguments, then the results.

    Sizes under one letter must agree, a digit is itself, `*` is a batch, and `^` is the smaller of `m` and `n`.
    """
    forms = [[side.split(",") for side in form.strip().split("->")] for form in text.split("|")]

    def rule(s: Symbols, *args: Any, **named: Any) -> list[Shape]:
        shapes = shapes_in(args, named.pop("x", None), named.pop("y", None))
        require(not shapes_in(*named.values()))
        for patterns, results in forms:
            bindings = list(map(_bind, patterns, shapes))
            if len(shapes) <= len(patterns) and None not in bindings:
                sizes: dict[str, Shape] = {digit: (int(digit),) for digit in "123"}
                for label, found in (pair for binding in bindings for pair in binding or ()):
                    agree(s, sizes.setdefault(label, found), at_least(s, 1, found))
                if "^" in text:
                    sizes["^"] = (smaller(s, *sizes["m"], *sizes["n"]),)
                return [tuple(size for label in result for size in sizes[label]) for result in results]
        raise NoRuleError

    return rule


def _product(s: Symbols, x: Shape, y: Shape, transpose_x: bool = False, transpose_y: bool = False) -> Shape:
    def split(shape: Shape, flipped: bool) -> tuple[Shape, Shape, Size]:
        """The batch, the free size if there is one, and the contracted size."""
        if len(shape) == 1:
            return (), (), shape[0]
        free, contracted = shape[-2:][:: -1 if flipped else 1]
        return shape[:-2], (free,), contracted

    (left_batch, rows, left), (right_batch, columns, right) = split(x, transpose_x), split(y, not transpose_y)
    require(s.equal(left, right))
    return (*broadcast_shapes(s, left_batch, right_batch), *rows, *columns)


def matmul(s: Symbols, x: Var, y: Var, transpose_x: bool = False, transpose_y: bool = False) -> Shape:
    return _product(s, x.shape, y.shape, transpose_x, transpose_y)


def reflected_matmul(s: Symbols, y: Var, x: Var) -> Shape:
    return matmul(s, x, y)


def linear(s: Symbols, x: Var, weight: Var, bias: Var | None, transposed: bool = False) -> Shape:
    shape = matmul(s, x, weight, False, transposed)
    agree(s, shape, broadcast_shapes(s, shape, *shapes_in(bias)))
    return shape


def add_product(s: Symbols, start: Var, x: Var, y: Var, *_: Any) -> Shape:
    agree(s, x.shape[:-2], y.shape[:-2])
    return linear(s, x, y, start)


def multi_dot(s: Symbols, xs: Sequence[Var]) -> Shape:
    return functools.reduce(functools.partial(_product, s), shapes_in(xs))


def cross(s: Symbols, x: Var, y: Var, axis: int) -> Shape:
    require(s.equal(x.shape[axis], 3))  # with no axis, Paddle passes one that is out of range
    return all_alike(s, x, y)


def contract(s: Symbols, equation: str, *xs: Any) -> Shape:
    inputs, arrow, output = equation.replace(" ", "").replace("...", "*").partition("->")
    sizes: dict[str, Shape] = {"*": ()}
    for pattern, shape in zip(inputs.split(","), shapes_in(xs), strict=True):
        own: dict[str, Shape] = {}
        for label, found in _bind(pattern, at_least(s, 1, shape)) or ():
            agree(s, own.setdefault(label, found), found)
            sizes[label] = broadcast_shapes(s, sizes.get(label, found), found)
    once = sorted(label for label, count in Counter(inputs).items() if count == 1 and label.isalpha())
    return tuple(size for label in (output if arrow else ["*", *once]) for size in sizes[label])


def einsum(s: Symbols, xs: Sequence[Var], equation: str) -> Shape:
    return contract(s, equation, xs)


def tensordot(s: Symbols, x: Var, y: Var, axes: Any = 2) -> Shape:
    rank = len(x.shape)
    left, right = (range(rank - axes, rank), range(axes)) if isinstance(axes, int) else axes
    agree(s, [x.shape[at] for at in left], [y.shape[at] for at in right])
    require(min([*left, *right], default=0) >= 0)
    return tuple(size for z, gone in ((x, left), (y, right)) for at, size in enumerate(z.shape) if at not in gone)


def qr(s: Symbols, x: Var, mode: str) -> list[Shape]:
    return signature({"reduced": "*mn->*m^,*^n", "complete": "*mn->*mm,*mn"}[mode])(s, x)


def svd(s: Symbols, x: Var, full: bool) -> list[Shape]:
    return signature("*mn->*mm,*^,*nn" if full else "*mn->*m^,*^,*^n")(s, x)


def complex_to_complex(s: Symbols, x: Var, *_: Any) -> Shape:
    return at_least(s, 1, x.shape)


def real_to_complex(s: Symbols, x: Var, axes: Sequence[int], scaling: str, forward: bool, one_sided: bool) -> Shape:
    at = axes[-1] % len(at_least(s, 1, x.shape))
    return replaced(x.shape, at, s.floordiv(x.shape[at], 2) + 1) if one_sided else x.shape


def complex_to_real(s: Symbols, x: Var, axes: Sequence[int], scaling: str, forward: bool, length: Size) -> Shape:
    at = axes[-1] % len(x.shape)
    size = 2 * (x.shape[at] - 1) if s.equal(length, 0) else length
    require(s.equal(s.floordiv(size, 2) + 1, x.shape[at]))
    return at_least(s, 1, replaced(x.shape, at, size))
