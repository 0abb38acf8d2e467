"""Graphs as text, one line an op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sot_executor.base.script import tuple_of
from sot_executor.graph.ir import Input, Node, Opaque, Var
from sot_executor.graph.sizes import Poly, Symbol


def format_graph(name: str, inputs: Sequence[Input], nodes: Sequence[Node], outputs: Sequence[Var]) -> str:
    defined: set[Input] = set(inputs)
    lines = [f"{name}({', '.join(map(_declaration, inputs))}):"]
    for node in nodes:
        lines.append(f"    {_statement(node, defined)}")
        defined.update(node.results())
    lines.append(f"    return {tuple_of(map(str, outputs))}")
    return "\n".join(lines)


def _declaration(name: Input) -> str:
    if isinstance(name, Symbol):
        return f"{name}: {type(name.hint).__name__}"
    if isinstance(name, Opaque):
        return f"{name}: {name.kind}"
    notes = ("" if name.device == "cpu" else f" on {name.device}") + ("" if name.stop_gradient else " with grad")
    return f"{name}: {name.dtype}[{', '.join(map(str, name.shape))}]{notes}"


def _statement(node: Node, defined: set[Input]) -> str:
    def spell(tree: Any) -> str:
        if isinstance(tree, Var) and tree not in defined:
            return _declaration(tree)
        if isinstance(tree, (Var, Opaque, Symbol, Poly)):
            return str(tree)
        if type(tree) is list:
            return f"[{', '.join(map(spell, tree))}]"
        if type(tree) is tuple:
            return tuple_of(map(spell, tree))
        if type(tree) is slice:
            parts = [tree.start, tree.stop] + ([] if tree.step is None else [tree.step])
            return ":".join("" if part is None else spell(part) for part in parts)
        return "..." if tree is Ellipsis else repr(tree)

    arguments = [*map(spell, node.args), *(f"{name}={spell(arg)}" for name, arg in node.kwargs.items())]
    text = f"{node.op}({', '.join(arguments)})"
    if node.result is not None:
        text = f"{spell(node.result)} = {text}"
    notes = [f"writes {var}" for var in node.writes]
    notes += [f"defines {symbol}" for symbol in node.defines]
    notes += [f"{old} is now {_declaration(new)}" for old, new in node.renames.items()]
    return f"{text}  # {', '.join(notes)}" if notes else text
