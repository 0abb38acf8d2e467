"""`min`, `max` and `sum`. Their polyfills guard each comparison and the number of items, which numbers do not need."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from sot_executor.base import cpython
from sot_executor.capture.polyfills import functions
from sot_executor.capture.trace.folding import fold, source_for
from sot_executor.capture.trace.paddle_size import Size
from sot_executor.capture.trace.sequences import has_grown, items, unread
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value
from sot_executor.capture.vm.calls import enter, refuse_opaque_iterator
from sot_executor.capture.vm.registry import Model, Result, consumers, models
from sot_guards import Call, Constant

_POLYFILLS: dict[Any, Any] = {min: functions.min_, max: functions.max_, sum: functions.sum_}
_NUMBERS = cpython.Types(int, float)
_LOGS = cpython.Types(list, deque)
_SEQUENCES = cpython.Types(list, tuple, Size)


def _aggregate(function: Callable[..., Any]) -> Model:
    def model(t: Trace, /, *args: Value, **kwargs: Value) -> Result:
        if not kwargs and (result := _of_log(t, function, args) or _extreme(t, function, args)):
            return result
        for arg in args:
            refuse_opaque_iterator(arg)
        return enter(t, t.fixed(_POLYFILLS[function]), args, kwargs)

    return model


def _extreme(t: Trace, function: Callable[..., Any], args: Sequence[Value]) -> Value | None:
    """The least or greatest of numbers. If they vary, there is no guard on which it is."""
    if function is sum:
        return None
    numbers = items(t, args[0]) if len(args) == 1 and t.type_of(args[0]) in _SEQUENCES else args
    if len(numbers) < 2 or not all(type(number.obj) in _NUMBERS for number in numbers):
        return None
    if not [number for number in numbers if t.symbols.varies(number)]:
        return function(numbers, key=t.pin)  # type: ignore[no-any-return]
    if any(type(number.obj) is float for number in numbers):
        return fold(t, function, numbers)
    choose = t.symbols.minimum if function is min else t.symbols.maximum
    return t.symbols.value_of(functools.reduce(choose, map(t.symbols.size_of, numbers)))


def _of_log(t: Trace, function: Callable[..., Any], args: Sequence[Value]) -> Value | None:
    """Over a list of numbers that grows from call to call. The guards go through it, whatever its length."""
    if len(args) != 1 or t.type_of(log := args[0]) not in _LOGS or not has_grown(t, log):
        return None
    try:
        result = _over_numbers(function, log.obj)
    except (TypeError, ValueError, OverflowError):
        return None
    appended = unread(t, log).appended
    if not all(type(number.obj) in _NUMBERS for number in appended):  # a deque may have evicted it
        return None
    sources = (Constant(function), log.source, *(source_for(t, number) for number in appended))
    return t.symbols.derived(
        Call(_over_numbers, sources), result, 1 + max(map(t.symbols.depth_of, appended), default=0)
    )


def _over_numbers(function: Callable[..., Any], log: Any, *appended: float) -> Any:
    numbers = log.copy()
    numbers.extend(appended)
    if not set(map(id, map(type, numbers))) <= {id(int), id(float)}:
        raise TypeError("not all items are numbers")
    return function(numbers)


models.add_missing(_POLYFILLS, _aggregate)
consumers.add(_POLYFILLS, True)
