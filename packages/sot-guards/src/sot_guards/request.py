"""What the cache tells a translator about a miss."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from sot_guards.display import show_value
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

    def cause(self) -> str:
        """Why no entry applies, as a clause that follows "because". Ask before running the call, as for `failure`."""
        entries = self.table._snapshot()
        causes = [f"a guard failed: {failure}"] if (failure := self.failure()) else []
        if self.table._outlived is not None:
            causes.append(f"an entry was dropped when the object that had been {self.table._outlived} died")
        if causes or self.comparable_entries():
            return ", and ".join(causes) or "what a guard reads has changed back"
        if not entries:
            return "no earlier translation was kept"
        if alike := [each for each in entries if each.context is self.context and each.options is self.options]:
            expected, found = _layout(alike[0].count, alike[0].keywords), _layout(len(self.args), self.keywords)
            return f"the arguments are passed differently (expected {expected}, found {found})"
        if alike := [each for each in entries if each.context is self.context]:
            return f"the options differ ({_difference(alike[0].options, self.options)})"
        return f"the settings differ ({_difference(entries[0].context, self.context)})"

    def comparable_entries(self) -> list[Entry]:
        """The entries that only their guards can tell from this call."""
        return [
            entry
            for entry in self.table._snapshot()
            if entry.context is self.context
            and entry.options is self.options
            and (entry.count, entry.keywords) == (len(self.args), self.keywords)
        ]


def _layout(count: int, keywords: tuple[str, ...]) -> str:
    return " and ".join([f"{count - len(keywords)} positional", *(f"{name}=" for name in keywords)])


def _difference(old: object, new: object) -> str:
    """The attributes that differ, or the objects themselves if that tells nothing."""
    before, after = getattr(old, "__dict__", {}), getattr(new, "__dict__", {})
    changes = [
        f"{name} was {was}, is {now}"
        for name in before
        if name in after and (was := show_value(before[name])) != (now := show_value(after[name]))
    ]
    return "; ".join(changes) or f"expected {show_value(old)}, found {show_value(new)}"
