"""Cross-entropies and other losses."""

from __future__ import annotations

import math
from functools import partial
from typing import Literal

from sot_executor.backends.native.rules.context import NOT_FLOAT, Context, Number, axis_of, need
from sot_executor.backends.native.rules.reductions import log_probabilities
from sot_executor.backends.native.rules.registry import Gradients, as_spelt, derives, lowers
from sot_kernels import Value, ops

_exp, _log = (partial(ops.apply, name) for name in ("exp", "log"))

_LOWEST_LOGARITHM = -100  # in `bce_loss`
_LEAST_VARIANCE = 1e-12  # in its gradient
_UNLIKE_LABEL = "its label and its input differ in shape or dtype"


@lowers("cross_entropy_with_softmax")
def cross_entropy(
    context: Context,
    x: Value,
    label: Value,
    is_soft: bool,
    use_softmax: Literal[True],
    ignored: int,
    axis: int,
    **others: object,
) -> list[Value]:
    axis = axis_of(x, axis)
    logarithms = log_probabilities(x, axis)
    if is_soft:
        need(label.type == x.type, _UNLIKE_LABEL)
        return [_exp(logarithms), -ops.total(label * logarithms, [axis])]
    need(label.dtype in ("int32", "int64"), "its labels are neither int32 nor int64")
    need(len(label.shape) == len(x.shape) and label.shape[axis] == 1, "it has not one label for each row")
    ids = ops.cast(label, "int64")
    context.checks.append(ops.in_range(ops.where(ops.equal(ids, ignored), 0, ids), 0, x.shape[axis]))
    picked = ops.total(ops.where(ops.equal(ids, ops.positions(x, axis)), logarithms, 0), [axis])
    return [_exp(logarithms), ops.where(ops.equal(ids, ignored), 0, -picked)]


@derives("cross_entropy_with_softmax", keeps="label", result=1)
def cross_entropy_grad(
    _: Context, g: Value, out: Value, x: Value, label: Value, is_soft: bool, ignored: int, axis: int, **others: object
) -> Gradients:
    """Of the loss. The op's other result, the softmax, passes no gradient on."""
    softmax = _exp(log_probabilities(x, axis_of(x, axis)))
    if is_soft:
        return {x: g * (softmax - label)}  # Paddle takes the labels to add up to 1
    ids = ops.cast(label, "int64")
    is_right = ops.equal(ids, ops.positions(x, axis_of(x, axis)))
    return {x: ops.where(ops.equal(ids, ignored), 0, ops.where(is_right, g * softmax - g, g * softmax))}


def _picks(x: Value, label: Value, weight: Value | None, ignored: int) -> tuple[Value, Value, Value]:
    """Which element of `x` each label picks, whether the label counts, and its weight. All keep the axis of classes."""
    label = ops.reshape(label, (x.shape[0], 1, *x.shape[2:]))
    counts = ~ops.equal(label, ignored)
    weights = ops.where(counts, ops.const(1, x.dtype) if weight is None else ops.take(weight, label), 0)
    return ops.equal(label, ops.positions(x, 1)) & counts, counts, weights


@lowers("nll_loss")
def nll_loss(
    context: Context,
    x: Value,
    label: Value,
    weight: Value | None,
    ignored: int,
    reduction: Literal["none", "sum", "mean"],
) -> Value:
    need(label.type == ("int64", (*x.shape[:1], *x.shape[2:])), "it has not one int64 label for each row")
    need(weight is None or weight.shape == x.shape[1:2], "it has not one weight for each class")
    context.checks.append(ops.in_range(ops.where(ops.equal(label, ignored), 0, label), 0, x.shape[1]))
    is_picked, counts, weights = _picks(x, label, weight, ignored)
    losses = ops.where(counts, -ops.reduce("max", ops.where(is_picked, x, -math.inf), [1]) * weights, 0)
    if reduction == "none":
        return ops.reshape(losses, label.shape)
    loss, total = (ops.reshape(ops.total(terms, range(len(x.shape))), ()) for terms in (losses, weights))
    return loss if reduction == "sum" else loss / ops.where(ops.equal(total, 0), 1, total)


@derives("nll_loss", keeps="x label weight")
def nll_loss_grad(
    _: Context, g: Value, out: Value, x: Value, label: Value, weight: Value | None, ignored: int, reduction: str
) -> Gradients:
    is_picked, _counts, weights = _picks(x, label, weight, ignored)
    slopes = -(ops.reshape(g, weights.shape) if reduction == "none" else g) * weights
    if reduction == "mean":
        slopes /= ops.total(weights, range(len(x.shape)))
    return {x: ops.where(is_picked, slopes, 0)}


@lowers("kldiv_loss")
def kl_divergence(_: Context, x: Value, label: Value, reduction: Literal["none"], is_logarithm: bool) -> Value:
    need(label.type == x.type, _UNLIKE_LABEL)
    return _exp(label) * (label - x) if is_logarithm else ops.where(label <= 0, 0, label * (_log(label) - x))


@derives("kldiv_loss", keeps="label")
def kl_divergence_grad(
    _: Context, g: Value, out: Value, x: Value, label: Value, reduction: str, is_logarithm: bool
) -> Gradients:
    return {x: -_exp(label) * g if is_logarithm else ops.where(label <= 0, 0, -label * g)}


@lowers("label_smooth")
def label_smooth(context: Context, label: Value, prior: None, epsilon: Number) -> Value:
    need(label.is_float, NOT_FLOAT)
    need(bool(label.shape), "its input is a scalar")
    share = context.scalar(epsilon, "float32")
    return ops.cast(1 - share, label.dtype) * label + ops.cast(share / label.shape[-1], label.dtype)


as_spelt("label_smooth")


@lowers("huber_loss")
def huber(context: Context, x: Value, label: Value, delta: Number) -> Value:
    need(label.type == x.type, _UNLIKE_LABEL)
    error, limit = abs(label - x), context.single(delta)
    return ops.where(error <= limit, 0.5 * error * error, limit * (error - 0.5 * limit))


@derives("huber_loss")
def huber_grad(context: Context, g: Value, out: Value, x: Value, label: Value, delta: Number) -> Gradients:
    error, limit = label - x, context.single(delta)
    slope = g * ops.where(abs(error) <= limit, error, ops.where(error > 0, limit, -limit))
    return {x: -slope, label: slope}


def _is_ignored(label: Value, ignored: int) -> Value:
    return ops.equal(ops.cast(label, "int32"), ignored)


@lowers("sigmoid_cross_entropy_with_logits")
def bce_with_logits(
    _: Context, x: Value, label: Value, weight: Value | None, normalize: Literal[False], ignored: int
) -> Value:
    need(x.is_float, NOT_FLOAT)
    need(len(label.shape) == len(x.shape), _UNLIKE_LABEL)
    if weight is None:
        loss = ops.where(x > 0, x, 0) - x * label + _log(1 + _exp(-abs(x)))
    else:
        need(weight.type == x.type, "its weight and its input differ in shape or dtype")
        shift = ops.where(x < 0, -x, 0)
        loss = (1 - label) * x + weight * (_log(_exp(-shift) + _exp(-x - shift)) + shift)
    return ops.where(_is_ignored(label, ignored), 0, loss)


@derives("sigmoid_cross_entropy_with_logits", keeps="x label weight")
def bce_with_logits_grad(
    _: Context, g: Value, out: Value, x: Value, label: Value, weight: Value | None, normalize: bool, ignored: int
) -> Gradients:
    """Paddle differentiates term by term. At a logit of 0 its two kinks disagree, so the slope is 1 too low."""
    if weight is None:
        decay = _exp(-abs(x))
        slope = ops.cast(x > 0, x.dtype) - label + ops.where(x >= 0, -decay, decay) / (1 + decay)
    else:
        shift = ops.where(x < 0, -x, 0)
        left, right = _exp(-shift), _exp(-x - shift)
        slope = weight * ops.where(x < 0, left / (left + right) - 1, -right / (left + right)) + (1 - label)
    return {x: ops.where(_is_ignored(label, ignored), 0, g * slope)}


@lowers("bce_loss")
def bce(context: Context, x: Value, label: Value) -> Value:
    need(label.type == x.type, _UNLIKE_LABEL)
    context.checks.append(ops.everywhere((x >= 0) & (x <= 1)))
    of_no, of_yes = (ops.apply("max", _log(probability), _LOWEST_LOGARITHM) for probability in (1 - x, x))
    return (label - 1) * of_no - label * of_yes


@derives("bce_loss", keeps="x label")
def bce_grad(_: Context, g: Value, out: Value, x: Value, label: Value) -> Gradients:
    return {x: g * ((x - label) / ops.apply("max", (1 - x) * x, _LEAST_VARIANCE))}
