"""Objects that the program drops while the translation that it resumed in still holds them, as its arguments."""

from __future__ import annotations

import weakref
from types import FunctionType, GeneratorType

from sot_executor import cpython
from sot_executor.trace.trace import Trace
from sot_executor.trace.value import Value
from sot_executor.vm.libraries import module_of

_callback_of = vars(weakref.ref)["__callback__"].__get__


def with_finalisers(t: Trace) -> list[Value]:
    """The frames' values that will run Python code when they die."""
    return [value for frame in t.frames for value in frame.values() if _runs_code_at_death(value.obj)]


def is_held(t: Trace, value: Value) -> bool:
    return any(value in frame.slots or value in frame.stack for frame in t.frames)


def _runs_code_at_death(obj: object) -> bool:
    if type(obj) is GeneratorType:
        return obj.gi_suspended
    if type(cpython.class_attribute(type(obj), "__del__")) is FunctionType:
        return True
    references = [] if cpython.is_instance(obj, type) else weakref.getweakrefs(obj)
    return any(_is_users(_callback_of(each)) for each in references if cpython.is_instance(each, weakref.ref))


def _is_users(callback: object) -> bool:
    """Guards, too, are told when objects die."""
    if type(callback) is FunctionType:
        return not module_of(callback).startswith("sot_")
    return type(callback) is weakref.finalize
