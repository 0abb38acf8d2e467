"""Taking back a run of a graph, so that the interpreter can run that part of the call again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import paddle
from paddle.base import core

from sot_executor.graph import FunctionGraph, Var
from sot_executor.ops import traits_of
from sot_executor.ops.autograd import given_gradients
from sot_executor.ops.modes import MODES
from sot_guards.interrupts import thread_switches

Saved: TypeAlias = list[tuple[Any, ...]]  # functions, each with the arguments that make it undo a change

_stack = paddle._C_ops.stack


class Rollback:
    """Covers the thread's modes, the random generator, and the running statistics that precede an op that can fail.

    The tracer puts every other write to an input after the last such op.
    """

    def __init__(self, graph: FunctionGraph) -> None:
        self._modes = [MODES[op] for op in {node.op for node in graph.nodes if node.stateful}]
        self._generator = _generator_of(graph)
        last = max((at for at, node in enumerate(graph.nodes) if node.fallible), default=0)
        written = {var for node in graph.nodes[:last] if traits_of(node).statistics for var in node.writes}
        groups = defaultdict(list)
        for position, name in enumerate(graph.inputs):
            if isinstance(name, Var) and name in written:
                groups[name.dtype, name.shape, name.device].append(position)
        self._statistics = list(groups.values())
        self.is_empty = not (self._modes or self._generator or self._statistics)
        self.reads_inputs = bool(self._statistics)
        self.covers_statistics = not any(traits_of(node).statistics and node.writes for node in graph.nodes[last:])

    def save(self, inputs: Sequence[Any], is_alone: bool = False) -> Saved:
        """`is_alone` says that the program has no other thread. Any that runs meanwhile is ours or a backend's."""
        saved: Saved = [(mode.set, mode.get()) for mode in self._modes]
        for positions in self._statistics:
            tensors = [*map(inputs.__getitem__, positions)]
            saved.append((_put_back, tensors, _stack(tensors, 0)))  # few ops, since this runs on every call
        if self._generator:
            get_state, set_state = self._generator
            saved.append((_rewind, set_state, None if is_alone else thread_switches(), get_state()))
        return saved

    @staticmethod
    def restore(saved: Saved) -> bool:
        """False if the generator has been left where it is."""
        return False not in [undo(*state) for undo, *state in reversed(saved)]


def _generator_of(graph: FunctionGraph) -> tuple[Callable[[], Any], Callable[[Any], None]] | None:
    if not any(node.random for node in graph.nodes):
        return None
    if all(var.device == "cpu" for node in graph.nodes for var in node.results()):
        generator = core.default_cpu_generator()
        return generator.get_state, generator.set_state
    return paddle.get_rng_state, paddle.set_rng_state


def _rewind(set_state: Callable[[Any], None], switches: int | None, state: Any) -> bool:
    """Threads share the generator. If another has run, it may have drawn, and its numbers must not come again."""
    is_unseen = switches in (None, thread_switches())
    if is_unseen:
        set_state(state)
    return is_unseen


def _put_back(tensors: Sequence[Any], stacked: paddle.Tensor) -> None:
    for tensor, old in zip(tensors, stacked.unstack(), strict=True):
        tensor.copy_(old, False)


def copies_of(graph: FunctionGraph, inputs: Sequence[Any]) -> list[Any]:
    """Inputs on which the graph can run without changing the given ones."""
    if not any(node.writes or node.renames or traits_of(node).changes_gradients for node in graph.nodes):
        return list(inputs)
    names = zip(graph.inputs, inputs, strict=True)
    copies = {name: _copy(obj) if isinstance(name, Var) else obj for name, obj in names}
    for leaf, gradient in (pair for node in graph.nodes for pair in given_gradients(node)):
        if leaf in copies and gradient in copies:
            copies[leaf].grad_ = copies[gradient]
    return list(copies.values())


def _copy(tensor: paddle.Tensor) -> paddle.Tensor:
    if not (tensor.stop_gradient or tensor.is_leaf):
        return tensor.clone()
    copy = tensor.detach().clone()
    copy.stop_gradient = tensor.stop_gradient
    return copy
