"""What `functools.wraps` reads from a new function, and `operator.methodcaller`."""

from __future__ import annotations

import operator
from types import FunctionType

from sot_executor.capture.polyfills import protocols
from sot_executor.capture.trace import fields, mappings
from sot_executor.capture.trace.sequences import items
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_executor.capture.vm.calls import call, opaque
from sot_executor.capture.vm.registry import Result, models, readers

_ANNOTATIONS = "__annotations__"


@readers(vars(FunctionType)[_ANNOTATIONS])
def annotations_of(t: Trace, function: Value) -> Value:
    if function.is_new and function.parts is not None and _ANNOTATIONS not in fields.fields_of(function):
        flat = [] if t.is_(function.parts, None) else items(t, function.parts)
        found = t.member(function, function.obj.__annotations__, getattr, const(_ANNOTATIONS))
        mappings.entries(found).values.update(zip([name.obj for name in flat[::2]], flat[1::2], strict=True))
        fields.with_fields(function, __annotations__=found)
    return fields.get(t, function, _ANNOTATIONS)


@models(operator.methodcaller)
def new_method_caller(t: Trace, name: Value, /, *args: Value, **kwargs: Value) -> Value:
    t.type_of(name)
    caller = t.run(operator.methodcaller, (name, *args), kwargs)
    return Value(caller, t.statement(operator.methodcaller, (name, *args), kwargs), ((name, *args), kwargs))


@models(vars(operator.methodcaller)["__call__"])
def call_method_caller(t: Trace, caller: Value, obj: Value, /) -> Result:
    if caller.parts is None:
        raise opaque(caller.obj)
    args, kwargs = caller.parts
    return call(t, t.fixed(protocols.call_by_name), [obj, *args], kwargs)
