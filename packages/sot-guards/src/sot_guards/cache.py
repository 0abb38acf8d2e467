"""The cache's Python side, which runs only on a miss. Each change to shared state is one operation under the GIL."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from types import CodeType
from typing import Any, Literal

from sot_guards._native import CacheBase, Dispatcher, EntryBase
from sot_guards.claim import Claim
from sot_guards.display import show
from sot_guards.entry import add_prechecks, run_once, store
from sot_guards.request import Request
from sot_guards.table import Table, TableRegistry
from sot_guards.translation import CachePolicy, Translation


class OpcodeExecutorCache(CacheBase):
    """Maps code to guarded translations, and asks `translator` for those that it lacks.

    Args:
        context: An entry serves only calls made while this variable holds the very object that it held then.
        policy: Called on a miss. Once a table is full, it is called again only for another value of `context`.
        on_full: Called once for each table, at the first miss that finds it full, or once the policy's `patience`
            has left as many misses to the target as would have filled it. The default warns.
        around_translation: Makes a context manager, within which the translator runs and its answer is stored.
    """

    def __init__(
        self,
        translator: Callable[[Request], Translation],
        *,
        context: ContextVar[Any] | None = None,
        policy: Callable[[], CachePolicy] = CachePolicy,
        on_full: Callable[[Request], None] | None = None,
        around_translation: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        super().__init__(context)
        self.translate_count = 0
        self._translator = translator
        self._policy = policy
        self._on_full = on_full or _warn_full
        self._around_translation = around_translation
        self._registry = TableRegistry()
        # By id, because code objects with the same contents compare equal.
        self._by_code: dict[int, tuple[Table, weakref.ref[CodeType]]] = {}

    def table(self, code: CodeType) -> Table:
        """The table of this code object, which is not kept alive."""
        by_code, key = self._by_code, id(code)
        if key not in by_code:
            watcher = weakref.ref(code, lambda _: by_code.pop(key, None))
            by_code.setdefault(key, (self.new_table(code.co_qualname), watcher))
        return by_code[key][0]

    def new_table(self, name: str) -> Table:
        """A table that belongs to no code object, and lives as long as the caller keeps it."""
        return Table(name, self._registry)

    def dispatcher(self, target: Callable[..., Any], table: Table | None = None, options: object = None) -> Dispatcher:
        """A callable that stands in for `target`. Dispatchers with one table and the same `options` share entries."""
        if not callable(target):
            raise TypeError(f"the target must be callable, but it is {show(target)}")
        if table is None:
            code = getattr(target, "__code__", None)
            if not isinstance(code, CodeType):
                raise TypeError(f"{show(target)} has no code object, so it needs a table: pass one from new_table()")
            table = self.table(code)
        return Dispatcher(self, target, table, options)

    def clear(self) -> None:
        """Empty every table and zero the counters. Dispatchers stay valid."""
        self._registry.reset_all()
        self.translate_count = self.hit_count = 0

    def _plan_miss(
        self,
        dispatcher: Dispatcher,
        context: object,
        args: tuple[object, ...],
        keywords: tuple[str, ...],
        additions: int,
    ) -> Callable[[], object] | EntryBase | Literal[True] | None:
        """Called from C, which then calls the function, runs the entry, searches again (True) or calls the target.

        `additions` is the table's count from before the search that missed.
        """
        table, policy, claim, translation = dispatcher.table, self._policy(), Claim(), None
        request = Request(dispatcher.target, args, keywords, dispatcher.options, table, context)
        try:
            if holder := table._take_turn(claim):
                return holder.wait() or None
            if table._additions != additions:
                return True
            if not self._admits(request, policy):
                return None
            self.translate_count += 1
            with self._around_translation():
                translation = self._translator(request)
                if translation.cacheable:
                    table._unused += len(translation.guards) > policy.trivial_guards
                    table._misses_to_skip = _back_off(table._unused, policy)
                    store(request, translation, policy)
        except BaseException as error:
            if translation is None or translation.interrupt is None:
                raise
            return translation.interrupt(error)
        finally:
            claim.is_over = True
        if translation.finish is not None:
            return translation.finish
        return None if translation.code is None else run_once(translation.code)

    def _admits(self, request: Request, policy: CachePolicy) -> bool:
        """Whether there is room for a translation. Where misses are the rule, this also makes them cheap."""
        table = request.table
        is_full = table._mark_full(request.context, policy.size_limit)
        if is_full or _back_off(table._unused + 1, policy):
            add_prechecks(request)
        is_hopeless = 2 * _back_off(table._unused, policy) >= policy.size_limit
        if (is_full or is_hopeless) and next(table._full_reports) == 0:
            self._on_full(request)
        return not is_full


def _back_off(unused: int, policy: CachePolicy) -> int:
    """How many misses to leave to the target after `unused` translations in a row that no call has hit."""
    if policy.patience is None or unused < policy.patience:
        return 0
    return policy.patience << 2 * (unused - policy.patience)  # four times as many each time


def _warn_full(request: Request) -> None:
    warnings.warn(
        f"{request.table.name} has {len(request.table)} translations, "
        f"and calls that match none of them now run untranslated. This one missed because {request.cause()}.",
        RuntimeWarning,
        stacklevel=4,
    )
