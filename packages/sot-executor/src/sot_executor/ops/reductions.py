"""Ops that work along some axes: reductions, scans and softmax."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sot_executor.graph import Size, Sizes, Var
from sot_executor.graph.sizes import product
from sot_executor.ops.registry import define, shape_of
from sot_executor.ops.shape_rules import (
    COUNT,
    Shape,
    agree,
    axes_of,
    broadcast,
    broadcast_in_place,
    common_shape,
    like_x,
    pattern,
    replaced,
    scalar,
)
from sot_executor.paddle_abi.version import PADDLE_3_2


def _sum_signature(args: Sequence[Any]) -> str:
    """`keepdim` may come before `dtype`, as in PyTorch."""
    is_swapped = len(args) > 2 and type(args[2]) is bool
    return "x; axis keepdim dtype=None" if is_swapped else "x; axis=None dtype=None keepdim=False"


def reduced(s: Sizes, x: Var, axis: Any, keepdim: bool, reduce_all: bool = False, flatten: bool = False) -> Shape:
    rank = len(x.shape)
    axes = range(rank) if reduce_all or flatten or axis in (None, [], ()) else axes_of(s, axis, rank)
    return tuple(1 if at in axes else size for at, size in enumerate(x.shape) if keepdim or at not in axes)


define("sum nansum", _sum_signature, reduced)
define("mean max min amax amin any all logsumexp variance", "x; axis=None keepdim=False", reduced)
define("prod frobenius_norm", "x; axis keepdim reduce_all", reduced)
define("var std", "x; axis keepdim unbiased correction", reduced)
_POSITION = "x; axis keepdim flatten dtype" if PADDLE_3_2 else "x; axis=None keepdim=False dtype=None"
define("argmax argmin", _POSITION, reduced)
define("mean_all l1_norm", "x", scalar)
define("equal_all", "x y", scalar)
define("dist", "x y; order", lambda s, x, y: broadcast(s, x=x, y=y)[:0])
define("allclose", "x y rtol atol equal_nan", lambda s, x, y: common_shape(s, x, y)[:0])
define("histogram", "x weight; bins low high density", lambda s, bins: (bins,), fallible=True)

define("softmax log_softmax", "x axis", like_x)
define("fused_softmax_mask_upper_triangle", "x", pattern("bhnn->bhnn"))
define("cumprod", "x axis exclusive reverse", like_x)
define("cummax cummin", "x; axis dtype", lambda s, x: [x.shape] * 2)


@shape_of("p_norm", "x; order axis epsilon keepdim as_vector")
def p_norm(s: Sizes, x: Var, axis: int, keepdim: bool, as_vector: bool) -> Shape:
    return reduced(s, x, axis, keepdim, as_vector)


@shape_of("reduce_as", "x target")
def reduce_as(s: Sizes, x: Var, target: Var) -> Shape:
    broadcast_in_place(s, x=x, target=target)
    return target.shape


@shape_of("cumsum logcumsumexp", "x; axis flatten exclusive reverse")
def cumulative(s: Sizes, x: Var, flatten: bool) -> Shape:
    return (product(x.shape),) if flatten else x.shape


@shape_of("mode max_with_index min_with_index", "x; axis keepdim flatten=False")
def with_index(s: Sizes, x: Var, axis: Size, keepdim: bool, flatten: bool = False) -> list[Shape]:
    return [reduced(s, x, axis, keepdim, flatten)] * 2


@shape_of("median nanmedian", "x; axis keepdim mode")
def median(s: Sizes, x: Var, axis: Any, keepdim: bool, mode: str) -> list[Shape]:
    shape = reduced(s, x, axis, keepdim)
    return [shape, shape if mode == "min" else (*shape, 2)]


@shape_of("searchsorted", "edges x; as_int32 right")
def search_sorted(s: Sizes, edges: Var, x: Var) -> Shape:
    if len(edges.shape) > 1:
        agree(s, edges.shape[:-1], x.shape[:-1])
    return x.shape


@shape_of("unique_consecutive", "x; inverse counts axis dtype", data_dependent_axis=0)
def unique_consecutive(s: Sizes, x: Var, inverse: bool, counts: bool, axis: Any) -> list[Shape | None]:
    at = axes_of(s, axis, len(x.shape))
    shape, length = (replaced(x.shape, at[0], COUNT), x.shape[at[0]]) if at else ((COUNT,), product(x.shape))
    return [shape, (length,) if inverse else None, (COUNT,) if counts else None]


@shape_of("unique", "x; index inverse counts axis dtype", data_dependent_axis=0)
def unique(s: Sizes, x: Var, index: bool, inverse: bool, counts: bool, axis: Any) -> list[Shape | None]:
    shape, *others = unique_consecutive(s, x, inverse, counts, axis)
    return [shape, (COUNT,) if index else None, *others]


@shape_of("bincount", "x weights; least", data_dependent_axis=0)
def bincount(s: Sizes, x: Var, weights: Var | None) -> Shape:
    common_shape(s, x, weights)
    return (COUNT,)


define("segment_pool", "x", data_dependent_axis=0)
