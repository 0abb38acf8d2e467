"""Unions of types, `inspect.signature` and `heapq`."""

from __future__ import annotations

import heapq
import inspect
from types import FunctionType, GenericAlias, MethodType, NoneType, UnionType
from typing import Any

from sot_executor.base import cpython
from sot_executor.capture.polyfills import heaps
from sot_executor.capture.trace import fields
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_executor.capture.vm.calls import apply, opaque
from sot_executor.capture.vm.registry import Model, Result, methods, models

_MOST_HEAP_ITEMS = 256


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
    if t.type_of(function) is not FunctionType or function.is_new or t.is_edited(function):
        raise opaque(inspect.signature)
    attributes = fields.instance_dict(t, function)
    if attributes and t.is_edited(attributes):
        raise opaque(inspect.signature)
    try:
        return t.query(_signature_of_method if is_method else inspect.signature, function)
    except (TypeError, ValueError):
        raise opaque(inspect.signature) from None


def _signature_of_method(function: FunctionType) -> inspect.Signature:
    return inspect.signature(MethodType(function, object))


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
