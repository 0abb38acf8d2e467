"""Gradient kernels of Paddle's that give no gradient, or a wrong one, in some calls.

None is asked for the gradient of a tensor with `stop_gradient`, or of one that `paddle.grad` does not need.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from typing import Any

import paddle
from paddle.base import core

from sot_executor.paddle_abi import engine
from sot_executor.paddle_abi.bridge import Tensor

# By a call's arguments, and the names of those that vary: whether the kernel is right. If not, it is replayed.
IS_SOUND: dict[str, Callable[[Mapping[str, Any], Container[str]], bool]] = {
    "lerp": lambda _, asked: "weight" not in asked,
    "masked_fill": lambda _, asked: "value" not in asked,
}

_verdicts: list[bool] = []


def forgets() -> bool | None:
    """Whether this Paddle has the fault of `Derivative.forgets`. None while its engine cannot be tried unnoticed."""
    if not (_verdicts or core.eager._is_run_in_backward() or engine.has_global_hooks()):
        x: Tensor = paddle.to_tensor([[0, 1, 3]], "float32", paddle.CPUPlace(), stop_gradient=False)
        with paddle.enable_grad():
            paddle.nn.functional.layer_norm(x, 3, x.detach()[0] * 0)[0, 0].backward()
        _verdicts.append(bool(x.grad.numpy().any()))
    return _verdicts[0] if _verdicts else None
