"""Carrying symbolic sizes and numbers across a graph break, so that the continuation need not find them by missing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle

from sot_executor.base import cpython, reasons
from sot_executor.capture.trace.profile import Profile
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import TensorRef, Value
from sot_executor.graph import Poly
from sot_guards import Argument, Item

_MAX_RESULTS = 4  # of an op whose shapes depend on data


def after_step(t: Trace, values: Sequence[Value], stop: reasons.Stop, history: dict[Any, Any]) -> None:
    """`history` belongs to the continuation, whose arguments are `values` and then the result of the step."""
    profile = Profile(history, t.dynamic)
    for position, value in enumerate(values):
        if _is_symbolic_int(t, value):
            profile.mark_dynamic(Argument(position))
        elif axes := _symbolic_axes(t, value):
            profile.mark_axes(Argument(position), axes)
    result = Argument(len(values))
    if stop.reason is reasons.TENSOR_VALUE:
        profile.mark_data(result)
    if isinstance(stop, reasons.LengthUnknown):
        for source in (result, *(Item(result, index) for index in range(_MAX_RESULTS))):
            profile.mark_axes(source, [stop.axis])


def _is_symbolic_int(t: Trace, value: Value) -> bool:
    if isinstance(value.parts, Poly):
        return isinstance(t.symbols.simplify(value.parts), Poly)
    return type(value.obj) is int and not value.known and t.profile.is_marked(value.origin)


def _symbolic_axes(t: Trace, value: Value) -> list[int]:
    if isinstance(value.parts, TensorRef):
        return [axis for axis, size in enumerate(value.parts.var.shape) if isinstance(t.symbols.simplify(size), Poly)]
    if cpython.is_instance(value.obj, paddle.Tensor) and isinstance(value.origin, Argument):  # no op has used it yet
        return [axis for axis, dynamic in enumerate(t.profile.dynamic_axes(value.origin, value.obj)) if dynamic]
    return []
