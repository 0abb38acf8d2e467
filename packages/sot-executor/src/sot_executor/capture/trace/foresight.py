"""Telling a later translation which sizes and numbers will vary, so that it need not find out by missing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import paddle

from sot_executor.base import cpython, reasons
from sot_executor.capture.trace.symbols import VARIES
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import TensorRef, Value
from sot_executor.graph import Poly
from sot_guards import Argument, Item

_MOST_RESULTS = 4  # of an op whose shapes depend on data
_HIGHEST_RANK = 9


def after_step(t: Trace, values: Sequence[Value], stop: reasons.Stop, history: dict[Any, Any]) -> None:
    """For the translation whose arguments are `values`, and then the result of the step."""
    for position, value in enumerate(values):
        if _is_varying_int(t, value):
            history[Argument(position)] = VARIES
        history.update({(Argument(position), axis): VARIES for axis in _varying_axes(t, value)})
    result = Argument(len(values))
    if stop.reason is reasons.TENSOR_VALUE:
        history[result] = VARIES
    if isinstance(stop, reasons.LengthUnknown):
        for source in (result, *(Item(result, index) for index in range(_MOST_RESULTS))):
            history[source, stop.axis] = VARIES


def _is_varying_int(t: Trace, value: Value) -> bool:
    if isinstance(value.parts, Poly):
        return isinstance(t.symbols.simplify(value.parts), Poly)
    return type(value.obj) is int and not value.known and t.symbols.is_foretold(value.origin)


def _varying_axes(t: Trace, value: Value) -> Iterator[int]:
    if isinstance(value.parts, TensorRef):
        sizes = map(t.symbols.simplify, value.parts.var.shape)
        yield from (axis for axis, size in enumerate(sizes) if isinstance(size, Poly))
    elif cpython.is_instance(value.obj, paddle.Tensor) and isinstance(value.origin, Argument):
        yield from (axis for axis in range(_HIGHEST_RANK) if t.symbols.is_foretold((value.origin, axis)))
