"""Ops that make a tensor from numbers, or from the shape of another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from sot_executor.graph import Poly, Size, Sizes, Var
from sot_executor.graph.sizes import product
from sot_executor.ops.registry import composite, define, shape_of
from sot_executor.ops.shape_rules import Known, Shape, at_least, common_shape, given, like_x, require, scalar, single

_EXACT_IN_FLOAT32 = 1 << 24


def _fill_value(s: Sizes, known: Known, value: Any) -> list[Size]:
    return known(int(value) if type(value) is float and value.is_integer() else value)


define("full", "; shape value dtype place", given, symbolic=True, data="value", elements=_fill_value)
define("full_", "x; shape value dtype place", given, symbolic=True, data="value", writes="x")
define("fill", "x value", like_x, symbolic=True, checks="value")
define("zeros ones", "; shape dtype place", given, symbolic=True)
define("empty", "; shape dtype place", given, symbolic=True, undefined=True)
define("full_like", "x value dtype place", like_x, symbolic=True, checks="value", reads_data=False)
define("zeros_like ones_like", "x dtype place", like_x, reads_data=False)
define("empty_like", "x dtype place", like_x, undefined=True)

define("shape shape64", "x", lambda s, x: (len(x.shape),), reads_data=False, elements=lambda s, _, x: [*x.shape])
define("numel", "x", scalar, reads_data=False, elements=lambda s, _, x: [product(x.shape)])
define("is_empty", "x", scalar)

define("Tensor", "value", lambda s, value: value.shape, elements=lambda s, known, value: known(value))
define("assign_value", "; shape dtype values place")
define("assign_value_", "x; shape dtype values place", writes="x")


def _stacked(s: Sizes, data: Sequence[Var]) -> Shape:
    require(all(isinstance(tensor, Var) for tensor in data))
    return (len(data), *common_shape(s, data))


composite("to_tensor", "data;", _stacked)


@shape_of("eye", "; rows columns dtype place", symbolic=True)
def eye(s: Sizes, rows: Size, columns: Size) -> Shape:
    return at_least(s, 0, map(single, (rows, columns)))


@shape_of("linspace", "start stop; count dtype place", symbolic=True)
@shape_of("logspace", "start stop; count base dtype place", symbolic=True, data="base")
def spaced(s: Sizes, count: Size) -> Shape:
    return at_least(s, 1, [single(count)])


@shape_of("arange range_v2", "; start end step dtype place", symbolic=True)
def arange(s: Sizes, start: Any, end: Any, step: Any) -> Shape:
    start, end, step = map(single, (start, end, step))
    require(all(isinstance(bound, (int, Poly)) for bound in (start, end, step)))
    stride = s.static(step)
    low, high = (start, end) if stride > 0 else (end, start)
    require(not s.less(high, low) and s.less(high, _EXACT_IN_FLOAT32) and s.less(-_EXACT_IN_FLOAT32, low))
    return (s.floordiv(high - low + abs(stride) - 1, abs(stride)),)


def _in_lower_triangle(rows: int, columns: int, offset: int) -> int:
    return int(np.clip(np.arange(rows) + offset + 1, 0, columns).sum())


@shape_of("tril_indices", "; rows columns offset dtype place", symbolic=True)
def lower_indices(s: Sizes, rows: Size, columns: Size, offset: Size) -> Shape:
    return (2, s.apply(_in_lower_triangle, *at_least(s, 1, [rows, columns]), offset, least=0))


@shape_of("triu_indices", "; rows columns offset dtype place", symbolic=True)
def upper_indices(s: Sizes, rows: Size, columns: Size, offset: Size) -> Shape:
    return lower_indices(s, columns, rows, -offset)
