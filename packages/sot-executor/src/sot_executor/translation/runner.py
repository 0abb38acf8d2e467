"""Handing a graph to its backend, and what happens when the backend, or the graph, fails."""

from __future__ import annotations

import functools
import inspect
import signal
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import sot_hook
from sot_executor.base import reasons, threads
from sot_executor.base.errors import GraphBreakError, InternalError, TranslationWarning, asks_for_break
from sot_executor.base.options import Backend
from sot_executor.capture.resume.interrupts import Site, request_site
from sot_executor.graph import FunctionGraph
from sot_executor.reporting import progress
from sot_executor.reporting.reporter import Reporter
from sot_executor.translation.rollback import Rollback, Saved, copies_of
from sot_guards import DECLINED, interrupts


class GraphRunner:
    """Generated code calls `namespace["run"]`, which is replaced as soon as there is something faster.

    `site` is the op that raises what cannot be blamed on any one op. `writes` says that inputs are changed.
    """

    def __init__(
        self,
        graph: FunctionGraph,
        backend: Backend,
        reporter: Reporter,
        namespace: dict[str, Any],
        site: Site | None,
        writes: bool,
    ) -> None:
        self._graph, self._reporter, self._namespace, self._site = graph, reporter, namespace, site
        self._unclaimed = [backend]  # popping is atomic, so one thread compiles while the others replay
        self.rollback = Rollback(graph)
        self.can_be_given_up = self.rollback.covers_statistics and not writes
        namespace["run"] = self._compile_and_run

    def _compile_and_run(self, *inputs: Any) -> Sequence[Any]:
        try:
            backend = self._unclaimed.pop()
        except IndexError:
            return self._graph.replay(*inputs)
        self._compile(backend, inputs)
        saved = self.rollback.save(inputs)  # the caller's is out of date if compiling has run other threads
        try:
            outputs: Sequence[Any] = self._namespace["run"](*inputs)
        except Exception:
            self.rollback.restore(saved)
            raise
        return outputs

    def compile_with_users_backend(self, inputs: Sequence[Any]) -> None:
        """It may run the graph, which must leave no trace. It may also hang, so Ctrl-C must reach it."""
        copies = copies_of(self._graph, inputs)
        saved = self.rollback.save(copies, is_alone=not threads.program_has_several())
        try:
            self._compile(functools.partial(_interruptible, self._unclaimed.pop()), copies)
        finally:
            self.rollback.restore(saved)
        if self.can_be_given_up and not self._is_replayed():
            self._namespace["run"] = functools.partial(_interruptible, self._namespace["run"])

    def _compile(self, backend: Backend, inputs: Sequence[Any]) -> None:
        self._namespace["run"] = self._graph  # which writes its replay only if it is called
        try:
            with sot_hook.intercept(None), progress.showing(f"compiling {self._graph.name}"):
                compiled = backend(self._graph, inputs)
            if not callable(compiled):
                raise TypeError(f"the backend returned {type(compiled).__name__}, not a callable")
            self._namespace["run"] = compiled
        except BaseException as error:
            if _is_interrupt(error):
                interrupts.postpone(error)
            else:
                self._report(error)

    def _is_replayed(self) -> bool:
        return self._namespace["run"] is self._graph or self._namespace["run"] is vars(self._graph).get("replay")

    def recover(self, error: BaseException, saved: Saved, inputs: Sequence[Any]) -> Any:
        """The graph's outputs after all; or DECLINED, so that the program meets its error itself."""
        self.rollback.restore(saved)
        if isinstance(error, (InternalError, GraphBreakError, TranslationWarning)):
            raise error
        if isinstance(error, MemoryError) and self.can_be_given_up:
            return DECLINED
        if isinstance(error, MemoryError) or _is_interrupt(error):
            interrupts.postpone(error.with_traceback(None))  # running the ops again could repeat a write
            return self.give_up([])
        if self._is_replayed():
            return DECLINED
        saved = self.rollback.save(inputs)
        try:
            outputs = self._graph.replay(*inputs)
        except Exception:
            self.rollback.restore(saved)
            return DECLINED
        self._namespace["run"] = self._graph.replay
        self._report(error)
        return outputs

    def give_up(self, saved: Saved) -> Any:
        """The dispatcher then translates the call again, up to the op that raises the pending interrupt."""
        self.rollback.restore(saved)
        if self._site is not None:
            request_site(self._site)
        return DECLINED

    def _report(self, error: BaseException) -> None:
        reason = reasons.MARKED_ERROR if asks_for_break(error) else reasons.INTERNAL_ERROR
        where = next((node.location for node in self._graph.nodes if node.location), None)
        self._reporter.stop(reason(error=f"the backend's {type(error).__name__}: {error}"), where, cause=error)


def _is_interrupt(error: BaseException) -> bool:
    """For what comes out of a user's backend: Ctrl-C, or a timeout from a signal handler, is no fault of that."""
    handlers = [getattr(handler, "func", handler) for handler in map(signal.getsignal, signal.valid_signals())]
    functions = [each if inspect.isroutine(each) else type(each).__call__ for each in handlers]
    codes = {getattr(function, "__code__", None) for function in functions}
    frames = traceback.walk_tb(error.__traceback__)
    return not isinstance(error, Exception) or any(frame.f_code in codes for frame, _ in frames)


def _interruptible(function: Callable[..., Any], *args: Any) -> Any:
    return interrupts.call(functools.partial(function, *args))
