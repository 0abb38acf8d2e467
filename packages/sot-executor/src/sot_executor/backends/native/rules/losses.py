"""Cross-entropies and other losses."""

from __future__ import annotations

from typing import Literal, cast

from sot_executor.backends.native.rules.activations import soft_hinge, soft_step
from sot_executor.backends.native.rules.context import Context, axis_of, need
from sot_executor.backends.native.rules.reductions import logarithm_of_softmax
from sot_executor.backends.native.rules.registry import (
    RULES,
    Gradients,
    as_spelt,
    derives,
    lowers,
    pulled_back,
)
from sot_kernels import Value, ops

_LOWEST_LOGARITHM = -100


@lowers("cross_entropy_with_softmax")
def cross_entropy(
    context: Context,
    x: Value,
    label: Value,
    is_soft: bool,
    use_softmax: Literal[True],
    is_stable: bool,
    ignored: int,
    axis: int,
    /,
) -> list[Value]:
    axis = axis_of(x, axis)
    logarithms = logarithm_of_softmax(x, axis)
    if is_soft:
        need(label.type == x.type)
        terms = label * logarithms
    else:
        need(label.dtype in ("int32", "int64") and len(label.shape) == len(x.shape) and label.shape[axis] == 1)
        ids = ops.cast(label, "int64")
        context.checks.append(ops.in_range(ops.where(ops.equal(ids, ignored), 0, ids), 0, x.shape[axis]))
        terms = ops.where(ops.equal(ids, ops.positions(x, axis)) & ~ops.equal(ids, ignored), logarithms, 0)
    return [ops.apply("exp", logarithms), 0 - ops.total(terms, [axis])]


@derives("cross_entropy_with_softmax", keeps="label", result=1)
def cross_entropy_grad(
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


@lowers("nll_loss")
def likelihood(
    context: Context,
    x: Value,
    label: Value,
    weight: Value | None,
    ignored: int,
    reduction: Literal["none", "sum", "mean"],
    /,
) -> Value:
    need(label.type == ("int64", (*x.shape[:1], *x.shape[2:])) and (weight is None or weight.shape == x.shape[1:2]))
    counts = ~ops.equal(label, ignored)
    context.checks.append(ops.in_range(ops.where(counts, label, 0), 0, x.shape[1]))
    shares = ops.where(counts, ops.const(1, x.dtype) if weight is None else ops.take(weight, label), 0)
    is_picked = ops.equal(ops.reshape(ops.where(counts, label, -1), (x.shape[0], 1, *x.shape[2:])), ops.positions(x, 1))
    losses = -ops.reshape(ops.reduce("add", ops.where(is_picked, x, 0), [1]), label.shape) * shares
    if reduction == "none":
        return losses
    loss, share = (ops.reshape(ops.total(terms, range(len(label.shape))), ()) for terms in (losses, shares))
    return loss if reduction == "sum" else loss / ops.where(ops.equal(share, 0), 1, share)


@derives("nll_loss", keeps="x label weight")
def likelihood_grad(context: Context, g: Value, out: Value, x: Value, *settings: object) -> Gradients:
    spelt = cast(Value, RULES["nll_loss"](context, (x, *settings), {}))
    return {x: pulled_back(spelt, g, x)}


@lowers("kldiv_loss")
def divergence(_: Context, x: Value, label: Value, reduction: Literal["none"], is_logarithm: bool, /) -> Value:
    need(label.type == x.type)
    if is_logarithm:
        return ops.apply("exp", label) * (label - x)
    return ops.where(label <= 0, 0, label * (ops.apply("log", label) - x))


@derives("kldiv_loss", keeps="label")
def divergence_grad(
    _: Context, g: Value, out: Value, x: Value, label: Value, how: str, is_logarithm: bool, /
) -> Gradients:
    return {x: -ops.apply("exp", label) * g if is_logarithm else ops.where(label <= 0, 0, -label * g)}


@lowers("label_smooth")
def smooth_labels(context: Context, label: Value, prior: None, epsilon: float, /) -> Value:
    need(label.is_float and bool(label.shape))
    share = context.scalar(epsilon, "float32")
    return ops.cast(1 - share, label.dtype) * label + ops.cast(share / label.shape[-1], label.dtype)


as_spelt("label_smooth")


@lowers("huber_loss")
def huber(context: Context, x: Value, label: Value, delta: float, /) -> Value:
    need(label.type == x.type)
    error, limit = abs(label - x), context.single(delta)
    return ops.where(error <= limit, 0.5 * error * error, limit * (error - 0.5 * limit))


@derives("huber_loss")
def huber_grad(context: Context, g: Value, out: Value, x: Value, label: Value, delta: float, /) -> Gradients:
    error, limit = label - x, context.single(delta)
    slope = g * ops.where(abs(error) <= limit, error, ops.where(error > 0, limit, -limit))
    return {x: -slope, label: slope}


@lowers("sigmoid_cross_entropy_with_logits")
def binary_cross_entropy(
    _: Context, x: Value, label: Value, weight: Value | None, normalize: Literal[False], ignored: int, /
) -> Value:
    need(x.is_float and len(label.shape) == len(x.shape) and (weight is None or weight.type == x.type))
    if weight is None:
        loss = ops.where(x > 0, x, 0) - x * label + ops.apply("log", 1 + ops.apply("exp", -abs(x)))
    else:
        loss = (1 - label) * x + weight * soft_hinge(-x)
    return ops.where(is_ignored(label, ignored), 0, loss)


@derives("sigmoid_cross_entropy_with_logits", keeps="x label weight")
def binary_cross_entropy_grad(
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


@lowers("bce_loss")
def binary_cross_entropy_of_chances(context: Context, x: Value, label: Value, /) -> Value:
    need(x.is_float and label.type == x.type)
    context.checks.append(ops.everywhere((x >= 0) & (x <= 1)))
    of_no, of_yes = (ops.apply("max", ops.apply("log", chance), _LOWEST_LOGARITHM) for chance in (1 - x, x))
    return (label - 1) * of_no - label * of_yes


@derives("bce_loss", keeps="x label")
def binary_cross_entropy_of_chances_grad(_: Context, g: Value, out: Value, x: Value, label: Value, /) -> Gradients:
    return {x: g * (x - label) / ops.apply("max", (1 - x) * x, 1e-12)}


def is_ignored(label: Value, ignored: int) -> Value:
    return ops.equal(ops.apply("trunc", label), ignored)
