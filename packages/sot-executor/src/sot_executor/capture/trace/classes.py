"""Guarded reads and writes of classes' attributes, and subclass tests."""

from __future__ import annotations

from types import FunctionType
from typing import Any

from sot_executor.base import cpython
from sot_executor.capture import polyfills
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_guards import MISSING, ClassAttr, Is, IsNot


def lookup(t: Trace, cls: type, name: str) -> Value | None:
    """What `cls`, which guards have determined, or one of its bases holds under `name`."""
    try:
        return t.class_attributes[id(cls), name]
    except KeyError:
        pass
    written = name in t.class_writes or id(cls) in t.new_classes
    found = lookup_among(t, cpython.mro_of(cls), name) if written else _read(t, cls, name)
    t.class_attributes[id(cls), name] = found
    return found


def lookup_among(t: Trace, classes: tuple[type, ...], name: str) -> Value | None:
    """Search the classes' own namespaces, one by one."""
    for cls in classes:
        if written := t.class_writes.get(name, {}).get(id(cls)) or t.new_classes.get(id(cls), {}).get(name):
            return written
        if _is_trusted(cls) or id(cls) in t.new_classes:
            found = _own_attribute(cls, name)
            if found is not MISSING:
                return t.fixed(found)
        elif not t.is_(value := t.query(_own_attribute, t.fixed(cls), const(name)), MISSING):
            return value
    return None


def store(t: Trace, cls: Value, name: str, value: Value) -> None:
    t.edit(cls, type.__setattr__, cls, const(name), value)
    t.class_writes.setdefault(name, {})[id(cls.obj)] = value
    for key in [key for key in t.class_attributes if key[1] == name]:
        del t.class_attributes[key]


def inherits(t: Trace, cls: type, name: str, *owners: type) -> bool:
    """Whether `cls` has under `name` just what one of the built-in `owners` has."""
    found = lookup(t, cls, name)
    return found is not None and any(t.is_(found, cpython.class_attribute(owner, name)) for owner in owners)


def is_subclass(t: Trace, cls: type, base: type) -> bool:
    key = (id(cls), id(base))
    if key not in t.subclasses:
        t.subclasses[key] = (_test_subclass(t, cls, base), cls, base)
    return t.subclasses[key][0]


def _test_subclass(t: Trace, cls: type, base: type) -> bool:
    settled = (not cpython.is_heap_type(each) or id(each) in t.new_classes for each in (cls, base))
    if cls is base or any(settled):
        return cpython.is_subtype(cls, base)
    # Assignment to `__bases__` can change the answer.
    return bool(t.pin(t.query(vars(type)["__subclasscheck__"], t.fixed(base), t.fixed(cls))))


def _read(t: Trace, cls: type, name: str) -> Value | None:
    found = cpython.class_attribute(cls, name)
    if all(map(_is_trusted, cpython.mro_of(cls))):
        return None if found is MISSING else t.fixed(found)
    source = ClassAttr(t.fixed(cls).source, name)
    t.assume(Is(source, MISSING) if found is MISSING else IsNot(source, MISSING))
    return None if found is MISSING else t.track(source, found)


def _is_trusted(cls: type) -> bool:
    if cpython.is_immutable(cls):
        return True
    method = cpython.namespace_of(cls).get("__next__")
    return type(method) is FunctionType and polyfills.owns(method.__code__)


def _own_attribute(cls: type, name: str) -> Any:
    return cpython.namespace_of(cls).get(name, MISSING)
