"""`itertools`. Each function checks its arguments at once, as the C one does, and then is lazy."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from operator import add
from typing import Any

from sot_executor.polyfills.iterators import Advancing, poses_as
from sot_executor.polyfills.opcodes import DONE
from sot_executor.polyfills.primitives import has_type, index_rows

_REAL_ISLICE, _REAL_COUNT = itertools.islice, itertools.count


@poses_as(itertools.chain)
class Chain(Advancing):
    __slots__ = ("_current", "_sources")

    def __init__(self, *iterables: Iterable[Any]) -> None:
        self._sources, self._current = iter(iterables), iter(())

    def advance(self) -> Any:
        while (item := next(self._current, DONE)) is DONE:
            source = next(self._sources, DONE)
            if source is DONE:
                return DONE
            self._current = iter(source)
        return item


def chain_from_iterable(cls: type, iterables: Iterable[Iterable[Any]], /) -> Any:
    chain = Chain()
    chain._sources = iter(iterables)
    return chain


@poses_as(itertools.count)
class Count(Advancing):
    __slots__ = ("_step", "_value")

    def __init__(self, start: Any = 0, step: Any = 1) -> None:
        for number in (start, step):
            if not (has_type(number, int) or has_type(number, float)):
                _REAL_COUNT.__new__(_REAL_COUNT, start, step)
        self._value, self._step = start, step

    def advance(self) -> Any:
        value = self._value
        self._value = value + self._step
        return value


@poses_as(itertools.repeat)
class Repeat(Advancing):
    __slots__ = ("_item", "_turns")

    def __init__(self, object: Any, times: Any = DONE) -> None:
        self._item, self._turns = object, None if times is DONE else iter(range(times))

    def advance(self) -> Any:
        return DONE if self._turns is not None and next(self._turns, DONE) is DONE else self._item


@poses_as(itertools.cycle)
class Cycle(Advancing):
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


@poses_as(itertools.islice)
class Slice(Advancing):
    __slots__ = ("_items", "_position", "_step", "_stop", "_wanted")

    def __init__(self, iterable: Iterable[Any], first: Any, /, *rest: Any) -> None:
        bounds = slice(first, *rest)
        for bound, least in ((bounds.start, 0), (bounds.stop, 0), (bounds.step, 1)):
            if bound is not None and not (has_type(bound, int) and bound >= least):
                _REAL_ISLICE.__new__(_REAL_ISLICE, (), first, *rest)
        self._items, self._position = iter(iterable), 0
        self._wanted, self._stop, self._step = bounds.start or 0, bounds.stop, bounds.step or 1

    def advance(self) -> Any:
        while self._position < self._wanted and next(self._items, DONE) is not DONE:
            self._position += 1
        stop, item = self._stop, DONE
        if self._position == self._wanted and (stop is None or self._position < stop):
            item = next(self._items, DONE)
        if item is DONE:
            self._items = iter(())
            return DONE
        self._position += 1
        self._wanted = self._wanted + self._step if stop is None else min(self._wanted + self._step, stop)
        return item


@poses_as(itertools.accumulate)
class Accumulate(Advancing):
    __slots__ = ("_combine", "_initial", "_items", "_total")

    def __init__(self, iterable: Iterable[Any], func: Any = None, *, initial: Any = None) -> None:
        self._items, self._combine = iter(iterable), add if func is None else func
        self._initial, self._total = initial, DONE

    def advance(self) -> Any:
        item, self._initial = self._initial, None
        if item is None and (item := next(self._items, DONE)) is DONE:
            return DONE
        self._total = item if self._total is DONE else self._combine(self._total, item)
        return self._total


@poses_as(itertools.zip_longest)
class ZipLongest(Advancing):
    __slots__ = ("_fill", "_iterators", "_left")

    def __init__(self, *iterables: Iterable[Any], fillvalue: Any = None) -> None:
        self._iterators: list[Iterator[Any] | None] = [iter(iterable) for iterable in iterables]
        self._fill, self._left = fillvalue, len(iterables)

    def advance(self) -> Any:
        row: list[Any] = []
        for iterator in self._iterators if self._left else ():
            item = self._fill if iterator is None else next(iterator, DONE)
            if item is DONE:
                item, self._iterators[len(row)] = self._fill, None
                self._left -= 1
                if not self._left:
                    return DONE
            row.append(item)
        return tuple(row) if row else DONE


@poses_as(itertools.starmap)
class StarMap(Advancing):
    __slots__ = ("_function", "_rows")

    def __init__(self, function: Callable[..., Any], rows: Iterable[Any], /) -> None:
        self._function, self._rows = function, iter(rows)

    def advance(self) -> Any:
        row = next(self._rows, DONE)
        return DONE if row is DONE else self._function(*tuple(row))


@poses_as(itertools.pairwise)
class Pairwise(Advancing):
    __slots__ = ("_items", "_last")

    def __init__(self, iterable: Iterable[Any], /) -> None:
        self._items, self._last = iter(iterable), DONE

    def advance(self) -> Any:
        last = next(self._items, DONE) if self._last is DONE else self._last
        self._last = DONE if last is DONE else next(self._items, DONE)
        if self._last is DONE:
            self._items = iter(())
            return DONE
        return last, self._last


class Selecting(Advancing):
    """Picks from pools, by rows of indices that the real function gives for ranges."""

    __slots__ = ()
    _pools: list[tuple[Any, ...]]
    _rows: Iterator[tuple[int, ...]]

    def advance(self) -> Any:
        row = next(self._rows, DONE)
        if row is DONE:
            return DONE
        pools = self._pools
        return tuple([pools[column % len(pools)][row[column]] for column in range(len(row))])


@poses_as(itertools.product)
class Product(Selecting):
    __slots__ = ("_pools", "_rows")

    def __init__(self, *iterables: Iterable[Any], repeat: int = 1) -> None:
        self._pools = [tuple(iterable) for iterable in iterables]
        self._rows = iter(index_rows("product", *[range(len(pool)) for pool in self._pools], repeat=repeat))


@poses_as(itertools.combinations)
class Combinations(Selecting):
    __slots__ = ("_pools", "_rows")

    def __init__(self, iterable: Iterable[Any], r: int) -> None:
        self._pools = [tuple(iterable)]
        self._rows = iter(index_rows("combinations", range(len(self._pools[0])), r))


@poses_as(itertools.permutations)
class Permutations(Selecting):
    __slots__ = ("_pools", "_rows")

    def __init__(self, iterable: Iterable[Any], r: int | None = None) -> None:
        self._pools = [tuple(iterable)]
        self._rows = iter(index_rows("permutations", range(len(self._pools[0])), r))


STANDS_FOR: dict[Any, Any] = {
    itertools.accumulate: Accumulate,
    itertools.chain: Chain,
    itertools.combinations: Combinations,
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
