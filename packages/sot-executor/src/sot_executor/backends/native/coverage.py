"""Which nodes of a graph the native backend leaves to replay, and why."""

from __future__ import annotations

import paddle

from sot_executor.backends.native.dropout import DRAW, with_masks
from sot_executor.backends.native.regions import Builder, Uses, size_hints
from sot_executor.backends.native.rules import RULES
from sot_executor.backends.native.rules.random import DROPOUT_BY_MASK
from sot_executor.backends.native.training.planning import plan
from sot_executor.graph import FunctionGraph, Node, Var
from sot_executor.ops.gradients import BACKWARD, CLEAR


def replayed_nodes(graph: FunctionGraph) -> dict[Node, str]:
    parts = [part for part in plan(with_masks(graph), paddle.is_grad_enabled()) if isinstance(part, Node)]
    dropouts = {node.result: node for node in graph.nodes if node.op == "dropout" and isinstance(node.result, Var)}
    nodes = [dropouts[part.result] if part.op == DROPOUT_BY_MASK else part for part in parts if part.op != DRAW]
    return {node: _why(node) or _why_alone(graph, node) for node in nodes}


def _why(node: Node) -> str | None:
    tensors = [name for name in (*node.operands(), *node.results()) if isinstance(name, Var)]
    reasons = {
        "it is not on the CPU": any(var.device != "cpu" and 0 not in var.shape for var in tensors),
        "it draws from Paddle's random generator": node.random,
        "it goes through another region, or a result that it leaves out is used later": node.op == BACKWARD,
        "it does no arithmetic": node.op in (CLEAR, "Tensor.stop_gradient"),
        "the compiler has no rule for this op": node.op not in RULES,
        "its gradient is left to Paddle": any(not var.stop_gradient for var in node.results()),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _why_alone(graph: FunctionGraph, node: Node) -> str:
    alone = FunctionGraph(graph.inputs, [node], [])
    if Builder(size_hints(graph), Uses(alone)).try_add(node, grad_enabled=False):
        return "it and the ops around it make only views, or nothing that is used"
    return "the compiler's rule declined these arguments"
