"""Getting, setting and deleting attributes."""

from __future__ import annotations

import collections
import functools
import threading
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType, SimpleNamespace, WrapperDescriptorType
from typing import Any, TypeAlias

from paddle.base import core

from sot_executor.base import cpython, reasons
from sot_executor.capture.bytecode.frame import NULL, Frame
from sot_executor.capture.models import descriptors
from sot_executor.capture.polyfills import primitives, protocols
from sot_executor.capture.trace import classes, fields, mappings
from sot_executor.capture.trace.folding import fold
from sot_executor.capture.trace.literals import LIMITS
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Thrown, Value, const
from sot_executor.capture.vm.calls import apply, call, call_method
from sot_executor.capture.vm.registry import Result, finders, methods, models
from sot_guards import MISSING

Getter: TypeAlias = Callable[[Trace, Value, str], Result | None]

_PYBIND_TYPE = type(core.Place)
_PLAIN_OWNERS = (object, dict, list, tuple, int, str, set, collections.deque, SimpleNamespace, BaseException)


def _name(t: Trace, name: Value) -> str:
    if name.known and type(name.obj) is str:
        return name.obj
    if t.type_of(name) is not str:
        raise reasons.OPAQUE_OBJECT(what="an attribute name that is not a plain string")
    return t.pin(name)  # type: ignore[no-any-return]


def _from_instance(t: Trace, obj: Value, name: str) -> Result | None:
    inherited = classes.lookup(t, type(obj.obj), name)
    if inherited is None or not _overrides_instance(t, inherited):
        namespace = fields.instance_dict(t, obj)
        if own := namespace and mappings.get_named(t, namespace, name):
            return own
    return inherited and descriptors.bind(t, inherited, obj, t.class_of(obj))


def _overrides_instance(t: Trace, inherited: Value) -> bool:
    if t.type_of(inherited) is FunctionType:
        return False
    return descriptors.is_data(t, inherited) and classes.lookup(t, type(inherited.obj), "__get__") is not None


def _from_class(t: Trace, cls: Value, name: str) -> Result | None:
    from_metaclass = classes.lookup(t, type(cls.obj), name)
    overridden = from_metaclass is not None and _overrides_instance(t, from_metaclass)
    if not overridden and (own := classes.lookup(t, t.pin(cls), name)):
        return descriptors.bind(t, own, None, cls)
    return from_metaclass and descriptors.bind(t, from_metaclass, cls, t.class_of(cls))


def _from_module(t: Trace, module: Value, name: str) -> Result | None:
    if found := _from_instance(t, module, name):
        return found
    namespace = fields.instance_dict(t, module)
    hook = namespace and mappings.get_named(t, namespace, "__getattr__")
    return hook and call(t, hook, [const(name)])


def _from_method(t: Trace, method: Value, name: str) -> Result | None:
    if classes.lookup(t, MethodType, name) and name != "__doc__":
        return _from_instance(t, method, name)
    return get_attribute(t, fields.get(t, method, "__func__"), const(name))


def _from_super(t: Trace, proxy: Value, name: str) -> Result | None:
    after, receiver, start = (fields.get(t, proxy, part) for part in ("__thisclass__", "__self__", "__self_class__"))
    if t.is_(start, None):
        raise reasons.OPAQUE_OBJECT(what="this form of `super`")
    if name in t.class_writes or start.is_new:
        found = classes.lookup_among(t, _bases_after(t.pin(start), t.pin(after)), name)
    else:
        found = t.query(_inherited_after, start, after, const(name))
    if name == "__class__" or found is None or t.is_(found, MISSING):
        return _from_instance(t, proxy, name)
    return descriptors.bind(t, found, None if receiver is start else receiver, start)


def _bases_after(start: type, after: type) -> tuple[type, ...]:
    order = cpython.mro_of(start)
    return order[next(index for index, cls in enumerate(order) if cls is after) + 1 :]


def _inherited_after(start: type, after: type, name: str) -> Any:
    """Guards call this, so it is written for speed."""
    is_past = False
    for cls in cpython.mro_of(start):
        if is_past and name in (namespace := cpython.namespace_of(cls)):
            return namespace[name]
        is_past = is_past or cls is after
    return MISSING


_GETTERS: dict[type, Getter] = {
    type: _from_class,
    _PYBIND_TYPE: _from_class,
    ModuleType: _from_module,
    MethodType: _from_method,
    super: _from_super,
    threading.local: _from_instance,
}


def _getter_behind(method: object) -> Getter | None:
    return _getter_in_slot(method) if type(method) is WrapperDescriptorType else None


@functools.cache
def _getter_in_slot(method: WrapperDescriptorType) -> Getter | None:
    if method.__name__ != "__getattribute__":
        return None
    owner = method.__objclass__
    return _GETTERS.get(owner) or (_from_instance if cpython.shares_slot(owner, object, "__getattribute__") else None)


@models(getattr)
def get_attribute(t: Trace, obj: Value, name: Value, default: Value | None = None, /) -> Result:
    text, cls = _name(t, name), t.type_of(obj)
    if id(cls) in LIMITS.ids and default is None:
        return fold(t, getattr, (obj, name))
    method = classes.lookup(t, cls, "__getattribute__")
    assert method is not None
    found: Result | None = NULL
    if getter := _getter_behind(method.obj):
        t.pin(method)
        try:
            found = getter(t, obj, text)
        except Thrown as thrown:
            if not cpython.is_instance(thrown.error.obj, AttributeError):
                raise
        if isinstance(found, Value):
            return found
    # What is left either runs Python code, which may raise AttributeError, or is missing.
    hook = classes.lookup(t, cls, "__getattr__")
    finder = hook and found is None and getter is _from_instance and finders.get(hook.obj)
    if finder and (member := finder(t, hook, obj, text)):
        return member  # type: ignore[no-any-return]
    if default is not None:
        return default if found is None and hook is None else apply(t, protocols.getattr_or, obj, name, default)
    if hook is not None and found is None and t.type_of(hook) is FunctionType:
        return apply(t, protocols.call_hook, hook, obj, name, obj, name)
    if hook is not None:
        return apply(t, protocols.getattr_with_hook, obj, name)
    if found is None:
        t.fail(getattr, obj, name)
    return found if isinstance(found, Frame) else call_method(t, method, obj, [name])


@models(hasattr)
def has_attribute(t: Trace, obj: Value, name: Value, /) -> Result:
    absent = const(MISSING)
    found = get_attribute(t, obj, name, absent)
    return apply(t, protocols.has_attribute, obj, name) if isinstance(found, Frame) else const(found is not absent)


def _explicit_getattribute(method: Any) -> Callable[..., Result]:
    getter = _getter_behind(method)
    assert getter is not None

    def getattribute(t: Trace, obj: Value, name: Value, /) -> Result:
        return getter(t, obj, _name(t, name)) or t.fail(method, obj, name)

    return getattribute


models.add_missing(methods("__getattribute__", *_PLAIN_OWNERS, *_GETTERS), _explicit_getattribute)


def _store_on_instance(t: Trace, obj: Value, name: Value, value: Value | None = None, /) -> Result:
    inherited = classes.lookup(t, t.type_of(obj), _name(t, name))
    if inherited is not None and descriptors.is_data(t, inherited):
        return descriptors.assign(t, inherited, obj, value)
    if cpython.is_instance(obj.obj, type):
        raise reasons.OPAQUE_OBJECT(what="`object.__setattr__` on a class")
    namespace = fields.instance_dict(t, obj)
    if value is None:
        if namespace is None or mappings.get(t, namespace, name) is None:
            t.fail(object.__delattr__, obj, name)
        mappings.remove(t, namespace, dict.__delitem__, name)
    elif namespace is None:
        t.fail(object.__setattr__, obj, name, value)
    else:
        mappings.put(t, namespace, dict.__setitem__, name, value)
    return const(None)


models.add(methods("__setattr__ __delattr__", *_PLAIN_OWNERS, ModuleType, threading.local), _store_on_instance)


@models(vars(type)["__setattr__"])
def _store_on_class(t: Trace, cls: Value, name: Value, value: Value, /) -> Result:
    from_metaclass = classes.lookup(t, type(cls.obj), _name(t, name))
    if from_metaclass is not None and descriptors.is_data(t, from_metaclass):
        return descriptors.assign(t, from_metaclass, cls, value)
    t.pin(cls)
    classes.store(t, cls, name.obj, value)
    return const(None)


def _store(t: Trace, special: str, obj: Value, *operands: Value) -> Result:
    _name(t, operands[0])
    method = classes.lookup(t, t.type_of(obj), special)
    assert method is not None
    in_c = type(method.obj) is WrapperDescriptorType and method.obj.__name__ == special
    if in_c and cpython.shares_slot(method.obj.__objclass__, object, special):
        t.pin(method)
        return _store_on_instance(t, obj, *operands)
    return descriptors.call_for_effect(t, method, obj, *operands)


@models(setattr)
def set_attribute(t: Trace, obj: Value, name: Value, value: Value, /) -> Result:
    return _store(t, "__setattr__", obj, name, value)


@models(delattr)
def delete_attribute(t: Trace, obj: Value, name: Value, /) -> Result:
    return _store(t, "__delattr__", obj, name)


@models(primitives.special)
def special(t: Trace, obj: Value, name: Value) -> Result:
    found = classes.lookup(t, t.type_of(obj), t.pin(name))
    if found is None:
        return t.fixed(MISSING)
    if bound := descriptors.bind(t, found, obj, t.class_of(obj)):
        return bound
    raise reasons.OPAQUE_OBJECT(what="a special method in a slot that is unset")


@models(primitives.defines)
def defines(t: Trace, obj: Value, name: Value) -> Value:
    return const(classes.lookup(t, t.type_of(obj), t.pin(name)) is not None)


@models(super)
def new_super(t: Trace, after: Value | None = None, receiver: Value | None = None, /) -> Value:
    if after is None:
        after, receiver = _implicit_super_arguments(t)
    if receiver is None or not cpython.is_instance(t.pin(after), type):
        raise reasons.OPAQUE_OBJECT(what="this form of `super`")
    is_class = cpython.is_instance(receiver.obj, type) and classes.is_subclass(t, t.pin(receiver), after.obj)
    start = receiver if is_class else t.class_of(receiver)
    if not classes.is_subclass(t, start.obj, after.obj):
        raise reasons.OPAQUE_OBJECT(what="`super` of an object of another class")
    return fields.with_fields(
        t.make(super, after, receiver), __thisclass__=after, __self__=receiver, __self_class__=start
    )


def _implicit_super_arguments(t: Trace) -> tuple[Value, Value]:
    frame = t.frames[-1]
    program = frame.program
    if not program.code.co_argcount or "__class__" not in program.code.co_freevars or frame.slots[0] is NULL:
        raise reasons.FRAME_INSPECTION(name="super()")
    receiver = fields.read_cell(t, frame.slots[0]) if 0 in program.cell_slots else frame.slots[0]
    after = fields.read_cell(t, frame.slots[program.slot_names.index("__class__")])
    if after is None or receiver is None:
        raise reasons.FRAME_INSPECTION(name="super()")
    return after, receiver
