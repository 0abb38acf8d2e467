"""Ops that work along some axes."""

from __future__ import annotations

from typing import Any

from sot_executor.capture.trace.symbols import Symbols
from sot_executor.graph import Size, Var
from sot_executor.graph.sizes import product
from sot_executor.ops.shapes.common import (
    Shape,
    all_alike,
    at_least,
    axes_of,
    axis_of,
    broadcast,
    replaced,
    require,
    single,
)


def reduce(
    s: Symbols, x: Var, axis: Any = None, keepdim: bool = False, reduce_all: Any = False, *_: Any, **__: Any
) -> Shape:
    rank = len(x.shape)
    axes = range(rank) if reduce_all is True or axis is None or axis in ([], ()) else axes_of(s, axis, rank)
    return tuple(1 if at in axes else size for at, size in enumerate(x.shape) if keepdim or at not in axes)


def reduce_axes(s: Symbols, x: Var, axis: Any, keepdim: bool, *_: Any) -> Shape:
    return reduce(s, x, axis, keepdim)


def sum_(s: Symbols, x: Var, axis: Any = None, dtype: Any = None, keepdim: bool = False, *_: Any) -> Shape:
    return reduce(s, x, axis, keepdim or dtype is True)  # `keepdim` may also come third


def p_norm(s: Symbols, x: Var, order: float, axis: int, epsilon: float, keepdim: bool, as_vector: bool) -> Shape:
    return reduce(s, x, axis, keepdim, as_vector)


def with_index(s: Symbols, x: Var, axis: Size, keepdim: bool, flatten: bool = False, **_: Any) -> list[Shape]:
    return [reduce(s, x, axis, keepdim, flatten)] * 2


def median(s: Symbols, x: Var, axis: Any, keepdim: bool, mode: str, **_: Any) -> list[Shape]:
    shape = reduce(s, x, axis, keepdim)
    return [shape, shape if mode == "min" else (*shape, 2)]


def kth_value(s: Symbols, x: Var, k: Size, axis: Size, keepdim: bool) -> list[Shape]:
    topk(s, x, k, axis)
    return with_index(s, x, axis, keepdim)


def topk(s: Symbols, x: Var, k: Size, axis: Size, *_: Any, **__: Any) -> list[Shape]:
    at = axis_of(s, axis, len(x.shape))
    at_least(s, 1, [single(k), x.shape[at] - single(k) + 1])
    return [replaced(x.shape, at, single(k))] * 2


def cumulative(s: Symbols, x: Var, axis: Any, flatten: bool, *_: Any, **__: Any) -> Shape:
    return (product(x.shape),) if flatten else x.shape


def distance(s: Symbols, x: Var, y: Var, *_: Any) -> Shape:
    broadcast(s, x, y)
    return ()


def all_close(s: Symbols, x: Var, y: Var, *_: Any, **__: Any) -> Shape:
    all_alike(s, x, y)
    return ()


def reduce_as(s: Symbols, x: Var, target: Var) -> Shape:
    require(all(map(s.equal, broadcast(s, x, target), x.shape)))
    return target.shape


def histogram(s: Symbols, x: Var, weight: Var | None, bins: int, *_: Any) -> Shape:
    return (bins,)
