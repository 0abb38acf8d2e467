"""Hiding emulated iterators from the program: one that is stored, inspected or passed on is materialised."""

from __future__ import annotations

from collections.abc import Iterable

from sot_executor.base import cpython, reasons
from sot_executor.capture.polyfills.iterators import EmulatedIterator, materialise
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Statement, Value


def expose(t: Trace, *values: Value) -> None:
    """The program is about to do more with these than iterate over them."""
    for value in values:
        if issubclass(type(value.obj), EmulatedIterator) and _can_materialise(t, value):
            if not value.is_new:
                raise reasons.OPAQUE_OBJECT(what="this use of an iterator that was made before a graph break")
            real = _real(t, value)
            former = Value(value.obj, value.origin)
            former.fields = value.fields  # the generators that it draws on must stay alive
            value.obj, value.origin, value.fields = real.obj, real.origin, {"<emulated>": former}


def replace(t: Trace, values: Iterable[Value]) -> list[Value]:
    """As `expose`, when the translation is over. The real iterators are returned, and put in the frames."""
    values = list(values)
    real = {value: _real(t, value) for value in values if _can_materialise(t, value)}
    for frame in t.frames if real else ():
        frame.slots = [real.get(value, value) for value in frame.slots]
        frame.stack = [real.get(value, value) for value in frame.stack]
    return [real.get(value, value) for value in values]


def _can_materialise(t: Trace, value: Value) -> bool:
    """An iterator whose `advance` is running has no state that the real one could take over."""
    return cpython.is_instance(value.obj, EmulatedIterator) and not any(
        frame.program.hidden and frame.slots[0] is value for frame in t.frames
    )


def _real(t: Trace, value: Value) -> Value:
    t.type_of(value)
    real = t.make(materialise, value)
    assert isinstance(real.origin, Statement)
    # Whatever still holds the emulated iterator must learn of the real one, even if nothing else needs that.
    (value.origin.edits if isinstance(value.origin, Statement) else t.effects).append(real.origin)
    return real
