"""Products, factorisations and Fourier transforms."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

from sot_executor.graph import Size, Sizes, Var
from sot_executor.ops.registry import composite, define, shape_of
from sot_executor.ops.shape_rules import (
    Shape,
    agree,
    at_least,
    broadcast_shapes,
    common_shape,
    labelled,
    like_x,
    pattern,
    replaced,
    require,
    shapes_in,
)


def _product(s: Sizes, x: Shape, y: Shape, transpose_x: bool = False, transpose_y: bool = False) -> Shape:
    def split(shape: Shape, flipped: bool) -> tuple[Shape, Shape, Size]:
        """The batch, the free size if there is one, and the contracted size."""
        if len(shape) == 1:
            return (), (), shape[0]
        free, contracted = shape[-2:][:: -1 if flipped else 1]
        return shape[:-2], (free,), contracted

    (left_batch, rows, left), (right_batch, columns, right) = split(x, transpose_x), split(y, not transpose_y)
    require(s.equal(left, right))
    return (*broadcast_shapes(s, left_batch, right_batch), *rows, *columns)


@shape_of("matmul", "x y; transpose_x=False transpose_y=False")
def matmul(s: Sizes, x: Var, y: Var, transpose_x: bool = False, transpose_y: bool = False) -> Shape:
    return _product(s, x.shape, y.shape, transpose_x, transpose_y)


define("Tensor.__matmul__", "x y", matmul, is_operator=True)
define("Tensor.__rmatmul__", "y x", matmul, is_operator=True)
define("bmm", "x y", lambda s, x, y: pattern("bmk,bkn->bmn")(s, x=x, y=y))
define("dot", "x y", pattern("*n,*n->*"))
define("mv", "x y", pattern("mn,n->m"))
define("bilinear", "x y weight bias", pattern("bm,bn,omn,1o->bo"))
define(
    "multi_dot", "operands", lambda s, operands: functools.reduce(functools.partial(_product, s), shapes_in(operands))
)


@shape_of("linear", "x weight bias")
@shape_of("linear_v2", "x weight bias; transposed")
def linear(s: Sizes, x: Var, weight: Var, bias: Var | None, transposed: bool = False) -> Shape:
    shape = matmul(s, x, weight, False, transposed)
    agree(s, shape, broadcast_shapes(s, shape, *shapes_in(bias)))
    return shape


@shape_of("addmm baddbmm", "start x y; beta alpha")
def add_product(s: Sizes, start: Var, x: Var, y: Var) -> Shape:
    agree(s, x.shape[:-2], y.shape[:-2])
    return linear(s, x, y, start)


@shape_of("cross", "x y; axis")
def cross(s: Sizes, x: Var, y: Var, axis: int) -> Shape:
    axes = [axis] if axis < len(x.shape) else range(len(x.shape))  # beyond the last, it means the first that fits
    require(any(s.equal(x.shape[at], 3) for at in axes))
    return common_shape(s, x, y)


@shape_of("einsum", "operands; equation", view=True)
def einsum(s: Sizes, operands: Any, equation: str) -> Shape:
    inputs, arrow, output = equation.replace(" ", "").replace("...", "*").partition("->")
    sizes: dict[str, Shape] = {"*": ()}
    for labels, shape in zip(inputs.split(","), shapes_in(operands), strict=True):
        own: dict[str, Shape] = {}
        for label, found in labelled(labels, at_least(s, 1, shape)) or ():
            agree(s, own.setdefault(label, found), found)
            sizes[label] = broadcast_shapes(s, sizes.get(label, found), found)
    once = sorted(label for label, count in Counter(inputs).items() if count == 1 and label.isalpha())
    return tuple(size for label in (output if arrow else ["*", *once]) for size in sizes[label])


def _tensordot(s: Sizes, x: Var, y: Var, axes: Any) -> Shape:
    rank = len(x.shape)
    left, right = (range(rank - axes, rank), range(axes)) if isinstance(axes, int) else axes
    agree(s, [x.shape[at] for at in left], [y.shape[at] for at in right])
    require(min([*left, *right], default=0) >= 0)
    return tuple(size for z, gone in ((x, left), (y, right)) for at, size in enumerate(z.shape) if at not in gone)


composite("einsum", "equation", lambda s, equation, rest: einsum(s, rest, equation), view=True)
composite("tensordot", "x y; axes=2", _tensordot)
composite("linalg.matrix_exp", "x;", like_x)

for _names, _pattern in {
    "cholesky inverse matrix_power": "*nn->*nn",
    "det": "*nn->*",
    "slogdet": "*nn->2*",
    "slogdet_v2": "*nn->*,*",
    "solve triangular_solve": "nn,n->n | *nn,*nm->*nm",
    "cholesky_solve lu_solve": "*nm,*nn,*n->*nm",
    "eig eigh": "*nn->*n,*nn",
    "eigvals eigvalsh": "*nn->*n",
    "svdvals": "*mn->*^",
    "lu": "*mn->*mn,*^,*",
    "lu_unpack": "*mn,*p->*mm,*m^,*^n",
    "matrix_rank": "*mn->*",
    "matrix_rank_tol matrix_rank_atol_rtol": "*mn,,->* | *mn,1,1->*",
}.items():
    define(_names, "x", pattern(_pattern), fallible=True)
define("lstsq", "x y", data_dependent_axis=0)


@shape_of("qr", "x; mode", fallible=True)
def qr(s: Sizes, x: Var, mode: str) -> list[Shape]:
    return pattern({"reduced": "*mn->*m^,*^n", "complete": "*mn->*mm,*mn"}[mode])(s, x=x)


@shape_of("svd", "x; full", fallible=True)
def svd(s: Sizes, x: Var, full: bool) -> list[Shape]:
    return pattern("*mn->*mm,*^,*nn" if full else "*mn->*m^,*^,*^n")(s, x=x)


define("fft_c2c", "x; axes scaling forward", lambda s, x: at_least(s, 1, x.shape))
define("stft", "x window")


@shape_of("fft_r2c", "x; axes scaling forward one_sided")
def real_to_complex(s: Sizes, x: Var, axes: Sequence[int], one_sided: bool) -> Shape:
    at = axes[-1] % len(at_least(s, 1, x.shape))
    return replaced(x.shape, at, s.floordiv(x.shape[at], 2) + 1) if one_sided else x.shape


@shape_of("fft_c2r", "x; axes scaling forward length", symbolic=True)
def complex_to_real(s: Sizes, x: Var, axes: Sequence[int], length: Size) -> Shape:
    at = axes[-1] % len(x.shape)
    size = 2 * (x.shape[at] - 1) if s.equal(length, 0) else length
    require(s.equal(s.floordiv(size, 2) + 1, x.shape[at]))
    return at_least(s, 1, replaced(x.shape, at, size))
