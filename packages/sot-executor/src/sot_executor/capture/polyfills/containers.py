"""Methods of the built-in containers, in terms of the few that have models.

A method of `dict` or `list` ignores what a subclass overrides, so these name the base's methods.
Those of `OrderedDict` do not, so theirs use the operators.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from operator import eq, index, ne, setitem
from sys import maxsize
from typing import Any

from sot_executor.capture.polyfills.opcodes import DONE, is_iterable
from sot_executor.capture.polyfills.primitives import (
    arrange,
    ask_length,
    defines,
    go_on_sorting,
    has_type,
    matches,
    refuse,
    special,
    stored_items,
    stored_pairs,
    type_name,
)
from sot_guards import MISSING

# Sequences


def _live_items(sequence: Any) -> Iterator[Any]:
    """Comparing an item may change the sequence, and CPython's own loops see that."""
    if has_type(sequence, list):
        return list.__iter__(sequence)
    return tuple.__iter__(sequence) if has_type(sequence, tuple) else deque.__iter__(sequence)


def _find(sequence: Any, wanted: object, start: int = 0, stop: int = maxsize) -> int:
    position = 0
    for item in _live_items(sequence):
        if position >= stop:
            break
        if position >= start and matches(item, wanted):
            return position
        position += 1  # noqa: SIM113 - cheaper to interpret than `enumerate`
    return -1


def _bound(sequence: Any, position: Any) -> int:
    if not defines(position, "__index__"):
        refuse(tuple.index, (), None, position)
    number = index(position)
    return number + len(stored_items(sequence)) if number < 0 else number


def at_index(get_item: Callable[[Any, int], Any], sequence: Any, key: Any) -> Any:
    position = index(key)
    if not -maxsize - 1 <= position <= maxsize:
        raise IndexError(f"cannot fit '{type_name(key)}' into an index-sized integer")
    return get_item(sequence, position)


def sequence_contains(sequence: Any, wanted: object, /) -> bool:
    return _find(sequence, wanted) >= 0


def sequence_count(sequence: Any, wanted: object, /) -> int:
    return len([item for item in _live_items(sequence) if matches(item, wanted)])


def sequence_index(sequence: Any, wanted: object, start: int = 0, stop: int = maxsize, /) -> int:
    position = _find(sequence, wanted, _bound(sequence, start), _bound(sequence, stop))
    if position < 0 and has_type(sequence, tuple):
        raise ValueError("tuple.index(x): x not in tuple")
    if position < 0:
        raise ValueError(f"{wanted!r} is not in {'list' if has_type(sequence, list) else 'deque'}")
    return position


def compare_sequences(compare: Callable[[Any, Any], Any], left: Any, right: Any, lengths_first: bool) -> Any:
    lefts, rights = stored_items(left), stored_items(right)
    if lengths_first and len(lefts) != len(rights):
        return compare is ne
    for position in range(min(len(lefts), len(rights))):
        if not matches(lefts[position], rights[position]):
            lefts, rights = stored_items(left), stored_items(right)  # the comparison may have changed them
            if position >= min(len(lefts), len(rights)):
                break
            return compare is ne if compare is eq or compare is ne else compare(lefts[position], rights[position])
    return compare(len(lefts), len(rights))


def list_init(items: list[Any], iterable: Iterable[Any] = (), /) -> None:
    list.clear(items)
    list.extend(items, iterable)


def list_extend(items: list[Any], iterable: Iterable[Any], /) -> None:
    iterator = iter(iterable)
    ask_length(iterable)
    while (item := next(iterator, DONE)) is not DONE:
        list.append(items, item)


def listed(iterable: Any) -> Any:
    """As C code gets a sequence: it asks the iterator for the length, and not the iterable."""
    return iterable if type(iterable) is list or type(iterable) is tuple else list(iter(iterable))


def _drained(iterable: Iterable[Any]) -> list[Any]:
    return [item for item in iterable]  # noqa: C416 - `list` would ask for the length


def list_iadd(items: list[Any], iterable: Iterable[Any], /) -> list[Any]:
    list.extend(items, iterable)
    return items


def list_imul(items: list[Any], times: int, /) -> list[Any]:
    list.__setitem__(items, slice(None), list.__mul__(items, times))
    return items


def list_assign_slice(items: list[Any], where: slice, iterable: Iterable[Any]) -> None:
    if not is_iterable(iterable):
        refuse(list.__setitem__, items, where, iterable)
    list.__setitem__(items, where, listed(iterable))


def list_remove(items: list[Any], wanted: object, /) -> None:
    position = _find(items, wanted)
    if position < 0:
        raise ValueError("list.remove(x): x not in list")
    list.__delitem__(items, slice(position, position + 1))


def list_sort(items: list[Any], /, *, key: Any = None, reverse: bool = False) -> None:
    members, positions = list.copy(items), list(range(list.__len__(items)))
    list.clear(items)  # as `key` and the comparisons would find it
    try:
        arrange(positions, members if key is None else [key(item) for item in members], reverse)
    finally:
        changed = list.__len__(items)
        list.__setitem__(items, slice(None), [members[position] for position in positions])
    if changed:
        raise ValueError("list modified during sort")


def arrange_step_by_step(positions: list[int], keys: list[Any], reverse: bool) -> None:
    answers: list[bool] = []
    while (pair := go_on_sorting(positions, keys, reverse, answers)) is not None:
        answers.append(bool(pair[0] < pair[1]))


def tuple_new(cls: type, iterable: Iterable[Any]) -> Any:
    return tuple.__new__(cls, list(iterable))


def new_deque(iterable: Iterable[Any] = (), maxlen: int | None = None) -> deque[Any]:
    queue: deque[Any] = deque(maxlen=maxlen)
    deque_extend(queue, iterable)
    return queue


def deque_extend(queue: deque[Any], iterable: Iterable[Any], /) -> None:
    for item in stored_items(queue) if iterable is queue else iterable:
        deque.append(queue, item)


# Dicts


def _store_pairs(store: Callable[[Any, Any, Any], None], target: Any, source: Any, ordered: bool) -> None:
    if type(source) is dict or (not ordered and _iterates_as_dict(source)):
        for key, value in stored_pairs(source):
            store(target, key, value)
    elif hasattr(source, "keys"):
        for key in list(source.keys()):
            store(target, key, source[key])
    else:
        position = 0
        for pair in source.items() if ordered and hasattr(source, "items") else source:
            if not is_iterable(pair) or len(pair := _drained(pair) if ordered else listed(pair)) != 2:
                refuse(OrderedDict if ordered else dict, [*[(0, 0)] * position, pair])
            store(target, pair[0], pair[1])
            position += 1  # noqa: SIM113 - cheaper to interpret than `enumerate`


def _iterates_as_dict(source: object) -> bool:
    return has_type(source, dict) and type(source).__iter__ is dict.__iter__  # type: ignore[attr-defined]


def dict_update(target: Any, source: Any = (), /, **more: Any) -> None:
    _store_pairs(dict.__setitem__, target, source, False)
    _store_pairs(dict.__setitem__, target, more, False)


def ordered_update(target: Any, source: Any = (), /, **more: Any) -> None:
    _store_pairs(setitem, target, source, True)
    _store_pairs(setitem, target, more, True)


def new_dict(source: Any = (), /, **more: Any) -> dict[Any, Any]:
    target: dict[Any, Any] = {}
    dict_update(target, source, **more)
    return target


def dict_copy(source: Any, /) -> dict[Any, Any]:
    return new_dict(source)


def ordered_copy(source: Any, /) -> Any:
    copy = type(source)()
    for key in OrderedDict.__iter__(source):
        copy[key] = source[key]
    return copy


def dict_or(left: Any, right: Any, /) -> Any:
    return dict_ior(new_dict(left), right) if has_type(right, dict) else NotImplemented


def dict_ior(target: Any, source: Any, /) -> Any:
    dict_update(target, source)
    return target


def dict_from_keys(cls: Any, keys: Iterable[Any], value: object = None, /) -> Any:
    target = cls()
    for key in keys:
        target[key] = value
    return target


def dict_setdefault(target: Any, key: object, default: object = None, /) -> Any:
    if not dict.__contains__(target, key):
        dict.__setitem__(target, key, default)
    return dict.get(target, key)


def ordered_setdefault(target: Any, key: object, default: object = None) -> Any:
    if key in target:
        return target[key]
    target[key] = default
    return default


def _take(remove: Callable[[Any, Any], None], target: Any, key: object, default: object) -> Any:
    value = dict.get(target, key, MISSING)
    if value is not MISSING:
        remove(target, key)
        return value
    if default is MISSING:
        raise KeyError(key)
    return default


def dict_pop(target: Any, key: object, default: object = MISSING, /) -> Any:
    return _take(dict.__delitem__, target, key, default)


def ordered_pop(target: Any, key: object, default: object = MISSING) -> Any:
    return _take(OrderedDict.__delitem__, target, key, default)


def dict_popitem(target: Any, /) -> tuple[Any, Any]:
    if not dict.__len__(target):
        refuse(dict.popitem, target)
    key = stored_pairs(target)[-1][0]
    return key, dict_pop(target, key)


def ordered_popitem(target: Any, last: bool = True) -> tuple[Any, Any]:
    if not dict.__len__(target):
        refuse(OrderedDict.popitem, target)
    key = stored_pairs(target)[-1 if last else 0][0]
    return key, ordered_pop(target, key)


def dict_eq(left: Any, right: Any, /) -> Any:
    if not has_type(right, dict):
        return NotImplemented
    if dict.__len__(left) != dict.__len__(right):
        return False
    for key, value in stored_pairs(left):
        other = dict.get(right, key, MISSING)
        if other is MISSING or not matches(value, other):
            return False
    return True


def has_pair(mapping: Any, pair: Any) -> bool:
    if not has_type(pair, tuple) or len(pair := stored_items(pair)) != 2:
        return False
    value = dict.get(mapping, pair[0], MISSING)
    return value is not MISSING and matches(value, pair[1])


def dict_ne(left: Any, right: Any, /) -> Any:
    return not dict_eq(left, right) if has_type(right, dict) else NotImplemented


def default_init(target: Any, factory: Any = None, source: Any = (), /, **more: Any) -> None:
    if factory is not None and not callable(factory):
        raise TypeError("first argument must be callable or None")
    target.default_factory = factory
    dict_update(target, source, **more)


def default_copy(source: Any, /) -> Any:
    return type(source)(source.default_factory, source)


def default_missing(target: Any, key: object, /) -> Any:
    if target.default_factory is None:
        raise KeyError(key)
    value = target[key] = target.default_factory()
    return value


def call_missing(target: Any, key: object) -> Any:
    return special(target, "__missing__")(key)


def view_as_set(method: str, view: Iterable[Any], other: Any) -> Any:
    return getattr(set(view), method)(set(other))


def view_difference(keys: Iterable[Any], other: Iterable[Any]) -> set[Any]:
    """In place, as CPython does it: a new set would have another order."""
    members = set(keys)
    members.difference_update(other)
    return members


def namespace_init(namespace: Any, /, **attributes: Any) -> None:
    object.__getattribute__(namespace, "__dict__").update(attributes)


# Sets


def new_set(iterable: Iterable[Any] = (), /) -> set[Any]:
    members: set[Any] = {*()}
    set_update(members, iterable)
    return members


def set_update(members: set[Any], /, *iterables: Iterable[Any]) -> None:
    for iterable in iterables:
        for item in iterable:
            set.add(members, item)


def set_discard(members: set[Any], item: object, /) -> None:
    if set.__contains__(members, item):
        set.remove(members, item)


def with_listed(function: Callable[..., Any], receiver: tuple[Any, ...], iterables: tuple[Any, ...]) -> Any:
    """Call a pure function again, once its lazy arguments have been turned into lists."""
    return function(
        *receiver, *[each if type(each) in (set, frozenset, dict) else _drained(each) for each in iterables]
    )
