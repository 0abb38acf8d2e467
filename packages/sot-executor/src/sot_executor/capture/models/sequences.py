"""Lists, tuples, deques and `paddle.Size`. Each change is made both to the real object and to its tracked items."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from sot_executor.base import cpython, reasons
from sot_executor.capture.models.objects import allocate
from sot_executor.capture.models.scalars import compute
from sot_executor.capture.polyfills import containers, functions, opcodes, primitives, protocols
from sot_executor.capture.trace import classes, fields, increments
from sot_executor.capture.trace.folding import freeze
from sot_executor.capture.trace.literals import BUILTIN_LITERALS, PADDLE_LITERALS, is_literal_type
from sot_executor.capture.trace.paddle_size import SHAPES_ARE_LISTS, Size
from sot_executor.capture.trace.sequences import (
    MAX_ITEMS,
    appendable,
    has_grown,
    is_unread,
    item_at,
    items,
    length,
    new_list,
    new_tuple,
    storage_of,
    unread,
)
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_executor.capture.vm.calls import C_METHODS, apply, enter, opaque, refuse_opaque_iterator
from sot_executor.capture.vm.registry import Model, Result, consumers, methods, models, substitutes

_SEQUENCES = (list, tuple, deque, Size)
_COMPARED_IN_C = BUILTIN_LITERALS | PADDLE_LITERALS


def new_size(t: Trace, members: list[Value]) -> Value:
    return new_list(t, members) if SHAPES_ARE_LISTS else t.make(Size, new_list(t, members), parts=members)


_BUILDERS: dict[type, Callable[[Trace, list[Value]], Value]] = {list: new_list, tuple: new_tuple, Size: new_size}


def known_items(t: Trace, iterable: Value) -> list[Value] | None:
    """All the items at once, if iterating would give just what is stored."""
    cls = t.type_of(iterable)
    if cls is tuple or cls is list:
        return list(items(t, iterable))
    storage = storage_of(cls)
    refuse_opaque_iterator(iterable)
    plain = storage and classes.inherits(t, cls, "__iter__", storage) and not _measures_itself(t, cls)
    return list(items(t, iterable)) if plain else None


def _measures_itself(t: Trace, cls: type) -> bool:
    """Whether asking for its length can run Python code."""
    if cpython.is_immutable(cls):
        return False
    method = classes.lookup(t, cls, "__len__") or classes.lookup(t, cls, "__length_hint__")
    return method is not None and t.type_of(method) not in C_METHODS


@models(primitives.ask_length)
def ask_length(t: Trace, iterable: Value) -> Result:
    return apply(t, protocols.guess_length, iterable) if _measures_itself(t, t.type_of(iterable)) else const(None)


def _position(t: Trace, key: Value) -> Value:
    key = fields.plain(t, key)
    if type(key.obj) is not slice and not is_literal_type(type(key.obj)):
        raise reasons.OPAQUE_OBJECT(what=f"a {cpython.name_of(type(key.obj))} as an index")
    freeze(t, key)
    return key


models.add([opcodes.build_tuple, primitives.row_of], lambda t, /, *members: new_tuple(t, members))
models.add([opcodes.build_list], lambda t, /, *members: new_list(t, members))
models.add([primitives.stored_items], lambda t, sequence: new_tuple(t, items(t, sequence)))
models.add(methods("__len__", *_SEQUENCES), length)


@models(list)
def to_list(t: Trace, iterable: Value | None = None, /) -> Result:
    if iterable is None:
        return new_list(t, ())
    members = known_items(t, iterable)
    return apply(t, functions.to_list, iterable) if members is None else new_list(t, members)


@models(tuple)
def to_tuple(t: Trace, iterable: Value | None = None, /) -> Result:
    if iterable is None or t.type_of(iterable) is tuple:
        return iterable or const(())
    members = known_items(t, iterable)
    return apply(t, functions.to_tuple, iterable) if members is None else new_tuple(t, members)


@models(tuple.__new__)
def new_tuple_subclass(t: Trace, cls: Value, iterable: Value | None = None, /) -> Result:
    members = known_items(t, iterable) if iterable else []
    if iterable and members is None:
        return apply(t, containers.tuple_new, cls, iterable)
    return allocate(t, tuple.__new__, cls, new_list(t, members or ()), parts=members)


@models(Size)
def to_size(t: Trace, sizes: Value, /) -> Value:
    members = known_items(t, sizes)
    if members is None or any(t.type_of(member) is not int for member in members):
        raise opaque(Size)
    return new_size(t, members)


@models(deque)
def to_deque(t: Trace, iterable: Value | None = None, maxlen: Value | None = None) -> Result:
    members, maxlen = known_items(t, iterable) if iterable else [], maxlen or const(None)
    if iterable and members is None:
        return apply(t, containers.new_deque, iterable, maxlen)
    freeze(t, maxlen)
    queue = t.make(deque, new_list(t, members or ()), maxlen)
    queue.parts = deque(members or (), maxlen.obj)
    return queue


@models(opcodes.unpack)
def unpack(t: Trace, iterable: Value, count: Value) -> Result:
    members = known_items(t, iterable)
    if members is not None and len(members) == count.obj:
        return new_tuple(t, members)
    return enter(t, t.fixed(opcodes.unpack), (iterable, count), {})


def _stands_for_an_int(t: Trace, key: Value) -> bool:
    cls = t.type_of(key)
    method = None if cpython.is_subtype(cls, int) else classes.lookup(t, cls, "__index__")
    return method is not None and t.type_of(method) is FunctionType


def _near_an_end(t: Trace, log: Value, key: Any) -> Value | None:
    """`log[0]`, `log[-1]` or `log[-10:]`, whatever the length of `log`."""
    if type(key) is int:
        return item_at(t, log, key)
    is_tail = type(key) is slice and type(key.start) is int and key.start < 0 and key.stop is key.step is None
    if not (is_tail and cpython.is_instance(log.obj, list) and item_at(t, log, key.start)):
        return None
    return new_list(t, filter(None, (item_at(t, log, index) for index in range(key.start, 0))))


def _get_item(method: Any) -> Model:
    def model(t: Trace, sequence: Value, key: Value, /) -> Result:
        if method.__objclass__ is not Size and _stands_for_an_int(t, key):
            return apply(t, containers.at_index, t.fixed(method), sequence, key)
        untouched = is_unread(sequence) and not sequence.known and not t.is_edited(sequence)
        if (
            untouched
            and t.symbols.varies(key)
            and type(key.obj) is int
            and abs(key.obj) < method.__objclass__.__len__(sequence.obj)
        ):
            unread(t, sequence)
            return t.query(method, sequence, key)  # a table read at a varying index
        if has_grown(t, sequence) and (found := _near_an_end(t, sequence, _position(t, key).obj)):
            return found
        tracked, key = items(t, sequence), _position(t, key)
        result = t.run(method, (sequence, key))
        if type(key.obj) is not slice:
            return tracked[key.obj]  # type: ignore[no-any-return]
        return sequence if result is sequence.obj else _BUILDERS[type(result)](t, tracked[key.obj])

    return model


models.add_missing(methods("__getitem__", *_SEQUENCES), _get_item)


def _built(t: Trace, result: Any, members: list[Value], *operands: Value) -> Value:
    """The result of `+` or `*`, which for tuples can be one of the operands itself."""
    if result is NotImplemented:
        return const(result)
    return next((operand for operand in operands if operand.obj is result), None) or _BUILDERS[type(result)](t, members)


def _concatenation(method: Any) -> Model:
    def model(t: Trace, sequence: Value, other: Value, /) -> Value:
        if storage_of(t.type_of(other)) is None:
            return const(t.run(method, (sequence, other)))  # NotImplemented, or an error
        parts = [items(t, sequence), items(t, other)][:: -1 if method.__name__ == "__radd__" else 1]
        members = [*parts[0], *parts[1]]
        if method.__objclass__ is Size:
            for member in members:
                t.type_of(member)  # they decide the type of the result
        result = t.run(method, (sequence, other))
        return _built(t, result, members, sequence, other)

    return model


def _repetition(method: Any) -> Model:
    def model(t: Trace, sequence: Value, times: Value, /) -> Value:
        tracked, times = items(t, sequence), _position(t, times)
        if type(times.obj) is int and len(tracked) * times.obj > MAX_ITEMS:
            raise opaque(method)
        result = t.run(method, (sequence, times))
        return _built(t, result, tracked * times.obj, sequence)

    return model


models.add_missing(methods("__add__ __radd__", list, tuple, Size), _concatenation)
models.add_missing(methods("__mul__ __rmul__", list, tuple, Size), _repetition)
models.add([list.copy], lambda t, sequence, /: new_list(t, items(t, sequence)))
substitutes.add([Size.numel], functions.prod)


def _literals_match(t: Trace, item: Value, wanted: Value) -> bool | None:
    """`primitives.matches`, or None unless both are literals that compare without running Python code."""
    if t.type_of(item) in _COMPARED_IN_C and t.type_of(wanted) in _COMPARED_IN_C and item.obj == item.obj:
        are_known = item.known and wanted.known
        return bool(item.obj == wanted.obj if are_known else compute(t, operator.eq, item, wanted).obj)
    return None


def _equal_literals(t: Trace, lefts: Sequence[Value], rights: Sequence[Value]) -> bool | None:
    if len(lefts) != len(rights):  # tuples compare their items even then, which only literals cannot notice
        return False if all(t.type_of(item) in _COMPARED_IN_C for item in (*lefts, *rights)) else None
    for pair in zip(lefts, rights, strict=True):
        if not (matches := _literals_match(t, *pair)):
            return matches
    return True


@models(*methods("__contains__", list, tuple, deque))
def contains(t: Trace, sequence: Value, wanted: Value, /) -> Result:
    for item in items(t, sequence):
        if (matches := _literals_match(t, item, wanted)) is None:
            return apply(t, containers.sequence_contains, sequence, wanted)
        if matches:
            return const(True)
    return const(False)


def _comparison(method: Any) -> Model:
    compare, owner = vars(operator)[method.__name__], method.__objclass__
    equality = compare in (operator.eq, operator.ne)
    comparable = (list, tuple) if owner is Size and equality else (storage_of(owner),)

    def model(t: Trace, left: Value, right: Value, /) -> Result:
        if storage_of(t.type_of(right)) not in comparable:
            return const(NotImplemented)
        if equality and (are_equal := _equal_literals(t, items(t, left), items(t, right))) is not None:
            return const(are_equal == (compare is operator.eq))
        lengths_first = const(equality and owner is not tuple)
        return apply(t, containers.compare_sequences, t.fixed(compare), left, right, lengths_first)

    return model


models.add_missing(methods("__eq__ __ne__ __lt__ __le__ __gt__ __ge__", *_SEQUENCES), _comparison)


def _append(method: Any) -> Model:
    def model(t: Trace, sequence: Value, item: Value, /) -> Value:
        tracked = appendable(t, sequence)
        t.edit(sequence, method, sequence, item)
        tracked.append(item)
        return const(None)

    return model


models.add_missing(methods("append", list, deque), _append)


@models(list.extend)
def extend(t: Trace, sequence: Value, iterable: Value, /) -> Result:
    members = known_items(t, iterable)
    if members is None:
        return apply(t, containers.list_extend, sequence, iterable)
    tracked = appendable(t, sequence)
    t.edit(sequence, list.extend, sequence, new_tuple(t, members))
    tracked.extend(members)
    return const(None)


@models(opcodes.extend_display)
def extend_display(t: Trace, display: Value, iterable: Value) -> Result:
    """Every `f(x, *args)` comes here, so the usual case is spared the polyfill."""
    if t.type_of(display) is list and known_items(t, iterable) is not None:
        return extend(t, display, iterable)
    return enter(t, t.fixed(opcodes.extend_display), (display, iterable), {})


consumers.add([opcodes.extend_display], True)


def _mirrored(method: Any, roles: str) -> Model:
    """Each letter of `roles` says what an argument is: `p` a position, `i` an item."""

    def model(t: Trace, sequence: Value, /, *args: Value) -> Value:
        if len(args) > len(roles):
            raise opaque(method)
        tracked, typed = items(t, sequence), list(zip(roles, args, strict=False))
        args = tuple(_position(t, arg) if role == "p" else arg for role, arg in typed)
        t.edit(sequence, method, sequence, *args)
        return method(
            tracked, *(arg.obj if role == "p" else arg for role, arg in zip(roles, args, strict=False))
        ) or const(None)

    return model


_ROLES = {
    list: {"insert": "pi", "pop": "p", "clear": "", "reverse": "", "__delitem__": "p"},
    deque: {
        "appendleft": "i",
        "insert": "pi",
        "pop": "",
        "popleft": "",
        "clear": "",
        "reverse": "",
        "rotate": "p",
        "__delitem__": "p",
        "__setitem__": "pi",
    },
}
for _cls, _table in _ROLES.items():
    for _name, _roles in _table.items():
        models.add([vars(_cls)[_name]], _mirrored(vars(_cls)[_name], _roles))
_set_one = _mirrored(list.__setitem__, "pi")


def _try_increment(t: Trace, sequence: Value, key: Value, value: Value) -> bool:
    if t.type_of(sequence) is not list or type(key.obj) is not int or value not in t.last_sum[:1]:
        return False
    tracked, index = items(t, sequence), t.pin(key)
    old = tracked[index] if -len(tracked) <= index < len(tracked) else None
    if is_added := increments.try_store(t, sequence, increments.add_to_item, key, old, value):
        tracked[index] = value
    return is_added


@models(list.__setitem__)
def set_item(t: Trace, sequence: Value, key: Value, value: Value, /) -> Result:
    if t.type_of(key) is not slice:
        return const(None) if _try_increment(t, sequence, key, value) else _set_one(t, sequence, key, value)
    if t.type_of(value) not in cpython.Types(list, tuple):
        return apply(t, containers.list_assign_slice, sequence, key, value)
    members, tracked = list(items(t, value)), items(t, sequence)
    t.edit(sequence, list.__setitem__, sequence, _position(t, key), new_list(t, members))
    tracked[key.obj] = members
    return const(None)


for _names, _owners, _polyfill in [
    ("count", (list, tuple, deque), containers.sequence_count),
    ("index", (list, tuple, deque), containers.sequence_index),
    ("__init__", (list,), containers.list_init),
    ("__iadd__", (list,), containers.list_iadd),
    ("__imul__", (list,), containers.list_imul),
    ("remove", (list,), containers.list_remove),
    ("sort", (list,), containers.list_sort),
    ("extend", (deque,), containers.deque_extend),
]:
    substitutes.add(methods(_names, *_owners), _polyfill)
