"""Built-in functions that loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from operator import gt, lt
from typing import Any

from sot_executor.capture.polyfills.containers import list_extend, list_sort, listed
from sot_executor.capture.polyfills.opcodes import DONE, is_iterable
from sot_executor.capture.polyfills.primitives import has_type, refuse, total


def to_list(iterable: Iterable[Any]) -> list[Any]:
    items: list[Any] = []
    list_extend(items, iterable)
    return items


def to_tuple(iterable: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(to_list(iterable))


def all_(iterable: Iterable[Any], /) -> bool:
    for item in iterable:
        if not item:
            return False
    return True


def any_(iterable: Iterable[Any], /) -> bool:
    for item in iterable:
        if item:
            return True
    return False


def sum_(iterable: Iterable[Any], /, start: Any = 0) -> Any:
    items = iter(iterable)
    if has_type(start, str) or has_type(start, bytes) or has_type(start, bytearray):
        refuse(sum, (), start)
    pending = [start]
    while (item := next(items, DONE)) is not DONE:
        if (
            _is_number(item)
            and _is_number(pending[0])
            and (len(pending) > 1 or type(item) is float or type(pending[0]) is float)
        ):
            pending.append(item)
        else:
            pending = [(total(pending) if len(pending) > 1 else pending[0]) + item]
    return total(pending) if len(pending) > 1 else pending[0]


def _is_number(item: object) -> bool:
    return type(item) is int or type(item) is float or type(item) is bool


def prod(iterable: Iterable[Any], /, *, start: Any = 1) -> Any:
    for item in iterable:
        start = start * item
    return start


def _best(real: Any, beats: Any, args: tuple[Any, ...], key: Any, default: Any) -> Any:
    best = best_rank = DONE
    for item in args[0] if len(args) == 1 else args:
        rank = item if key is None else key(item)
        if best is DONE or beats(rank, best_rank):
            best, best_rank = item, rank
    if best is DONE and default is DONE:
        refuse(real, ())
    return default if best is DONE else best


def min_(first: Any, /, *rest: Any, key: Any = None, default: Any = DONE) -> Any:
    if rest and default is not DONE:
        raise TypeError("Cannot specify a default for min() with multiple positional arguments")
    return _best(min, lt, (first, *rest), key, default)


def max_(first: Any, /, *rest: Any, key: Any = None, default: Any = DONE) -> Any:
    if rest and default is not DONE:
        raise TypeError("Cannot specify a default for max() with multiple positional arguments")
    return _best(max, gt, (first, *rest), key, default)


def sorted_(iterable: Iterable[Any], /, *, key: Any = None, reverse: bool = False) -> list[Any]:
    items = list(iterable)
    list_sort(items, key=key, reverse=reverse)
    return items


def reduce(function: Callable[[Any, Any], Any], iterable: Iterable[Any], result: Any = DONE, /) -> Any:
    if not is_iterable(iterable):
        raise TypeError("reduce() arg 2 must support iteration")
    for item in iterable:
        result = item if result is DONE else function(result, item)
    if result is DONE:
        raise TypeError("reduce() of empty iterable with no initial value")
    return result


def join(separator: str, iterable: Iterable[str]) -> str:
    if not is_iterable(iterable):
        refuse(str.join, separator, iterable)
    return separator.join(listed(iterable))


def divide_with_remainder(left: int, right: int) -> tuple[int, int]:
    return left // right, left % right


def assert_true(condition: object) -> None:
    if not condition:
        raise AssertionError("psdb.assert_true was given a false condition")
