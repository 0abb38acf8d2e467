"""Objects that the program drops while the translation that it resumed in still holds them, as its arguments."""

from __future__ import annotations

import functools
import gc
import itertools
import sys
import weakref
from collections import deque
from collections.abc import Iterator
from types import FunctionType, GeneratorType

from sot_executor import cpython
from sot_executor.trace.trace import Trace
from sot_executor.trace.value import Value
from sot_executor.vm.libraries import module_of

_SEARCH_LIMIT = 100  # objects beneath each value
_callback_of = vars(weakref.ref)["__callback__"].__get__


class Mortals:
    """The objects that run code when they die, and that only the frames keep alive: directly or through others."""

    def __init__(self, t: Trace) -> None:
        self._t, self._effects = t, 0
        self.chains = [
            (value, chain)
            for frame in t.frames
            for value in dict.fromkeys([*frame.slots, *frame.stack])
            if isinstance(value, Value)
            for chain in itertools.islice(_owned_by(value.obj), _SEARCH_LIMIT)
            if _runs_code_at_death(chain[-1])
        ]

    def any_dropped(self) -> bool:
        t = self._t
        changed, self._effects = len(t.effects) > self._effects, len(t.effects)
        return not all(
            is_held(t, value) and (not changed or all(map(_refers_to, chain, chain[1:])))
            for value, chain in self.chains
        )


def is_held(t: Trace, value: Value) -> bool:
    return any(value in frame.slots or value in frame.stack for frame in t.frames)


def _owned_by(root: object) -> Iterator[tuple[object, ...]]:
    """The way to each object that dies with `root`, nearest first."""
    pending: deque[tuple[object, ...]] = deque([(root,)])
    while pending:
        yield (chain := pending.popleft())
        if not cpython.is_instance(chain[-1], type):
            parts = [*gc.get_referents(chain[-1])[:_SEARCH_LIMIT], object()]  # the last has no owner, for comparison
            *counts, unowned = map(sys.getrefcount, parts)
            pending += [(*chain, part) for part, count in zip(parts, counts, strict=False) if count == unowned + 1]


def _refers_to(owner: object, part: object) -> bool:
    """An object's attributes move into a dict when something asks for its `__dict__`."""
    direct = gc.get_referents(owner)
    return any(each is part for each in (*direct, *gc.get_referents(*(d for d in direct if type(d) is dict))))


def _runs_code_at_death(obj: object) -> bool:
    if type(obj) is GeneratorType:
        return obj.gi_suspended
    if type(cpython.class_attribute(type(obj), "__del__")) is FunctionType:
        return True
    references = [] if cpython.is_instance(obj, type) else weakref.getweakrefs(obj)
    return any(_is_users(_callback_of(each)) for each in references if cpython.is_instance(each, weakref.ref))


def _is_users(callback: object) -> bool:
    """Guards, too, are told when objects die."""
    function = callback.func if type(callback) is functools.partial else callback
    return not module_of(function).startswith("sot_") if type(function) is FunctionType else function is not None
