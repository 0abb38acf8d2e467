"""`background_compile`: a graph is replayed while another process builds its programs.

A thread waits for that process and loads what it sends. It runs no pass itself unless the process fails, since each
of Paddle's ops would then have to wait for the GIL.
"""

from __future__ import annotations

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from contextvars import ContextVar
from typing import Any, TypeAlias

from sot_executor.base import threads
from sot_executor.base.options import Compiled
from sot_executor.graph import FunctionGraph
from sot_kernels.runtime.workers import Worker

# It finishes one region, with the worker if there is one. It must hold `in_llvm` to compile or load in this process.
Task: TypeAlias = Callable[[Worker | None], None]

collecting: ContextVar[list[Task] | None] = ContextVar("sot_executor.background", default=None)


class Job:
    """The regions of one graph. They come into use together, since a forward pass needs its backward pass."""

    def __init__(self) -> None:
        self._tasks: list[Task] = []
        self._queue: _Queue | None = None
        self._error: Exception | None = None

    @contextmanager
    def collecting(self, is_wanted: bool) -> Iterator[None]:
        token = collecting.set(self._tasks if is_wanted else None)
        try:
            yield
        finally:
            collecting.reset(token)

    def start(self, compiled: Compiled, graph: FunctionGraph) -> Compiled:
        def run(*inputs: Any) -> Sequence[Any]:
            if not self._tasks:
                return compiled(*inputs)
            if self._error:
                raise self._error  # so it is reported as any backend's failure is
            if self._queue is not queue:  # for the first time, or in a forked child
                self._queue = queue
                queue.put(self)
            return graph.replay(*inputs)

        return run if self._tasks else compiled

    def finish(self, worker: Worker | None) -> None:
        try:
            for task in self._tasks:
                task(worker)
            self._tasks = []
        except Exception as error:
            self._error = error


class _Queue:
    """Its thread and its worker last only while there is work."""

    def __init__(self) -> None:
        self.in_llvm = threading.RLock()
        self._lock = threading.Lock()
        self._jobs: deque[Job] = deque()  # the first is under way

    def put(self, job: Job) -> None:
        with self._lock:
            if not self._jobs:
                threads.start("sot compiler", self._serve)
            self._jobs.append(job)

    def _serve(self) -> None:
        with ExitStack() as stack:
            worker = None
            with suppress(OSError):
                worker = stack.enter_context(closing(Worker()))
            while True:
                with self._lock:
                    job = self._jobs[0]
                job.finish(worker)
                with self._lock:
                    self._jobs.popleft()
                    if not self._jobs:
                        return


def _after_fork() -> None:
    global queue  # noqa: PLW0603
    queue = _Queue()


queue = _Queue()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
atexit.register(lambda: queue.in_llvm.acquire())  # noqa: PLW0108 - LLVM must not be torn down under the thread
