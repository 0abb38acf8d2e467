"""Entries: translations compiled for a table."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from sot_guards._native import EntryBase
from sot_guards.compiler import Assembly, precheck_guards, safety_guards
from sot_guards.guards import Guard, IdentityGuard
from sot_guards.reference import cross_check
from sot_guards.translation import CachePolicy, CustomCode, Translation

if TYPE_CHECKING:
    from sot_guards.request import Request
    from sot_guards.table import Table

# Orders the making of entries, and the misses between them.
clock = itertools.count()


class Entry(EntryBase):
    __slots__ = ("__weakref__", "guards", "made_at", "watchers")

    guards: tuple[Guard, ...]
    made_at: int
    watchers: list[weakref.ref[object]]


def store(request: Request, translation: Translation, policy: CachePolicy) -> None:
    """Add an entry to the request's table, until one of the objects that it holds weakly dies."""
    guards = tuple(translation.guards)
    function, inputs = (translation.code.function, translation.code.inputs) if translation.code else (None, ())
    full = shortcut = Assembly(guards, inputs)
    if policy.skip_guards_after is not None:
        shortcut = Assembly(safety_guards(guards, inputs), inputs)
    try:
        watched = {held.label: held.get() for held in full.weakly_held}  # alive until the entry is in its table
    except ReferenceError:
        return

    entry = Entry(
        request.context,
        request.options,
        len(request.args),
        request.keywords,
        function,
        full.program,
        shortcut=shortcut.program,
        shortcut_after=policy.skip_guards_after or 0,
        audit=partial(cross_check, guards, inputs) if policy.cross_check else None,
    )
    # The callback holds both weakly, so that an entry is freed as soon as it leaves its table.
    drop = partial(_drop, weakref.ref(request.table), weakref.ref(entry))
    entry.watchers = [weakref.ref(obj, drop) for obj in watched.values()]
    entry.guards = guards
    entry.made_at = next(clock)
    request.table._outlived = None

    # A translator that calls its own dispatcher may have stored the same answer already.
    if not any(rival.made_at > request.made_at and rival.guards == guards for rival in request.comparable_entries()):
        request.table._add(entry, policy.size_limit)


def add_prechecks(request: Request) -> None:
    """Have each entry first test what makes this call miss, since that guard may come after thousands of others."""
    if failure := request.failure():
        for entry in request.comparable_entries():
            if entry.precheck is None:
                entry.set_precheck(Assembly(precheck_guards(entry.guards, failure.guard), ()).program)


def run_once(code: CustomCode) -> EntryBase:
    """An entry that belongs to no table and has no guards, for the call that was just translated."""
    return EntryBase(None, None, 0, (), code.function, Assembly((), code.inputs).program)


def _drop(
    table_ref: weakref.ref[Table],
    entry_ref: weakref.ref[Entry],
    _dead: object,
    is_finalizing: Callable[[], bool] = sys.is_finalizing,
) -> None:
    """`is_finalizing` is a default argument because globals and builtins may be gone by then."""
    table, entry = table_ref(), entry_ref()
    if table is not None and entry is not None and not is_finalizing():
        identities = (guard for guard in entry.guards if isinstance(guard, IdentityGuard))
        table._outlived = next((guard.source for guard in identities if not guard.held.alive), None)
        table._discard(entry)
