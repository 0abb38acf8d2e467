"""The matrices of Winograd's algorithm for three taps, and loops that apply them with their vectors along channels."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.polynomial.polynomial import polyfromroots
from numpy.typing import NDArray

from sot_kernels.ir.sizes import Shape, inner_product
from sot_kernels.loops.steps import Access, Body, Buffer, Instr, Loop, Store

TAPS = 3

Matrix: TypeAlias = NDArray[np.float64]

# Where the polynomials are evaluated, besides at infinity. 0.625 and 1.5 halve the error of the textbook's 1 and 2.
_ROOTS = {3: (0, 1), 4: (0, 1, -1), 5: (0, 0.75, -0.75, 2), 6: (0, 0.625, -0.625, 1.5, -1.5)}
_SOURCE = Buffer("scratch", "float32", 0)  # stands for that of any transform


class Transforms(NamedTuple):
    """Along one side of a tile, the result is `products @ ((image @ pixels) * (filters @ taps))`."""

    image: Matrix
    filters: Matrix
    products: Matrix


@functools.cache
def transforms(side: int, stride: int) -> Transforms:
    """With a stride of 2, the outer taps meet only the even pixels, and the middle one only the odd."""
    if stride == 1:
        return _toom_cook(side, TAPS)
    even, points = _toom_cook(side, 2), 2 * side + 1
    image, filters = np.zeros((points, points)), np.zeros((points, TAPS))
    image[: side + 1, ::2], filters[: side + 1, ::2] = even.image, even.filters
    image[side + 1 :, 1::2], filters[side + 1 :, 1] = np.eye(side), 1
    return Transforms(image, filters, np.hstack([even.products, np.eye(side)]))


def _toom_cook(outputs: int, taps: int) -> Transforms:
    roots = np.array(_ROOTS[outputs + taps - 1], float)
    others = [np.delete(roots, i) for i in range(len(roots))]
    image = np.array([*(np.append(polyfromroots(x), 0) for x in others), polyfromroots(roots)])
    denominators = np.array([np.prod(root - x) for root, x in zip(roots, others, strict=True)])
    filters, products = (np.vstack([roots[:, None] ** np.arange(n), np.eye(n)[-1]]) for n in (taps, outputs))
    filters[:-1] /= denominators[:, None]
    return Transforms(image, filters, products.T)


def planes(role: Literal["temporary", "scratch"], points: int, length: int, count: int = 1) -> Access:
    """One for each point of a tile. They are read and written together, so each starts in another cache set."""
    pitch = length + -length % 32 + 16
    return Access(Buffer(role, "float32", count * points**2 * pitch), 0, (pitch, 1))


def transform_loop(
    matrix: Matrix, shape: Shape, source: Access, steps: Shape, target: Access, target_steps: Shape
) -> Loop:
    """At each point, multiply a square by the matrix along both axes. The steps lead to its other rows and columns."""
    square = _transformed_square(tuple(map(tuple, matrix.tolist())))

    def placed(access: Access) -> Access:
        start, strides = (source, steps) if access.buffer is _SOURCE else (target, target_steps)
        return Access(start.buffer, start.offset + inner_product(access.strides, strides), start.strides)

    return square.map_accesses(placed, shape=shape)


@functools.cache
def _transformed_square(entries: tuple[tuple[float, ...], ...]) -> Loop:
    """The body for any memory: in place of its strides, each access has its row and column."""
    body, matrix = Arithmetic(), np.array(entries)
    outputs, inputs = map(range, matrix.shape)
    rows = [body.multiply(matrix, [body.load(Access(_SOURCE, 0, (i, j))) for j in inputs]) for i in inputs]
    columns = [body.multiply(matrix, column) for column in zip(*rows, strict=True)]
    stores = (Store(Access(None, 0, (i, j)), columns[j][i]) for j, i in itertools.product(outputs, repeat=2))
    return Loop((), body.finish(), tuple(stores))


_Term: TypeAlias = tuple[float, int]  # a multiple of a value


class Arithmetic(Body):
    """A loop body on float32 numbers."""

    def load(self, access: Access) -> int:
        return self.add(Instr("load", "float32", (), (access,)))

    def const(self, number: float) -> int:
        return self.add(Instr("const", "float32", attr=np.float32(number).tobytes()))

    def apply(self, op: str, *args: int, dtype: str = "float32") -> int:
        return self.add(Instr(op, dtype, args))

    def multiply(self, matrix: Matrix, vector: Sequence[int]) -> list[int]:
        """The rows, or the columns, of a root and of its negative differ only in signs, and so share their sums."""
        rows, columns = _twins(matrix), _twins(matrix.T)
        results = []
        for i, row in enumerate(matrix):
            groups = [[j, columns[j]] if j in columns else [j] for j in range(len(row)) if columns.get(j, j) >= j]
            if i in rows:
                groups = [list(np.flatnonzero(row * matrix[rows[i]] * sign > 0)) for sign in (1, -1)]
            factor, x = self._sum([self._sum([(row[j], vector[j]) for j in group]) for group in groups])
            results.append(x if factor == 1 else self.apply("mul", self.const(factor), x))
        return results

    def _sum(self, terms: Sequence[_Term]) -> _Term:
        """The first term's factor is left out. One that is 1 goes first, so that nothing is left to multiply."""
        if not (terms := [term for term in terms if term[0]]):
            return 0, -1
        first = min(terms, key=lambda term: term[0] != 1)
        factor, total = first
        for scale, x in (term for term in terms if term is not first):
            if abs(ratio := scale / factor) == 1:
                total = self.apply("add" if ratio > 0 else "sub", total, x)
            else:
                total = self.apply("fma", self.const(ratio), x, total)
        return factor, total


def _twins(matrix: Matrix) -> dict[int, int]:
    alike = (abs(abs(matrix[:, None]) - abs(matrix)) < 1e-8).all(-1) & (np.count_nonzero(matrix, 1) > 1)[:, None]
    return {i: j for i, j in np.argwhere(alike).tolist() if i != j}
