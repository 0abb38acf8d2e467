"""Dropout in training mode as two nodes: the draw, which can run ahead of a region, and the arithmetic inside it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from sot_executor.backends.native import twister
from sot_executor.backends.native.rules.layers import DROPOUT_BY_MASK
from sot_executor.graph import FunctionGraph, Node, Var

DRAW = "dropout_mask"


def with_masks(graph: FunctionGraph) -> FunctionGraph:
    if not any(map(_can_split, graph.nodes)) or not twister.is_available():
        return graph
    nodes = [new for node in graph.nodes for new in (_split(node) if _can_split(node) else [node])]
    return dataclasses.replace(graph, nodes=nodes)


def _can_split(node: Node) -> bool:
    match node.op, node.args:
        case "dropout", (Var(device="cpu", dtype="float32" | "float64"), None, float(p), False, _, _, False):
            return bool(0 < np.float32(p) < 1) and isinstance(node.result, Var) and node.result is not node.args[0]
    return False


def _split(node: Node) -> Iterator[Node]:
    x, _, p, _, mode, *_ = node.args
    mask = Var(f"{node.result}_mask", "bool", x.shape)
    yield Node(DRAW, twister.draw, (list(x.shape), twister.threshold_of(p)), result=mask, random=True)
    yield dataclasses.replace(node, op=DROPOUT_BY_MASK, target=_replayed, args=(x, mask, p, mode), random=False)


def _replayed(x: paddle.Tensor, mask: Any, p: float, mode: str) -> Any:
    """Paddle's own op, with its own node for the gradient, draws the same mask again."""
    generator = core.default_cpu_generator()
    now = generator.get_state()
    generator.set_state(getattr(mask, "drawn_from", now))  # in a trial of the region, the mask is a stand-in
    try:
        return twister.paddles_dropout(x, p, mode)
    finally:
        generator.set_state(now)
