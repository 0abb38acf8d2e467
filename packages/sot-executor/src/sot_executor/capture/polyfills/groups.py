"""`itertools.groupby`, with the reads, the calls and the comparisons of its C version, in their order."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from sot_executor.capture.polyfills.iterators import EmulatedIterator, as_iterable, emulates
from sot_executor.capture.polyfills.opcodes import DONE


class _Reader:
    """What a `groupby` shares with its groups. It stays in use when any of them becomes a real iterator."""

    __slots__ = ("function", "groups", "item", "items", "key", "target")

    def __init__(self, items: Iterator[Any], function: Callable[[Any], Any] | None) -> None:
        self.items, self.function = items, function
        self.item = self.key = DONE  # an item that has been read, and that no group has given yet
        self.target = DONE  # the key of the last group
        self.groups = 0  # only the last one gives items

    def read(self) -> bool:
        if (item := next(self.items, DONE)) is DONE:
            return False
        try:
            self.key = item if self.function is None else self.function(item)
        except StopIteration:
            return False
        self.item = item
        return True

    def is_in_group(self) -> bool:
        return self.target is not DONE and (self.target is self.key or bool(self.target == self.key))

    def skip_to_next_group(self) -> bool:
        self.groups += 1
        while self.item is DONE or self.is_in_group():
            if not self.read():
                return False
        self.target = self.key
        return True

    def take(self) -> Any:
        item, self.item = self.item, DONE
        return item


@emulates(type(next(itertools.groupby([0]))[1]))
class Group(EmulatedIterator):
    __slots__ = ("_number", "_reader")

    def __init__(self, reader: _Reader) -> None:
        self._reader, self._number = reader, reader.groups

    def advance(self) -> Any:
        reader = self._reader
        has_item = reader.groups == self._number and (reader.item is not DONE or reader.read())
        return reader.take() if has_item and reader.is_in_group() else DONE

    def real(self) -> Iterator[Any]:
        def items() -> Iterator[Any]:
            yield None
            while (item := self.advance()) is not DONE:
                yield item

        _, group = next(itertools.groupby(items(), lambda _: None))
        next(group)
        return group


@emulates(itertools.groupby)
class GroupBy(EmulatedIterator):
    __slots__ = ("_reader",)

    def __init__(self, iterable: Iterable[Any], key: Callable[[Any], Any] | None = None) -> None:
        self._reader = _Reader(iter(iterable), key)

    def advance(self) -> Any:
        reader = self._reader
        return (reader.key, Group(reader)) if reader.skip_to_next_group() else DONE

    def real(self) -> Iterator[Any]:
        reader = self._reader
        if not reader.groups:
            return itertools.groupby(as_iterable(reader.items), reader.function)

        def items() -> Iterator[Any]:
            is_there = reader.skip_to_next_group()
            while is_there:
                yield reader.take()
                is_there = reader.read()

        return itertools.groupby(items(), lambda _: reader.key)
