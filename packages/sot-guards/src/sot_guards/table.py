"""Tables: the entries of one piece of code, which share a size limit."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Hashable
from typing import Any

from sot_guards._native import TableBase
from sot_guards.claim import Claim
from sot_guards.display import show_value
from sot_guards.sources import Source


class Table(TableBase):
    """Made by `OpcodeExecutorCache.table`, `OpcodeExecutorCache.new_table` and `child`.

    Attributes:
        name: For messages.
        history: For the translator's own use, until the cache is cleared.
    """

    def __init__(self, name: str, registry: TableRegistry) -> None:
        self.name = name
        self.history: dict[Any, Any] = {}
        self._registry = registry
        self._children: dict[Hashable, Table] = {}
        self._full_reports = itertools.count()
        self._claim: Claim | None = None
        self._outlived: Source | None = None  # of an object that has died and taken an entry with it, until the next
        registry.add(self)

    @property
    def unused(self) -> int:
        """How many translations, other than trivial ones, have been stored since the last hit."""
        return self._unused

    def child(self, key: Hashable) -> Table:
        """The table for a part of this code, with a limit and a history of its own."""
        table = self._children.get(key)
        if table is None:
            table = self._children.setdefault(key, Table(f"{self.name}/{show_value(key)}", self._registry))
        return table

    def _take_turn(self, claim: Claim) -> Claim | None:
        """Let `claim` translate, or return the claim of another thread that is translating. Recursion is allowed."""
        while (holder := self._claim) is None or not holder.is_held:
            if self._claim is holder:  # threads cannot switch between this test and the assignment
                self._claim = claim
                return None
        return None if holder.is_ours else holder

    def _reset(self) -> None:
        self._discard_all()
        self._unused = self._misses_to_skip = 0
        self._outlived = None
        self.history.clear()
        self._children.clear()
        self._full_reports = itertools.count()

    def __bool__(self) -> bool:
        """True even when empty, so that `table or default` means what it seems to."""
        return True

    def __repr__(self) -> str:
        return f"<Table {self.name}: {len(self)} entries>"


class TableRegistry:
    """All the live tables of one cache. Unlike a WeakSet, it can be listed while other threads add to it."""

    def __init__(self) -> None:
        self._tables: set[weakref.ref[Table]] = set()

    def add(self, table: Table) -> None:
        self._tables.add(weakref.ref(table, self._tables.discard))

    def reset_all(self) -> None:
        for reference in self._tables.copy():
            if (table := reference()) is not None:
                table._reset()
