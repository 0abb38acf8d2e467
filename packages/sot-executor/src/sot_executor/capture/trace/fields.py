"""What C code keeps inside an object: its `__dict__`, its slots, and the contents of a cell."""

from __future__ import annotations

import threading
from types import CellType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

from sot_executor.base import cpython, reasons
from sot_executor.capture.trace import increments
from sot_executor.capture.trace.literals import is_literal, is_literal_type
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_guards import MISSING, Attr, CellContents, InstanceDict, Is, IsNot, Source

_CONTENTS = "cell_contents"
_PLAIN, _TRUE = "<plain>", "<true>"
_C_FIELDS = cpython.Types(GetSetDescriptorType, MemberDescriptorType)
_LOCAL_GETATTRIBUTE = vars(threading.local)["__getattribute__"]
_TO_PLAIN = {int: int.__int__, float: float.__float__, str: str.__str__}


def fields_of(value: Value) -> dict[str, Value | None]:
    if value.fields is None:
        value.fields = {}
    return value.fields


def with_fields(value: Value, /, **known: Value | None) -> Value:
    """Note which values a new object holds in its fields, so that they stay symbolic when read back."""
    if value.fields is None:
        value.fields = known
    else:
        value.fields.update(known)
    return value


def read(t: Trace, value: Value, name: str) -> Value | None:
    """An attribute that the type of `value` gets from a pure C descriptor; None if it is unset."""
    known = fields_of(value)
    if name not in known:
        try:
            found = object.__getattribute__(value.obj, name)
        except AttributeError:
            found = MISSING
        if not value.is_new:
            known[name] = _tracked(t, Attr(value.source, name), found, may_be_unset=_is_slot(value, name))
        elif found is MISSING or is_literal(found):
            known[name] = None if found is MISSING else const(found)
        else:
            raise reasons.OPAQUE_OBJECT(what=f"the attribute {name!r} of a new {cpython.name_of(type(value.obj))}")
    return known[name]


def get(t: Trace, value: Value, name: str) -> Value:
    """As `read`, for an attribute that is always there."""
    found = (value.fields and value.fields.get(name)) or read(t, value, name)
    assert found is not None
    return found


def instance_dict(t: Trace, value: Value) -> Value | None:
    known = value.fields or fields_of(value)
    if "__dict__" not in known:
        known["__dict__"] = _find_dict(t, value)
    return known["__dict__"]


def _find_dict(t: Trace, value: Value) -> Value | None:
    cls = t.type_of(value)
    if cpython.is_subtype(cls, threading.local):
        found = t.query(_LOCAL_GETATTRIBUTE, value, const("__dict__"))
    elif not cpython.dict_offset_of(cls):
        return None
    elif cpython.is_subtype(cls, type) or type(cpython.class_attribute(cls, "__dict__")) not in _C_FIELDS:
        raise reasons.OPAQUE_OBJECT(what=f"the `__dict__` of a {cpython.name_of(cls)}")
    elif value.is_new:
        return t.member(
            value, object.__getattribute__(value.obj, "__dict__"), object.__getattribute__, const("__dict__")
        )
    else:
        found = t.track(InstanceDict(value.source), object.__getattribute__(value.obj, "__dict__"))
    if type(found.obj) is dict:
        found.typed = True  # or as good as: attribute access never looks at the type of the dict
    return found


def new_cell(t: Trace, contents: Value | None) -> Value:
    cell = t.make(CellType) if contents is None else t.make(CellType, contents)
    return with_fields(cell, cell_contents=contents)


def read_cell(t: Trace, cell: Value) -> Value | None:
    known = fields_of(cell)
    if _CONTENTS not in known:
        try:
            found = cell.obj.cell_contents
        except ValueError:
            found = MISSING
        known[_CONTENTS] = _tracked(t, CellContents(cell.source), found, may_be_unset=True)
    return known[_CONTENTS]


def write(t: Trace, target: Value, name: str, value: Value | None) -> None:
    """Set an attribute that a plain C descriptor stores; None deletes it."""
    if value is None:
        t.edit(target, vars(object)["__delattr__"], target, const(name))
    elif not increments.try_store(t, target, increments.add_to_field, const(name), fields_of(target).get(name), value):
        t.edit(target, set_field, target, const(name), value)
    fields_of(target)[name] = value


def write_cell(t: Trace, cell: Value, value: Value | None) -> None:
    write(t, cell, _CONTENTS, value)


def plain(t: Trace, value: Value) -> Value:
    """For an instance of a subclass of int, float or str, the plain value; otherwise `value`."""
    cls = t.type_of(value)
    if is_literal_type(cls) or not issubclass(cls, (int, float, str)):
        return value
    base = next(base for base in _TO_PLAIN if issubclass(cls, base))
    return get(t, value, _PLAIN) if value.is_new else t.query(_TO_PLAIN[base], value)


def with_plain(value: Value, base_value: Value) -> Value:
    fields_of(value)[_PLAIN] = base_value
    return value


def known_to_be_true(value: Value) -> Value:
    fields_of(value)[_TRUE] = None
    return value


def is_known_to_be_true(value: Value) -> bool:
    return value.fields is not None and _TRUE in value.fields


def set_field(target: object, name: str, value: object) -> None:
    cpython.class_attribute(type(target), name).__set__(target, value)


def _is_slot(value: Value, name: str) -> bool:
    return cpython.is_heap_type(cpython.class_attribute(type(value.obj), name).__objclass__)


def _tracked(t: Trace, source: Source, found: Any, may_be_unset: bool) -> Value | None:
    if found is MISSING:
        t.assume(Is(source, MISSING))
        return None
    if may_be_unset:
        t.assume(IsNot(source, MISSING))
    return t.track(source, found)
