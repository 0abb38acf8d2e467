"""Holding an object by identity without keeping it alive."""

from __future__ import annotations

import weakref
from typing import Any

from sot_guards._native import TermBase
from sot_guards.display import show
from sot_guards.terms import Instruction


class Held(TermBase):
    """A weak reference to an object, or the object itself if it allows none."""

    __slots__ = ("_handle", "label", "weak")

    def __init__(self, obj: object) -> None:
        self.weak = type(obj).__weakrefoffset__ != 0
        self._handle: Any = weakref.ref(obj) if self.weak else obj
        # CPython shares one plain weak reference among all who ask while the object lives. Unlike the object's
        # address, that reference's cannot be reused while we hold it.
        self.label = -id(self._handle) if self.weak else id(self._handle)
        self._seal((), self.label)

    @property
    def alive(self) -> bool:
        return not self.weak or self._handle() is not None

    def get(self) -> Any:
        if not self.weak:
            return self._handle
        if (obj := self._handle()) is None:
            raise ReferenceError("the object has died")
        return obj

    def is_(self, obj: object) -> bool:
        if self.weak:
            return obj is not None and self._handle() is obj
        return self._handle is obj

    def instruction(self, name: str) -> Instruction:
        return name, self._handle, self.weak

    def __str__(self) -> str:
        try:
            return show(self.get())
        except ReferenceError:
            return "<dead object>"
