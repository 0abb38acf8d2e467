"""Dropout in training mode as two nodes: the draw, which can run ahead of a region, and the arithmetic inside it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle

from sot_executor.graph import FunctionGraph, Node, Var
from sot_executor.paddle_abi import bridge, generator
from sot_executor.paddle_abi.bridge import Tensor

DRAW = "dropout_mask"
DROPOUT_BY_MASK = "dropout_by_mask"  # the arithmetic of a dropout, once its mask has been drawn by a node of its own
MULTINOMIAL_BY_DRAWS = "multinomial_by_draws"  # the same, from a uniform number for each sample
RNN_BY_MASK = "rnn_by_mask"  # with dropout between its layers, whose one mask a node of its own has drawn
_MOST_SAMPLES = 8  # each goes through all the weights, where Paddle searches
_OPS: Any = paddle._C_ops


def with_masks(graph: FunctionGraph) -> FunctionGraph:
    if not any(map(_can_split, graph.nodes)) or not generator.is_available():
        return graph
    nodes = [new for node in graph.nodes for new in (_SPLITS[node.op](node) if _can_split(node) else [node])]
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
        case "rnn", {"x": Var(device="cpu"), "p": float(p), "layers": int(layers), "seed": 0, "is_test": False}:
            return bool(0 < np.float32(p) < 1) and layers > 1 and not node.writes
        case "multinomial", {"x": Var(device="cpu", dtype="float32" | "float64"), "count": int(count), **others}:
            return count == 1 or (count <= _MOST_SAMPLES and others["replacement"] is True)
    return False


def _split(node: Node) -> Iterator[Node]:
    x, p, mode = (node.arguments[name] for name in ("x", "p", "mode"))
    mask = Var(f"{node.result}_mask", "bool", x.shape)
    yield Node(DRAW, generator.draw_mask, (list(x.shape), generator.threshold_of(p)), result=mask, random=True)
    named = {"x": x, "mask": mask, "p": p, "mode": mode}
    yield dataclasses.replace(
        node, op=DROPOUT_BY_MASK, target=_replayed, args=(*named.values(),), kwargs={}, arguments=named, random=False
    )


def _split_rnn(node: Node) -> Iterator[Node]:
    """Paddle draws one mask, and puts it between every two layers."""
    out = node.result[0]
    mask, threshold = Var(f"{out}_mask", "bool", out.shape), generator.threshold_of(node.arguments["p"])
    yield Node(DRAW, generator.draw_mask, (list(out.shape), threshold), result=mask, random=True)
    named = {**node.arguments, "mask": mask}
    yield dataclasses.replace(
        node, op=RNN_BY_MASK, target=_replayed_rnn, args=(), kwargs=named, arguments=named, random=False
    )


def _split_multinomial(node: Node) -> Iterator[Node]:
    x, out = node.arguments["x"], node.result
    draws = Var(f"{out}_draws", x.dtype, out.shape)
    yield Node(DRAW, _draw_uniform, (list(out.shape), x.dtype), result=draws, random=True)
    named = {"x": x, "draws": draws}
    yield dataclasses.replace(
        node,
        op=MULTINOMIAL_BY_DRAWS,
        target=_replayed_multinomial,
        args=(x, draws),
        kwargs={},
        arguments=named,
        random=False,
    )


_SPLITS = {"dropout": _split, "rnn": _split_rnn, "multinomial": _split_multinomial}


def _draw_uniform(shape: list[int], dtype: str) -> Tensor:
    return _OPS.uniform(shape, getattr(paddle, dtype), 0.0, 1.0, 0, paddle.CPUPlace())


def _replayed_multinomial(x: Tensor, draws: Tensor) -> Tensor:
    """For weights that Paddle refuses, the interpreter starts again and meets Paddle's own error."""
    weights = x.numpy()
    if not ((weights >= 0).all() and weights.any(-1).all()):
        raise ValueError("the weights are not a distribution")
    with np.errstate(all="ignore"):
        sums = np.cumsum(weights, -1)
        below = (sums / sums[..., -1:])[..., None, :] < draws.numpy()[..., None]
    return paddle.to_tensor(below.sum(-1), "int64", paddle.CPUPlace())


def _replayed_rnn(
    *, x: Tensor, states: list[Tensor], weights: list[Tensor], mask: Tensor, p: float, layers: int, **others: Any
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """A layer at a time."""
    lengths, dropout_state, both_ways, _, hidden, mode, *_ = others.values()
    directions, finals = 1 + both_ways, []
    for layer in range(layers):
        if layer:
            x = x * mask.astype(x.dtype) / float(np.float32(1) - np.float32(p))
        initial = [state[layer * directions : (layer + 1) * directions] for state in states]
        own = [w for start in (layer, layers + layer) for w in weights[2 * directions * start :][: 2 * directions]]
        x, _, final = _OPS.rnn(
            x, initial, own, lengths, dropout_state, 0.0, both_ways, x.shape[2], hidden, 1, mode, 0, False
        )
        finals.append(final)
    return x, mask, [_OPS.concat(list(parts), 0) for parts in zip(*finals, strict=True)]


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
