"""The kernel that orders one row of keys. `ir/orders.py` says where equal keys must go.

Mispredicted branches are most of the cost of a sort. So it makes the same exchanges as Hoare's partition, but finds
what stops each scan in a bit mask of many comparisons. A short range is sorted by counting what comes before each item.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sot_kernels.codegen.arithmetic import IN_MEMORY
from sot_kernels.codegen.emitter import BITS, Function, Int, Reg, Variable
from sot_kernels.codegen.lanes import lane_mask
from sot_kernels.ir.orders import HEAP_RATIO, MARGIN, SELECTED_LEAF, SORTED_LEAF, Method
from sot_kernels.target import Target

_MOST_PENDING = 2 * 64  # ranges: one for each level of partitions


@dataclass(frozen=True)
class Sorter:
    """`void (ptr keys, ptr positions, ptr scratch, i64 length, i64 count)`"""

    dtype: str
    method: Method

    def emit(self, target: Target) -> Function:
        fn = Function("void", ["ptr", "ptr", "ptr", "i64", "i64"])
        keys, positions, scratch, length, count = fn.parameters
        row, selects = (
            _Row(scratch, length, IN_MEMORY[self.dtype], self.method, target),
            self.method.startswith("select"),
        )
        row.fill(keys)
        if selects:
            with fn.when(count * HEAP_RATIO < length):
                row.heap(fn.reg(0), count, length, sorts=True)
            with fn.when(count * HEAP_RATIO >= length):
                row.select(count)
                if self.method == "select and sort":
                    row.sort(count - 1)
        else:
            row.sort(length)
        with fn.loop(count) as place:
            positions.at(place, "i64").store(row[place].convert("trunc", "i32").convert("zext", "i64"))
        return fn


class _Row:
    """Each item is one integer: a key in the upper half, and its position in the lower."""

    def __init__(self, scratch: Reg, length: Reg, key: str, method: Method, target: Target) -> None:
        self.fn, self.length, self.key = scratch.fn, length, key
        self.kind = f"i{2 * BITS[key]}"
        self.ignored = 0 if method == "stable sort" else (1 << BITS[key]) - 1
        self.lanes = target.vector_bytes // 8 if self.kind == "i64" and self.ignored else 0  # for runs of equal keys
        self.items = scratch.at(MARGIN, self.kind)

    def __getitem__(self, place: Int) -> Reg:
        return self.items.at(place, self.kind).load(self.kind)

    def __setitem__(self, place: Int, item: Reg) -> None:
        self.items.at(place, self.kind).store(item)

    def less(self, a: Reg, b: Reg) -> Reg:
        return (a | self.ignored) < b

    def compared(self, start: Reg, count: int, item: Reg) -> tuple[Reg, Reg]:
        """Two masks, with a bit for each of `count` items: if it is less than `item`, and if it is greater."""
        if self.key == "i32":
            others = start.load(self.kind, count)
            masks = self.less(others, item), self.less(item, others)
        else:  # no vector has integers this wide
            halves = start.load(self.key, 2 * count)
            places, keys = (halves.shuffled(range(half, 2 * count, 2)) for half in (0, 1))
            place, key = (x.convert("trunc", self.key) for x in (item, item >> 64))
            masks = keys < key, keys > key
            if not self.ignored:
                masks = masks[0] | (keys.eq(key) & (places < place)), masks[1] | (keys.eq(key) & (places > place))
        less, greater = (self.fn.op(f"i{count}", 1, f"bitcast {x.type} {{}} to i{count}", x) for x in masks)
        return less, greater

    def swap(self, a: Int, b: Int) -> None:
        self[a], self[b] = self[b], self[a]

    def fill(self, keys: Reg) -> None:
        with self.fn.loop(self.length) as place:
            key = keys.at(place, self.key).load(self.key).convert("zext", self.kind)
            self[place] = key << BITS[self.key] | self.fn.reg(place).convert("zext", self.kind)

    def sort(self, length: Reg) -> None:
        fn, pending, height = self.fn, self.fn.stack("i64", 3 * _MOST_PENDING), Variable(self.fn.reg(0))

        def push(*words: Int) -> None:
            for offset, word in enumerate(words):
                pending.at(height.get() + offset, "i64").store(word)
            height.set(height.get() + len(words))

        push(0, length, _depth(length))
        with fn.repeat() as until:
            until(height.get().eq(0))
            height.set(top := height.get() - 3)
            first, last, depth = (pending.at(top + offset, "i64").load("i64") for offset in range(3))
            with self._unless_short(first, last, SORTED_LEAF):
                with fn.when(depth.eq(0)):
                    self.heap(first, last, None, sorts=True)
                with fn.when(depth.ne(0)):
                    cut = self.partition(first, last)
                    push(cut, last, depth - 1)
                    push(first, cut, depth - 1)

    def select(self, count: Reg) -> None:
        fn, first, last = self.fn, Variable(self.fn.reg(0)), Variable(self.length)
        with fn.loop(_depth(self.length)), fn.when(last.get() - first.get() > SELECTED_LEAF):
            cut = self.partition(first.get(), last.get())
            first.set((cut < count).select(cut, first.get()))
            last.set((cut < count).select(last.get(), cut))
        with self._unless_short(first.get(), last.get(), SELECTED_LEAF):
            self.heap(first.get(), count, last.get(), sorts=False)
            self.swap(first.get(), count - 1)

    @contextmanager
    def _unless_short(self, first: Reg, last: Reg, leaf: int) -> Iterator[None]:
        """A short range is sorted here instead, and keeps the order of equal keys."""
        fn = self.fn
        with fn.when(last - first <= leaf):
            copy, words = fn.stack(self.kind, SORTED_LEAF), 2 * SORTED_LEAF
            copy.store(self.items.at(first, self.kind).load(self.key, words))
            with fn.loop(length := last - first) as place:
                item = copy.at(place, self.kind).load(self.kind)
                less, greater = (x.convert("zext", "i64") for x in self.compared(copy, SORTED_LEAF, item))
                earlier = (less & (1 << length) - 1) | (~greater & (1 << fn.reg(place)) - 1)
                self[first + earlier.intrinsic("ctpop")] = item
        with fn.when(last - first > leaf):
            yield

    def partition(self, first: Reg, last: Reg) -> Reg:
        fn, low, middle, high = self.fn, first + 1, first + last >> 1, last - 1
        a, b, c = self[low], self[middle], self[high]
        ab, ac, bc = self.less(a, b), self.less(a, c), self.less(b, c)
        self.swap(first, ab.select(bc.select(middle, ac.select(high, low)), ac.select(low, bc.select(high, middle))))
        if not self.lanes:
            return self._exchange(first, last)
        # Sampling sorts probabilities that are nearly all 0. Among equal keys both scans stop at every step.
        cut, are_equal = Variable(low + (last - low >> 1)), Variable(~(ab | self.less(b, a)))
        with fn.when(are_equal.get()):
            are_equal.set(self._are_equal(first, last))
        with fn.when(are_equal.get()):
            self._reverse(low, last)
        with fn.when(~are_equal.get()):
            cut.set(self._exchange(first, last))
        return cut.get()

    def _are_equal(self, first: Reg, last: Reg) -> Reg:
        fn, lanes = self.fn, self.lanes
        differences = Variable(fn.reg(0).splat(lanes))
        with fn.loop(last, first, lanes) as place:
            mask = lane_mask(fn, lanes, fn.minimum(last - place, lanes))
            items = self.items.at(place, self.kind).load(self.kind, lanes, mask)
            differences.set(differences.get() | mask.select(items ^ self[first], 0))
        keys = differences.get() >> BITS[self.key]
        return fn.call(f"llvm.vector.reduce.or.{keys.suffix}", self.kind, keys).eq(0)

    def _reverse(self, first: Reg, last: Reg) -> None:
        fn, lanes, half = self.fn, self.lanes, last - first >> 1
        with fn.loop(half & -lanes, step=lanes) as done:
            ends = [self.items.at(place, self.kind) for place in (first + done, last - lanes - done)]
            vectors = [end.load(self.kind, lanes).shuffled(range(lanes)[::-1]) for end in ends]
            for end, vector in zip(ends, vectors[::-1], strict=True):
                end.store(vector)
        with fn.loop(half, half & -lanes) as done:
            self.swap(first + done, last - 1 - done)

    def _exchange(self, first: Reg, last: Reg) -> Reg:
        fn, low = self.fn, first + 1
        pivot, cut, left = self[first], Variable(last), Variable(last)
        # For each scan: where its block starts, and the items there that will stop it.
        rising, falling = Variable(low - MARGIN), Variable(last)
        rises, falls = (Variable(fn.reg(0, f"i{MARGIN}")) for _ in range(2))
        with fn.repeat() as until:
            with fn.repeat() as until_stopped:
                until_stopped(rises.get().ne(0))
                rising.set(start := rising.get() + MARGIN)
                left.set(start)
                until(start >= cut.get())
                rises.set(~self.compared(self.items.at(start, self.kind), MARGIN, pivot)[0])
            with fn.repeat() as until_stopped:  # at the latest by the pivot
                until_stopped(falls.get().ne(0))
                falling.set(start := falling.get() - MARGIN)
                falls.set(~self.compared(self.items.at(start, self.kind), MARGIN, pivot)[1])
            up, down = _zeros("cttz", rises.get()), _zeros("ctlz", falls.get()) ^ MARGIN - 1
            left.set(rising.get() + up.convert("zext", "i64"))
            until(left.get() >= (right := falling.get() + down.convert("zext", "i64")))
            self.swap(left.get(), right)
            cut.set(right)
            rises.set(rises.get() & rises.get() - 1)
            falls.set(falls.get() ^ 1 << down)
        return fn.reg(fn.minimum(cut.get(), left.get()))

    def heap(self, first: Reg, middle: Reg, last: Reg | None, sorts: bool) -> None:
        fn, length = self.fn, middle - first
        with fn.loop(length >> 1) as done:
            parent = (length >> 1) - 1 - done
            self._sift(first, parent, length, self[first + parent])
        if last is not None:
            with fn.loop(last, middle) as place, fn.when(self.less(item := self[place], self[first])):
                self._sift(first, fn.reg(0), length, item)
        if sorts:
            with fn.loop(length, 1) as done:
                item, self[middle - done] = self[middle - done], self[first]
                self._sift(first, fn.reg(0), length - done, item)

    def _sift(self, first: Reg, top: Reg, length: Reg, item: Reg) -> None:
        fn, hole = self.fn, Variable(top)
        with fn.repeat() as until:
            until((left := 2 * hole.get() + 1) >= length)
            right = fn.minimum(left + 1, length - 1)
            child = self.less(self[first + right], self[first + left]).select(left, right)
            self[first + hole.get()] = self[first + child]
            hole.set(child)
        with fn.repeat() as until:
            until((at := hole.get()).eq(top))
            until(~self.less(parent := self[first + (at - 1 >> 1)], item))
            self[first + at] = parent
            hole.set(at - 1 >> 1)
        self[first + hole.get()] = item


def _depth(length: Reg) -> Reg:
    return 2 * (63 - _zeros("ctlz", length | 1))


def _zeros(count: str, bits: Reg) -> Reg:
    """The leading or the trailing ones of a word that is not 0."""
    return bits.fn.call(f"llvm.{count}.{bits.kind}", bits.kind, bits, bits.fn.reg(1, "i1"))
