"""One handler for each micro-op. A handler that needs a call made returns it to the machine."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import truth
from typing import Any, TypeAlias, TypeVar

from sot_executor.base import reasons
from sot_executor.capture.bytecode.expansions import NULL_ABOVE_CALLABLE
from sot_executor.capture.bytecode.frame import NULL, Frame
from sot_executor.capture.bytecode.program import Apply, Branch, Op
from sot_executor.capture.polyfills import opcodes
from sot_executor.capture.trace import fields, mappings
from sot_executor.capture.trace.sequences import items
from sot_executor.capture.trace.trace import NO_KEYWORDS, Trace
from sot_executor.capture.trace.value import Thrown, Value, const
from sot_executor.capture.vm import emulated_iterators, generators, raising, variables

VirtualFrame: TypeAlias = Frame[Value]


class Invoke:
    __slots__ = ("args", "callee", "kwargs")

    def __init__(self, callee: Value, args: Sequence[Value], kwargs: Mapping[str, Value] = NO_KEYWORDS) -> None:
        self.callee = callee
        self.args = args
        self.kwargs = kwargs


@dataclass(slots=True)
class Leave:
    """The frame has been popped, and its caller gets `value`."""

    value: Value


@dataclass(slots=True)
class Propagate:
    """An exception that is already under way goes on to the next handler."""

    error: Value


Request: TypeAlias = Invoke | Leave | Propagate | None
H = TypeVar("H", bound=Callable[[Trace, VirtualFrame, Any], Request])

HANDLERS: dict[Op, Callable[[Trace, VirtualFrame, Any], Request]] = {}


def handles(op: Op) -> Callable[[H], H]:
    def register(handler: H) -> H:
        if HANDLERS.setdefault(op, handler) is not handler:
            raise ValueError(f"{op.name} has two handlers")
        return handler

    return register


@handles(Op.CONST)
def push_constant(t: Trace, frame: VirtualFrame, constant: object) -> None:
    frame.stack.append(Value(constant, None))


@handles(Op.NULL)
def push_null(t: Trace, frame: VirtualFrame, _: None) -> None:
    frame.stack.append(NULL)


@handles(Op.POP)
def pop(t: Trace, frame: VirtualFrame, _: None) -> None:
    frame.stack.pop()


@handles(Op.COPY)
def copy(t: Trace, frame: VirtualFrame, depth: int) -> None:
    frame.stack.append(frame.stack[-depth])


@handles(Op.SWAP)
def swap(t: Trace, frame: VirtualFrame, depth: int) -> None:
    stack = frame.stack
    stack[-1], stack[-depth] = stack[-depth], stack[-1]


@handles(Op.SPREAD)
def spread(t: Trace, frame: VirtualFrame, _: None) -> None:
    frame.stack.extend(reversed(items(t, frame.stack.pop())))


@handles(Op.LOAD_SLOT)
def load_slot(t: Trace, frame: VirtualFrame, slot: int) -> None:
    value = frame.slots[slot]
    frame.stack.append(variables.read_slot(t, frame, slot) if value is NULL else value)


@handles(Op.TAKE_SLOT)
def take_slot(t: Trace, frame: VirtualFrame, slot: int) -> None:
    frame.stack.append(frame.slots[slot])
    frame.slots[slot] = NULL


@handles(Op.STORE_SLOT)
def store_slot(t: Trace, frame: VirtualFrame, slot: int) -> None:
    frame.slots[slot] = frame.stack.pop()


@handles(Op.DELETE_SLOT)
def delete_slot(t: Trace, frame: VirtualFrame, slot: int) -> None:
    variables.read_slot(t, frame, slot)
    frame.slots[slot] = NULL


@handles(Op.MAKE_CELL)
def make_cell(t: Trace, frame: VirtualFrame, slot: int) -> None:
    frame.slots[slot] = variables.new_cell(t, frame.program, frame.slots[slot])


@handles(Op.LOAD_CELL)
def load_cell(t: Trace, frame: VirtualFrame, slot: int) -> None:
    frame.stack.append(variables.read_cell(t, frame, slot))


@handles(Op.STORE_CELL)
def store_cell(t: Trace, frame: VirtualFrame, slot: int) -> None:
    if not frame.program.hidden:
        emulated_iterators.expose(t, frame.stack[-1])
    fields.write_cell(t, frame.slots[slot], frame.stack.pop())


@handles(Op.DELETE_CELL)
def delete_cell(t: Trace, frame: VirtualFrame, slot: int) -> None:
    variables.read_cell(t, frame, slot)
    fields.write_cell(t, frame.slots[slot], None)


@handles(Op.GLOBALS)
def push_globals(t: Trace, frame: VirtualFrame, _: None) -> None:
    frame.stack.append(variables.namespace(t, frame))


@handles(Op.LOAD_GLOBAL)
def load_global(t: Trace, frame: VirtualFrame, name: str) -> None:
    frame.stack.append(variables.read_global(t, frame, name))


@handles(Op.STORE_GLOBAL)
def store_global(t: Trace, frame: VirtualFrame, name: str) -> None:
    emulated_iterators.expose(t, frame.stack[-1])
    mappings.put(t, variables.namespace(t, frame), dict.__setitem__, const(name), frame.stack.pop())


@handles(Op.DELETE_GLOBAL)
def delete_global(t: Trace, frame: VirtualFrame, name: str) -> None:
    namespace = variables.namespace(t, frame)
    if mappings.get_named(t, namespace, name) is None:
        raise variables.undefined(t, name, f"name {name!r} is not defined")
    mappings.remove(t, namespace, dict.__delitem__, const(name))


@handles(Op.MAKE_FUNCTION)
def make_function(t: Trace, frame: VirtualFrame, flags: int) -> None:
    code, namespace = frame.stack.pop(), variables.namespace(t, frame)
    closure, annotations, kwdefaults, defaults = (
        frame.stack.pop() if flags & bit else const(None) for bit in (8, 4, 2, 1)
    )
    function = t.make(opcodes.make_function, code, namespace, defaults, kwdefaults, annotations, closure)
    builtins = variables.namespace(t, frame, "__builtins__")
    fields.with_fields(function, __code__=code, __globals__=namespace, __builtins__=builtins, __closure__=closure)
    fields.with_fields(function, __defaults__=defaults, __kwdefaults__=kwdefaults)
    function.parts = annotations  # few functions are asked for them, so they become a dict only then
    frame.stack.append(function)


@handles(Op.APPLY)
def apply(t: Trace, frame: VirtualFrame, arg: Apply) -> Invoke | None:
    stack, (function, operands, pops) = frame.stack, arg
    if function is truth and pops and stack[-1].known and type(stack[-1].obj) is bool:  # as after most comparisons
        return None
    args = []
    for operand in operands:  # before Python 3.12 a comprehension is a call
        args.append(stack[-operand] if isinstance(operand, int) else t.fixed(operand.value))  # noqa: PERF401
    if pops:
        del stack[-pops:]
    return Invoke(t.fixed(function), args)


@handles(Op.CALL)
def call(t: Trace, frame: VirtualFrame, arg: tuple[int, tuple[str, ...] | None]) -> Invoke:
    count, names = arg
    if names is None:
        names = frame.stack.pop().obj
    args = frame.pop_many(count + 2)
    if NULL in args:
        args.remove(NULL)
    callee = args.pop(0)
    if not names:
        return Invoke(callee, args)
    split = len(args) - len(names)
    return Invoke(callee, args[:split], dict(zip(names, args[split:], strict=True)))


@handles(Op.CALL_SPREAD)
def call_spread(t: Trace, frame: VirtualFrame, has_keywords: int) -> Invoke:
    keywords = frame.stack.pop() if has_keywords & 1 else None
    *pair, args = frame.pop_many(3)
    callee = pair[0] if NULL_ABOVE_CALLABLE else pair[1]
    if (cls := t.type_of(args)) is not tuple and cls is not list:
        return Invoke(t.fixed(opcodes.call_spread), [callee, args, keywords or mappings.new_dict(t, ())])
    pairs = list(mappings.pairs(t, keywords)) if keywords else []
    if pairs and any(type(key.obj) is not str for key, _ in pairs):
        raise reasons.UNSUPPORTED_CODE(what="keywords that are not plain strings")
    return Invoke(callee, list(items(t, args)), {t.pin(key): value for key, value in pairs})


@handles(Op.JUMP)
def jump(t: Trace, frame: VirtualFrame, target: int) -> None:
    frame.jump(target)


@handles(Op.BRANCH)
def branch(t: Trace, frame: VirtualFrame, arg: Branch) -> None:
    top = frame.stack[-1]
    frame.branch(arg, top.obj is arg.marker if top.known else t.is_(top, arg.marker))


@handles(Op.RETURN)
def return_value(t: Trace, frame: VirtualFrame, _: None) -> Leave:
    value, running = frame.stack.pop(), frame.running
    if running is None:
        t.frames.pop()
        if frame.on_return:
            frame.on_return(value)
        return Leave(value)
    stop = running.default is NULL and raising.new_error(t, StopIteration, *([] if t.is_(value, None) else [value]))
    generators.finish(t, running.generator)
    t.frames.pop()
    if stop:
        raise Thrown(stop)
    return Leave(running.default)


@handles(Op.YIELD)
def yield_value(t: Trace, frame: VirtualFrame, _: None) -> Leave:
    value = frame.stack.pop()
    generators.suspend(t, t.frames.pop())
    return Leave(value)


@handles(Op.RAISE)
def raise_error(t: Trace, frame: VirtualFrame, _: None) -> None:
    error = frame.stack.pop()
    t.type_of(error)
    raise Thrown(error)


@handles(Op.RERAISE)
def reraise(t: Trace, frame: VirtualFrame, _: None) -> Propagate:
    t.type_of(frame.stack[-1])
    return Propagate(frame.stack.pop())


@handles(Op.RAISE_HANDLED)
def raise_handled(t: Trace, frame: VirtualFrame, _: None) -> Propagate:
    error = raising.handled(t)
    if t.type_of(error) is type(None):
        raise raising.throw(t, RuntimeError, "No active exception to reraise")
    return Propagate(error)


@handles(Op.ENTER_HANDLER)
def enter_handler(t: Trace, frame: VirtualFrame, _: None) -> None:
    frame.stack.insert(-1, raising.swap_handled(t, frame.stack[-1]))


@handles(Op.LEAVE_HANDLER)
def leave_handler(t: Trace, frame: VirtualFrame, _: None) -> None:
    raising.swap_handled(t, frame.stack.pop())


@handles(Op.LOAD_NAME)
@handles(Op.STORE_NAME)
@handles(Op.UNSUPPORTED)
def unsupported(t: Trace, frame: VirtualFrame, name: str) -> None:
    raise reasons.UNSUPPORTED_CODE(what=f"the opcode {name}")


assert HANDLERS.keys() == set(Op), "every micro-op needs a handler"
