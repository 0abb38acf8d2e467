"""The functions of `itertools` that filter."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from sot_executor.capture.polyfills.iterators import EmulatedIterator, as_iterable, emulates
from sot_executor.capture.polyfills.opcodes import DONE


class Filtering(EmulatedIterator):
    __slots__ = ("_items", "_switched", "_test")

    def __init__(self, test: Any, iterable: Iterable[Any], /) -> None:
        self._test: Callable[[Any], Any] = test
        self._items, self._switched = iter(iterable), False

    def advance(self) -> Any:
        try:
            return self._next_item()
        except StopIteration:
            return DONE

    def _next_item(self) -> Any:
        raise NotImplementedError


@emulates(itertools.filterfalse)
class FilterFalse(Filtering):
    __slots__ = ()

    def _next_item(self) -> Any:
        while (item := next(self._items, DONE)) is not DONE and (item if self._test is None else self._test(item)):
            pass
        return item

    def real(self) -> Iterator[Any]:
        return itertools.filterfalse(self._test, as_iterable(self._items))


@emulates(itertools.takewhile)
class TakeWhile(Filtering):
    __slots__ = ()

    def _next_item(self) -> Any:
        item = DONE if self._switched else next(self._items, DONE)
        if item is DONE or self._test(item):
            return item
        self._switched = True
        return DONE

    def real(self) -> Iterator[Any]:
        return itertools.takewhile(self._test, () if self._switched else as_iterable(self._items))


@emulates(itertools.dropwhile)
class DropWhile(Filtering):
    __slots__ = ()

    def _next_item(self) -> Any:
        while (item := next(self._items, DONE)) is not DONE and not self._switched:
            self._switched = not self._test(item)
            if self._switched:
                break
        return item

    def real(self) -> Iterator[Any]:
        return itertools.dropwhile((lambda _: False) if self._switched else self._test, as_iterable(self._items))


@emulates(itertools.compress)
class Compress(EmulatedIterator):
    __slots__ = ("_items", "_selectors")

    def __init__(self, data: Iterable[Any], selectors: Iterable[Any]) -> None:
        self._items = iter(data)
        self._selectors = iter(selectors)

    def advance(self) -> Any:
        while (item := next(self._items, DONE)) is not DONE and (selector := next(self._selectors, DONE)) is not DONE:
            if selector:
                return item
        return DONE

    def real(self) -> Iterator[Any]:
        return itertools.compress(as_iterable(self._items), as_iterable(self._selectors))


STANDS_FOR: dict[Any, Any] = {
    itertools.compress: Compress,
    itertools.dropwhile: DropWhile,
    itertools.filterfalse: FilterFalse,
    itertools.takewhile: TakeWhile,
}
