"""The `pir` backend: a graph as one program on Paddle's static executor, compiled by CINN where there is one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sot_executor.backends.pir.programs import Program
from sot_executor.backends.pir.static_program import NotStaticError
from sot_executor.base.options import Compiled
from sot_executor.graph import FunctionGraph, Node


def compile_pir(graph: FunctionGraph, example_inputs: Sequence[Any]) -> Compiled:
    try:
        program = Program(graph)
    except NotStaticError:
        return graph.replay
    return program if program.calibrate(example_inputs) else graph.replay


def replayed_nodes(graph: FunctionGraph) -> dict[Node, str]:
    try:
        Program(graph)
    except NotStaticError as error:
        return dict.fromkeys(graph.nodes, f"the graph cannot be one program: {error}")
    return {}
