"""The cache's Python side, which runs only on a miss.

It takes no lock: a translator may run user code that waits for another thread, and a fork must not inherit a held
lock. Each change to shared state is one operation under the GIL.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType
from typing import Any

from sot_guards._native import CacheBase, Dispatcher, EntryBase
from sot_guards.display import show
from sot_guards.entry import run_once, store
from sot_guards.request import Request
from sot_guards.table import Table, TableRegistry
from sot_guards.translation import CachePolicy, Translation


class OpcodeExecutorCache(CacheBase):
    """Maps code to guarded translations, and asks `translator` for those that it lacks.

    Args:
        context: An entry serves only calls made while this variable holds the very object that it held then.
        policy: Called on a miss. Once a table is full, it is called again only for another value of `context`.
        on_full: Called once for each table, at the first miss that finds it full. The default warns.
    """

    def __init__(
        self,
        translator: Callable[[Request], Translation],
        *,
        context: ContextVar[Any] | None = None,
        policy: Callable[[], CachePolicy] = CachePolicy,
        on_full: Callable[[Request], None] | None = None,
    ) -> None:
        super().__init__(context)
        self.translate_count = 0
        self._translator = translator
        self._policy = policy
        self._on_full = on_full or _warn_full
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
        self, dispatcher: Dispatcher, context: object, args: tuple[object, ...], keywords: tuple[str, ...]
    ) -> Callable[[], object] | EntryBase | None:
        """Called from C, which then calls the function, runs the entry or, given None, calls the target."""
        table, policy = dispatcher.table, self._policy()
        request = Request(dispatcher.target, args, keywords, dispatcher.options, table, context)
        if table._mark_full(context, policy.size_limit):
            if next(table._full_reports) == 0:
                self._on_full(request)
            return None

        self.translate_count += 1
        translation = self._translator(request)
        try:
            if translation.cacheable:
                store(request, translation, policy)
        except BaseException as error:
            if translation.interrupt is None:
                raise
            return translation.interrupt(error)
        if translation.finish is not None:
            return translation.finish
        return None if translation.code is None else run_once(translation.code)


def _warn_full(request: Request) -> None:
    failure = request.failure()
    cause = f"This guard keeps failing: {failure}" if failure else "The arguments' layout or the settings keep changing"
    warnings.warn(
        f"{request.table.name} has reached its limit of {len(request.table)} translations, "
        f"so calls that match none of them run untranslated. {cause}.",
        RuntimeWarning,
        stacklevel=3,
    )
