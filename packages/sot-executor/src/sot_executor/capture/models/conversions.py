"""Turning objects into numbers and text."""

from __future__ import annotations

import operator
from collections.abc import Callable
from types import FunctionType, WrapperDescriptorType
from typing import Any

from sot_executor.base import cpython, reasons
from sot_executor.capture.models.operators import truth
from sot_executor.capture.polyfills import protocols
from sot_executor.capture.trace import classes, fields
from sot_executor.capture.trace.folding import fold, freeze
from sot_executor.capture.trace.literals import is_literal_type
from sot_executor.capture.trace.sequences import items
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_executor.capture.vm.calls import apply, call, opaque
from sot_executor.capture.vm.registry import Model, Result, methods, models

# The special method, and the type of its result.
_CONVERSIONS: dict[Any, tuple[str, type]] = {
    int: ("__int__", int),
    float: ("__float__", float),
    operator.index: ("__index__", int),
    str: ("__str__", str),
    repr: ("__repr__", str),
    format: ("__format__", str),
}


def _conversion(function: Callable[..., Any]) -> Model:
    name, result_type = _CONVERSIONS[function]

    def model(t: Trace, /, *args: Value, **kwargs: Value) -> Result:
        if not args or kwargs or (len(args) > 1 and function is not format):
            return fold(t, function, args, kwargs)
        value, *more = args
        cls = t.type_of(value)
        if cls is result_type and not more and function is not repr:
            return value
        if is_literal_type(cls):
            return fold(t, function, args)
        if function is operator.index and cpython.is_subtype(cls, int):
            return fields.plain(t, value)
        if more and (len(more) > 1 or t.type_of(more[0]) is not str):
            raise opaque(function)
        more = more or ([const("")] if function is format else [])
        method = classes.lookup(t, cls, name)
        if method is None:
            raise opaque(function)
        if models.get(method.obj):
            return call(t, method, [value, *more])
        if type(method.obj) is not FunctionType:
            return fold(t, function, args)
        return apply(t, protocols.checked, t.fixed(function), value, const(name), t.fixed(result_type), *more)

    return model


models.add_missing(_CONVERSIONS, _conversion)
models.add([ascii], lambda t, value, /: fold(t, ascii, (value,)))


@models(bool)
def to_bool(t: Trace, value: Value | None = None, /) -> Result:
    return const(False) if value is None else truth(t, value)


@models(vars(object)["__str__"])
def default_str(t: Trace, value: Value, /) -> Result:
    return apply(t, repr, value)


@models(vars(object)["__format__"])
def default_format(t: Trace, value: Value, spec: Value, /) -> Result:
    if freeze(t, spec) != "":
        t.fail(object.__format__, value, spec)
    return apply(t, str, value)


def _exception_text(method: WrapperDescriptorType) -> Model:
    def model(t: Trace, error: Value, /) -> Value:
        for arg in items(t, fields.get(t, error, "args")):
            freeze(t, arg)
        return const(t.run(method, (error,)))

    return model


models.add_missing(methods("__str__ __repr__", BaseException, KeyError), _exception_text)


@models(hash)
def hash_of(t: Trace, value: Value, /) -> Result:
    return fold(t, hash, (value,))


@models(id)
def address_of(t: Trace, value: Value, /) -> Value:
    if value.is_new or is_literal_type(t.type_of(value)):
        raise reasons.OPAQUE_OBJECT(what="the address of a new object")
    return t.query(id, value)
