"""What a translator hands to the cache, and the cache's settings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sot_guards.guards import Guard
from sot_guards.sources import Source


@dataclass(frozen=True, slots=True)
class CustomCode:
    """Code to run in place of the target: `function` is called with the values of `inputs`.

    It may return a `TailCall` to go on elsewhere, or `DECLINED` to have the target called after all.
    """

    function: Callable[..., object]
    inputs: tuple[Source, ...]


@dataclass(frozen=True, slots=True)
class Translation:
    """A translator's answer.

    Attributes:
        guards: When the answer applies to another call. They are tested in order.
        code: What to run then; None leaves such calls to the target.
        finish: For a translator that has already begun to execute the call: gives its result, instead of `code`.
        cacheable: False uses the answer for this call only.
        interrupt: Is given what was raised while the entry was being stored, and returns what replaces `finish`.
    """

    guards: Sequence[Guard]
    code: CustomCode | None
    finish: Callable[[], object] | None = None
    cacheable: bool = True
    interrupt: Callable[[BaseException], Callable[[], object]] | None = None


@dataclass(frozen=True, slots=True)
class CachePolicy:
    """Read on a miss. An entry keeps the policy under which it was made.

    Attributes:
        size_limit: The most entries in one table.
        skip_guards_after: Unsafe. After this many hits in a row, an entry tests only what memory safety needs.
        cross_check: Compare every verdict with the reference evaluator's. No guard is skipped then.
        patience: After this many translations in a row that no call has hit, more and more misses are left to the
            target between one translation and the next. None: every miss is translated.
        trivial_guards: A translation with no more guards than this is cheap, and does not count against `patience`.
    """

    size_limit: int = 20
    skip_guards_after: int | None = None
    cross_check: bool = False
    patience: int | None = None
    trivial_guards: int = 0
