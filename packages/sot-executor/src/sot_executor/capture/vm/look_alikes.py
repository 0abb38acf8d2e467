"""Keeping look-alike iterators out of sight: one that is stored, inspected or handed over becomes the real thing."""

from __future__ import annotations

from collections.abc import Iterable

from sot_executor.base import cpython, reasons
from sot_executor.capture.polyfills.iterators import Advancing, become_real
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Statement, Value


def expose(t: Trace, *values: Value) -> None:
    """The program is about to do more with these than iterate over them."""
    for value in values:
        if _can_become_real(t, value):
            if not value.is_fresh:
                raise reasons.OPAQUE_OBJECT(what="this use of an iterator that was made before a graph break")
            real = _real(t, value)
            former = Value(value.obj, value.origin)
            former.fields = value.fields  # the generators that it draws on must stay alive
            value.obj, value.origin, value.fields = real.obj, real.origin, {"<look-alike>": former}


def replace(t: Trace, values: Iterable[Value]) -> list[Value]:
    """As `expose`, when the translation is over. What stands for `values` is returned, and put in the frames."""
    values = list(values)
    real = {value: _real(t, value) for value in values if _can_become_real(t, value)}
    for frame in t.frames if real else ():
        frame.slots = [real.get(value, value) for value in frame.slots]
        frame.stack = [real.get(value, value) for value in frame.stack]
    return [real.get(value, value) for value in values]


def _can_become_real(t: Trace, value: Value) -> bool:
    """One that is in the middle of a step has no state that the real one could take over."""
    return cpython.is_instance(value.obj, Advancing) and not any(
        frame.program.hidden and frame.slots[0] is value for frame in t.frames
    )


def _real(t: Trace, value: Value) -> Value:
    t.type_of(value)
    real = t.make(become_real, value)
    assert isinstance(real.origin, Statement)
    # Whatever still holds the look-alike must learn of the real one, even if nothing else needs that.
    (value.origin.edits if isinstance(value.origin, Statement) else t.effects).append(real.origin)
    return real
