"""Unions of types, `inspect.signature` and `heapq`."""

from __future__ import annotations

import heapq
import inspect
from types import FunctionType, GenericAlias, MethodType, NoneType, UnionType
from typing import Any

from sot_executor.base import cpython
from sot_executor.capture.polyfills import heaps
from sot_executor.capture.trace import fields, mappings
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_executor.capture.vm.calls import apply, opaque
from sot_executor.capture.vm.registry import Model, Result, methods, models

_MOST_HEAP_ITEMS = 256
_MOST_WRAPPERS = 8


def _union(method: Any) -> Model:
    def model(t: Trace, /, *members: Value) -> Value:
        for member in members:
            if not issubclass(t.type_of(member), (type, NoneType, UnionType, GenericAlias)):
                raise opaque(method)
            t.pin(member)
        union = t.run(method, members)
        return t.fixed(union) if cpython.is_instance(union, type) else const(union)

    return model


models.add_missing(methods("__or__ __ror__", type, UnionType, GenericAlias), _union)


@models(inspect.signature)
def signature(t: Trace, target: Value, /) -> Value:
    """The guards ask for it again, and then guard what is read from it."""
    is_method = t.type_of(target) is MethodType
    function = fields.get(t, target, "__func__") if is_method else target
    if not _is_as_it_was(t, function):
        raise opaque(inspect.signature)
    try:
        return t.query(_signature, function, const(is_method), const(t.tape.next_serial()))
    except (TypeError, ValueError):
        raise opaque(inspect.signature) from None


def _is_as_it_was(t: Trace, function: Value, depth: int = 0) -> bool:
    """Whether the call has changed neither a function nor any that it wraps."""
    if depth > _MOST_WRAPPERS or t.type_of(function) is not FunctionType or function.is_new or t.is_edited(function):
        return False
    attributes = fields.instance_dict(t, function)
    if attributes and t.is_edited(attributes):
        return False
    wrapped = attributes and mappings.get_named(t, attributes, "__wrapped__")
    return wrapped is None or _is_as_it_was(t, wrapped, depth + 1)


def _signature(function: FunctionType, is_method: bool, serial: int) -> inspect.Signature:
    """Guards make one object for equal calls, so each call has a number of its own."""
    return inspect.signature(MethodType(function, object) if is_method else function)


def _on_heap(function: Any) -> Model:
    """A heap that outlives the call is in another order each time, and each order would be a translation."""
    polyfill = vars(heaps)[function.__name__]

    def model(t: Trace, heap: Value, /, *item: Value) -> Result:
        fits = 1 + len(item) == polyfill.__code__.co_argcount
        if not (fits and heap.is_new and type(heap.obj) is list and len(heap.obj) <= _MOST_HEAP_ITEMS):
            raise opaque(function)
        return apply(t, polyfill, heap, *item)

    return model


models.add_missing([heapq.heappush, heapq.heappop, heapq.heapreplace, heapq.heappushpop, heapq.heapify], _on_heap)
