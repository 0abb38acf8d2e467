"""Running a graph's program, and giving its result a gradient.

The executor's own autograd node serves one plain backward pass. It cannot be run twice or differentiated, and checks
no versions, so it works behind the bridge, and programs of derivatives do the rest.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from sot_executor.backends.pir import eligibility
from sot_executor.backends.pir.static_function import Function
from sot_executor.backends.pir.static_program import NotStaticError, build
from sot_executor.graph import FunctionGraph, Input, Symbol, Var
from sot_executor.graph.comparison import difference
from sot_executor.ops.modes import GRAD
from sot_executor.paddle_abi import bridge, engine
from sot_executor.reporting.counters import counts


class Program:
    def __init__(self, graph: FunctionGraph) -> None:
        eligibility.check(graph)
        self._graph = graph
        self._modes = [node.args[0] for node in graph.nodes if node.stateful]
        self._root = next((at for at, var in enumerate(graph.outputs) if not var.stop_gradient), None)
        self._sources = () if self._root is None else _sources_of(graph, graph.outputs[self._root])
        self._watched: list[int] = []  # among the inputs and then the outputs: those that eager code would save
        # The executor drops ops whose results nobody wants, but eager code would meet their errors.
        checked = [var for node in graph.nodes if node.fallible for var in node.results() if var.dtype != "void"]
        wanted = [*graph.outputs, *(var for var in checked if var not in graph.outputs)]
        if not wanted:
            raise NotStaticError("it computes nothing that is used")
        if self._sources and not bridge.is_available():
            raise NotStaticError("it records gradients, which needs Paddle 3.3 and sot-kernels")

        def body(inputs: list[Any]) -> list[Any]:
            results = build(graph, inputs, wanted)
            return [*results[: len(graph.outputs)], *(value.detach() for value in results[len(graph.outputs) :])]

        self._function = Function(body, [_spec(name) for name in graph.inputs], self._sources)
        if self._root is not None:
            first = self._function.derivative((self._root,), self._sources)
            first.derivative(tuple(range(len(self._sources))), self._sources)  # `create_graph` comes unannounced

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        # Hooks on saved tensors must see the ones that eager code saves.
        if not eligibility.is_only_thread() or (self._sources and engine.pack_hook()):
            return self._graph.replay(*inputs)
        leaves = self._leaves(inputs)
        results = self._function(leaves)[: len(self._graph.outputs)]
        outputs = [result.detach() for result in results]
        if self._root is not None:
            args = [bridge.frozen(inputs[at]) if at in self._sources else leaf for at, leaf in enumerate(leaves)]
            backward = functools.partial(self._backward, [(results[self._root], leaves)], args)
            watched = [(*leaves, *outputs)[at] for at in self._watched]
            with paddle.enable_grad():
                outputs[self._root] = bridge.attach(
                    outputs[self._root], [inputs[at] for at in self._sources], watched, backward
                )
        if self._modes:
            GRAD.set(self._modes[-1])
        counts["pir_runs"] += 1
        return outputs

    def _leaves(self, inputs: Sequence[Any]) -> list[Any]:
        """Tensors of our own, so that the executor neither takes one for a parameter nor makes it contiguous."""
        leaves = [x.detach() if isinstance(x, paddle.Tensor) else paddle.to_tensor(np.asarray(x)) for x in inputs]
        for at in self._sources:
            leaves[at].stop_gradient = False
        return leaves

    def _backward(self, unused: list[Any], args: list[Any], seed: Any, create_graph: bool) -> Sequence[Any]:
        assert self._root is not None
        if create_graph or not unused:
            return _pull(self._function, self._root, args, self._sources, seed, create_graph)
        result, leaves = unused.pop()
        paddle.autograd.backward([result], [seed])
        return [leaves[at].grad.detach() for at in self._sources]

    def calibrate(self, inputs: Sequence[Any]) -> bool:
        """Learn from replay what eager code saves, and say whether the program gives the same.

        The two modes share their kernels but not their front ends, so one comparison finds a misread argument.
        """
        if core.eager._is_run_in_backward():
            return False  # `paddle.grad` cannot be entered twice
        mode, runs = GRAD.get(), counts["pir_runs"]
        saved: list[Any] = []

        def replay(*args: Any) -> Any:
            with paddle.autograd.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):  # type: ignore[func-returns-value]
                return self._graph.replay(*args)

        try:
            used = [*(args := self._stand_ins(inputs)), *replay(*args)]
            GRAD.set(mode)
            expected = self._observe(self._graph.replay, inputs)
            shared = [isinstance(x, paddle.Tensor) and any(x._is_shared_buffer_with(y) for y in saved) for x in used]
            self._watched = [at for at, is_saved in enumerate(shared) if is_saved]
            GRAD.set(mode)
            found = self._observe(self, inputs)
            return len(found) >= len(expected) and not any(map(difference, expected, found))
        except Exception:
            return False
        finally:
            GRAD.set(mode)
            counts["pir_runs"] = runs

    def _stand_ins(self, inputs: Sequence[Any]) -> list[Any]:
        """Inputs whose gradients the user's tensors know nothing of."""
        pairs = zip(self._leaves(inputs), inputs, strict=True)
        return [leaf if isinstance(original, paddle.Tensor) else original for leaf, original in pairs]

    def _observe(self, run: Any, inputs: Sequence[Any]) -> list[Any]:
        """The outputs, and the first and second derivatives."""
        outputs = run(*(args := self._stand_ins(inputs)))
        if self._root is None:
            return [*outputs]
        root, sources = outputs[self._root], [args[at] for at in self._sources]
        weights = np.cos(np.arange(root.size)).reshape(root.shape)  # uneven, and not from the user's random stream
        with paddle.enable_grad():
            loss = (root * paddle.to_tensor(weights, root.dtype, root.place)).sum()
            first = paddle.grad(loss, sources, retain_graph=True)
            try:
                penalty = sum((gradient**2).sum() for gradient in paddle.grad(loss, sources, create_graph=True))
                second = paddle.grad(penalty + loss, sources)
            except (RuntimeError, ValueError, NotImplementedError, SystemError):
                second = []  # eager Paddle lacks many second derivatives, and then there is nothing to match
        return [*outputs, *first, *second]


def _pull(
    function: Function, result: int, args: list[Any], sources: tuple[int, ...], seed: Any, create_graph: bool
) -> list[Any]:
    derivative, args = function.derivative((result,), sources), [*args, seed]
    gradients = [gradient.detach() for gradient in derivative([arg.detach() for arg in args])]
    if not create_graph:
        return gradients
    varying = (*sources, len(args) - 1) if engine.node_address(seed) else sources
    return [
        bridge.attach(
            gradient, [args[at] for at in varying], (), functools.partial(_pull, derivative, which, args, varying)
        )
        for which, gradient in enumerate(gradients)
    ]


def _sources_of(graph: FunctionGraph, root: Var) -> tuple[int, ...]:
    reached: set[Input] = {root}
    for node in reversed(graph.nodes):
        if any(var in reached for var in node.results()):
            reached.update(x for x in node.operands() if isinstance(x, Var) and not x.stop_gradient)
    return tuple(at for at, name in enumerate(graph.inputs) if name in reached)


def _spec(name: Input) -> tuple[list[int | None], str]:
    if isinstance(name, Symbol):
        return [], "int64"
    return [size if isinstance(size, int) else None for size in name.shape], name.dtype
