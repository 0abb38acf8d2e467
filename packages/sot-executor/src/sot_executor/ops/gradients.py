"""`paddle.grad` as an op, and whether it would call a hook."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import paddle

GRAD = "grad"

_probes: dict[int, int] = {}  # by a tensor's id: how many hooks we have given it


def partial_gradients(
    inputs: Sequence[Any], outputs: Sequence[Any], seeds: Sequence[Any], create_graph: bool, allow_unused: bool
) -> list[Any]:
    """Whether the graph is retained makes no difference: Paddle runs, and frees, a copy of it."""
    return list(paddle.grad(outputs, inputs, list(seeds) or None, create_graph=create_graph, allow_unused=allow_unused))


def was_never_hooked(leaf: Any) -> bool:
    """Paddle does not list a tensor's hooks, but it numbers them in order."""
    key, stop_gradient = id(leaf), leaf.stop_gradient
    if key not in _probes:
        _probes[key] = 0
        weakref.finalize(leaf, _probes.pop, key).atexit = False
    leaf.stop_gradient = False
    number = leaf._register_grad_hook(lambda _: None)
    leaf._remove_grad_hook(number)
    leaf.stop_gradient = stop_gradient
    _probes[key] += 1
    return bool(number < _probes[key])
