"""Calling a value."""

from __future__ import annotations

import inspect
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from types import (
    BuiltinFunctionType,
    ClassMethodDescriptorType,
    FunctionType,
    GeneratorType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

import numpy as np
from paddle.base import core

from sot_executor.base import cpython, reasons
from sot_executor.capture import polyfills
from sot_executor.capture.bytecode.decoder import decode
from sot_executor.capture.bytecode.frame import NULL, Frame
from sot_executor.capture.bytecode.program import Program
from sot_executor.capture.polyfills.iterators import EmulatedIterator
from sot_executor.capture.polyfills.primitives import row_of
from sot_executor.capture.polyfills.protocols import call_descriptor
from sot_executor.capture.trace import classes, fields, mappings
from sot_executor.capture.trace.sequences import MAX_ITEMS, items, new_tuple
from sot_executor.capture.trace.trace import NO_KEYWORDS, Trace
from sot_executor.capture.trace.value import Value, const
from sot_executor.capture.vm import emulated_iterators, generators, libraries, markers, sharing, variables
from sot_executor.capture.vm.registry import Result, callers, consumers, models, substitutes

Keywords = Mapping[str, Value]

C_METHODS = cpython.Types(MethodDescriptorType, WrapperDescriptorType)
_NAMED = C_METHODS | (FunctionType, BuiltinFunctionType, MethodWrapperType, type(np.sum))
PYBIND_METHOD = type(vars(core.Place)["is_cpu_place"])
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE
_STARRED = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_NEVER_FOLLOWED: Any = (None, None)


class Bound(NamedTuple):
    """The `parts` of a bound C method."""

    method: Value
    receiver: Value


def call(t: Trace, callee: Value, args: Sequence[Value], kwargs: Keywords = NO_KEYWORDS) -> Result:
    identity = id(obj := callee.obj)
    if identity in sharing.TAKING.ids:
        sharing.refuse_to_take_shared(t, args)
    if (model := models.by_id.get(identity)) is not None:
        for arg in (*args, *kwargs.values()) if kwargs else args:
            if issubclass(type(arg.obj), EmulatedIterator) and _may_keep_arguments(t, obj):
                emulated_iterators.expose(t, arg)
        if not callee.known or id(type(obj)) in C_METHODS.ids:
            _check_receiver(t, callee, args)
        try:
            return model(t, *args, **kwargs) if kwargs else model(t, *args)  # type: ignore[no-any-return]
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:
                raise
        raise opaque(obj)  # the arguments do not fit the model
    if (polyfill := substitutes.by_id.get(identity)) is not None:
        _check_receiver(t, callee, args)
        for arg in args:
            refuse_opaque_iterator(arg)
        return enter(t, t.fixed(polyfill), args, kwargs)
    cls = t.type_of(callee)
    if (caller := callers.by_id.get(id(cls))) is not None:
        return caller(t, callee, args, kwargs)  # type: ignore[no-any-return]
    method = classes.lookup(t, cls, "__call__")
    if method is None:
        t.fail(operator.call, callee)
    if type(method.obj) is WrapperDescriptorType and not (models.get(method.obj) or substitutes.get(method.obj)):
        raise opaque(obj)
    return call_method(t, method, callee, args, kwargs)


def _may_keep_arguments(t: Trace, function: object) -> bool:
    if t.frames and t.frames[-1].program.hidden:  # a polyfill keeps only what it adds to a container
        return function is list.append or function is dict.__setitem__ or function is row_of
    return not consumers.get(function)


def apply(t: Trace, function: Callable[..., Any], *args: Value) -> Result:
    """Call a function that the executor itself chose."""
    return call(t, t.fixed(function), args)


def call_method(
    t: Trace, method: Value, receiver: Value, args: Sequence[Value], kwargs: Keywords = NO_KEYWORDS
) -> Result:
    """Call what the receiver's type holds as a special method."""
    cls = t.type_of(method)
    if cls is FunctionType or cls in C_METHODS:
        return call(t, method, [receiver, *args], kwargs)
    if cls is PYBIND_METHOD:
        return call(t, t.fixed(t.pin(method).__func__), [receiver, *args], kwargs)
    return enter(t, t.fixed(call_descriptor), [method, receiver, *args], kwargs)


models.add(
    [call_descriptor], lambda t, method, receiver, /, *args, **kwargs: call_method(t, method, receiver, args, kwargs)
)


def opaque(obj: Any) -> reasons.Stop:
    if cpython.is_instance(obj, type):
        return reasons.OPAQUE_CALL(name=cpython.name_of(obj))
    name = obj.__qualname__.removeprefix("PyCapsule.") if type(obj) in _NAMED else ""
    return reasons.OPAQUE_CALL(name=name or f"a {cpython.name_of(type(obj))}")


def refuse_opaque_iterator(value: Value) -> None:
    """Before a polyfill loops over `value`: one break for the whole loop is far cheaper than one for each item."""
    cls = type(value.obj)
    if cls is tuple or cls is list or cls is range:
        if value.obj[MAX_ITEMS : MAX_ITEMS + 1]:
            raise reasons.OPAQUE_OBJECT(what=f"a sequence of more than {MAX_ITEMS} items")
        return
    advance = cpython.class_attribute(cls, "__next__")
    followed = value.parts is not None if cls is GeneratorType else models.get(advance)
    if type(advance) is WrapperDescriptorType and not followed:
        raise opaque(advance)


def _check_receiver(t: Trace, callee: Value, args: Sequence[Value]) -> None:
    obj = t.pin(callee)
    if id(type(obj)) in C_METHODS.ids and not (args and cpython.is_subtype(t.type_of(args[0]), obj.__objclass__)):
        t.fail(operator.call, callee, *args)


@callers(MethodType)
def _call_bound(t: Trace, callee: Value, args: Sequence[Value], kwargs: Keywords) -> Result:
    return call(t, fields.get(t, callee, "__func__"), [fields.get(t, callee, "__self__"), *args], kwargs)


@callers(BuiltinFunctionType, MethodWrapperType, type(re.compile("").match))
def _call_bound_c_method(t: Trace, callee: Value, args: Sequence[Value], kwargs: Keywords) -> Result:
    if callee.parts is None:
        method = _unbound(callee.obj)
        if not (models.get(method) or substitutes.get(method)):
            raise opaque(callee.obj)
        callee.parts = Bound(t.query(_unbound, callee), t.query(_receiver, callee))
    return call(t, callee.parts.method, [callee.parts.receiver, *args], kwargs)


_receiver = operator.attrgetter("__self__")


def _unbound(bound: Any) -> Any:
    """The descriptor from which a C method was bound, or None."""
    receiver = bound.__self__
    if receiver is None or type(receiver) is ModuleType:
        return None
    is_class = cpython.is_instance(receiver, type)
    for owner in (*cpython.mro_of(type(receiver)), *(cpython.mro_of(receiver) if is_class else ())):
        method = cpython.namespace_of(owner).get(bound.__name__)
        if type(method) is ClassMethodDescriptorType and is_class:
            return method
        if (
            type(method) in C_METHODS
            and cpython.is_subtype(type(receiver), method.__objclass__)
            and method.__get__(receiver) == bound
        ):
            return method
    return None


@callers(FunctionType)
def enter(t: Trace, function: Value, args: Sequence[Value], kwargs: Keywords) -> Result:
    """Make the frame of a Python function, or if it is a generator function, the generator."""
    code, receiver = function.obj.__code__, args[0].obj if args else None
    key = (function, id(type(receiver)))
    followed, program = t.followed.get(key, _NEVER_FOLLOWED)
    if followed is not code:
        program = _follow(t, function, receiver)
        if not function.is_new:
            t.followed[key] = (code, program)
    is_plain = len(args) == code.co_argcount and not (kwargs or code.co_flags & _STARRED or code.co_kwonlyargcount)
    slots = list(args) if is_plain else _bind(t, function, program, args, kwargs)
    if slots is None:
        if program.hidden:
            raise opaque(function.obj)  # the error must come from the function that the polyfill stands for
        t.fail(operator.call, function, *args, **kwargs)
    slots += [NULL] * (len(program.slot_names) - len(slots) - program.free_count)
    if program.free_count:
        slots += items(t, fields.get(t, function, "__closure__"))
    for slot in program.cell_slots:
        slots[slot] = variables.new_cell(t, program, slots[slot])
    frame = Frame(program, function, slots, [])
    return generators.create(t, frame) if code.co_flags & inspect.CO_GENERATOR else frame


def _follow(t: Trace, function: Value, receiver: object) -> Program:
    """Guard which code the function has, and break the graph if that is not to be interpreted."""
    code = function.obj.__code__
    if polyfills.owns(code) and not function.is_new:
        t.pin(function)
    else:
        pin_code(t, function)
        if code.co_flags & _ASYNC or (libraries.is_opaque(function.obj) and not polyfills.owns(code)):
            raise opaque(function.obj)
        if markers.is_marked(function.obj, receiver):
            raise reasons.LEFT_TO_INTERPRETER(name=code.co_qualname)
    return decode(code)


def pin_code(t: Trace, function: Value) -> None:
    """Functions are told apart by their code, so a closure made anew for each call still hits."""
    t.pin_identity(fields.get(t, function, "__code__"))


def _bind(t: Trace, function: Value, program: Program, args: Sequence[Value], kwargs: Keywords) -> list[Value] | None:
    """The parameters' values, in the order of their slots; None if the arguments do not fit."""
    code = program.code
    positional, named = code.co_argcount, code.co_argcount + code.co_kwonlyargcount
    takes_args, takes_kwargs = code.co_flags & inspect.CO_VARARGS, code.co_flags & inspect.CO_VARKEYWORDS
    if len(args) > positional and not takes_args:
        return None
    slots = [*args[:positional], *[NULL] * (named - min(len(args), positional))]
    names, extra = program.slot_names[:named], []
    for name, value in kwargs.items():
        if name in names[code.co_posonlyargcount :]:
            if slots[names.index(name)] is not NULL:
                return None
            slots[names.index(name)] = value
        elif takes_kwargs:
            extra.append((const(name), value))
        else:
            return None
    for slot in range(min(positional, len(args)), named):
        if slots[slot] is NULL:
            default = _default(t, function, program, names[slot], slot - positional)
            if default is None:
                return None
            slots[slot] = default
    if not program.hidden and (takes_args or takes_kwargs):
        emulated_iterators.expose(t, *args[positional:], *(value for _, value in extra))
    if takes_args:
        slots.append(new_tuple(t, args[positional:]))
    if takes_kwargs:
        slots.append(mappings.new_dict(t, extra))
    return slots


def _default(t: Trace, function: Value, program: Program, name: str, position: int) -> Value | None:
    """`position` is negative for a positional parameter, counting from the last."""
    obj = function.obj
    if program.hidden and not function.is_new:
        if position >= 0:
            return t.fixed(obj.__kwdefaults__[name]) if name in (obj.__kwdefaults__ or ()) else None
        return t.fixed(obj.__defaults__[position]) if -position <= len(obj.__defaults__ or ()) else None
    defaults = fields.get(t, function, "__defaults__" if position < 0 else "__kwdefaults__")
    if t.is_(defaults, None):
        return None
    if position >= 0:
        return mappings.get_named(t, defaults, name)
    values = items(t, defaults)
    return values[position] if -position <= len(values) else None
