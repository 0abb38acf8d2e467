"""What the "order" primitive means, down to the places of equal keys.

Those are the places that the GNU C++ library gives them, since a host's own sorts use it: introsort with the median of
three and Hoare's partition, selection in the same way, and a binary heap for a few keys among many.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeAlias

# "select" leaves the least keys in no particular order, unless they are so few that a heap finds them.
Method: TypeAlias = Literal["sort", "stable sort", "select", "select and sort"]

HEAP_RATIO = 64  # keys for each one that is wanted, above which a heap selects them
SORTED_LEAF, SELECTED_LEAF = 16, 3  # the longest ranges that are left to insertion
MARGIN = 32  # items that a kernel compares at once, and so may read beyond each end of a row


def least_first(keys: Sequence[int], count: int, method: Method) -> list[int]:
    """The positions of the `count` least keys."""
    ranking = _Ranking(keys)
    if method == "stable sort":
        ranking.insert(0, len(keys))
    elif method == "sort":
        ranking.sort(0, len(keys), _depth(len(keys)))
    elif count * HEAP_RATIO < len(keys):
        ranking.heap(0, count, len(keys), sorts=True)
    else:
        ranking.select(count)
        if method == "select and sort":
            ranking.sort(0, count - 1, _depth(count - 1))
    return ranking.order[:count]


def _depth(length: int) -> int:
    return 2 * (length.bit_length() - 1)


class _Ranking:
    def __init__(self, keys: Sequence[int]) -> None:
        self.keys, self.order = keys, list(range(len(keys)))

    def key(self, place: int) -> int:
        return self.keys[self.order[place]]

    def swap(self, a: int, b: int) -> None:
        self.order[a], self.order[b] = self.order[b], self.order[a]

    def insert(self, first: int, last: int) -> None:
        self.order[first:last] = sorted(self.order[first:last], key=self.keys.__getitem__)

    def sort(self, first: int, last: int, depth: int) -> None:
        if last - first <= SORTED_LEAF:
            self.insert(first, last)
        elif depth == 0:
            self.heap(first, last, last, sorts=True)
        else:
            cut = self.partition(first, last)
            self.sort(first, cut, depth - 1)
            self.sort(cut, last, depth - 1)

    def select(self, count: int) -> None:
        first, last = 0, len(self.keys)
        for _ in range(_depth(last)):
            if last - first > SELECTED_LEAF:
                cut = self.partition(first, last)
                first, last = (cut, last) if cut < count else (first, cut)
        if last - first <= SELECTED_LEAF:
            self.insert(first, last)
        else:
            self.heap(first, count, last, sorts=False)
            self.swap(first, count - 1)

    def partition(self, first: int, last: int) -> int:
        places = first + 1, (first + last) // 2, last - 1
        a, b, c = map(self.key, places)
        self.swap(first, places[(1 if b < c else 2 if a < c else 0) if a < b else (0 if a < c else 2 if b < c else 1)])
        rising = [place for place in range(first + 1, last) if self.key(place) >= self.key(first)]
        falling = [place for place in range(last - 1, first, -1) if self.key(place) <= self.key(first)]
        pairs = [(low, high) for low, high in zip(rising, falling, strict=False) if low < high]
        for low, high in pairs:
            self.swap(low, high)
        return min([*rising[len(pairs) :][:1], *(high for _, high in pairs[-1:])])

    def heap(self, first: int, middle: int, last: int, sorts: bool) -> None:
        """Gather the least keys before `middle`."""
        for parent in reversed(range((middle - first) // 2)):
            self.sift(first, parent, middle - first)
        for place in range(middle, last):
            if self.key(place) < self.key(first):
                self.swap(first, place)
                self.sift(first, 0, middle - first)
        for length in reversed(range(1, middle - first)) if sorts else ():
            self.swap(first, first + length)
            self.sift(first, 0, length)

    def sift(self, first: int, top: int, length: int) -> None:
        """Down to a leaf, and then back up as far as it belongs."""
        at = top
        while (child := 2 * at + 1) < length:
            child += child + 1 < length and self.key(first + child + 1) >= self.key(first + child)
            self.swap(first + at, first + child)
            at = child
        while at > top and self.key(first + (at - 1) // 2) < self.key(first + at):
            self.swap(first + at, first + (at := (at - 1) // 2))
