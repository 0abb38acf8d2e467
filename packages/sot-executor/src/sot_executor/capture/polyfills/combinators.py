"""`itertools`. Each function checks its arguments at once, as the C one does, and then is lazy."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from operator import add, length_hint
from sys import maxsize
from typing import Any

from sot_executor.capture.polyfills.iterators import EmulatedIterator, as_iterable, emulates, iter_each
from sot_executor.capture.polyfills.opcodes import DONE
from sot_executor.capture.polyfills.primitives import index_rows, refuse, row_of

_REAL_ISLICE = itertools.islice


def _skipping(count: int, iterator: Iterator[Any]) -> Iterator[Any]:
    next(itertools.islice(iterator, count, count), None)
    return iterator


@emulates(itertools.chain)
class Chain(EmulatedIterator):
    __slots__ = ("_current", "_sources")

    def __init__(self, *iterables: Iterable[Any]) -> None:
        self._sources, self._current = iter(iterables), iter(())

    def advance(self) -> Any:
        while (item := next(self._current, DONE)) is DONE:
            sources, self._sources, self._current = self._sources, iter(()), iter(())  # an error ends it for good
            source = next(sources, DONE)
            if source is DONE:
                return DONE
            self._current, self._sources = iter(source), sources
        return item

    def real(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(itertools.chain([as_iterable(self._current)], as_iterable(self._sources)))


def chain_from_iterable(iterables: Iterable[Iterable[Any]]) -> Any:
    chain = Chain()
    chain._sources = iter(iterables)
    return chain


@emulates(itertools.count)
class Count(EmulatedIterator):
    __slots__ = ("_step", "_value")

    def __init__(self, start: Any = 0, step: Any = 1) -> None:
        self._value, self._step = start, step

    def advance(self) -> Any:
        value = self._value
        self._value = value + self._step
        return value

    def real(self) -> Iterator[Any]:
        return itertools.count(self._value, self._step)


@emulates(itertools.repeat)
class Repeat(EmulatedIterator):
    __slots__ = ("_item", "_turns")

    def __init__(self, object: Any, times: Any = DONE) -> None:
        self._item, self._turns = object, None if times is DONE else iter(range(times))

    def advance(self) -> Any:
        return DONE if self._turns is not None and next(self._turns, DONE) is DONE else self._item

    def real(self) -> Iterator[Any]:
        times = () if self._turns is None else (length_hint(self._turns),)
        return itertools.repeat(self._item, *times)


@emulates(itertools.cycle)
class Cycle(EmulatedIterator):
    __slots__ = ("_first", "_items", "_seen")

    def __init__(self, iterable: Iterable[Any], /) -> None:
        self._items, self._first = iter(iterable), True
        self._seen: list[Any] = []

    def advance(self) -> Any:
        item = next(self._items, DONE)
        if item is DONE:
            self._items, self._first = iter(self._seen), False
            return next(self._items, DONE)
        if self._first:
            self._seen.append(item)
        return item

    def real(self) -> Iterator[Any]:
        seen = self._seen
        if not self._first:
            return _skipping(len(seen) - length_hint(self._items), itertools.cycle(seen))
        items = itertools.chain(seen, as_iterable(self._items)) if seen else as_iterable(self._items)
        return _skipping(len(seen), itertools.cycle(items))


@emulates(itertools.islice)
class Slice(EmulatedIterator):
    __slots__ = ("_items", "_position", "_step", "_stop", "_wanted")

    def __init__(self, iterable: Iterable[Any], first: Any, /, *rest: Any) -> None:
        if len(rest) > 2:
            refuse(_REAL_ISLICE, (), first, *rest)
        bounds = slice(first, *rest)
        for bound, least in ((bounds.start, 0), (bounds.stop, 0), (bounds.step, 1)):
            if bound is not None and not least <= bound <= maxsize:
                refuse(_REAL_ISLICE, (), first, *rest)
        self._items, self._position = iter(iterable), 0
        self._wanted, self._stop, self._step = bounds.start or 0, bounds.stop, bounds.step or 1

    def advance(self) -> Any:
        items, stop, item = self._items, self._stop, DONE
        try:
            while self._position < self._wanted and next(items, DONE) is not DONE:
                self._position += 1
            if self._position == self._wanted and (stop is None or self._position < stop):
                item = next(items, DONE)
        finally:
            if item is DONE:  # an error ends it too
                self._items = iter(())
        if item is DONE:
            return DONE
        self._position += 1
        self._wanted = self._wanted + self._step if stop is None else min(self._wanted + self._step, stop)
        return item

    def real(self) -> Iterator[Any]:
        stop = None if self._stop is None else max(self._stop - self._position, 0)
        return itertools.islice(as_iterable(self._items), self._wanted - self._position, stop, self._step)


@emulates(itertools.accumulate)
class Accumulate(EmulatedIterator):
    __slots__ = ("_combine", "_initial", "_items", "_total")

    def __init__(self, iterable: Iterable[Any], func: Any = None, *, initial: Any = None) -> None:
        self._items, self._combine = iter(iterable), func
        self._initial, self._total = initial, DONE

    def advance(self) -> Any:
        item, self._initial = self._initial, None
        if item is None and (item := next(self._items, DONE)) is DONE:
            return DONE
        combine = add if self._combine is None else self._combine
        try:
            self._total = item if self._total is DONE else combine(self._total, item)
        except StopIteration:
            return DONE
        return self._total

    def real(self) -> Iterator[Any]:
        if self._total is DONE:
            return itertools.accumulate(as_iterable(self._items), self._combine, initial=self._initial)
        return _skipping(
            1, itertools.accumulate(itertools.chain([self._total], as_iterable(self._items)), self._combine)
        )


@emulates(itertools.zip_longest)
class ZipLongest(EmulatedIterator):
    __slots__ = ("_fill", "_iterators", "_left")

    def __init__(self, *iterables: Iterable[Any], fillvalue: Any = None) -> None:
        self._iterators: list[Iterator[Any] | None] = iter_each(iterables)
        self._fill, self._left = fillvalue, len(iterables)

    def advance(self) -> Any:
        row: list[Any] = []
        for iterator in self._iterators if self._left else ():
            left, self._left = self._left, 0  # an error ends it for good
            item = self._fill if iterator is None else next(iterator, DONE)
            self._left = left
            if item is DONE:
                item, self._iterators[len(row)] = self._fill, None
                self._left -= 1
                if not self._left:
                    return DONE
            row.append(item)
        return tuple(row) if row else DONE

    def real(self) -> Iterator[Any]:
        iterables = [() if iterator is None else as_iterable(iterator) for iterator in self._iterators if self._left]
        return itertools.zip_longest(*iterables, fillvalue=self._fill)


@emulates(itertools.starmap)
class StarMap(EmulatedIterator):
    __slots__ = ("_function", "_rows")

    def __init__(self, function: Callable[..., Any], rows: Iterable[Any], /) -> None:
        self._function, self._rows = function, iter(rows)

    def advance(self) -> Any:
        row = next(self._rows, DONE)
        try:
            return DONE if row is DONE else self._function(*tuple(row))
        except StopIteration:
            return DONE

    def real(self) -> Iterator[Any]:
        return itertools.starmap(self._function, as_iterable(self._rows))


@emulates(itertools.pairwise)
class Pairwise(EmulatedIterator):
    __slots__ = ("_items", "_last")

    def __init__(self, iterable: Iterable[Any], /) -> None:
        self._items, self._last = iter(iterable), DONE

    def advance(self) -> Any:
        items, last = self._items, self._last
        self._items, self._last = iter(()), DONE  # an error ends it for good
        if last is DONE and (last := next(items, DONE)) is DONE:
            return DONE
        item = next(items, DONE)
        if item is DONE:
            return DONE
        self._items, self._last = items, item
        return row_of(last, item)

    def real(self) -> Iterator[Any]:
        items = as_iterable(self._items)
        return itertools.pairwise(items if self._last is DONE else itertools.chain([self._last], items))


class Selecting(EmulatedIterator):
    """Picks from pools, by rows of indices that the real function gives for ranges."""

    __slots__ = ("_name", "_options", "_pools", "_rows", "_taken")

    def _begin(self, name: str, iterables: tuple[Iterable[Any], ...], **options: Any) -> None:
        self._name, self._options, self._taken = name, options, 0
        self._pools = [tuple(iterable) for iterable in iterables]
        self._rows = iter(index_rows(name, *[range(len(pool)) for pool in self._pools], **options))

    def advance(self) -> Any:
        row = next(self._rows, DONE)
        if row is DONE:
            return DONE
        self._taken += 1
        pools = self._pools
        return tuple([pools[column % len(pools)][row[column]] for column in range(len(row))])

    def real(self) -> Iterator[Any]:
        return _skipping(self._taken, getattr(itertools, self._name)(*self._pools, **self._options))


@emulates(itertools.product)
class Product(Selecting):
    __slots__ = ()

    def __init__(self, *iterables: Iterable[Any], repeat: int = 1) -> None:
        self._begin("product", iterables if repeat else (), repeat=repeat)


@emulates(itertools.combinations)
class Combinations(Selecting):
    __slots__ = ()

    def __init__(self, iterable: Iterable[Any], r: int) -> None:
        self._begin("combinations", (iterable,), r=r)


@emulates(itertools.permutations)
class Permutations(Selecting):
    __slots__ = ()

    def __init__(self, iterable: Iterable[Any], r: int | None = None) -> None:
        self._begin("permutations", (iterable,), r=r)


@emulates(itertools.combinations_with_replacement)
class Multisets(Selecting):
    __slots__ = ()

    def __init__(self, iterable: Iterable[Any], r: int) -> None:
        self._begin("combinations_with_replacement", (iterable,), r=r)


STANDS_FOR: dict[Any, Any] = {
    itertools.accumulate: Accumulate,
    itertools.chain: Chain,
    itertools.combinations: Combinations,
    itertools.combinations_with_replacement: Multisets,
    itertools.count: Count,
    itertools.cycle: Cycle,
    itertools.islice: Slice,
    itertools.pairwise: Pairwise,
    itertools.permutations: Permutations,
    itertools.product: Product,
    itertools.repeat: Repeat,
    itertools.starmap: StarMap,
    itertools.zip_longest: ZipLongest,
}

if sys.version_info >= (3, 12):
    _REAL_BATCHED = itertools.batched

    @emulates(itertools.batched)
    class Batched(EmulatedIterator):
        __slots__ = ("_items", "_size")

        def __init__(self, iterable: Iterable[Any], n: int) -> None:
            if not 0 < n <= maxsize:
                refuse(_REAL_BATCHED, (), n)
            self._items, self._size = iter(iterable), n

        def advance(self) -> Any:
            items, self._items = self._items, iter(())  # an error ends it for good
            batch: list[Any] = []
            while len(batch) < self._size and (item := next(items, DONE)) is not DONE:
                batch.append(item)
            if not batch:
                return DONE
            self._items = items
            return tuple(batch)

        def real(self) -> Iterator[Any]:
            return itertools.batched(as_iterable(self._items), self._size)

    STANDS_FOR[itertools.batched] = Batched
