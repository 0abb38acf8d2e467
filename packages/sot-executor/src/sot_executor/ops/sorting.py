"""Sorting and selection."""

from __future__ import annotations

from sot_executor.graph import Size, Sizes, Var
from sot_executor.ops.reductions import with_index
from sot_executor.ops.registry import define, shape_of
from sot_executor.ops.shape_rules import Shape, at_least, axis_of, replaced, single

define("argsort", "x; axis descending stable", lambda s, x: [x.shape] * 2)


@shape_of("topk", "x; k axis largest is_sorted", symbolic=True)
def topk(s: Sizes, x: Var, k: Size, axis: Size) -> list[Shape]:
    at = axis_of(s, axis, len(x.shape))
    at_least(s, 1, [single(k), x.shape[at] - single(k) + 1])
    return [replaced(x.shape, at, single(k))] * 2


@shape_of("kthvalue", "x; k axis keepdim", symbolic=True)
def kth_value(s: Sizes, x: Var, k: Size, axis: Size, keepdim: bool) -> list[Shape]:
    topk(s, x, k, axis)
    return with_index(s, x, axis, keepdim)
