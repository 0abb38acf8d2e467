"""Sorting and selection. Ties come in the order that Paddle's kernels leave them in."""

from __future__ import annotations

from sot_executor.backends.native.rules.context import Context, axis_of, need
from sot_executor.backends.native.rules.indexing import along_axis
from sot_executor.backends.native.rules.registry import as_spelt, lowers
from sot_kernels import Size, Value, ops


@lowers("argsort")
def argsort(_: Context, x: Value, axis: int, descending: bool, stable: bool) -> list[Value]:
    axis = axis_of(x, axis)
    places = ops.argsort(x, axis, descending, method="stable sort" if stable else "sort")
    return [along_axis(x, places, axis), places]


@lowers("topk")
def topk(context: Context, x: Value, k: Size, axis: int, largest: bool, is_sorted: bool) -> list[Value]:
    axis = axis_of(x, axis)
    need(context.at_most(1, k), "it selects nothing")
    places = ops.argsort(x, axis, largest, k, "select and sort" if is_sorted else "select")
    return [along_axis(x, places, axis), places]


as_spelt("argsort", saves="order")
as_spelt("topk", keeps="x", saves="order")
