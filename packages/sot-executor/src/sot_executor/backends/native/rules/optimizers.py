"""Optimizers and gradient clipping. A rule for an update gives the new contents of what its op writes, in order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from sot_executor.backends.native.rules import eigen
from sot_executor.backends.native.rules.context import NOT_FLOAT, Context, Number, need
from sot_executor.backends.native.rules.registry import lowers
from sot_kernels import Target, Value, ops


def _need_alike(weight: Value, *others: Value | None) -> None:
    need(weight.is_float, NOT_FLOAT)
    need(all(x is None or x.type == weight.type for x in others), "its tensors differ in shape or dtype")


def _scalar(context: Context, x: Value) -> Value:
    need(x.dtype == context.dtype and x.size == 1, "its learning rate or its state has another dtype than the weight")
    return ops.reshape(x, ())


@lowers(updates=["sgd_"])
def sgd(
    context: Context, weight: Value, rate: Value, gradient: Value, master: None, mixed: Literal[False]
) -> Sequence[Value]:
    """BLAS's `axpy` ignores a NaN gradient if the rate is 0. Paddle calls it unless the weight fills AVX vectors."""
    _need_alike(weight, gradient)
    rate = _scalar(context, rate)
    is_skipped = ops.equal(rate, 0)
    if weight.dtype == "float32" and eigen.has_avx():
        is_skipped &= ~ops.equal(ops.as_value(weight.size, "int64") & 7, 0)
    return [ops.where(is_skipped, weight, weight - rate * gradient)]


@lowers(updates=["momentum_"])
def momentum(
    context: Context,
    weight: Value,
    gradient: Value,
    velocity: Value,
    rate: Value,
    master: None,
    inertia: Number,
    is_nesterov: bool,
    regularizer: Literal["", "l2_decay"],
    decay: Number,
    mixed: Literal[False],
    rescale: Number,  # the CPU kernel ignores it
) -> Sequence[Value]:
    _need_alike(weight, gradient, velocity)
    kept = context.single(inertia)
    g = gradient + context.single(decay) * weight if regularizer else gradient
    velocity = velocity * kept + g
    return [weight - _scalar(context, rate) * (g + velocity * kept if is_nesterov else velocity), velocity]


def _peak(square: Value, peak: Value) -> Value:
    """The larger one. If either is NaN, Paddle's AVX-512 kernel keeps `peak`, and its portable one takes `square`."""
    if square.dtype == "float32" and Target.host().vector_bytes == 64:
        return ops.where(square > peak, square, peak)
    return ops.where(square < peak, peak, square)


@lowers(updates=["adam_", "adamw_"])
def adam(
    context: Context,
    weight: Value,
    gradient: Value,
    rate: Value,
    mean: Value,
    square: Value,
    peak: Value | None,
    first_power: Value,
    second_power: Value,
    master: None,
    skip: None,
    first_beta: Number,
    second_beta: Number,
    epsilon: Number,
    mixed: Literal[False],
    shares_powers: Literal[False],
    uses_peak: bool,
    ratio: Number = 1,  # this and the rest are AdamW's
    decay: Number = 0,
    decays: bool = False,
    **others: object,
) -> Sequence[Value]:
    _need_alike(weight, gradient, mean, square, peak)
    need(uses_peak == (peak is not None), "its state does not match `amsgrad`")
    need(ratio == 1, "it has an `lr_ratio`")
    rate = _scalar(context, rate)
    if decays:
        weight = weight - rate * context.single(decay) * weight
    first, second, small = (context.scalar(x, context.dtype) for x in (first_beta, second_beta, epsilon))
    mean, square = first * mean + (1 - first) * gradient, second * square + (1 - second) * gradient * gradient
    squares = [square] if peak is None else [square, _peak(square, peak)]
    correction = ops.apply("sqrt", 1 - _scalar(context, second_power))
    step = rate * (correction / (1 - _scalar(context, first_power)))
    weight = weight - step * (mean / (ops.apply("sqrt", squares[-1]) + small * correction))
    return [weight, mean, *squares, first * first_power, second * second_power]


@lowers("squared_l2_norm")
def squared_norm(context: Context, x: Value) -> Value:
    need(x.is_float, NOT_FLOAT)
    return ops.reshape(ops.total(x * x, range(len(x.shape))), context.shape)


@lowers("clip_by_norm")
def clip_by_norm(context: Context, x: Value, limit: Number) -> Value:
    norm, most = ops.apply("sqrt", ops.total(x * x, range(len(x.shape)))), context.single(limit)
    context.require(most > 0, limit)
    is_short = ops.cast(norm <= most, x.dtype)
    return x * (is_short + (1 - is_short) * most / ops.where(ops.equal(norm, 0), 1, norm))
