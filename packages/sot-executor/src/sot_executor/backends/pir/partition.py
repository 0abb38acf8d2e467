"""Dividing a graph into regions, each of which one program computes, and the nodes that are replayed between them."""

from __future__ import annotations

from collections.abc import Iterator

from sot_executor.graph import FunctionGraph, Input, Node, Opaque, Var
from sot_executor.graph.ir import leaves
from sot_executor.ops import traits_of
from sot_executor.ops.frozen import LEND
from sot_executor.paddle_abi import bridge
from sot_executor.weights.stored import Stored


def partition(graph: FunctionGraph, replayed: dict[Node, str]) -> list[Node | FunctionGraph]:
    """The graph's nodes in order, with runs of them as subgraphs. `replayed` gains the reasons for the others.

    A region has at most one result with a gradient, so that Paddle's engine knows every dependence between the tensors
    that can be seen from outside.
    """
    steps: list[Node | FunctionGraph] = []
    needed: set[Input] = set(graph.outputs)  # by what follows the open region
    region: list[Node] = []  # last node first

    def close() -> None:
        if region:
            steps.append(_subgraph(region[::-1], needed))
            needed.update(name for node in region for name in node.operands())
            region.clear()

    for node in reversed(graph.nodes):
        if _roots([node], needed) and _roots(region, needed):
            close()
        if why := replayed.get(node) or next(_obstacles(node, needed), None):
            close()
            replayed[node] = why
            steps.append(node)
            needed.update((*node.operands(), *node.renames))
        else:
            region.append(node)
    close()
    return steps[::-1]


def _obstacles(node: Node, needed: set[Input]) -> Iterator[str]:
    operands, results = list(node.operands()), _defined([node])
    has_gradient = any(not var.stop_gradient for var in results)
    checks = {
        "its sizes depend on data": node.sizes_from_data(),
        "it draws random numbers": node.random,
        "it changes a tensor in place": node.writes or node.renames,
        "it computes no tensor": not results,
        "it depends on the strides of a tensor": node.by_strides,
        "its result is memory that nothing has written": traits_of(node).undefined,
        "Python code computes its gradient": traits_of(node).custom_gradient,
        "it takes an object": any(isinstance(x, Opaque) and x.kind != "ndarray" for x in operands),
        "it reads a frozen weight": node.op == LEND or any(isinstance(x, Stored) for x in leaves(node.args)),
        "it returns a view, which a program would copy": traits_of(node).view and not needed.isdisjoint(results),
        "a result of it is only for Paddle's backward pass": any(x.dtype == "void" and x in needed for x in results),
        "it has several results with gradients": len(_roots([node], needed)) > 1,
        "it makes a leaf with a gradient": has_gradient
        and all(x.stop_gradient for x in operands if isinstance(x, Var)),
        "gradients of programs need Paddle 3.3 on x86-64 Linux": has_gradient and not bridge.is_available(),
    }
    return (why for why, applies in checks.items() if applies)


def _defined(nodes: list[Node]) -> list[Var]:
    """An op that returns its argument defines nothing."""
    return [var for node in nodes for var in leaves(node.result) if isinstance(var, Var) and var not in node.operands()]


def _roots(nodes: list[Node], needed: set[Input]) -> list[Var]:
    return [var for var in _defined(nodes) if var in needed and not var.stop_gradient]


def _subgraph(nodes: list[Node], needed: set[Input]) -> FunctionGraph:
    defined = dict.fromkeys(_defined(nodes))
    inputs = dict.fromkeys(name for node in nodes for name in node.operands() if name not in defined)
    return FunctionGraph(list(inputs), nodes, [var for var in defined if var in needed], "region")
