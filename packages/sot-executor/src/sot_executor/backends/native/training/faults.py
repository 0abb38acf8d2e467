"""Gradient kernels of Paddle's that give no gradient, or a wrong one, in some calls.

None is asked for the gradient of a tensor with `stop_gradient`, or of one that `paddle.grad` does not need.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Container, Iterable, Mapping
from types import FrameType
from typing import Any

import paddle
from paddle.base import core

from sot_executor.paddle_abi import engine
from sot_executor.paddle_abi.bridge import Tensor

# By a call's arguments, and the names of those that vary: whether the kernel is right. If not, it is replayed.
IS_SOUND: dict[str, Callable[[Mapping[str, Any], Container[str]], bool]] = {
    "batch_norm": lambda _, asked: ("scale" in asked) == ("bias" in asked),
    "instance_norm": lambda _, asked: ("scale" in asked) == ("bias" in asked) and "x" in asked,
    "lerp": lambda _, asked: "weight" not in asked,
    "masked_fill": lambda _, asked: "value" not in asked,
    "gather": lambda given, _: bool(given["index"].shape) or given.get("axis", 0) in (0, -len(given["x"].shape)),
}
# The argument that the kernel takes for ones, unless it is asked for that argument's gradient too.
FORGOTTEN = {"layer_norm": "scale"}

_GRAD = inspect.unwrap(paddle.grad).__code__
_verdicts: list[bool] = []


def forgets() -> bool | None:
    """Whether this Paddle has the fault in `FORGOTTEN`. None while its engine cannot be tried unnoticed."""
    if not (_verdicts or core.eager._is_run_in_backward() or engine.has_global_hooks()):
        x: Tensor = paddle.to_tensor([[0, 1, 3]], "float32", paddle.CPUPlace(), stop_gradient=False)
        with paddle.enable_grad():
            paddle.nn.functional.layer_norm(x, 3, x.detach()[0] * 0)[0, 0].backward()
        _verdicts.append(bool(x.grad.numpy().any()))
    return _verdicts[0] if _verdicts else None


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
