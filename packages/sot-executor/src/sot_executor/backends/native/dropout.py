"""Dropout in training mode as two nodes: the draw, which can run ahead of a region, and the arithmetic inside it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle

from sot_executor.backends.native.rules.random import DROPOUT_BY_MASK
from sot_executor.graph import FunctionGraph, Node, Var
from sot_executor.paddle_abi import bridge, generator
from sot_executor.paddle_abi.bridge import Tensor

DRAW = "dropout_mask"
_OPS: Any = paddle._C_ops


def with_masks(graph: FunctionGraph) -> FunctionGraph:
    if not any(map(_can_split, graph.nodes)) or not generator.is_available():
        return graph
    nodes = [new for node in graph.nodes for new in (_split(node) if _can_split(node) else [node])]
    return dataclasses.replace(graph, nodes=nodes)


def _can_split(node: Node) -> bool:
    match node.op, node.arguments:
        case "dropout", {
            "x": Var(device="cpu", dtype="float32" | "float64") as x,
            "seed_tensor": None,
            "p": float(p),
            "is_test": False,
            "fix_seed": False,
        }:
            return bool(0 < np.float32(p) < 1) and isinstance(node.result, Var) and node.result is not x
    return False


def _split(node: Node) -> Iterator[Node]:
    x, p, mode = (node.arguments[name] for name in ("x", "p", "mode"))
    mask = Var(f"{node.result}_mask", "bool", x.shape)
    yield Node(DRAW, generator.draw_mask, (list(x.shape), generator.threshold_of(p)), result=mask, random=True)
    named = {"x": x, "mask": mask, "p": p, "mode": mode}
    yield dataclasses.replace(
        node, op=DROPOUT_BY_MASK, target=_replayed, args=(*named.values(),), kwargs={}, arguments=named, random=False
    )


def _replayed(x: Tensor, mask: Tensor, p: float, mode: str) -> Tensor:
    """Paddle's own op would draw again, and the generator cannot be set back unseen by other threads."""

    def upscaled(y: Tensor) -> Tensor:
        kept = float(np.float32(1) - np.float32(p))
        return _OPS.divide(y, _OPS.full([], kept, y.dtype, y.place)) if mode == "upscale_in_train" else y

    def backward(gradient: Tensor, create_graph: bool) -> list[Tensor]:
        gradient = gradient if create_graph else gradient.detach()
        return [upscaled(_OPS.multiply(gradient, _OPS.cast(mask, gradient.dtype)))]

    scaled = upscaled(x.detach())
    return bridge.attach(_OPS.where(mask, scaled, paddle.zeros_like(scaled)), [x], backward)
