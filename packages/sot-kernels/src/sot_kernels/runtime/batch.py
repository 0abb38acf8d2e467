"""Turning many functions into object code, on as many cores as pays."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import cast

from sot_kernels.runtime import disk_cache, jit
from sot_kernels.runtime.jit import Effort
from sot_kernels.runtime.workers import Worker
from sot_kernels.target import Target

# In characters of LLVM's text.
_TEXT_IN_A_MODULE = 40_000  # setting LLVM up for a module takes as long as 2,000 do
_TEXT_FOR_A_WORKER = 80_000  # LLVM compiles this in about the time that a worker takes to start
_TEXT_IN_ADVANCE = 200_000  # so that a worker is not idle while this process compiles a long module


@dataclass(eq=False)
class Unit:
    """One function: its text, until that is replaced by an object that defines it, and maybe others too."""

    symbol: str
    content: str | bytes
    effort: Effort


@dataclass(eq=False)
class _Module:
    """Functions that LLVM takes at once."""

    effort: Effort
    texts: dict[Unit, str] = field(default_factory=dict)
    is_done: bool = False

    @property
    def length(self) -> int:
        return sum(map(len, self.texts.values()))

    @property
    def functions(self) -> dict[str, str]:
        return {unit.symbol: text for unit, text in self.texts.items()}


class Batch:
    """Workers take modules from the front as they fill, and `finish` takes them from the back.

    So this process never waits for a worker, and one that fails or hangs costs only time.
    """

    def __init__(self, target: Target, most_workers: int) -> None:
        self.target, self._most_workers = target, most_workers
        self._kernels: dict[str, Unit] = {}
        self._filling: dict[Effort, _Module] = {}
        self._modules: list[_Module] = []
        self._waiting: deque[_Module] = deque()
        self._text = 0  # characters that have been left to compile
        self._workers: dict[Worker, deque[_Module]] = {}  # with what each has been given

    def add(self, unit: Unit) -> Unit:
        """Gives the first with that symbol, which must follow from the text: its object can come into any program."""
        if unit.symbol not in self._kernels:
            self._kernels[unit.symbol] = unit
            self._add(unit, module := self._filling.setdefault(unit.effort, _Module(unit.effort)))
            if module.length >= _TEXT_IN_A_MODULE:
                self._queue(self._filling.pop(unit.effort))
        return self._kernels[unit.symbol]

    def add_entry(self, symbol: str, text: str) -> Unit:
        """A function with a fixed name, which therefore has an object to itself."""
        self._add(unit := Unit(symbol, text, Effort.PLAIN), module := _Module(unit.effort))
        self._queue(module)
        return unit

    def start_worker(self) -> None:
        """Unless there are as many as there may be."""
        if len(self._workers) < self._most_workers:
            with suppress(OSError):
                self._workers[Worker()] = deque()

    def finish(self, units: Iterable[Unit]) -> list[bytes]:
        """Compile all that has been added, and give the objects of these."""
        while self._filling:
            self._queue(self._filling.popitem()[1])
        for module in reversed(self._modules):
            self._exchange()
            if not module.is_done:
                self._keep(module, jit.object_code(module.functions, module.effort, self.target))
        return list(dict.fromkeys(cast(bytes, unit.content) for unit in units))

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    def _add(self, unit: Unit, module: _Module) -> None:
        if isinstance(text := unit.content, bytes):
            return
        if (found := disk_cache.read(self._key(text, unit.effort))) is not None:
            unit.content = found
            return
        module.texts[unit] = text
        self._text += len(text)
        if len(self._workers) < self._text // _TEXT_FOR_A_WORKER:
            self.start_worker()
        self._exchange()

    def _queue(self, module: _Module) -> None:
        if module.texts:
            self._modules.append(module)
            self._waiting.append(module)
            self._exchange()

    def _exchange(self) -> None:
        for worker, given in self._workers.items():
            while self._waiting and sum(module.length for module in given) < _TEXT_IN_ADVANCE:
                if not (module := self._waiting.popleft()).is_done:
                    given.append(module)
                    worker.submit(jit.object_code, module.functions, module.effort, self.target)
            for code in worker.poll():
                self._keep(given.popleft(), code)

    def _keep(self, module: _Module, code: bytes) -> None:
        if not module.is_done:
            module.is_done = True
            for unit, text in module.texts.items():
                disk_cache.write(self._key(text, module.effort), code)
                unit.content = code

    def _key(self, text: str, effort: Effort) -> str:
        return jit.key_of(f"{effort} {text}", self.target)
