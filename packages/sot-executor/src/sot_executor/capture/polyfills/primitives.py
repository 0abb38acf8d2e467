"""What polyfills need from the interpreter. Each has a model, and is never itself interpreted."""

from __future__ import annotations

import gc
import itertools
from collections import OrderedDict, deque
from collections.abc import Callable
from functools import cmp_to_key
from operator import length_hint
from types import MappingProxyType
from typing import Any, NoReturn

from sot_executor.base import cpython
from sot_guards import MISSING

_FEW_ROWS = 10_000


def special(obj: object, name: str) -> Any:
    """The bound special method, looked up on the type alone; or MISSING."""
    found = cpython.class_attribute(type(obj), name)
    bind = MISSING if found is MISSING else cpython.class_attribute(type(found), "__get__")
    return found if bind is MISSING else bind(found, obj, type(obj))


def defines(obj: object, name: str) -> bool:
    return cpython.class_attribute(type(obj), name) is not MISSING


def has_type(obj: object, cls: type) -> bool:
    """`isinstance` as C code asks it, with no say for `__class__` or a metaclass."""
    return cpython.is_subtype(type(obj), cls)


def type_name(obj: object) -> str:
    """The name that CPython's own messages give to the type of `obj`."""
    return cpython.c_name_of(type(obj))


def convert_result(convert: Callable[..., Any], obj: object, name: str, result: object) -> Any:
    """What `convert` makes of `obj`, whose method `name` has given `result`: CPython's own error, warning or value."""
    return convert(type(type_name(obj), (), {name: lambda *_: result})())


def refuse(function: Callable[..., object], *args: object) -> NoReturn:
    """Make a call that fails at once and runs no user code, for the sake of CPython's own error."""
    function(*args)
    raise AssertionError(f"{function!r} was expected to fail")


def matches(item: object, wanted: object) -> bool:
    """How containers compare their items."""
    return item is wanted or bool(item == wanted)


def ask_length(iterable: object) -> None:
    """CPython asks before it fills a list or a tuple, which user code can notice."""
    length_hint(iterable)


def arrange(positions: list[int], keys: list[Any], reverse: bool) -> None:
    """In place, so that a comparison that fails leaves the order that was reached."""
    positions.sort(key=keys.__getitem__, reverse=reverse)


def go_on_sorting(positions: list[int], keys: list[Any], reverse: bool, answers: list[bool]) -> Any:
    """`arrange`, given the answers to its first comparisons. Its model returns the two keys of the next comparison."""
    given = iter(answers)
    sort_by(positions, lambda left, right: next(given) if length_hint(given) else keys[left] < keys[right], reverse)


def sort_by(positions: list[int], is_less: Callable[[int, int], object], reverse: bool) -> None:
    def compare(left: int, right: int) -> int:
        return -1 if is_less(left, right) else 0

    positions[:] = range(len(positions))
    positions.sort(key=cmp_to_key(compare), reverse=reverse)


def behind(proxy: object) -> Any:
    """The object that a weak proxy or a mapping proxy stands for."""
    if type(proxy) is MappingProxyType:
        return gc.get_referents(proxy)[0]
    referent = cpython.referent_of(proxy)
    return refuse(bool, proxy) if referent is None else referent


def row_of(*items: Any) -> tuple[Any, ...]:
    """Make a tuple that the program will see, so that emulated iterators among `items` are materialised."""
    return items


def total(numbers: list[Any]) -> Any:
    """Since 3.12 `sum` compensates for rounding, so floats are left to it."""
    return sum(numbers[1:], numbers[0])


def index_rows(name: str, *args: Any, **kwargs: Any) -> Any:
    """The tuples of indices that a combinatoric function of `itertools` gives: a tuple if few, or else an iterator."""
    rows = getattr(itertools, name)(*args, **kwargs)
    head = tuple(itertools.islice(rows, _FEW_ROWS))
    return head if len(head) < _FEW_ROWS else itertools.chain(head, rows)


def stored_items(sequence: Any) -> tuple[Any, ...]:
    """The items of a list, tuple or deque, whatever its class overrides."""
    base: Any = next(base for base in (list, tuple, deque) if has_type(sequence, base))
    return tuple(base.__iter__(sequence))


def stored_pairs(mapping: Any) -> tuple[tuple[Any, Any], ...]:
    return tuple((OrderedDict if has_type(mapping, OrderedDict) else dict).items(mapping))
