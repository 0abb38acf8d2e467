"""An int that ops have computed from sizes alone, such as the largest of some positions, as a symbolic size.

The guards get it by running those ops, once for each set of sizes.
"""

from __future__ import annotations

import functools
from typing import Any

from sot_executor.capture.trace.trace import Trace
from sot_executor.graph import FunctionGraph, Input, Node, Poly, Size, Symbol, Var
from sot_executor.ops.frozen import LEND

_DTYPES = ("int32", "int64", "float32", "float64")
_MOST_NODES = 64
_REMEMBERED = 1024  # sets of sizes


def computed_size(t: Trace, var: Var) -> Size | None:
    """None unless `var`, whose contents are known, holds one whole number that depends on sizes that vary."""

    def simplified(leaf: Any) -> Any:
        return t.symbols.simplify(leaf) if isinstance(leaf, Poly) else leaf

    is_one_number = var.dtype in _DTYPES and [*map(simplified, var.shape)] in ([], [1])
    if not (is_one_number and t.tape.contents[var].symbols and (found := _nodes_behind(t, var))):
        return None
    nodes = [node.with_leaves(simplified) for node in found]
    symbols = [*dict.fromkeys(name for node in nodes for name in node.operands() if isinstance(name, Symbol))]
    if not symbols or any(symbol.from_data or type(symbol.hint) is not int for symbol in symbols):
        return None
    graph = FunctionGraph([*symbols], nodes, [var])

    @functools.lru_cache(_REMEMBERED)
    def computed_by_ops(*sizes: int) -> Any:
        """A fraction stays a float, which the guard on its type refuses."""
        number = graph(*sizes)[0].item()
        return int(number) if type(number) is float and number.is_integer() else number

    is_whole = type(computed_by_ops(*(symbol.hint for symbol in symbols))) is int
    return t.symbols.apply(computed_by_ops, *map(Poly.of, symbols)) if is_whole else None


def _nodes_behind(t: Trace, var: Var) -> list[Node] | None:
    """None if they read an input, if only its shape, or do more than compute."""
    needed: set[Input] = {var}
    nodes = []
    for node in reversed(t.tape.nodes):
        if made := needed.intersection(node.results()):
            is_plain = not (node.writes or node.renames or node.defines or node.op == LEND)
            if not (is_plain and all(x.stop_gradient for x in node.results())):
                return None
            needed -= made
            needed.update(name for name in node.operands() if not isinstance(name, Symbol))
            nodes.append(node)
            if not needed or len(nodes) > _MOST_NODES:
                break
    return None if needed else nodes[::-1]
