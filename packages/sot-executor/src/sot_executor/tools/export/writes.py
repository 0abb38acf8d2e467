"""Which writes in place a program can stand for. Its tensors share no storage, so a write only makes a new one."""

from __future__ import annotations

from sot_executor.backends.pir.static_program import NotStaticError
from sot_executor.graph import FunctionGraph, Input, Node, Var
from sot_executor.graph.ir import leaves
from sot_executor.ops import traits_of


def check_writes(graph: FunctionGraph) -> None:
    """Raise unless nothing but the tensor that was written to could have seen each write."""
    last_use = {name: at for at, node in enumerate(graph.nodes) for name in node.operands()}
    last_use |= dict.fromkeys((*graph.inputs, *graph.outputs), len(graph.nodes))
    aliases: dict[Input, set[Input]] = {}
    for at, node in enumerate(graph.nodes):
        for var in node.writes:
            if var in graph.inputs or any(last_use.get(other, 0) > at for other in aliases.get(var, set()) - {var}):
                raise NotStaticError(node, "writes to an input, or to a tensor whose storage is read through another")
        for old, new in (*_views(node), *node.renames.items()):
            aliases[new] = aliases.setdefault(old, {old})
            aliases[new].add(new)


def _views(node: Node) -> list[tuple[Var, Var]]:
    base = next((operand for operand in node.operands() if isinstance(operand, Var)), None)
    results = [var for var in leaves(node.result) if isinstance(var, Var)]
    return [(base, var) for var in results] if base and traits_of(node).view else []
