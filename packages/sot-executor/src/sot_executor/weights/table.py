"""What a frozen layer has in the place of its dict of parameters."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, TypeAlias

from sot_executor.weights.loans import Weight, refusal

Entry: TypeAlias = "Weight | list[Entry] | tuple[Entry, ...] | None"


class WeightTable(Mapping[str, Any]):
    """Reading a name lends its weight. The table never changes, so one guard on it covers all of its weights.

    `Layer.__getattr__` also finds the `unlisted` entries, which were attributes: an LSTM's list of weights, say.
    """

    __slots__ = ("__weakref__", "listed", "unlisted")
    __hash__, __eq__ = object.__hash__, object.__eq__

    def __init__(self, listed: dict[str, Entry], unlisted: dict[str, Entry]) -> None:
        self.listed, self.unlisted = listed, unlisted

    def entry(self, name: str) -> Entry:
        return self.unlisted[name] if name in self.unlisted else self.listed[name]

    def __getitem__(self, name: str) -> Any:
        return _lent(self.entry(name))

    def __contains__(self, name: object) -> bool:
        return name in self.listed or name in self.unlisted

    def __iter__(self) -> Iterator[str]:
        return iter(tuple(self.listed))

    def __len__(self) -> int:
        return len(self.listed)

    def __setitem__(self, name: str, value: object) -> NoReturn:
        raise refusal(f"the parameter {name!r} cannot be set")

    def __delitem__(self, name: str) -> NoReturn:
        raise refusal(f"the parameter {name!r} cannot be removed")


def _lent(entry: Entry) -> Any:
    return type(entry)(map(_lent, entry)) if isinstance(entry, (list, tuple)) else entry and entry.lend()
