"""The frozen weights in a report."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from paddle import nn

from sot_executor.ops.frozen import stored_among
from sot_executor.weights.stored import Stored
from sot_executor.weights.table import WeightTable

_MOST_LISTED = 48  # with more rows than this, the layers of a stack share one


@dataclass(frozen=True)
class WeightRow:
    name: str
    shape: tuple[int, ...]
    precision: str
    bytes: int
    why: str | None  # it has more bits than were asked for

    @staticmethod
    def of(stored: Stored) -> WeightRow:
        return WeightRow(stored.name, stored.shape, stored.precision, stored.nbytes, stored.note or None)


def held_by(target: object) -> Iterator[Stored]:
    """Also those that only eager code reads."""
    layer = getattr(target, "__self__", target)
    for each in layer.sublayers(include_self=True) if isinstance(layer, nn.Layer) else ():
        if isinstance(table := each._parameters, WeightTable):
            yield from stored_among([*table.listed.values(), *table.unlisted.values()])


def weight_table(rows: Sequence[WeightRow]) -> list[tuple[str, ...]]:
    """A header, the weights, and their sum. Empty if there are none."""
    groups: dict[object, list[WeightRow]] = {}
    for position, row in enumerate(rows):
        key = (_without_numbers(row.name), row.precision, row.why) if len(rows) > _MOST_LISTED else position
        groups.setdefault(key, []).append(row)

    def line(alike: list[WeightRow]) -> tuple[str, ...]:
        first = alike[0]
        name = f"{_without_numbers(first.name)} x{len(alike)}" if alike[1:] else first.name
        shape = str(list(first.shape)) if all(row.shape == first.shape for row in alike) else ""
        return _bytes(alike), first.precision, name, shape, first.why or ""

    header = ("bytes", "precision", "weight", "shape", "kept more bits because")
    return [header, *map(line, groups.values()), (_bytes(rows), "", "in all", "", "")] if rows else []


def _without_numbers(name: str) -> str:
    return re.sub(r"(?<![A-Za-z\d])\d+(?=\.|$)", "*", name)


def _bytes(rows: Iterable[WeightRow]) -> str:
    return f"{sum(row.bytes for row in rows):,}"
