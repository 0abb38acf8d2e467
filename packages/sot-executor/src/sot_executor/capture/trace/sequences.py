"""The items of lists, tuples and deques, tracked as values beside the real container."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from sot_executor.base import cpython, reasons
from sot_executor.capture.polyfills.opcodes import build_list, build_tuple
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_guards import MISSING, Call, IsNot, Item, Length, LengthIs

MAX_ITEMS = 10_000  # guarding more, one by one, would take longer than the interpreter takes over them


@dataclass(slots=True)
class Unread:
    """A sequence from outside that has at most been appended to, which needs no guard on its length."""

    count: int  # of its items before the call
    evictable: tuple[Any, ...] | None  # those items, if it is a deque from which appending can evict them
    appended: deque[Value]


def storage_of(cls: type) -> Any:
    """The built-in sequence type that holds the items of a `cls`, or None."""
    for base in (tuple, list, deque):
        if issubclass(cls, base):
            return base
    return None


def new_tuple(t: Trace, members: Iterable[Value]) -> Value:
    tracked = list(members)
    return t.make(build_tuple, *tracked, parts=tracked)


def new_list(t: Trace, members: Iterable[Value]) -> Value:
    tracked = list(members)
    return t.make(build_list, *tracked, parts=tracked)


def is_unread(value: Value) -> bool:
    return value.parts is None or isinstance(value.parts, Unread)


def unread(t: Trace, sequence: Value) -> Unread:
    if sequence.parts is None:
        obj, storage = sequence.obj, storage_of(t.type_of(sequence))
        limit = _limit(t, sequence)
        sequence.parts = Unread(storage.__len__(obj), None if limit is None else _deque_items(obj), deque(maxlen=limit))
    parts: Unread = sequence.parts
    return parts


def appendable(t: Trace, sequence: Value) -> Any:
    """The list or deque that takes the values of items that are about to be appended."""
    return unread(t, sequence).appended if is_unread(sequence) else sequence.parts


def items(t: Trace, sequence: Value) -> Any:
    """All the items: a list of values, or for a deque, a deque. Change it as the real one changes."""
    if type(sequence.parts) is list or not is_unread(sequence):
        return sequence.parts
    storage, parts = storage_of(t.type_of(sequence)), unread(t, sequence)
    if parts.count > MAX_ITEMS:
        raise reasons.OPAQUE_OBJECT(what=f"a sequence of {parts.count} items")
    originals = list(storage.__iter__(sequence.obj))[: parts.count] if parts.evictable is None else parts.evictable
    if sequence.known and type(sequence.obj) is tuple:
        tracked = [t.fixed(item) for item in originals]
    elif storage is list and t.profile.keeps_changing(sequence.source, parts.count):
        raise reasons.OPAQUE_OBJECT(what="a list whose length keeps changing")
    else:
        t.assume(LengthIs(sequence.source, parts.count))
        base = Call(_deque_items, (sequence.source,)) if storage is deque else sequence.source
        tracked = [t.track(Item(base, index), item) for index, item in enumerate(originals)]
    tracked += parts.appended
    sequence.parts = deque(tracked, _limit(t, sequence)) if storage is deque else tracked
    return sequence.parts


def length(t: Trace, sequence: Value) -> Value:
    if not is_unread(sequence) or sequence.known:
        return const(len(items(t, sequence)))
    parts = unread(t, sequence)
    total = t.symbols.plus(t.track(Length(sequence.source), parts.count), len(parts.appended))
    if parts.evictable is None:
        return total
    return t.symbols.value_of(t.symbols.minimum(t.symbols.size_of(total), _deque_limit(sequence.obj)))


def has_grown(t: Trace, sequence: Value) -> bool:
    """Whether it is an unread list or deque that has had another length, as a log has."""
    if not is_unread(sequence) or sequence.known or cpython.is_instance(sequence.obj, tuple):
        return False
    return t.profile.has_varied((sequence.source, "length"), unread(t, sequence).count)


def item_at(t: Trace, sequence: Value, index: int) -> Value | None:
    """An item of an unread sequence, with no guard on the length; None if that is not possible."""
    parts = unread(t, sequence)
    added = len(parts.appended)
    if (parts.evictable is not None and added) or not -parts.count - added <= index < parts.count:
        return None
    if -added <= index < 0:
        return parts.appended[index]
    source = Item(sequence.source, index + added if index < 0 else index)
    t.assume(IsNot(source, MISSING))
    return t.track(source, storage_of(type(sequence.obj)).__getitem__(sequence.obj, index))


def _limit(t: Trace, sequence: Value) -> int | None:
    return t.pin(t.query(_deque_limit, sequence)) if cpython.is_instance(sequence.obj, deque) else None


def _deque_items(queue: deque[Any]) -> tuple[Any, ...]:
    return tuple(deque.__iter__(queue))


_deque_limit = vars(deque)["maxlen"].__get__
