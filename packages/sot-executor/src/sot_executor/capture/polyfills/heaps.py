"""`heapq`, with the comparisons and the exchanges of its C version, in their order."""

from __future__ import annotations

from typing import Any


def _rise(heap: list[Any], top: int, position: int) -> None:
    while position > top and heap[position] < heap[parent := (position - 1) // 2]:
        heap[position], heap[parent] = heap[parent], heap[position]
        position = parent


def _sink(heap: list[Any], top: int) -> None:
    """All the way to a leaf, along the lesser children, and then back up to its place."""
    position, end = top, len(heap)
    while (child := 2 * position + 1) < end:
        if child + 1 < end and not heap[child] < heap[child + 1]:
            child += 1
        heap[position], heap[child] = heap[child], heap[position]
        position = child
    _rise(heap, top, position)


def heappush(heap: list[Any], item: object, /) -> None:
    heap.append(item)
    _rise(heap, 0, len(heap) - 1)


def heapreplace(heap: list[Any], item: object, /) -> Any:
    if not heap:
        raise IndexError("index out of range")
    least, heap[0] = heap[0], item
    _sink(heap, 0)
    return least


def heappop(heap: list[Any], /) -> Any:
    if not heap:
        raise IndexError("index out of range")
    last = heap.pop()
    return heapreplace(heap, last) if heap else last


def heappushpop(heap: list[Any], item: object, /) -> Any:
    return heapreplace(heap, item) if heap and heap[0] < item else item


def heapify(heap: list[Any], /) -> None:
    for top in range(len(heap) // 2 - 1, -1, -1):
        _sink(heap, top)
