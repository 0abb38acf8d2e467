"""The items of lists, tuples and deques: a twin of the real container, holding values."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from sot_executor.base import cpython, reasons
from sot_executor.capture.polyfills.opcodes import build_list, build_tuple
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_guards import Call, Item, Length, LengthIs

MAX_ITEMS = 100_000


@dataclass(slots=True)
class Unread:
    """A list from outside that has at most been appended to, which needs no guard on its length."""

    appended: list[Value] = field(default_factory=list)


def storage_of(cls: type) -> Any:
    """The built-in sequence type that holds the items of a `cls`, or None."""
    return next((base for base in (tuple, list, deque) if cpython.is_subtype(cls, base)), None)


def new_tuple(t: Trace, members: Iterable[Value]) -> Value:
    twin = list(members)
    return t.make(build_tuple, *twin, parts=twin)


def new_list(t: Trace, members: Iterable[Value]) -> Value:
    twin = list(members)
    return t.make(build_list, *twin, parts=twin)


def is_unread(value: Value) -> bool:
    return value.parts is None or isinstance(value.parts, Unread)


def items(t: Trace, sequence: Value) -> Any:
    """The twin: a list of values, or for a deque, a deque. Change it as the real one changes."""
    if not is_unread(sequence):
        return sequence.parts
    storage = storage_of(t.type_of(sequence))
    appended = sequence.parts.appended if sequence.parts else []
    count = storage.__len__(sequence.obj) - len(appended)
    if count > MAX_ITEMS:
        raise reasons.OPAQUE_OBJECT(what=f"a sequence of {count} items")
    originals = list(storage.__iter__(sequence.obj))[:count]
    if sequence.known and storage is tuple and type(sequence.obj) is tuple:
        twin = [t.fixed(item) for item in originals]
    else:
        t.assume(LengthIs(sequence.source, count))
        base = Call(_deque_items, (sequence.source,)) if storage is deque else sequence.source
        twin = [t.track(Item(base, index), item) for index, item in enumerate(originals)]
    twin += appended
    if storage is deque:
        twin = deque(twin, t.pin(t.query(_deque_limit, sequence)))  # type: ignore[assignment]
    sequence.parts = twin
    return twin


def length(t: Trace, sequence: Value) -> Value:
    if is_unread(sequence) and not sequence.known and not (sequence.parts and sequence.parts.appended):
        sequence.parts = Unread()
        return t.track(Length(sequence.source), storage_of(type(sequence.obj)).__len__(sequence.obj))
    return const(len(items(t, sequence)))


def _deque_items(queue: deque[Any]) -> tuple[Any, ...]:
    return tuple(deque.__iter__(queue))


_deque_limit = vars(deque)["maxlen"].__get__
