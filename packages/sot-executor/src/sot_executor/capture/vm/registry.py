"""Which callables the executor understands without interpreting them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar

from sot_executor.capture.bytecode.frame import Frame
from sot_executor.capture.trace.value import Value

Result: TypeAlias = Value | Frame[Value]
"""The value of a call, or the frame whose return value it will be."""

Model: TypeAlias = Callable[..., Result]
"""Takes the trace, then the call's own arguments as values. It may raise `Stop` until it changes something."""

M = TypeVar("M", bound=Callable[..., Any])


class Registry:
    """A table keyed by identity, since looking an object up must not run its `__hash__`."""

    def __init__(self) -> None:
        self.by_id: dict[int, Any] = {}  # for loops that cannot spare the call of `get`
        self._keys: list[object] = []  # so that no other object gets the id of one

    def get(self, key: object) -> Any:
        return self.by_id.get(id(key))

    def add(self, keys: Iterable[object], entry: Any) -> None:
        for key in keys:
            self._keys.append(key)
            if self.by_id.setdefault(id(key), entry) is not entry:
                raise ValueError(f"{key!r} is registered twice")

    def add_missing(self, keys: Iterable[object], make: Callable[[Any], Any]) -> None:
        for key in keys:
            self._keys.append(key)
            self.by_id.setdefault(id(key), make(key))

    def __call__(self, *keys: object) -> Callable[[M], M]:
        def register(entry: M) -> M:
            self.add(keys, entry)
            return entry

        return register


models = Registry()
"""Callable -> its model."""

substitutes = Registry()
"""Callable -> the polyfill that is interpreted in its place."""

callers = Registry()
"""Type -> how to call an instance: `(trace, callee, args, kwargs)`."""

consumers = Registry()
"""The modelled callables that neither keep an iterator that they are given, nor look at its class."""

finders = Registry()
"""A `__getattr__` -> what it finds, or None if it must be interpreted: `(trace, hook, instance, name)`."""

readers = Registry()
"""C descriptor -> how to read it: `(trace, instance)`."""

writers = Registry()
"""C descriptor -> how to write it: `(trace, instance, value)`."""


def methods(names: str, *owners: type) -> list[Any]:
    """The descriptors that the owners themselves define under these names."""
    return [vars(owner)[name] for owner in owners for name in names.split() if name in vars(owner)]
