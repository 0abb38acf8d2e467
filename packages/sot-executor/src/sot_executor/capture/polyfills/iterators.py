"""Lazy iterators as plain objects, so that a graph break in mid-loop needs nothing special.

Each emulates a built-in iterator, and can be materialised: turned into a real one that goes on from the same point.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from operator import index
from typing import Any

from sot_executor.base.cpython import c_name_of, is_heap_type
from sot_executor.capture.polyfills.opcodes import DONE
from sot_executor.capture.polyfills.primitives import defines, matches, refuse, row_of


class EmulatedIterator:
    """`advance` gives the next item or DONE, which spares a `for` loop the cost of an exception."""

    __slots__ = ("successor",)
    successor: Iterator[Any]  # the real iterator, once there is one

    def advance(self) -> Any:
        raise NotImplementedError

    def real(self) -> Iterator[Any]:
        """Never translated. It must not run any of the user's code."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self.successor) if hasattr(self, "successor") else advance_or_stop(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return materialise(self).__reduce_ex__(protocol)


def materialise(emulated: EmulatedIterator) -> Iterator[Any]:
    if not hasattr(emulated, "successor"):
        emulated.successor = emulated.real()
    return emulated.successor


def advance_or_stop(iterator: EmulatedIterator) -> Any:
    item = iterator.advance()
    if item is DONE:
        raise StopIteration
    return item


def advance_or(iterator: EmulatedIterator, default: object) -> Any:
    item = iterator.advance()
    return default if item is DONE else item


class _AsIterable:
    """Gives an iterator to a constructor, which would otherwise call the iterator's `__iter__` a second time."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self.iterator = iterator

    def __iter__(self) -> Iterator[Any]:
        return self.iterator


def as_iterable(iterator: Iterator[Any]) -> Iterable[Any]:
    return _AsIterable(iterator) if is_heap_type(type(iterator)) else iterator


def iter_each(iterables: tuple[Iterable[Any], ...]) -> list[Any]:
    iterators: list[Any] = []
    for iterable in iterables:
        iterators += [iter(iterable)]  # `append` would turn an emulated iterator into the real thing
    return iterators


def emulates(builtin: type) -> Callable[[type], type]:
    """Give a class the name and the `__class__` of `builtin`, for the sake of messages and `isinstance`."""

    def disguise(cls: type) -> type:
        namespace = {**vars(cls), "__module__": builtin.__module__, "__class__": property(lambda _: builtin)}
        for slot in cls.__slots__:  # type: ignore[attr-defined]
            del namespace[slot]
        return type(c_name_of(builtin), cls.__bases__, {**namespace, "__next__": EmulatedIterator.__next__})

    return disguise


@emulates(enumerate)
class Enumerate(EmulatedIterator):
    __slots__ = ("_count", "_items")

    def __init__(self, iterable: Iterable[Any], start: int = 0) -> None:
        self._count = index(start)
        self._items = iter(iterable)

    def advance(self) -> Any:
        item = next(self._items, DONE)
        if item is DONE:
            return DONE
        count = self._count
        self._count = count + 1
        return row_of(count, item)

    def real(self) -> Iterator[Any]:
        return enumerate(as_iterable(self._items), self._count)


@emulates(zip)
class Zip(EmulatedIterator):
    __slots__ = ("_iterators", "_strict")

    def __init__(self, *iterables: Iterable[Any], strict: bool = False) -> None:
        self._iterators = iter_each(iterables)
        self._strict = bool(strict)

    def advance(self) -> Any:
        row: list[Any] = []
        for iterator in self._iterators:
            item = next(iterator, DONE)
            if item is DONE:
                if self._strict:
                    _check_all_ended(self._iterators, len(row))
                return DONE
            row.append(item)
        return tuple(row) if row else DONE

    def real(self) -> Iterator[Any]:
        return zip(*map(as_iterable, self._iterators), strict=self._strict)


def _check_all_ended(iterators: list[Iterator[Any]], ended: int) -> None:
    for position in range(ended or 1, len(iterators)):
        if ended or next(iterators[position], DONE) is not DONE:
            earlier = "argument 1" if position == 1 else f"arguments 1-{position}"
            raise ValueError(f"zip() argument {position + 1} is {'shorter' if ended else 'longer'} than {earlier}")


@emulates(map)
class Map(EmulatedIterator):
    __slots__ = ("_function", "_rows")

    def __init__(self, function: Callable[..., Any], first: Iterable[Any], /, *rest: Iterable[Any]) -> None:
        self._function = function
        self._rows = Zip(first, *rest)

    def advance(self) -> Any:
        row = self._rows.advance()
        try:
            return DONE if row is DONE else self._function(*row)
        except StopIteration:
            return DONE

    def real(self) -> Iterator[Any]:
        return map(self._function, *map(as_iterable, self._rows._iterators))


@emulates(filter)
class Filter(EmulatedIterator):
    __slots__ = ("_accepts", "_items")

    def __init__(self, accepts: Callable[[Any], Any] | None, iterable: Iterable[Any], /) -> None:
        self._accepts = accepts
        self._items = iter(iterable)

    def advance(self) -> Any:
        try:
            while (item := next(self._items, DONE)) is not DONE:
                if item if self._accepts is None else self._accepts(item):
                    return item
        except StopIteration:
            pass
        return DONE

    def real(self) -> Iterator[Any]:
        return filter(self._accepts, as_iterable(self._items))


@emulates(type(iter(int, 0)))
class UntilSentinel(EmulatedIterator):
    __slots__ = ("_function", "_sentinel")

    def __init__(self, function: Any, sentinel: object) -> None:
        if not callable(function):
            refuse(iter, function, sentinel)
        self._function, self._sentinel = function, sentinel

    def advance(self) -> Any:
        try:
            item = DONE if self._function is DONE else self._function()
        except StopIteration:
            item = DONE
        if item is DONE or self._function is DONE or matches(self._sentinel, item):  # the call may have ended it
            self._function = DONE
            return DONE
        return item

    def real(self) -> Iterator[Any]:
        return _exhausted(iter(int, 0)) if self._function is DONE else iter(self._function, self._sentinel)


class _Empty:
    def __getitem__(self, position: int) -> Any:
        raise IndexError


@emulates(type(iter(_Empty())))
class ByIndex(EmulatedIterator):
    """Over an object that has `__getitem__` but no `__iter__`. `rows`, if given, tells where it ends."""

    __slots__ = ("_position", "_rows", "_sequence")

    def __init__(self, sequence: Any, rows: Callable[[Any], int] | None = None) -> None:
        self._sequence, self._rows, self._position = sequence, rows, 0

    def advance(self) -> Any:
        sequence, position = self._sequence, self._position
        if sequence is not DONE and (self._rows is None or position < self._rows(sequence)):
            try:
                item = sequence[position]
            except (IndexError, StopIteration):
                pass
            else:
                self._position = position + 1
                return item
        self._sequence = DONE
        return DONE

    def __length_hint__(self) -> int:
        return max(len(self._sequence) - self._position, 0) if defines(self._sequence, "__len__") else 0

    def real(self) -> Iterator[Any]:
        if self._sequence is DONE:
            return _exhausted(iter(_Empty()))
        iterator: Any = iter(self._sequence)
        iterator.__setstate__(self._position)
        return iterator  # type: ignore[no-any-return]


@emulates(reversed)
class Backwards(EmulatedIterator):
    __slots__ = ("_position", "_sequence")

    def __init__(self, sequence: Any) -> None:
        self._sequence, self._position = sequence, len(sequence) - 1

    def advance(self) -> Any:
        sequence, position = self._sequence, self._position
        self._sequence, self._position = DONE, -1  # an error ends it for good
        if position < 0:
            return DONE
        try:
            item = sequence[position]
        except (IndexError, StopIteration):
            return DONE
        self._sequence, self._position = sequence, position - 1
        return item

    def __length_hint__(self) -> int:
        return self._position + 1 if self._sequence is not DONE and len(self._sequence) > self._position else 0

    def real(self) -> Iterator[Any]:
        if self._sequence is DONE:
            return _exhausted(reversed(""))
        if is_heap_type(type(self._sequence)):
            return reversed(_Measured(self._sequence, self._position + 1))
        iterator: Any = reversed(self._sequence)
        iterator.__setstate__(self._position)
        return iterator  # type: ignore[no-any-return]


class _Measured:
    """Gives a sequence to `reversed`, which would otherwise call the sequence's `__len__` a second time."""

    def __init__(self, sequence: Any, length: int) -> None:
        self.sequence, self.answers = sequence, [length]

    def __len__(self) -> int:
        return self.answers.pop() if self.answers else len(self.sequence)

    def __getitem__(self, position: int) -> Any:
        return self.sequence[position]


def _exhausted(empty: Iterator[Any]) -> Iterator[Any]:
    next(empty, None)
    return empty
