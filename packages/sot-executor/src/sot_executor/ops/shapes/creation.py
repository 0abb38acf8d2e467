"""Ops that make a tensor from numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sot_executor.capture.trace.symbols import Symbols
from sot_executor.graph import Opaque, Poly, Size, Var
from sot_executor.ops.shapes.common import Shape, all_alike, at_least, require, single

_EXACT_IN_FLOAT32 = 1 << 24


def given(s: Symbols, shape: Sequence[Size], *_: Any, **__: Any) -> Shape:
    return at_least(s, 0, shape)


def given_second(s: Symbols, x: Var, shape: Sequence[Size], *_: Any, **__: Any) -> Shape:
    return at_least(s, 0, shape)


def from_array(s: Symbols, value: Opaque, **_: Any) -> Shape:
    return value.shape


def from_tensors(s: Symbols, tensors: Sequence[Var], *_: Any, **__: Any) -> Shape:
    require(all(isinstance(tensor, Var) for tensor in tensors))
    return (len(tensors), *all_alike(s, tensors))


def one_for_each_axis(s: Symbols, x: Var) -> Shape:
    return (len(x.shape),)


def randint(s: Symbols, low: Size, high: Size, shape: Sequence[Size], *_: Any, **__: Any) -> Shape:
    require(s.less(low, high))
    return given(s, shape)


def randperm(s: Symbols, count: Size, *_: Any, **__: Any) -> Shape:
    return at_least(s, 1, [count])


def multinomial(s: Symbols, x: Var, count: Size, *_: Any, **__: Any) -> Shape:
    return (*x.shape[:-1], single(count))


def eye(s: Symbols, rows: Size, columns: Size, *_: Any, **__: Any) -> Shape:
    return at_least(s, 0, map(single, (rows, columns)))


def spaced(s: Symbols, start: Var, stop: Var, count: Size, *_: Any, **__: Any) -> Shape:
    return at_least(s, 1, [single(count)])


def arange(s: Symbols, start: Any, end: Any, step: Any, *_: Any, **__: Any) -> Shape:
    start, end, step = map(single, (start, end, step))
    require(all(isinstance(bound, (int, Poly)) for bound in (start, end, step)))
    stride = s.static(step)
    low, high = (start, end) if stride > 0 else (end, start)
    require(not s.less(high, low) and s.less(high, _EXACT_IN_FLOAT32) and s.less(-_EXACT_IN_FLOAT32, low))
    return (s.floordiv(high - low + abs(stride) - 1, abs(stride)),)
