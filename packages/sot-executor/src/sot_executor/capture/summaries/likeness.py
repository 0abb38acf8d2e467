"""Whether two layers look alike enough for a summary to be worth making. Nothing is guarded, or depends on it."""

from __future__ import annotations

from typing import Any

from paddle import Tensor, nn

from sot_executor.base import cpython
from sot_executor.capture.trace.key_value import shape_of

_DEEPEST = 8
_attributes_of = vars(nn.Layer)["__dict__"].__get__


class Likeness:
    def __init__(self) -> None:
        self._by_identity: dict[int, int] = {}

    def of(self, layer: object, depth: int = 0) -> int:
        """A hash of its class, the shapes of its parameters, and the same of its sublayers."""
        if id(layer) not in self._by_identity:
            shapes = [tuple(shape_of(x)) for x in _members(layer, "_parameters") if cpython.is_instance(x, Tensor)]
            inner = [self.of(each, depth + 1) for each in _members(layer, "_sub_layers")] if depth < _DEEPEST else []
            self._by_identity[id(layer)] = hash((id(type(layer)), *shapes, *inner))
        return self._by_identity[id(layer)]


def _members(layer: object, name: str) -> list[Any]:
    table: Any = _attributes_of(layer).get(name) if cpython.is_subtype(type(layer), nn.Layer) else None
    return [*dict.values(table)] if cpython.is_instance(table, dict) else []
