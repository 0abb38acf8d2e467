"""The read of a frozen layer's weight."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from sot_executor.graph import FunctionGraph, Node, Var
from sot_executor.graph.ir import leaves, map_leaves
from sot_executor.weights.loans import Weight
from sot_executor.weights.stored import Stored

LEND = "lend_weight"  # it has no traits


def with_constant_weights(
    nodes: list[Node], outputs: Sequence[Var], bases_of: Callable[[Var], Iterable[Var]]
) -> list[Node]:
    """Where ops only read a weight, they take it as a constant, and nothing is lent."""
    weights = {node.result: node.arguments["weight"].stored for node in nodes if node.op == LEND}
    if not weights:
        return nodes
    exposed = [*outputs, *(var for node in nodes if node.op != LEND for var in _exposed_by(node))]
    for base in {base for var in exposed for base in bases_of(var)}:
        weights.pop(base, None)

    def constant(leaf: Any) -> Any:
        return weights.get(leaf, leaf) if isinstance(leaf, Var) else leaf

    def rewritten(node: Node) -> Node:
        if weights.keys().isdisjoint(node.operands()):
            return node
        copy = node.with_leaves(constant)
        copy.result = map_leaves(lambda var: None if var in weights else var, node.result)
        return copy

    return [rewritten(node) for node in nodes if not (node.op == LEND and node.result in weights)]


def _exposed_by(node: Node) -> list[Var]:
    """The tensors that a node writes, or keeps for a gradient."""
    if any(not var.stop_gradient for var in node.results()):
        return [name for name in node.operands() if isinstance(name, Var)]
    return [*node.writes, *node.renames]


def weights_of(graph: FunctionGraph) -> Iterator[Stored]:
    return stored_among([[*node.arguments.values()] for node in graph.nodes])


def stored_among(tree: object) -> Iterator[Stored]:
    found = (leaf.stored if isinstance(leaf, Weight) else leaf for leaf in leaves(tree))
    return (leaf for leaf in found if isinstance(leaf, Stored))
