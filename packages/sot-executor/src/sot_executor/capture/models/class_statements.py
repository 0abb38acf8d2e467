"""`class` statements whose bodies only define methods and constants."""

from __future__ import annotations

import builtins
from types import FunctionType

from sot_executor.base import cpython, reasons
from sot_executor.capture.bytecode.frame import Frame
from sot_executor.capture.bytecode.program import Op
from sot_executor.capture.polyfills import opcodes
from sot_executor.capture.trace import classes, fields, mappings
from sot_executor.capture.trace.sequences import new_tuple
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_executor.capture.vm import variables
from sot_executor.capture.vm.calls import enter
from sot_executor.capture.vm.handlers import HANDLERS, Invoke
from sot_executor.capture.vm.registry import models

# A class body has a namespace in place of slots, so it cannot be resumed: it is run whole, or not at all.
_HARMLESS = frozenset({Op.CONST, Op.LOAD_SLOT, Op.COPY, Op.MAKE_FUNCTION})
_PLAIN_MEMBERS = cpython.Types(FunctionType, str, int, float, bool, tuple, type(None))
_WRAPPED_BY_TYPE = frozenset({"__new__", "__init_subclass__", "__class_getitem__", "__slots__"})


def _too_much() -> reasons.Stop:
    return reasons.OPAQUE_OBJECT(what="a class statement that does more than define methods")


@models(builtins.__build_class__)
def build_class(t: Trace, body: Value, name: Value, /, *bases: Value) -> Value:
    plain = all(
        t.type_of(base) is type and classes.inherits(t, t.pin(base), "__init_subclass__", object) for base in bases
    )
    frame = enter(t, body, (), {})
    if not plain or not isinstance(frame, Frame):
        raise _too_much()
    namespace = _run_body(t, frame)
    cell = namespace.pop("__classcell__", None)
    if _WRAPPED_BY_TYPE & namespace.keys() or any(
        t.type_of(member) not in _PLAIN_MEMBERS for member in namespace.values()
    ):
        raise _too_much()
    members = [(const(key), value) for key, value in (*namespace.items(), *([("__classcell__", cell)] if cell else []))]
    cls = t.make(type, name, new_tuple(t, bases), mappings.new_dict(t, members))
    del namespace["__qualname__"]
    t.adopt_class(cls, namespace)
    if cell:
        fields.write_cell(t, cell, cls)
    return cls


def _run_body(t: Trace, frame: Frame[Value]) -> dict[str, Value]:
    namespace: dict[str, Value] = {}
    for instr in frame.program.instrs:
        if instr.op is Op.RETURN:
            break
        if instr.op is Op.STORE_NAME:
            namespace[instr.arg] = frame.stack.pop()
        elif instr.op is Op.LOAD_NAME:
            frame.stack.append(namespace.get(instr.arg) or variables.read_global(t, frame, instr.arg))
        elif instr.op in _HARMLESS or (instr.op is Op.APPLY and instr.arg.function is opcodes.build_tuple):
            request = HANDLERS[instr.op](t, frame, instr.arg)
            if isinstance(request, Invoke):
                frame.stack.append(new_tuple(t, request.args))
        else:
            raise _too_much()
    return namespace
