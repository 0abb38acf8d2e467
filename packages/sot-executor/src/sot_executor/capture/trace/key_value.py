"""Recognising a decoder's key-value cache, which tells that sizes will grow, and that a loop runs a whole model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import paddle

from sot_executor.base import cpython

SEQUENCES = cpython.Types(list, tuple)
_MOST_ITEMS = 256
shape_of = vars(paddle.Tensor)["shape"].__get__


def is_pair(obj: Any) -> bool:
    """One layer's keys and values. Their axes are batch, heads, positions and features, in some order."""
    if type(obj) not in SEQUENCES or len(obj) != 2:
        return False
    return all(type(x) is paddle.Tensor and len(shape_of(x)) == 4 for x in obj)


def is_cache(obj: Any) -> bool:
    """A pair for each of several layers, all of one shape."""
    if not (type(obj) in SEQUENCES and 1 < len(obj) <= _MOST_ITEMS and all(map(is_pair, obj))):
        return False
    return len({tuple(shape_of(x)) for pair in obj for x in pair}) == 1


def caches_among(objects: Iterable[Any]) -> Iterator[object]:
    """Those that are among the objects, or are held by one, as by a model's outputs or its keyword arguments."""
    for obj in objects:
        if cpython.is_instance(obj, dict) and dict.__len__(obj) <= _MOST_ITEMS:
            yield from filter(is_cache, [*dict.values(obj)])
        elif type(obj) in SEQUENCES:
            yield from filter(is_cache, [obj, *obj[:_MOST_ITEMS]])
