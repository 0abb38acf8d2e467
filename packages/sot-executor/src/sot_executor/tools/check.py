"""Comparing each compiled graph with `replay`, every time that it runs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from sot_executor.base.options import Compiled
from sot_executor.graph import FunctionGraph, Var
from sot_executor.graph.comparison import difference
from sot_executor.translation.rollback import Rollback, copies_of


class Checker:
    """A wrapper for `backends.choices.wrapping`. The program gets the compiled results, as it would without it."""

    def __init__(self) -> None:
        self.graphs = self.runs = 0
        self.first_difference: str | None = None

    def __str__(self) -> str:
        if self.first_difference or self.runs:
            return self.first_difference or f"no difference from replay (graphs: {self.graphs}, runs: {self.runs})"
        return "no compiled graph ran: a graph is compiled when it is needed a second time"

    def __call__(self, graph: FunctionGraph, compiled: Compiled) -> Compiled:
        if compiled is graph.replay:
            return compiled
        self.graphs += 1
        rollback = Rollback(graph)

        def run(*inputs: Any) -> Sequence[Any]:
            copies = copies_of(graph, inputs)
            changed = [(copy, original) for copy, original in zip(copies, inputs, strict=True) if copy is not original]
            if self.first_difference or _overlap([original for _, original in changed]):
                return compiled(*inputs)
            saved = rollback.save(inputs)
            expected = graph.replay(*copies)
            if not rollback.restore(saved):
                return compiled(*inputs)
            outputs = compiled(*inputs)
            self.runs += 1
            results = zip(graph.outputs, expected, outputs, strict=True)
            updates = zip(graph.inputs, copies, inputs, strict=True) if changed else ()
            for name, want, got in (*results, *updates):
                if isinstance(name, Var) and want._is_initialized() and (problem := difference(want, got)):
                    self.first_difference = _describe(graph, name, problem)
                    break
            return outputs

        return run


def _overlap(tensors: Sequence[Any]) -> bool:
    """Copies of tensors that share memory would not behave as they do."""
    return any(a._is_shared_buffer_with(b) for a, b in itertools.combinations(tensors, 2))


def _describe(graph: FunctionGraph, var: Var, problem: str) -> str:
    node = next((node for node in reversed(graph.nodes) if var in (*node.results(), *node.writes)), None)
    origin = f", from {node.op} at {node.location}," if node else ""
    return f"{graph.name} differs from replay: {var}{origin} {problem}\n{graph}"
