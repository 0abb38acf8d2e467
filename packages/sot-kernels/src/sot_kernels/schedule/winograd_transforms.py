"""The arithmetic of Winograd's F(2x2, 3x3) and F(4x4, 3x3), as the bodies of loops whose vectors run along channels.

Lagrange's denominators are applied to the products, since there are often more filters than tiles to transform.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from sot_kernels.ir.sizes import Shape, Size
from sot_kernels.loops.steps import Access, Body, Instr, Loop, Store

TAPS = 3

# F(4, 3) evaluates at 0, at infinity, and at these with either sign. They halve the error of the textbook's 1 and 2.
_A, _B = 0.625, 1.5


class Arithmetic(Body):
    """A loop body on float32 numbers."""

    def load(self, access: Access) -> int:
        return self.add(Instr("load", "float32", (), (access,)))

    def const(self, number: float) -> int:
        return self.add(Instr("const", "float32", attr=np.float32(number).tobytes()))

    def apply(self, op: str, *args: int, dtype: str = "float32") -> int:
        return self.add(Instr(op, dtype, args))

    def combine(self, start: int | None, *terms: tuple[float, int]) -> int:
        """`start`, plus some multiples of other values."""
        for factor, x in terms:
            args = self.const(factor), x
            start = self.apply("mul", *args) if start is None else self.apply("fma", *args, start)
        assert start is not None
        return start


Transform: TypeAlias = Callable[[Arithmetic, Sequence[int]], list[int]]


class Transforms(NamedTuple):
    """Each works along one side of a tile."""

    image: Transform
    filters: Transform
    products: Transform


def _image_for_2(body: Arithmetic, d: Sequence[int]) -> list[int]:
    return [body.apply(op, d[i], d[j]) for op, i, j in (("sub", 0, 2), ("add", 1, 2), ("sub", 2, 1), ("sub", 3, 1))]


def _filter_for_2(body: Arithmetic, g: Sequence[int]) -> list[int]:
    return [g[0], *(body.apply(op, body.apply("add", g[0], g[2]), g[1]) for op in ("add", "sub")), g[2]]


def _products_for_2(body: Arithmetic, m: Sequence[int]) -> list[int]:
    return [body.combine(end, (0.5, body.apply(op, m[1], m[2]))) for end, op in ((m[0], "add"), (m[3], "sub"))]


def _image_for_4(body: Arithmetic, d: Sequence[int]) -> list[int]:
    first, last = (body.combine(d[i + 4], (-_A * _A - _B * _B, d[i + 2]), ((_A * _B) ** 2, d[i])) for i in (0, 1))
    middle = []
    for point, other in ((_A, _B), (_B, _A)):
        even, odd = (body.combine(d[i + 2], (-other * other, d[i])) for i in (2, 1))
        middle += [body.combine(even, (sign * point, odd)) for sign in (1, -1)]
    return [first, *middle, last]


def _filter_for_4(body: Arithmetic, g: Sequence[int]) -> list[int]:
    middle = [body.combine(g[0], (point * point, g[2]), (point, g[1])) for point in (_A, -_A, _B, -_B)]
    return [g[0], *middle, g[2]]


def _products_for_4(body: Arithmetic, m: Sequence[int]) -> list[int]:
    pairs = [(_A, 2 * _A * _A * (_A * _A - _B * _B), m[1:3]), (_B, 2 * _B * _B * (_B * _B - _A * _A), m[3:5])]
    starts = [body.combine(None, ((_A * _B) ** -2, m[0])), None, None, m[5]]
    return [
        body.combine(start, *((p**i / scale, body.apply("sub" if i % 2 else "add", *pair)) for p, scale, pair in pairs))
        for i, start in enumerate(starts)
    ]


# By the side of a tile of outputs.
TRANSFORMS = {
    2: Transforms(_image_for_2, _filter_for_2, _products_for_2),
    4: Transforms(_image_for_4, _filter_for_4, _products_for_4),
}


def transform_loop(
    transform: Transform, side: int, shape: Shape, source: Access, steps: Shape, target: Access, target_steps: Shape
) -> Loop:
    """At each point, transform a square of this side along both axes. The steps lead to its other rows and columns."""
    body = Arithmetic()

    def at(access: Access, strides: Sequence[Size], row: int, column: int) -> Access:
        return access._replace(offset=access.offset + row * strides[0] + column * strides[1])

    rows = [transform(body, [body.load(at(source, steps, i, j)) for j in range(side)]) for i in range(side)]
    columns = [transform(body, column) for column in zip(*rows, strict=True)]
    places = itertools.product(range(len(columns)), repeat=2)
    stores = tuple(Store(at(target, target_steps, i, j), columns[j][i]) for j, i in places)
    return Loop(shape, body.finish(), stores)
