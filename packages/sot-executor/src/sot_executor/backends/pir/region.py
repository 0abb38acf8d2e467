"""A region as a forward and a backward program, behind one node of Paddle's autograd engine."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import paddle
from paddle.base import core

from sot_executor.backends.pir.backward import SEED, Backward
from sot_executor.backends.pir.static_mode import Executable, Value, as_tensor, building, placeholder
from sot_executor.backends.pir.static_program import NotStaticError, build, dtype_of
from sot_executor.graph import FunctionGraph, Input, Var
from sot_executor.graph.comparison import difference
from sot_executor.paddle_abi import bridge, engine
from sot_executor.reporting.counters import counts


class Region:
    """Called as its graph is. Making one raises `NotStaticError` if a node has to be replayed."""

    def __init__(self, graph: FunctionGraph) -> None:
        self._graph = graph
        self._root = next((var for var in graph.outputs if not var.stop_gradient), None)
        self._sources = _sources_of(graph, self._root)
        self._agrees: bool | None = None  # with replay, once that has been tried
        with building() as program:
            values = {name: _placeholder(name, name in self._sources) for name in graph.inputs}
            build(graph, values)
            # The executor drops ops whose results nobody wants, but eager code would meet their errors.
            checked = [var for node in graph.nodes if node.fallible for var in node.results() if var in values]
            results = {var.name: values[var] for var in (*graph.outputs, *checked) if var not in graph.inputs}
            if self._root:
                named = {name.name: values[name] for name in graph.inputs} | results
                try:
                    self._backward = Backward(program, values[self._root], [values[x] for x in self._sources], named)
                except Exception as error:
                    raise NotStaticError(graph.nodes[-1], "has no static derivative") from error
                results |= {name: value for name, value in self._backward.saved.items() if name not in named}
            self._forward, self._results = Executable.giving(program, results), list(results)

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        # Hooks on saved tensors must see the ones that eager code saves.
        if self._agrees is False or (self._root and engine.pack_hook()):
            return self._graph.replay(*inputs)
        given = dict(zip(self._graph.inputs, inputs, strict=True))
        tensors = {name.name: as_tensor(x) for name, x in given.items()}
        try:
            tensors |= zip(self._results, self._forward(tensors), strict=True)
            self._agrees = self._agrees or self._matches_replay(given, tensors)
        except Exception:
            self._agrees = bool(self._agrees)
            return self._graph.replay(*inputs)  # which raises eager's error, if the data is at fault
        if not self._agrees:
            return self._graph.replay(*inputs)
        outputs = {var: tensors[var.name] for var in self._graph.outputs}
        if self._root:
            sources = [given[var] for var in self._sources]
            given |= zip(self._sources, map(bridge.with_current_history, sources), strict=True)
            saved = {name: tensors[name] for name in self._backward.saved}
            pull = functools.partial(self._pull, given, saved, self._versions(saved))
            outputs[self._root] = bridge.attach(outputs[self._root], sources, pull)
        counts["pir_runs"] += 1
        return list(outputs.values())

    def _matches_replay(self, given: Mapping[Input, Any], tensors: Mapping[str, Any]) -> bool:
        """The two modes share their kernels but not their front ends, so one comparison finds a misread argument."""
        outputs, leaves = self._replay_on_leaves(given)
        expected, found = list(outputs.values()), [tensors[var.name] for var in outputs]
        if self._root:
            seed = outputs[self._root].detach() + 1  # uneven, and not from the user's random stream
            expected += _pull_eagerly(outputs[self._root], leaves, [], seed, create_graph=False)
            found += self._backward.run({name: tensors[name] for name in self._backward.saved} | {SEED: seed})
        return not any(map(difference, expected, found))

    def _replay_on_leaves(self, given: Mapping[Input, Any]) -> tuple[dict[Var, Any], list[Any]]:
        leaves = {var: _new_leaf(given[var]) for var in self._sources}
        outputs = self._graph.replay(*{**given, **leaves}.values())
        return dict(zip(self._graph.outputs, outputs, strict=True)), list(leaves.values())

    def _versions(self, saved: Mapping[str, Any]) -> tuple[int, ...]:
        return bridge.versions_of(saved[name] for name in self._backward.read)

    def _pull(self, given: Any, saved: Any, versions: tuple[int, ...], seed: Any, create_graph: bool) -> Any:
        assert self._root
        if self._versions(saved) != versions:
            return None
        if not create_graph:
            return self._backward.run(saved | {SEED: seed})
        outputs, leaves = self._replay_on_leaves(given)
        return _pull_eagerly(outputs[self._root], leaves, [given[var] for var in self._sources], seed, create_graph)


def _pull_eagerly(result: Any, leaves: list[Any], originals: list[Any], seed: Any, create_graph: bool) -> list[Any]:
    """Higher derivatives come from Paddle's own nodes, through `leaves` that stand in for the `originals`."""
    stand_in = _new_leaf(seed)
    if not result.stop_gradient:
        # `paddle.grad` cannot be entered twice. Without inputs, this is `backward` with a choice of `create_graph`.
        core.eager.run_partial_grad([result], [], [stand_in], True, create_graph, True, False, [], None)
    gradients = [paddle.zeros_like(leaf) if leaf._grad_ivar() is None else leaf._grad_ivar().clone() for leaf in leaves]
    for leaf in (*leaves, stand_in):
        leaf.clear_gradient(False)
    if not create_graph:
        return gradients
    if not seed.stop_gradient:
        leaves, originals = [*leaves, stand_in], [*originals, seed]
    return [
        bridge.attach(gradient.detach(), originals, functools.partial(_pull_eagerly, gradient, leaves, originals))
        for gradient in gradients
    ]


def _sources_of(graph: FunctionGraph, root: Var | None) -> list[Input]:
    """The inputs that the gradient of `root` reaches."""
    reached: set[Input | None] = {root}
    for node in reversed(graph.nodes):
        if not reached.isdisjoint(node.results()):
            reached.update(x for x in node.operands() if isinstance(x, Var) and not x.stop_gradient)
    return [name for name in graph.inputs if name in reached]


def _placeholder(name: Input, has_gradient: bool) -> Value:
    value = placeholder(name.name, getattr(name, "shape", ()), dtype_of(name))
    value.stop_gradient = not has_gradient
    return value


def _new_leaf(x: paddle.Tensor) -> paddle.Tensor:
    leaf = x.detach()
    leaf.stop_gradient = False
    return leaf
