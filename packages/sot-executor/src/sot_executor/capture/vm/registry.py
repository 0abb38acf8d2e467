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
        self._rows: dict[int, tuple[object, Any]] = {}

    def get(self, key: object) -> Any:
        row = self._rows.get(id(key))
        return row and row[1]

    def add(self, keys: Iterable[object], entry: Any) -> None:
        for key in keys:
            if self._rows.setdefault(id(key), (key, entry))[1] is not entry:
                raise ValueError(f"{key!r} is registered twice")

    def add_missing(self, keys: Iterable[object], make: Callable[[Any], Any]) -> None:
        for key in keys:
            self._rows.setdefault(id(key), (key, make(key)))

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
