"""Handing a graph to its backend, and what happens when the backend, or the graph, fails."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import paddle
from paddle.base import core

import sot_hook
from sot_executor.backends.choices import BUILT_IN
from sot_executor.base import reasons
from sot_executor.base.errors import GraphBreakError, InternalError, asks_for_break, is_interrupt, let_interrupt_pass
from sot_executor.base.options import Backend, Compiled
from sot_executor.graph import FunctionGraph, Var
from sot_executor.ops.gradients import BACKWARD, given_gradients
from sot_executor.ops.modes import MODES
from sot_executor.reporting import progress
from sot_executor.reporting.reporter import Reporter
from sot_guards import DECLINED

Saved: TypeAlias = list[tuple[Any, ...]]  # functions, each with the arguments that make it undo a change

_stack = paddle._C_ops.stack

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
        self._statistics = _statistics_at_risk(graph)
        namespace["run"] = self._compile_and_run

    @property
    def changes_state(self) -> bool:
        return bool(self._state or self._statistics)

    @property
    def saves_inputs(self) -> bool:
        return bool(self._statistics)

    def save(self, inputs: Sequence[Any]) -> Saved:
        """What a failed run may have changed, besides its own temporaries."""
        saved: Saved = [(put_back, get()) for get, put_back in self._state]
        for positions in self._statistics:
            tensors = [*map(inputs.__getitem__, positions)]
            saved.append((_put_back, tensors, _stack(tensors, 0)))  # few ops, since this runs on every call
        return saved

    def compile(self, inputs: Sequence[Any]) -> None:
        self._namespace["run"] = self.graph.replay
        saved = self.save(inputs)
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
        if not any(node.writes or node.renames or node.op == BACKWARD for node in self.graph.nodes):
            return list(inputs)
        names = zip(self.graph.inputs, inputs, strict=True)
        copies = {name: _copy(obj) if isinstance(name, Var) else obj for name, obj in names}
        for leaf, gradient in (pair for node in self.graph.nodes for pair in given_gradients(node)):
            if leaf in copies and gradient in copies:
                copies[leaf].grad_ = copies[gradient]
        return list(copies.values())

    def recover(self, error: BaseException, saved: Saved, inputs: Sequence[Any]) -> Any:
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

    def restore(self, saved: Saved) -> None:
        for put_back, *state in saved:
            put_back(*state)

    def _report(self, error: BaseException) -> None:
        reason = reasons.MARKED_ERROR if asks_for_break(error) else reasons.INTERNAL_ERROR
        where = next((node.location for node in self.graph.nodes if node.location), None)
        self._reporter.stop(reason(error=f"the backend's {type(error).__name__}: {error}"), where, cause=error)


def _statistics_at_risk(graph: FunctionGraph) -> list[list[int]]:
    """The positions of the inputs that a batch norm updates before an op that can fail, in groups of one type."""
    last = max((at for at, node in enumerate(graph.nodes) if node.fallible), default=0)
    written = {var for node in graph.nodes[:last] if node.op == "batch_norm" for var in node.writes}
    groups = defaultdict(list)
    for position, name in enumerate(graph.inputs):
        if isinstance(name, Var) and name in written:
            groups[name.dtype, name.shape, name.device].append(position)
    return list(groups.values())


def _put_back(tensors: Sequence[Any], stacked: paddle.Tensor) -> None:
    for tensor, old in zip(tensors, stacked.unstack(), strict=True):
        tensor.copy_(old, False)


def _copy(tensor: paddle.Tensor) -> paddle.Tensor:
    if not (tensor.stop_gradient or tensor.is_leaf):
        return tensor.clone()
    copy = tensor.detach().clone()
    copy.stop_gradient = tensor.stop_gradient
    return copy
