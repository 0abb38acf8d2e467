"""Reading and writing a frame's slots, cells and globals."""

from __future__ import annotations

import functools

from sot_executor.base import reasons
from sot_executor.capture.bytecode.frame import NULL, Frame
from sot_executor.capture.bytecode.program import Program
from sot_executor.capture.trace import fields, mappings
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Thrown, Value
from sot_executor.capture.vm import emulated_iterators
from sot_executor.capture.vm.raising import throw


def read_slot(t: Trace, frame: Frame[Value], slot: int) -> Value:
    if frame.slots[slot] is NULL:
        raise _unbound(t, frame, slot)
    return frame.slots[slot]


def new_cell(t: Trace, program: Program, contents: Value) -> Value:
    if contents is NULL:
        return fields.new_cell(t, None)
    if not program.hidden:
        emulated_iterators.expose(t, contents)
    return fields.new_cell(t, contents)


def read_cell(t: Trace, frame: Frame[Value], slot: int) -> Value:
    contents = fields.read_cell(t, frame.slots[slot])
    if contents is None:
        raise _unbound(t, frame, slot)
    return contents


def namespace(t: Trace, frame: Frame[Value], name: str = "__globals__") -> Value:
    known = frame.function.fields
    found = (known and known.get(name)) or fields.get(t, frame.function, name)
    if (type(found.obj) if found.typed else t.type_of(found)) is not dict:
        raise reasons.UNSUPPORTED_CODE(what=f"code whose {name} is not a plain dict")
    return found


def read_global(t: Trace, frame: Frame[Value], name: str) -> Value:
    if frame.program.hidden:
        function = frame.function.obj
        return t.fixed(function.__globals__[name] if name in function.__globals__ else function.__builtins__[name])
    found = mappings.get_named(t, namespace(t, frame), name)
    found = found or mappings.get_named(t, namespace(t, frame, "__builtins__"), name)
    if found is None:
        raise undefined(t, name, f"name {name!r} is not defined")
    return found


def undefined(t: Trace, name: str, message: str) -> Thrown:
    return Thrown(t.make(functools.partial(NameError, message, name=name)))


def _unbound(t: Trace, frame: Frame[Value], slot: int) -> Thrown:
    names = frame.program.slot_names
    problem = f"variable {names[slot]!r} where it is not associated with a value"
    if slot < len(names) - len(frame.program.code.co_freevars):
        return throw(t, UnboundLocalError, f"cannot access local {problem}")
    return undefined(t, names[slot], f"cannot access free {problem} in enclosing scope")
