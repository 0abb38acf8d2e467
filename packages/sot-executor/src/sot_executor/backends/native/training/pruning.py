"""Which gradients a running `paddle.grad` needs. Paddle's engine prunes its own nodes, but tells ours nothing."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import paddle

from sot_executor.paddle_abi import engine
from sot_executor.paddle_abi.bridge import Tensor

_GRAD = inspect.unwrap(paddle.grad).__code__


def running_grad() -> Callable[[Iterable[Tensor]], bool] | None:
    """If the engine is at work for `paddle.grad`: whether that needs the gradient of any of some tensors."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith(
        ("sot_executor.backends.", "sot_executor.paddle_abi.")
    ):
        frame = frame.f_back
    if frame is None or frame.f_code is not _GRAD:
        return None
    wanted, barred = (_nodes(frame.f_locals[name]) for name in ("inputs", "no_grad_vars"))

    def is_needed(tensors: Iterable[Tensor]) -> bool:
        seen, pending = set(barred), [*map(engine.grad_fn, tensors)]
        while pending:
            if (node := pending.pop()) is not None and node.node_ptr() not in seen:
                seen.add(node.node_ptr())
                pending += node.next_functions
        return not wanted.isdisjoint(seen - barred)

    return is_needed


def _nodes(tensors: Iterable[Any]) -> set[int]:
    return {*map(engine.node_address, tensors)} - {0}
