"""The arguments of `symbolic_translate`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

Compiled: TypeAlias = Callable[..., Sequence[Any]]
Backend: TypeAlias = Callable[[Any, Sequence[Any]], Compiled]  # takes a `FunctionGraph` and example inputs

BACKEND_NAMES = ("native", "replay", "pir")

_interned: weakref.WeakValueDictionary[Hashable, Options] = weakref.WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class Options:
    """Make them with `of`: the cache tells options apart by identity."""

    fullgraph: bool
    backend: str | Backend | None
    dynamic: bool | None

    @staticmethod
    def of(fullgraph: bool = False, backend: str | Backend | None = None, dynamic: bool | None = None) -> Options:
        if not isinstance(fullgraph, bool):
            raise TypeError(f"fullgraph must be True or False, not {fullgraph!r}")
        if not (dynamic is None or isinstance(dynamic, bool)):
            raise TypeError(f"dynamic must be True, False or None, not {dynamic!r}")
        if not (backend is None or callable(backend) or backend in BACKEND_NAMES):
            allowed = f"{', '.join(map(repr, BACKEND_NAMES))}, or a callable (graph, example_inputs) -> callable"
            raise ValueError(f"there is no backend {backend!r}: use {allowed}")
        key = (fullgraph, backend if isinstance(backend, str) else id(backend), dynamic)
        return _interned.setdefault(key, Options(fullgraph, backend, dynamic))
