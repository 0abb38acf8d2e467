"""Derivatives of losses."""

from __future__ import annotations

from typing import Literal, cast

from sot_executor.backends.native.rules import RULES
from sot_executor.backends.native.rules.context import Context, axis_of
from sot_executor.backends.native.rules.losses import is_ignored
from sot_executor.backends.native.rules.reductions import logarithm_of_softmax
from sot_executor.backends.native.rules.registry import Gradients, as_spelt, derives, pulled_back
from sot_executor.backends.native.training.elementwise import soft_step
from sot_kernels import Value, ops

as_spelt("label_smooth")


@derives("cross_entropy_with_softmax", keeps="label", result=1)
def cross_entropy(
    context: Context,
    g: Value,
    out: Value,
    x: Value,
    label: Value,
    is_soft: bool,
    use_softmax: Literal[True],
    is_stable: bool,
    ignored: int,
    axis: int,
    /,
) -> Gradients:
    """Of the loss. The op's other result, the softmax, passes no gradient on."""
    chances = ops.apply("exp", logarithm_of_softmax(x, axis_of(x, axis)))
    if is_soft:
        return {x: g * (chances - label)}  # Paddle takes the labels to add up to 1
    ids = ops.cast(label, "int64")
    is_right = ops.equal(ids, ops.positions(x, axis_of(x, axis)))
    return {x: ops.where(ops.equal(ids, ignored), 0, ops.where(is_right, g * chances - g, g * chances))}


@derives("sigmoid_cross_entropy_with_logits", keeps="x label weight")
def binary_cross_entropy(
    _: Context,
    g: Value,
    out: Value,
    x: Value,
    label: Value,
    weight: Value | None,
    normalize: Literal[False],
    ignored: int,
    /,
) -> Gradients:
    slope = ops.sigmoid(x) - label if weight is None else 1 - label - weight * soft_step(-x)
    return {x: ops.where(is_ignored(label, ignored), 0, g * slope)}


@derives("bce_loss", keeps="x label")
def binary_cross_entropy_of_chances(_: Context, g: Value, out: Value, x: Value, label: Value, /) -> Gradients:
    return {x: g * (x - label) / ops.apply("max", (1 - x) * x, 1e-12)}


@derives("nll_loss", keeps="x label weight")
def likelihood(context: Context, g: Value, out: Value, x: Value, *settings: object) -> Gradients:
    spelt = cast(Value, RULES["nll_loss"](context, (x, *settings), {}))
    return {x: pulled_back(spelt, g, x)}


@derives("kldiv_loss", keeps="label")
def divergence(_: Context, g: Value, out: Value, x: Value, label: Value, how: str, is_logarithm: bool, /) -> Gradients:
    return {x: -ops.apply("exp", label) * g if is_logarithm else ops.where(label <= 0, 0, -label * g)}


@derives("huber_loss")
def huber(context: Context, g: Value, out: Value, x: Value, label: Value, delta: float, /) -> Gradients:
    error, limit = label - x, context.single(delta)
    slope = g * ops.where(abs(error) <= limit, error, ops.where(error > 0, limit, -limit))
    return {x: -slope, label: slope}
