"""Turning many functions into object code, on as many cores as pays."""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from dataclasses import dataclass

from sot_kernels.runtime import disk_cache, jit
from sot_kernels.runtime.workers import Worker
from sot_kernels.target import Target

_TEXT_FOR_A_WORKER = 80_000  # characters, which LLVM compiles in about the time that a worker takes to start
_TEXT_IN_ADVANCE = 200_000  # so that a worker is not idle while this process compiles a long function


@dataclass(eq=False)
class Unit:
    """One function: its text, until that is replaced by its object code."""

    symbol: str
    content: str | bytes


class Batch:
    """Workers take functions from the front as they are added, and `finish` takes them from the back.

    So this process never waits for a worker, and one that fails or hangs costs only time.
    """

    def __init__(self, target: Target, most_workers: int) -> None:
        self.target, self._most_workers = target, most_workers
        self._units: dict[str, Unit] = {}
        self._waiting: deque[Unit] = deque()
        self._text = 0  # characters that have been left to compile
        self._workers: dict[Worker, deque[Unit]] = {}  # with what each has been given

    def add(self, unit: Unit) -> None:
        if self._units.setdefault(unit.symbol, unit) is not unit or isinstance(text := unit.content, bytes):
            return
        if (found := disk_cache.read(jit.key_of(text, self.target))) is not None:
            unit.content = found
            return
        self._waiting.append(unit)
        self._text += len(text)
        if len(self._workers) < self._text // _TEXT_FOR_A_WORKER:
            self.start_worker()
        self._exchange()

    def start_worker(self) -> None:
        """Unless there are as many as there may be."""
        if len(self._workers) < self._most_workers:
            with suppress(OSError):
                self._workers[Worker()] = deque()

    def finish(self) -> dict[str, bytes]:
        """The object code of each symbol."""
        objects = {}
        for symbol, unit in reversed(self._units.items()):
            if isinstance(code := unit.content, str):
                self._keep(unit, code := jit.object_code(code, self.target))
                self._exchange()
            objects[symbol] = code
        return objects

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    def _exchange(self) -> None:
        for worker, given in self._workers.items():
            while self._waiting and sum(len(unit.content) for unit in given) < _TEXT_IN_ADVANCE:
                if isinstance(text := self._waiting[0].content, str):
                    given.append(self._waiting[0])
                    worker.submit(jit.object_code, text, self.target)
                self._waiting.popleft()
            for code in worker.poll():
                self._keep(given.popleft(), code)

    def _keep(self, unit: Unit, code: bytes) -> None:
        if isinstance(text := unit.content, str):
            disk_cache.write(jit.key_of(text, self.target), code)
            unit.content = code
