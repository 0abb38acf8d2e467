"""Frozen weights are constants of the graph, so a copied call needs those of its own layer put in their place."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from sot_executor.weights.loans import Weight
from sot_executor.weights.table import WeightTable


def are_alike(one: WeightTable, other: object) -> bool:
    """Whether a program can tell them apart only by their weights' values."""
    return type(other) is WeightTable and _outline(_parts_of(one)) == _outline(_parts_of(other))


def replacements(pairs: Iterable[tuple[WeightTable, WeightTable]]) -> dict[Weight, Weight] | None:
    """For tables that are alike. None unless the same weights are tied on both sides."""
    found = {pair for old, new in pairs for pair in zip(_weights_in(old), _weights_in(new), strict=True)}
    mapping = dict(found)
    return mapping if len(found) == len(mapping) == len({*mapping.values()}) else None


def _parts_of(table: WeightTable) -> list[Any]:
    return [[*table.listed.items()], [*table.unlisted.items()]]


def _outline(part: Any) -> object:
    if isinstance(part, (list, tuple)):
        return type(part)(map(_outline, part))
    if type(part) is not Weight or part.attributes:
        return part
    return part.stored.dtype, part.stored.shape, id(part.ledger)


def _weights_in(part: Any) -> Iterator[Weight]:
    if type(part) is Weight:
        yield part
    elif isinstance(part, (list, tuple, WeightTable)):
        for item in _parts_of(part) if isinstance(part, WeightTable) else part:
            yield from _weights_in(item)
