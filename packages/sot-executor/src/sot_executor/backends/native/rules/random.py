"""The arithmetic of ops that draw random numbers."""

from __future__ import annotations

from typing import Literal

from sot_executor.backends.native.dropout import DROPOUT_BY_MASK, MULTINOMIAL_BY_DRAWS
from sot_executor.backends.native.rules.context import Context, Number
from sot_executor.backends.native.rules.registry import Gradients, derives, lowers
from sot_kernels import Value, ops


@lowers("dropout")
def dropout_for_inference(
    context: Context,
    x: Value,
    seed_tensor: None,
    p: Number,
    is_test: Literal[True],
    mode: Literal["upscale_in_train", "downgrade_in_infer"],
    seed: object,
    fix_seed: object,
) -> Value:
    return x if mode == "upscale_in_train" else x * ops.cast(1 - context.scalar(p, "float32"), x.dtype)


@lowers(DROPOUT_BY_MASK)
def dropout_by_mask(_: Context, x: Value, mask: Value, p: float, mode: str) -> Value:
    return ops.where(mask, _upscaled(x, p, mode), 0)


@derives(DROPOUT_BY_MASK, keeps="mask")
def dropout_by_mask_grad(_: Context, g: Value, out: Value, x: Value, mask: Value, p: float, mode: str) -> Gradients:
    return {x: _upscaled(g * ops.cast(mask, g.dtype), p, mode)}


@lowers(MULTINOMIAL_BY_DRAWS)
def multinomial_by_draws(context: Context, x: Value, draws: Value) -> Value:
    """Paddle searches the running sums, which never fall, so counting gives the same place."""
    last, length = len(x.shape) - 1, x.shape[-1]
    sums = ops.cumsum(x, last)
    total = ops.narrow(sums, last, length - 1, 1)
    context.checks += [ops.everywhere(x >= 0), ops.everywhere(total > 0)]
    below = ops.reshape(sums / total, (*x.shape[:-1], 1, length)) < ops.reshape(draws, (*draws.shape, 1))
    return ops.reshape(ops.reduce("add", ops.cast(below, "int64"), [last + 1]), draws.shape)


def _upscaled(x: Value, p: float, mode: str) -> Value:
    return x / ops.cast(1 - ops.const(p, "float32"), x.dtype) if mode == "upscale_in_train" else x
