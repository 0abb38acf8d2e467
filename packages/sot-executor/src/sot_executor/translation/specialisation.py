"""Code for the sizes that a graph has had so far.

A size that is symbolic only because it is likely to vary often never does, and loops of a known length are faster.
So such a graph is first compiled with those sizes fixed, and is compiled as it stands once one of them changes.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import sot_hook
from sot_executor.base.options import Backend, Compiled
from sot_executor.capture.trace.trace import Trace
from sot_executor.graph import FunctionGraph, Opaque, Poly, Symbol, Var
from sot_executor.graph.ir import map_leaves
from sot_executor.reporting import progress


def specialising(backend: Backend, t: Trace) -> Backend:
    sources = t.symbols.sources
    symbols = {symbol for symbol in sources if type(symbol.hint) is int and t.profile.is_steady(sources[symbol])}
    return functools.partial(_compile, backend, symbols)


def _compile(backend: Backend, steady: set[Symbol], graph: FunctionGraph, examples: Sequence[Any]) -> Compiled:
    fixed = {
        at: name
        for at, name in enumerate(graph.inputs)
        if isinstance(name, Symbol) and name in steady and examples[at] == name.hint
    }
    if not fixed:
        return backend(graph, examples)
    special = backend(_substitute(graph, {symbol: int(symbol.hint) for symbol in fixed.values()}), examples)
    general: Compiled = graph
    is_claimed = False
    sizes_in = operator.itemgetter(*fixed)
    expected = sizes_in(examples)

    def run(*inputs: Any) -> Sequence[Any]:
        nonlocal general, is_claimed
        if sizes_in(inputs) == expected:
            return special(*inputs)
        if not is_claimed:
            is_claimed = True  # other threads replay meanwhile
            with sot_hook.intercept(None), progress.showing(f"compiling {graph.name}"):
                general = backend(graph, inputs)
        return general(*inputs)

    return run


def _substitute(graph: FunctionGraph, values: Mapping[Symbol, int]) -> FunctionGraph:
    """A copy that takes the same inputs, and does not use these symbols."""
    copies: dict[Var | Opaque, Var | Opaque] = {}

    def leaf(old: Any) -> Any:
        if isinstance(old, (Var, Opaque)):
            if old not in copies:
                copies[old] = dataclasses.replace(old, shape=map_leaves(leaf, old.shape))
            return copies[old]
        return old.substitute(values) if isinstance(old, Poly) else old

    inputs, outputs = [*map(leaf, graph.inputs)], [*map(leaf, graph.outputs)]
    nodes = [node.with_leaves(leaf) for node in graph.nodes]
    return dataclasses.replace(graph, inputs=inputs, nodes=nodes, outputs=outputs)
