"""Optimizers and gradient clipping. A rule for an update gives the new contents of what its op writes, in order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, cast

from sot_executor.backends.native.rules.context import Context, Float, Number, need
from sot_executor.backends.native.rules.registry import RULES, lowers
from sot_kernels import Value, ops


def _alike(weight: Value, *others: Value | None) -> None:
    need(weight.is_float and all(x is None or x.type == weight.type for x in others))


def _scalar(context: Context, x: Value) -> Value:
    need(x.dtype == context.dtype and x.size == 1)
    return ops.reshape(x, ())


@lowers(updates=["sgd_"])
def sgd(
    context: Context, weight: Value, rate: Value, g: Value, master: None, mixed: Literal[False], /
) -> Sequence[Value]:
    _alike(weight, g)
    return [weight - _scalar(context, rate) * g]


@lowers(updates=["momentum_"])
def momentum(
    context: Context,
    weight: Value,
    g: Value,
    velocity: Value,
    rate: Value,
    master: None,
    inertia: Number,
    is_nesterov: bool,
    regularizer: Literal["", "l2_decay"],
    decay: Number,
    mixed: Literal[False],
    rescale: float,
    /,
) -> Sequence[Value]:
    _alike(weight, g, velocity)
    need(rescale == 1)
    kept = context.single(inertia)
    g = g + context.single(decay) * weight if regularizer else g
    velocity = velocity * kept + g
    return [weight - _scalar(context, rate) * (g + velocity * kept if is_nesterov else velocity), velocity]


@lowers(updates=["adam_"])
def adam(
    context: Context,
    weight: Value,
    g: Value,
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
    is_lazy: bool,
    rows_for_threads: int,
    mixed: Literal[False],
    shares_powers: Literal[False],
    uses_peak: bool,
    /,
) -> Sequence[Value]:
    _alike(weight, g, mean, square, peak)
    need(uses_peak == (peak is not None))
    first, second, small = (context.scalar(x, context.dtype) for x in (first_beta, second_beta, epsilon))
    mean, square = first * mean + (1 - first) * g, second * square + (1 - second) * g * g
    squares = [square] if peak is None else [square, ops.where(square < peak, peak, square)]
    correction = ops.apply("sqrt", 1 - _scalar(context, second_power))
    step = _scalar(context, rate) * (correction / (1 - _scalar(context, first_power)))
    weight = weight - step * (mean / (ops.apply("sqrt", squares[-1]) + small * correction))
    return [weight, mean, *squares, first * first_power, second * second_power]


@lowers(updates=["adamw_"])
def adamw(context: Context, weight: Value, g: Value, rate: Value, /, *rest: object) -> Sequence[Value]:
    """Adam on a decayed weight. Three arguments come in among Adam's."""
    need(len(rest) == 18)
    ratio, decay, decays = rest[10:13]
    need(ratio == 1 and type(decays) is bool and isinstance(decay, (int, float, Float)))
    if decays:
        weight = weight - _scalar(context, rate) * context.single(cast(Number, decay)) * weight
    return cast(Sequence[Value], RULES["adam_"](context, (weight, g, rate, *rest[:10], *rest[13:]), {}))


@lowers("squared_l2_norm")
def squared_norm(context: Context, x: Value, /) -> Value:
    need(x.is_float)
    return ops.reshape(ops.total(x * x, range(len(x.shape))), context.shape)


@lowers("clip_by_norm")
def clip_by_norm(context: Context, x: Value, limit: float, /) -> Value:
    need(x.is_float and 0 < limit < math.inf)
    norm, most = ops.apply("sqrt", ops.total(x * x, range(len(x.shape)))), context.single(limit)
    return x * ops.where(norm <= most, 1, most / norm)
