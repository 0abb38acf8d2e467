"""Objects from outside that the program drops. A graph ends there, so that what follows sees their finalisers' work."""

from __future__ import annotations

import functools
import gc
import itertools
import sys
import weakref
from types import FunctionType, GeneratorType
from typing import TypeAlias

from sot_executor.base import cpython
from sot_executor.capture.bytecode.frame import NULL
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value
from sot_executor.capture.vm.libraries import module_of

Chain: TypeAlias = tuple[object, ...]  # each holds the next

_SEARCH_LIMIT = 100  # objects beneath each value
_callback_of = vars(weakref.ref)["__callback__"].__get__


class Finalisers:
    """The objects that run code when they die, each with the references to it from a frame or a container."""

    def __init__(self, t: Trace) -> None:
        self._t, self._effects = t, 0
        self._has_finaliser: dict[int, bool] = {}  # by the id of a class, for one search
        held = dict.fromkeys(value for frame in t.frames for value in (*frame.slots, *frame.stack) if value is not NULL)
        self.chains: list[tuple[Value | None, Chain]] = [
            (value, chain) for value in held for chain in self._leading_to_finalisers([(value.obj,)])
        ]

    def watch(self, container: Value) -> None:
        """It is about to change. All its items are watched, since the trace's own references skew their counts."""
        self._has_finaliser.clear()
        self.chains += [
            (None, chain)
            for chain in self._leading_to_finalisers([(container.obj, part) for part in _nearest(container.obj)])
        ]

    def any_dropped(self) -> bool:
        t = self._t
        changed, self._effects = len(t.effects) > self._effects, len(t.effects)
        return not all(
            (value is None or is_held(t, value)) and (not changed or all(map(_refers_to, chain, chain[1:])))
            for value, chain in self.chains
        )

    def _leading_to_finalisers(self, chains: list[Chain]) -> list[Chain]:
        """Extend `chains` breadth first through objects that have one owner. Keep those that end in a finaliser."""
        for chain in chains:
            if parts := _nearest(chain[-1]):
                parts.append(object())  # which has no owner, for comparison
                *counts, unowned = map(sys.getrefcount, parts)
                chains += [(*chain, part) for part, count in zip(parts, counts, strict=False) if count == unowned + 1]
                if len(chains) >= _SEARCH_LIMIT:
                    break
        return [chain for chain in chains if self._runs_code_at_death(chain[-1])]

    def _runs_code_at_death(self, obj: object) -> bool:
        if type(obj) is GeneratorType:
            return obj.gi_suspended
        if (key := id(cls := type(obj))) not in self._has_finaliser:
            self._has_finaliser[key] = type(cpython.class_attribute(cls, "__del__")) is FunctionType
        if self._has_finaliser[key] or not weakref.getweakrefcount(obj) or cpython.is_instance(obj, type):
            return self._has_finaliser[key]
        references = (each for each in weakref.getweakrefs(obj) if cpython.is_instance(each, weakref.ref))
        return any(map(_is_users, map(_callback_of, references)))


def is_held(t: Trace, value: Value) -> bool:
    return any(value in frame.slots or value in frame.stack for frame in t.frames)


def _parts_of(obj: object) -> list[object]:
    if type(obj) is dict:
        return list(obj.values())  # on 3.13 the collector leaves those of an object's `__dict__` to the object
    return [] if cpython.is_instance(obj, type) else gc.get_referents(obj)


def _nearest(obj: object) -> list[object]:
    return _parts_of(obj)[:_SEARCH_LIMIT]


def _refers_to(owner: object, part: object) -> bool:
    """An object's attributes move into a dict when something asks for its `__dict__`."""
    direct = _parts_of(owner)
    beneath = [each.values() for each in direct if type(each) is dict]
    return any(each is part for each in itertools.chain(direct, *beneath))


def _is_users(callback: object) -> bool:
    """The cache has callbacks of its own on weak references, which do not count."""
    function = callback.func if type(callback) is functools.partial else callback
    return not module_of(function).startswith("sot_") if type(function) is FunctionType else function is not None
