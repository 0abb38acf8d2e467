"""Exceptions in translated code: raising them, and finding their handlers."""

from __future__ import annotations

from types import FunctionType

from sot_executor.base import cpython
from sot_executor.capture.bytecode.frame import Frame
from sot_executor.capture.bytecode.program import Program
from sot_executor.capture.resume.real_frames import add_traceback, site
from sot_executor.capture.trace import fields
from sot_executor.capture.trace.sequences import new_tuple
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Thrown, Value, const
from sot_executor.capture.vm import generators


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


def handled_object(t: Trace) -> BaseException | None:
    """As `handled`, for this call alone, and so with no guard."""
    places = [t.handled, *(frame.running.handled for frame in t.frames if frame.running)]
    return next((place.obj for place in reversed(places) if place.obj is not None), None)


def swap_handled(t: Trace, error: Value) -> Value:
    """Set the exception being handled. Each generator has its own, which the frames that it calls share."""
    for frame in reversed(t.frames):
        if frame.running:
            previous, frame.running = frame.running.handled, frame.running._replace(handled=error)
            return previous
    previous, t.handled = t.handled, error
    return previous


def begin(t: Trace, error: Value, context: Value) -> None:
    """What `raise` does before the search for a handler."""
    untouched = error.is_new and "__context__" not in fields.fields_of(error)
    if context is not error and (untouched or not t.is_(context, None)):
        if not untouched:
            _break_cycle(t, error, context)
        fields.with_fields(error, __context__=context)
    t.edit(error, cpython.chain, error, context)
    if t.frames:
        _note(t, error, t.frames[-1])


def _break_cycle(t: Trace, error: Value, link: Value) -> None:
    """An exception that is raised again leaves the chain of contexts that it was in."""
    seen = set()
    while link not in seen and t.type_of(link) is not type(None):
        seen.add(link)
        if (earlier := fields.get(t, link, "__context__")) is error:
            fields.write(t, link, "__context__", const(None))
            return
        link = earlier


def unwind(t: Trace, error: Value) -> Value | None:
    """Pop frames until one catches `error`. If none does, return what the caller is to get."""
    while t.frames and not t.frames[-1].catch(error, const):
        if running := t.frames.pop().running:
            generators.finish(t, running.generator)
            if cpython.is_instance(error.obj, StopIteration):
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
        fields.with_fields(error, __traceback__=t.make(cpython.traceback_of, error))


def _passed_through(error: BaseException, function: FunctionType, program: Program, pc: int) -> None:
    add_traceback(error, site(function, program, pc))
