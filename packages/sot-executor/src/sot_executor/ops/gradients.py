"""`paddle.grad`, `backward` and `clear_gradient` as ops. Exported scripts copy these, so they need only `paddle`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle

from sot_executor.graph import Node, Var

GRAD, BACKWARD, CLEAR = "grad", "backward", "clear_gradient"


def partial_gradients(
    inputs: Sequence[Any], outputs: Sequence[Any], seeds: Sequence[Any], create_graph: bool, allow_unused: bool
) -> list[Any]:
    """Whether the graph is retained makes no difference: Paddle runs, and frees, a copy of it."""
    return list(paddle.grad(outputs, inputs, list(seeds) or None, create_graph=create_graph, allow_unused=allow_unused))


def run_backward(
    vacant: Sequence[Any],
    filled: Sequence[Any],
    sums: Sequence[Any],
    roots: Sequence[Any],
    seeds: Sequence[Any],
    retain_graph: bool,
) -> list[Any]:
    """Gives the new gradients of the `vacant` leaves. Those of the `filled` ones are `sums`, and are added to."""
    paddle.autograd.backward(list(roots), list(seeds) or None, retain_graph)
    return [leaf._grad_ivar() for leaf in vacant]


def clear_gradient(leaf: Any, gradient: Any, set_to_zero: bool, was_absent: bool) -> None:
    """`gradient` is the leaf's. `was_absent` says that before the backward pass that gave it, there was none."""
    leaf.clear_gradient(set_to_zero)


def given_gradients(node: Node) -> list[tuple[Var, Var]]:
    """The leaves whose gradients a node changes, each with that gradient."""
    if node.op == BACKWARD:
        return list(zip(*node.args[1:3], strict=True))
    return [(node.args[0], node.args[1])] if node.op == CLEAR else []
