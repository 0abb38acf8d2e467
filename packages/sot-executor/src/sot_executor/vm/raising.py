"""Exceptions in translated code: raising them, and finding their handlers."""

from __future__ import annotations

from types import FunctionType

from sot_executor import cpython
from sot_executor.bytecode.program import Program
from sot_executor.resume.frame import Frame
from sot_executor.resume.real_frames import add_traceback, site
from sot_executor.trace import fields
from sot_executor.trace.sequences import new_tuple
from sot_executor.trace.trace import Trace
from sot_executor.trace.value import Thrown, Value, const
from sot_executor.vm import generators


def new_error(t: Trace, cls: type[BaseException], *args: Value) -> Value:
    """An instance of a built-in exception that does nothing with its arguments but keep them."""
    error = fields.with_fields(t.make(cls, *args), args=new_tuple(t, args))
    return fields.with_fields(error, value=args[0] if args else const(None)) if cls is StopIteration else error


def throw(t: Trace, cls: type[BaseException], message: str) -> Thrown:
    return Thrown(new_error(t, cls, const(message)))


def handled(t: Trace) -> Value:
    """What `sys.exception()` gives."""
    for frame in reversed(t.frames):
        if frame.running and not t.is_(frame.running.handled, None):
            return frame.running.handled
    return t.handled


def swap_handled(t: Trace, error: Value) -> Value:
    """Each generator has a place of its own for this, which the frames that it calls share."""
    for frame in reversed(t.frames):
        if frame.running:
            previous, frame.running = frame.running.handled, frame.running._replace(handled=error)
            return previous
    previous, t.handled = t.handled, error
    return previous


def begin(t: Trace, error: Value) -> None:
    """What `raise` does before the search for a handler."""
    context = handled(t)
    untouched = error.is_fresh and "__context__" not in fields.fields_of(error)
    if context is not error and (untouched or not t.is_(context, None)):
        fields.with_fields(error, __context__=context)
    t.edit(error, cpython.chain, error, context)
    if t.frames:
        _note(t, error, t.frames[-1])


def unwind(t: Trace, error: Value) -> Value | None:
    """Pop frames until one catches `error`. If none does, return what the caller is to get."""
    while t.frames and not t.frames[-1].catch(error, const):
        if running := t.frames.pop().running:
            generators.finish(t, running.shell)
            if isinstance(error.obj, StopIteration):
                error = _leaving_generator(t, error)
        if t.frames:
            _note(t, error, t.frames[-1])
    return None if t.frames else error


def _leaving_generator(t: Trace, stop: Value) -> Value:
    error = new_error(t, RuntimeError, const("generator raised StopIteration"))
    for name in ("__cause__", "__context__"):
        fields.write(t, error, name, stop)
    return error


def _note(t: Trace, error: Value, frame: Frame[Value]) -> None:
    if not frame.program.hidden:
        t.edit(error, _passed_through, error, frame.function, const(frame.program), const(frame.pc))
        fields.with_fields(error, __traceback__=t.make(vars(BaseException)["__traceback__"].__get__, error))


def _passed_through(error: BaseException, function: FunctionType, program: Program, pc: int) -> None:
    add_traceback(error, site(function, program, pc))
