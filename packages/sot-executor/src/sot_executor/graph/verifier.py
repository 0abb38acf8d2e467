"""The structural rules that every graph obeys before a backend sees it."""

from __future__ import annotations

from sot_executor.graph.function import FunctionGraph
from sot_executor.graph.ir import Input, Var, inputs_of
from sot_executor.graph.sizes import Symbol


class MalformedGraphError(Exception):
    """A graph broke one of the verifier's rules: always a fault in whatever built it."""


def verify(graph: FunctionGraph) -> None:
    names: set[str] = set()
    live: set[Input] = set()

    def use(name: Input, where: str) -> None:
        if name not in live:
            raise MalformedGraphError(f"{where} uses {name}, which is not defined there")

    def define(name: Input) -> None:
        if name.name in names:
            raise MalformedGraphError(f"{name} is defined twice")
        names.add(name.name)
        live.add(name)

    def check_shape(var: Var) -> None:
        for size in var.shape:
            for symbol in inputs_of(size):
                use(symbol, f"the shape of {var}")

    for name in graph.inputs:
        define(name)
    for name in graph.inputs:
        if isinstance(name, Var):
            check_shape(name)
    for node in graph.nodes:
        operands = list(node.operands())
        for name in operands:
            use(name, node.op)
        if stray := [var for var in (*node.writes, *node.renames) if var not in operands]:
            raise MalformedGraphError(f"{node.op} changes {stray[0]}, which is not an argument")
        for symbol in (*node.defines, *([node.result] if isinstance(node.result, Symbol) else ())):
            define(symbol)
        for var in node.results():
            if var not in live:
                define(var)
                check_shape(var)
        live.difference_update(node.renames)
    for var in graph.outputs:
        use(var, "the return")
