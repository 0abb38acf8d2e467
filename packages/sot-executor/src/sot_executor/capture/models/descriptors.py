"""The descriptor protocol."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable
from types import (
    BuiltinFunctionType,
    CellType,
    ClassMethodDescriptorType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

from sot_executor.base import cpython, reasons
from sot_executor.capture.polyfills import protocols
from sot_executor.capture.trace import classes, fields
from sot_executor.capture.trace.folding import fold
from sot_executor.capture.trace.literals import is_literal_type
from sot_executor.capture.trace.sequences import items
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_executor.capture.vm.calls import C_METHODS, PYBIND_METHOD, Bound, apply, call
from sot_executor.capture.vm.registry import Registry, Result, models, readers, writers
from sot_guards import Dispatcher

# Reading a getset descriptor of these types has no effect, and gives what was last stored.
_TRANSPARENT = (
    BaseException,
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MethodType,
    ModuleType,
    collections.deque,
    functools.partial,
    type,
    *C_METHODS,
)
_GIVE_NONE = frozenset({"__set__", "__delete__", "__setattr__", "__delattr__", "__setitem__", "__delitem__"})
_TUPLE_FIELD: Any = type(Bound.method)

_binders = Registry()


def bind(t: Trace, descriptor: Value, instance: Value | None, owner: Value) -> Result | None:
    """`descriptor.__get__(instance, owner)`, or `descriptor` if it has no such method. None: it is unset."""
    cls = t.type_of(descriptor)
    if (binder := _binders.get(cls)) is not None:
        return binder(t, descriptor, instance, owner)  # type: ignore[no-any-return]
    getter = classes.lookup(t, cls, "__get__")
    return descriptor if getter is None else call(t, getter, [descriptor, instance or const(None), owner])


def is_data(t: Trace, descriptor: Value) -> bool:
    cls = t.type_of(descriptor)
    return bool(classes.lookup(t, cls, "__set__") or classes.lookup(t, cls, "__delete__"))


def assign(t: Trace, descriptor: Value, instance: Value, value: Value | None) -> Result:
    """`__set__`, or with no value, `__delete__`."""
    operands = [instance] if value is None else [instance, value]
    method = classes.lookup(t, t.type_of(descriptor), "__delete__" if value is None else "__set__")
    if method is None:
        raise reasons.OPAQUE_OBJECT(what="a descriptor with only one of `__set__` and `__delete__`")
    return call_for_effect(t, method, descriptor, *operands)


def call_for_effect(t: Trace, method: Value, receiver: Value, *args: Value) -> Result:
    """Call a special method whose result CPython ignores."""
    if t.type_of(method) is WrapperDescriptorType and method.obj.__name__ in _GIVE_NONE:
        return call(t, method, [receiver, *args])
    return apply(t, protocols.discard, t.fixed(protocols.call_descriptor), method, receiver, *args)


def method(t: Trace, function: Value, receiver: Value) -> Value:
    return fields.with_fields(t.make(MethodType, function, receiver), __func__=function, __self__=receiver)


@_binders(FunctionType, Dispatcher, type(functools.lru_cache(len)))
def _bind_function(t: Trace, function: Value, instance: Value | None, owner: Value) -> Value:
    return function if instance is None else method(t, function, instance)


@_binders(PYBIND_METHOD)
def _bind_pybind_method(t: Trace, wrapper: Value, instance: Value | None, owner: Value) -> Value:
    return _bind_function(t, t.fixed(t.pin(wrapper).__func__), instance, owner)


@_binders(*C_METHODS)
def _bind_c_method(t: Trace, descriptor: Value, instance: Value | None, owner: Value) -> Value:
    if instance is None:
        return descriptor
    if instance.obj is None:  # which `__get__` would take for no instance at all
        raise reasons.OPAQUE_OBJECT(what="a method of None")
    return t.make(t.pin(descriptor).__get__, instance, owner, parts=Bound(descriptor, instance))


@_binders(ClassMethodDescriptorType)
def _bind_c_class_method(t: Trace, descriptor: Value, instance: Value | None, owner: Value) -> Value:
    return t.make(t.pin(descriptor).__get__, const(None), owner, parts=Bound(descriptor, owner))


@_binders(staticmethod)
def _bind_static(t: Trace, wrapper: Value, instance: Value | None, owner: Value) -> Value:
    return fields.get(t, wrapper, "__func__")


@_binders(classmethod)
def _bind_class(t: Trace, wrapper: Value, instance: Value | None, owner: Value) -> Value:
    function = fields.get(t, wrapper, "__func__")
    if t.type_of(function) is not FunctionType:
        raise reasons.OPAQUE_OBJECT(what="a classmethod of something that is not a function")
    return method(t, function, owner)


@_binders(property)
def _bind_property(t: Trace, wrapper: Value, instance: Value | None, owner: Value) -> Result:
    return wrapper if instance is None else _through_property(t, "fget", wrapper, instance)


@_binders(_TUPLE_FIELD)
def _bind_tuple_field(t: Trace, getter: Value, instance: Value | None, owner: Value) -> Value:
    if instance is None:
        return getter
    index = t.pin(t.query(_field_index, getter))
    if not cpython.is_subtype(t.type_of(instance), tuple) or index >= len(items(t, instance)):
        t.fail(_TUPLE_FIELD.__get__, getter, instance)
    return items(t, instance)[index]  # type: ignore[no-any-return]


def _field_index(getter: Any) -> int:
    return getter.__reduce__()[1][0]  # type: ignore[no-any-return]


@_binders(MemberDescriptorType, GetSetDescriptorType)
def _bind_field(t: Trace, descriptor: Value, instance: Value | None, owner: Value) -> Result | None:
    if instance is None:
        return descriptor
    if (reader := readers.get(descriptor.obj)) is not None:
        t.pin(descriptor)
        return reader(t, instance)  # type: ignore[no-any-return]
    name = _field_name(t, descriptor, instance)
    if name == "__dict__":
        return fields.instance_dict(t, instance)
    if is_literal_type(type(instance.obj)):
        return fold(t, getattr, [instance, const(name)])
    _require_transparent(descriptor.obj)
    return fields.read(t, instance, name)


def _field_name(t: Trace, descriptor: Value, instance: Value) -> str:
    name: str = descriptor.obj.__name__
    if cpython.is_immutable(descriptor.obj.__objclass__):
        t.pin(descriptor)
    elif not descriptor.known:
        t.pin(t.query(_name_of, descriptor))  # holding the descriptor would keep its class alive
    if cpython.class_attribute(t.type_of(instance), name) is not descriptor.obj:
        raise reasons.OPAQUE_OBJECT(what=f"the overridden attribute {name!r}")
    return name


_name_of = operator.attrgetter("__name__")


def _require_transparent(descriptor: Any) -> None:
    stored = issubclass(descriptor.__objclass__, _TRANSPARENT) and descriptor.__name__ != "__isabstractmethod__"
    if type(descriptor) is GetSetDescriptorType and not stored:
        raise reasons.OPAQUE_OBJECT(what=descriptor.__qualname__)


def _set_field(t: Trace, descriptor: Value, instance: Value, value: Value | None = None, /) -> Result:
    if value is not None and (writer := writers.get(descriptor.obj)) is not None:
        t.pin(descriptor)
        return writer(t, instance, value)  # type: ignore[no-any-return]
    name = _field_name(t, descriptor, instance)
    _require_transparent(descriptor.obj)
    if name in ("__dict__", "args") or cpython.is_instance(instance.obj, type) or is_literal_type(type(instance.obj)):
        raise reasons.OPAQUE_OBJECT(what=f"an assignment to {descriptor.obj.__qualname__}")
    in_c = cpython.is_immutable(descriptor.obj.__objclass__)
    if value is None and in_c:
        raise reasons.OPAQUE_OBJECT(what=f"the deletion of {descriptor.obj.__qualname__}")  # it may only be reset
    if value is None:
        fields.read(t, instance, name)
    elif in_c:
        t.type_of(value)  # the setter may check it
    if name == "__cause__":
        fields.with_fields(instance, __suppress_context__=const(True))
    fields.write(t, instance, name, value)
    return const(None)


models.add(
    [vars(cls)[name] for cls in (MemberDescriptorType, GetSetDescriptorType) for name in ("__set__", "__delete__")],
    _set_field,
)


def _through_property(t: Trace, accessor: str, wrapper: Value, *operands: Value) -> Result:
    function = fields.get(t, wrapper, accessor)
    if t.is_(function, None):
        t.fail(
            vars(property)[{"fget": "__get__", "fset": "__set__", "fdel": "__delete__"}[accessor]], wrapper, *operands
        )
    return call(t, function, operands) if accessor == "fget" else apply(t, protocols.discard, function, *operands)


@models(vars(property)["__set__"])
def _set_property(t: Trace, wrapper: Value, instance: Value, value: Value, /) -> Result:
    return _through_property(t, "fset", wrapper, instance, value)


@models(vars(property)["__delete__"])
def _delete_property(t: Trace, wrapper: Value, instance: Value, /) -> Result:
    return _through_property(t, "fdel", wrapper, instance)


def _explicit_get(binder: Callable[..., Result | None]) -> Callable[..., Result]:
    def get(t: Trace, descriptor: Value, instance: Value, owner: Value | None = None, /) -> Result:
        target = None if t.is_(instance, None) else instance
        found = binder(t, descriptor, target, owner or t.class_of(instance))
        if found is None:
            t.fail(type(descriptor.obj).__get__, descriptor, instance)
        return found

    return get


for _cls in (
    FunctionType,
    property,
    staticmethod,
    classmethod,
    MemberDescriptorType,
    GetSetDescriptorType,
    PYBIND_METHOD,
    *C_METHODS,
):
    models.add([vars(_cls)["__get__"]], _explicit_get(_binders.get(_cls)))


@readers(vars(object)["__class__"])
def _read_class(t: Trace, instance: Value) -> Value:
    return t.class_of(instance)


@readers(vars(CellType)["cell_contents"])
def _read_cell(t: Trace, cell: Value) -> Value:
    return fields.read_cell(t, cell) or t.fail(getattr, cell, const("cell_contents"))
