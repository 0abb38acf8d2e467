"""What translations tell whoever is listening: `explain`, the command line, `collect_info`."""

from __future__ import annotations

import linecache
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeAlias

from sot_executor.graph import FunctionGraph
from sot_guards import Failure, Guard


@dataclass(frozen=True, slots=True)
class Break:
    """A graph break or a fallback. `id` is stable, and names a section of docs/graph-breaks.md."""

    id: str
    kind: str
    reason: str
    hint: str
    filename: str
    lineno: int

    @property
    def source(self) -> str:
        return linecache.getline(self.filename, self.lineno).strip()


@dataclass(frozen=True, slots=True)
class Captured:
    graph: FunctionGraph
    backend: str  # "custom" for a callable
    records_gradients: bool
    examples: Sequence[object]  # its inputs, as the translation left them


@dataclass(frozen=True, slots=True)
class Started:
    """A translation begins. If there were earlier ones, `failure` says why they did not fit."""

    function: str
    failure: Failure | None


@dataclass(frozen=True, slots=True)
class Guarded:
    guards: list[Guard]


Event: TypeAlias = Break | Captured | Started | Guarded
Listener: TypeAlias = Callable[[Event], None]

in_every_thread: list[Listener] = []
_in_this_context: ContextVar[tuple[Listener, ...]] = ContextVar("sot_executor.listeners", default=())


def listeners() -> list[Listener]:
    return [*in_every_thread, *_in_this_context.get()]


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _in_this_context.set((*_in_this_context.get(), listener))
    try:
        yield
    finally:
        _in_this_context.reset(token)
