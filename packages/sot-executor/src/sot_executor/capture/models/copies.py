"""`copy.deepcopy` of plain data, such as a configuration. Anything that has a say in its copying is a graph break."""

from __future__ import annotations

import copy
import copyreg
import enum
from types import BuiltinFunctionType, FunctionType

from sot_executor.base import cpython
from sot_executor.capture.models.objects import allocate
from sot_executor.capture.trace import classes, fields, mappings
from sot_executor.capture.trace.literals import BUILTIN_LITERALS, PADDLE_LITERALS, PLACES
from sot_executor.capture.trace.sequences import items, new_list, new_tuple
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value
from sot_executor.capture.vm.calls import opaque
from sot_executor.capture.vm.registry import models

_SHARED = BUILTIN_LITERALS | (FunctionType, BuiltinFunctionType) | (cls for cls in PADDLE_LITERALS if cls not in PLACES)
_INHERITED = ("__reduce_ex__", "__reduce__", "__getstate__")
_HOOKS = ("__deepcopy__", "__setstate__", "__getattr__", "__getnewargs__", "__getnewargs_ex__", "__slots__")
_MOST_OBJECTS = 40  # which also bounds the recursion


@models(copy.deepcopy)
def deep_copy(t: Trace, original: Value, /) -> Value:
    return _Copier(t).copy(original)


class _Copier:
    def __init__(self, t: Trace) -> None:
        self._t = t
        self._copies: dict[Value, Value] = {}

    def copy(self, value: Value) -> Value:
        t, cls = self._t, self._t.type_of(value)
        if cls in _SHARED or cpython.is_subtype(cls, type) or self._is_plain_member(cls):
            return value
        if cls is tuple and all(self.copy(item) is item for item in items(t, value)):
            return value
        if value not in self._copies:
            if len(self._copies) == _MOST_OBJECTS:
                raise opaque(copy.deepcopy)
            t.rely_on_identity(value)  # what is one object in the original is one in the copy
            self._copy_dict(value) if cls is dict else self._copy_object(value, cls)
        return self._copies[value]

    def _is_plain_member(self, cls: type) -> bool:
        is_enum = cpython.is_subtype(cls, enum.Enum) and "__deepcopy__" in vars(enum.Enum)
        return is_enum and classes.inherits(self._t, cls, "__deepcopy__", enum.Enum)

    def _copy_dict(self, mapping: Value) -> None:
        self._copies[mapping] = made = mappings.new_dict(self._t, ())
        self._fill(made, mapping)

    def _fill(self, target: Value, source: Value) -> None:
        for key, value in mappings.pairs(self._t, source):
            if self.copy(key) is not key:
                raise opaque(copy.deepcopy)
            mappings.put(self._t, target, dict.__setitem__, key, self.copy(value))

    def _copy_object(self, value: Value, cls: type) -> None:
        t, base = self._t, list if cpython.is_subtype(cls, list) else object
        if cls is list:
            self._copies[value] = made = new_list(t, ())
        else:
            attributes = self._attributes_of_plain_object(value, cls, base)
            self._copies[value] = made = allocate(t, base.__new__, t.fixed(cls), parts=[] if base is list else None)
            own = fields.instance_dict(t, made)
            assert own is not None
            self._fill(own, attributes)
        if base is list:
            members = [self.copy(item) for item in items(t, value)]
            t.edit(made, list.extend, made, new_tuple(t, members))
            made.parts += members

    def _attributes_of_plain_object(self, value: Value, cls: type, base: type) -> Value:
        t, own = self._t, ("__new__", "__getattribute__", *(("__iter__", "append") if base is list else ()))
        is_plain = (type(cls) is type or classes.inherits(t, type(cls), "__hash__", object)) and (
            all(classes.inherits(t, cls, name, object) for name in _INHERITED)
            and all(classes.inherits(t, cls, name, base) for name in own)
            and not any(classes.lookup(t, cls, name) for name in _HOOKS)
            and not t.pin(t.query(copyreg.dispatch_table.__contains__, t.fixed(cls)))
        )
        attributes = fields.instance_dict(t, value) if is_plain else None
        if attributes is None or any(mappings.get_named(t, attributes, name) for name in (*_INHERITED, *_HOOKS[:2])):
            raise opaque(copy.deepcopy)
        return attributes
