"""A fault of some versions of Paddle, which compiled gradients must share."""

from __future__ import annotations

import paddle
from paddle.base import core

from sot_executor.paddle_abi import engine
from sot_executor.paddle_abi.bridge import Tensor

_verdicts: list[bool] = []


def forgets() -> bool | None:
    """Whether this Paddle has the fault of `Derivative.forgets`. None while its engine cannot be tried unnoticed."""
    if not (_verdicts or core.eager._is_run_in_backward() or engine.has_global_hooks()):
        x: Tensor = paddle.to_tensor([[0, 1, 3]], "float32", paddle.CPUPlace(), stop_gradient=False)
        with paddle.enable_grad():
            paddle.nn.functional.layer_norm(x, 3, x.detach()[0] * 0)[0, 0].backward()
        _verdicts.append(bool(x.grad.numpy().any()))
    return _verdicts[0] if _verdicts else None
