"""The `pir` backend: the pure parts of a graph run as programs on Paddle's static executor."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from sot_executor.backends.pir.partition import partition
from sot_executor.backends.pir.region import Region
from sot_executor.backends.pir.static_program import NotStaticError
from sot_executor.base.options import Compiled
from sot_executor.graph import FunctionGraph, Node


def compile_pir(graph: FunctionGraph, example_inputs: Sequence[Any]) -> Compiled:
    return _plan(graph)[0].replay


def replayed_nodes(graph: FunctionGraph) -> dict[Node, str]:
    return _plan(graph)[1]


def _plan(graph: FunctionGraph) -> tuple[FunctionGraph, dict[Node, str]]:
    """The graph with a node for each region, and the reasons for the nodes that remain."""
    refused: dict[Node, str] = {}
    while True:
        replayed, before = dict(refused), len(refused)
        nodes = [step if isinstance(step, Node) else _call(step, refused) for step in partition(graph, replayed)]
        if len(refused) == before:
            return dataclasses.replace(graph, nodes=nodes), replayed


def _call(region: FunctionGraph, refused: dict[Node, str]) -> Node:
    target: Compiled
    try:
        target = Region(region)
    except NotStaticError as error:
        refused[error.node], target = f"it {error.why}", region
    return Node("region", target, tuple(region.inputs), result=region.outputs)
