"""Choosing the regions that are worth compiling, and saying why the other nodes are replayed."""

from __future__ import annotations

from collections.abc import Iterator

import paddle

from sot_executor.backends.native.autograd import faults
from sot_executor.backends.native.dropout import with_masks
from sot_executor.backends.native.regions import Region, Replayed, partition
from sot_executor.backends.native.rules.registry import DERIVATIVES
from sot_executor.backends.native.training import nested
from sot_executor.graph import FunctionGraph, Node, Var
from sot_executor.ops.autograd import GRAD
from sot_executor.paddle_abi import bridge, flags, tensors

# Rough prices in microseconds: what compiled gradients cost, and what they save.
_FOR_A_GRAD_NODE, _FOR_A_SOURCE = 35, 3
_FOR_A_NODE, _FOR_A_STEP, _FOR_AN_ELEMENT = 5, 8, 0.002
_FOR_A_LOOP = 150  # an op that does much more than its result shows, such as a recurrence
_TOO_SMALL = "compiling its gradient would cost more than it saves"


def replayed_nodes(graph: FunctionGraph) -> dict[Node, str]:
    """The nodes that Paddle runs, each with the reason."""
    # Dropout is planned as a draw and its arithmetic, and the latter has the result.
    originals: dict[Var | None, Node] = {var: node for node in graph.nodes if node.random for var in node.results()}
    parts = (part for part in plan(with_masks(graph)) if isinstance(part, Replayed))
    reasons = {originals.get(next(node.results(), None), node): reason for node, reason in parts}
    return {node: reasons[node] for node in graph.nodes if node in reasons}


def plan(graph: FunctionGraph) -> Iterator[Region | Replayed]:
    grad_enabled = paddle.is_grad_enabled()
    if flags.changed_flags() or not tensors.IS_AVAILABLE:
        reason = "a flag changes what Paddle's ops do" if tensors.IS_AVAILABLE else "this is not Paddle for Linux"
        yield from (Replayed(node, reason) for node in graph.nodes)
        return
    if not bridge.is_available():
        yield from partition(graph, grad_enabled, "gradients are compiled only with Paddle 3.3 for Linux on x86-64")
        return
    if any(node.op in DERIVATIVES and DERIVATIVES[node.op].forgets for node in graph.nodes):
        faults.forgets()  # early, since `recompute` compiles its gradients while the engine is busy
    parts = list(partition(graph, grad_enabled))
    # A `paddle.grad` that Paddle runs is better off with Paddle's own nodes throughout.
    if reason := next(filter(None, (_why_grad_is_replayed(graph, part) for part in parts)), ""):
        yield from partition(graph, grad_enabled, f"the graph has a `paddle.grad` that Paddle runs: {reason}")
        return
    for part in parts:
        if isinstance(part, Region) and not _gradients_pay(part):
            yield from partition(FunctionGraph(graph.inputs, part.nodes, part.escaping), part.grad_enabled, _TOO_SMALL)
        else:
            yield part


def _why_grad_is_replayed(graph: FunctionGraph, part: Region | Replayed) -> str:
    if isinstance(part, Replayed):
        return part.reason if part.node.op == GRAD else ""
    if all(node.op != GRAD for node in part.nodes):
        return ""
    return nested.difference_from_paddle(graph, part) if _gradients_pay(part) else _TOO_SMALL


def _gradients_pay(region: Region) -> bool:
    steps = [step for grad_node in region.grad_nodes for step in grad_node.steps]
    elements = sum(region.tape.lowering.hint(step.value.size) for step in steps)
    gain = _FOR_A_NODE * len(region.nodes) + _FOR_A_STEP * len(steps) + _FOR_AN_ELEMENT * elements
    gain += _FOR_A_LOOP * sum(bool(DERIVATIVES[x.op].saves) for x in region.nodes if x.op in DERIVATIVES)
    return gain >= sum(_FOR_A_GRAD_NODE + _FOR_A_SOURCE * len(grad_node.sources) for grad_node in region.grad_nodes)
