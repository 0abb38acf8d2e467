"""Choosing where a compiled backward pass is worth its ties to Paddle's engine."""

from __future__ import annotations

from collections.abc import Iterator

from sot_executor.backends.native.regions import GRAD_MODE, Region, partition
from sot_executor.backends.native.training import faults, nested
from sot_executor.backends.native.training.builder import TrainingRegion
from sot_executor.backends.native.training.whole_step import StepBuilder
from sot_executor.graph import FunctionGraph, Node
from sot_executor.ops.gradients import GRAD
from sot_executor.paddle_abi import bridge

# Rough prices in microseconds.
_FOR_A_PIECE, _FOR_A_SOURCE = 35, 3
_FOR_A_NODE, _FOR_A_STEP, _FOR_AN_ELEMENT = 5, 8, 0.002


def plan(graph: FunctionGraph, grad_enabled: bool) -> Iterator[Region | Node]:
    """`partition`, with regions that need gradients among the parts."""
    parts = list(_with_modes(graph, grad_enabled)) if bridge.is_available() else []
    # A `paddle.grad` that Paddle runs is better off with Paddle's own nodes throughout.
    if not parts or not all(_is_compiled(graph, *pair) for pair in parts if any(n.op == GRAD for n in _nodes(pair[0]))):
        yield from partition(graph, grad_enabled)
        return
    for part, mode in parts:
        if isinstance(part, TrainingRegion) and not _pays(part):
            yield from partition(FunctionGraph(graph.inputs, part.nodes, part.escaping), mode)
        else:
            yield part


def _with_modes(graph: FunctionGraph, grad_enabled: bool) -> Iterator[tuple[Region | Node, bool]]:
    if any(node.op in faults.FORGOTTEN for node in graph.nodes):
        faults.forgets()  # early, since `recompute` compiles its gradients while the engine is busy
    for part in partition(graph, grad_enabled, StepBuilder):
        yield part, grad_enabled
        for node in _nodes(part):
            grad_enabled = node.args[0] is not False if node.op == GRAD_MODE else grad_enabled


def _nodes(part: Region | Node) -> list[Node]:
    return part.nodes if isinstance(part, Region) else [part]


def _is_compiled(graph: FunctionGraph, part: Region | Node, grad_enabled: bool) -> bool:
    return isinstance(part, TrainingRegion) and _pays(part) and nested.is_exact(graph, part, grad_enabled)


def _pays(region: TrainingRegion) -> bool:
    steps = [step for piece in region.pieces for step in piece.steps]
    elements = sum(region.hint(step.value.size) for step in steps)
    gain = _FOR_A_NODE * len(region.nodes) + _FOR_A_STEP * len(steps) + _FOR_AN_ELEMENT * elements
    return gain >= sum(_FOR_A_PIECE + _FOR_A_SOURCE * len(piece.sources) for piece in region.pieces)
