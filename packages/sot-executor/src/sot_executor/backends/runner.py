"""Handing a graph to its backend, and what happens when the backend, or the graph, fails."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle.base import core

import sot_hook
from sot_executor import progress, reasons
from sot_executor.backends.choices import BUILT_IN
from sot_executor.errors import GraphBreakError, InternalError, asks_for_break, is_interrupt, let_interrupt_pass
from sot_executor.graph import FunctionGraph, Var
from sot_executor.ops.modes import MODES
from sot_executor.options import Backend, Compiled
from sot_executor.reporting import Reporter
from sot_guards import DECLINED

# Applied to each compiled graph: `sot check` puts its comparison here.
wrappers: list[Callable[[GraphRunner, Compiled], Compiled]] = []


class GraphRunner:
    """Generated code calls `namespace["run"]`, which is replaced as soon as there is something faster."""

    def __init__(
        self, graph: FunctionGraph, backend: str | Backend, reporter: Reporter, namespace: dict[str, Any]
    ) -> None:
        self.graph, self._reporter, self._namespace = graph, reporter, namespace
        self._backend = BUILT_IN[backend].compile if isinstance(backend, str) else backend
        self._state = [(MODES[op].get, MODES[op].set) for op in {node.op for node in graph.nodes if node.stateful}]
        if any(node.random for node in graph.nodes):
            on_cpu = all(var.device == "cpu" for node in graph.nodes for var in node.results())
            generator = core.default_cpu_generator()
            self._state.append(
                (generator.get_state, generator.set_state) if on_cpu else (paddle.get_rng_state, paddle.set_rng_state)
            )
        namespace["run"] = self._compile_and_run

    @property
    def changes_state(self) -> bool:
        return bool(self._state)

    def save(self) -> list[Any]:
        """What a failed run may have changed, besides its own temporaries."""
        return [get() for get, _ in self._state]

    def compile(self, inputs: Sequence[Any]) -> None:
        self._namespace["run"] = self.graph.replay
        saved = self.save()
        try:
            with sot_hook.intercept(None), progress.showing(f"compiling {self.graph.name}"):
                compiled = self._backend(self.graph, inputs)
            if not callable(compiled):
                raise TypeError(f"the backend returned {type(compiled).__name__}, not a callable")
            for wrap in wrappers:
                compiled = wrap(self, compiled)
            self._namespace["run"] = compiled
        except Exception as error:
            let_interrupt_pass(error)
            self._report(error)
        finally:
            self.restore(saved)

    def compile_on_copies(self, inputs: Sequence[Any]) -> None:
        """For a backend that may run the graph, which must then not write to the user's tensors."""
        self.compile(self.copies_of(inputs))

    def copies_of(self, inputs: Sequence[Any]) -> list[Any]:
        """Inputs on which the graph can run unnoticed."""
        if not any(node.writes or node.renames for node in self.graph.nodes):
            return list(inputs)
        return [
            _copy(obj) if isinstance(name, Var) else obj for name, obj in zip(self.graph.inputs, inputs, strict=True)
        ]

    def recover(self, error: BaseException, saved: list[Any], inputs: Sequence[Any]) -> Any:
        """The graph's outputs after all; or DECLINED, so that the interpreter meets the user's error itself."""
        self.restore(saved)
        if is_interrupt(error) or isinstance(error, (InternalError, GraphBreakError, Warning)):
            raise error
        if isinstance(error, MemoryError):  # no op is safe from it, so it may have come after a write
            if any(node.writes or node.renames for node in self.graph.nodes):
                raise error
            return DECLINED
        if self._namespace["run"] is self.graph.replay:
            return DECLINED
        try:
            outputs = self.graph.replay(*inputs)
        except Exception:
            self.restore(saved)
            return DECLINED
        self._namespace["run"] = self.graph.replay
        self._report(error)
        return outputs

    def _compile_and_run(self, *inputs: Any) -> Sequence[Any]:
        self.compile(inputs)
        run: Callable[..., Sequence[Any]] = self._namespace["run"]
        return run(*inputs)

    def restore(self, saved: list[Any]) -> None:
        for (_, restore), state in zip(self._state, saved, strict=True):
            restore(state)

    def _report(self, error: BaseException) -> None:
        reason = reasons.MARKED_ERROR if asks_for_break(error) else reasons.INTERNAL_ERROR
        where = next((node.location for node in self.graph.nodes if node.location), None)
        self._reporter.stop(reason(error=f"the backend's {type(error).__name__}: {error}"), where, cause=error)


def _copy(tensor: paddle.Tensor) -> paddle.Tensor:
    return tensor.detach().clone() if tensor.stop_gradient else tensor.clone()
