"""What the cache tells a translator about a miss."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from sot_guards.entry import Entry, clock
from sot_guards.reference import Failure, first_failure
from sot_guards.table import Table


@dataclass(frozen=True, slots=True, eq=False)
class Request:
    """A call that no entry accepted.

    Attributes:
        args: The positional arguments, then the values of the keyword arguments.
        keywords: The names of the last `len(keywords)` of `args`.
        options: The dispatcher's.
        context: The value of the cache's context variable, or MISSING.
    """

    target: Callable[..., Any]
    args: tuple[Any, ...]
    keywords: tuple[str, ...]
    options: Any
    table: Table
    context: Any
    made_at: int = field(default_factory=clock.__next__, repr=False)

    def failure(self) -> Failure | None:
        """Why the newest comparable entry does not apply. Ask before running the call, which may change the answer."""
        newest = max(self.comparable_entries(), key=attrgetter("made_at"), default=None)
        return None if newest is None else first_failure(newest.guards, self.target, self.args)

    def comparable_entries(self) -> list[Entry]:
        """The entries that only their guards can tell from this call."""
        return [
            entry
            for entry in self.table._snapshot()
            if entry.context is self.context
            and entry.options is self.options
            and (entry.count, entry.keywords) == (len(self.args), self.keywords)
        ]
