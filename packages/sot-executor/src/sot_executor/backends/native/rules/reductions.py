"""Reductions, and the softmax family."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, TypeAlias

from paddle.base.core import DataType

from sot_executor.backends.native.rules import eigen
from sot_executor.backends.native.rules.context import NOT_FLOAT, Context, Ints, Number, axis_of, masked, need
from sot_executor.backends.native.rules.registry import (
    Gradients,
    as_spelt,
    derives,
    lowers,
)
from sot_executor.backends.native.rules.unary import sign
from sot_kernels import Value, ops

Axes: TypeAlias = int | Ints | None

_SOFTMAX_LANES = 8
_LOWEST_LOGIT = -64.0  # Paddle's CPU softmax counts no logit as further than this below the largest


def _axes(x: Value, axis: Axes) -> list[int]:
    return sorted({axis_of(x, entry) for entry in ([axis] if isinstance(axis, int) else axis or range(len(x.shape)))})


def _reduced(function: Callable[[Value, Sequence[int]], Value], x: Value, axis: Axes, keepdim: bool) -> Value:
    axes = _axes(x, axis)
    result = function(x, axes)
    return result if keepdim else ops.reshape(result, (n for i, n in enumerate(result.shape) if i not in axes))


def _aligned(reduced: Value, x: Value, axis: Axes) -> Value:
    """With the reduced axes back, so that it broadcasts against `x`."""
    axes = _axes(x, axis)
    return ops.reshape(reduced, (1 if i in axes else size for i, size in enumerate(x.shape)))


@lowers("sum")
def total(context: Context, x: Value, axis: Axes, dtype: DataType | str | None, keepdim: bool) -> Value:
    return _reduced(ops.total, ops.cast(x, context.dtype), axis, keepdim)


@lowers("mean", "mean_all")
def mean(_: Context, x: Value, axis: Axes = None, keepdim: bool = False) -> Value:
    need(x.is_float, NOT_FLOAT)
    return _reduced(ops.mean, x, axis, keepdim)


as_spelt("sum mean", any_order=True)
as_spelt("mean_all")


@lowers("prod")
def product(_: Context, x: Value, axis: Axes, keepdim: bool, reduce_all: bool) -> Value:
    return _reduced(partial(ops.reduce, "mul"), x, None if reduce_all else axis, keepdim)


def _register(combine: str, *names: str) -> None:
    @lowers(*names)
    def op(context: Context, x: Value, axis: Axes, keepdim: bool) -> Value:
        return _reduced(partial(ops.reduce, combine), ops.cast(x, context.dtype), axis, keepdim)


for _row in ("max", "max", "amax"), ("min", "min", "amin"), ("and", "all"), ("or", "any"):
    _register(*_row)


@derives("max min", keeps="x out")
def extreme_grad(_: Context, g: Value, out: Value, x: Value, axis: Axes, keepdim: bool) -> Gradients:
    """Ties share the gradient. A row with a NaN has no winner, and gets 0 / 0 unless it has only one element."""
    wins = ops.equal(x, _aligned(out, x, axis))
    ties = ops.total(ops.cast(wins, x.dtype), _axes(x, axis))
    is_alone = ops.equal(ops.as_value(x.size - out.size, "int64"), 0) & (ops.as_value(x.size, "int64") > 1)
    return {x: masked(_aligned(g, x, axis), wins) / ops.where(is_alone, 1, ties)}


def _register_position(combine: str) -> None:
    @lowers(f"arg{combine}")
    def op(context: Context, x: Value, axis: int | None, flatten: bool = False, **others: object) -> Value:
        need(x.dtype != "bool", "its input is bool")
        if axis is None or flatten:
            x, axis = ops.reshape(x, [x.size]), 0
        return ops.cast(ops.reshape(ops.arg_extreme(combine, x, axis_of(x, axis)), context.shape), context.dtype)


_register_position("max")
_register_position("min")


@lowers("logsumexp")
def logsumexp(_: Context, x: Value, axis: Axes, keepdim: bool) -> Value:
    def function(x: Value, axes: Sequence[int]) -> Value:
        largest = ops.reduce("max", x, axes)
        return largest + ops.apply("log", ops.total(ops.apply("exp", x - largest), axes))

    return _reduced(function, x, axis, keepdim)


@derives("logsumexp", keeps="x out")
def logsumexp_grad(_: Context, g: Value, out: Value, x: Value, axis: Axes, keepdim: bool) -> Gradients:
    return {x: _aligned(g, x, axis) * eigen.exp(x - _aligned(out, x, axis))}


def _shifted_logits(x: Value, axis: int) -> Value:
    """As Paddle's softmax has them, so that a row that is wholly masked gives equal probabilities and not NaN.

    With AVX it ignores a NaN when it looks for the largest logit, unless that NaN comes first. It then clips whole
    vectors of differences with an instruction that turns NaN into the floor, and the rest with one that keeps it.
    """
    count = x.shape[axis]
    by_vectors = x.dtype == "float32" and all(size == 1 for size in x.shape[axis + 1 :]) and eigen.has_avx()
    if not by_vectors or (isinstance(count, int) and count < _SOFTMAX_LANES):
        shifted = x - ops.reduce("max", x, [axis])
        return ops.where(shifted < _LOWEST_LOGIT, _LOWEST_LOGIT, shifted)
    places = ops.cast(ops.positions(x, axis), "int32")
    shifted = x - ops.reduce("max", ops.where(ops.equal(x, x) | ops.equal(places, 0), x, -math.inf), [axis])
    keep = shifted >= _LOWEST_LOGIT
    if not (isinstance(count, int) and count % _SOFTMAX_LANES == 0):
        keep |= ~ops.equal(shifted, shifted) & ((places | (_SOFTMAX_LANES - 1)) >= ops.as_value(count, "int32"))
    return ops.where(keep, shifted, _LOWEST_LOGIT)


@lowers("softmax")
def softmax(_: Context, x: Value, axis: int) -> Value:
    axis = axis_of(x, axis)
    powers = ops.apply("exp", _shifted_logits(x, axis))
    return powers * (1 / ops.total(powers, [axis]))


@derives("softmax", keeps="out")
def softmax_grad(_: Context, g: Value, out: Value, x: Value, axis: int) -> Gradients:
    return {x: (g - ops.total(g * out, [axis_of(x, axis)])) * out}


def log_probabilities(x: Value, axis: int) -> Value:
    """What cross-entropy uses. It differs from `log_softmax` on rows that are not finite."""
    shifted = _shifted_logits(x, axis)
    return shifted - ops.apply("log", ops.total(ops.apply("exp", shifted), [axis]))


@lowers("log_softmax")
def log_softmax(_: Context, x: Value, axis: int) -> Value:
    return ops.log_softmax(x, axis_of(x, axis), _LOWEST_LOGIT)


@derives("log_softmax", keeps="out")
def log_softmax_grad(_: Context, g: Value, out: Value, x: Value, axis: int) -> Gradients:
    return {x: g - ops.apply("exp", out) * ops.total(g, [axis_of(x, axis)])}


@lowers("cumsum")
def cumsum(
    context: Context, x: Value, axis: int, flatten: bool, exclusive: Literal[False], reverse: Literal[False]
) -> Value:
    x = ops.reshape(x, context.shape)
    axis = axis_of(x, axis)
    return ops.total(x, [axis]) if x.shape[axis] == 1 else ops.cumsum(x, axis)


as_spelt("cumsum", keeps="x")


_NORMS: dict[float, Callable[[Value, Sequence[int]], Value]] = {
    1: lambda x, axes: ops.total(abs(x), axes),
    2: lambda x, axes: ops.apply("sqrt", ops.total(x * x, axes)),
}


@lowers("p_norm")
def p_norm(_: Context, x: Value, order: float, axis: int, epsilon: Number, keepdim: bool, as_vector: bool) -> Value:
    need(x.is_float, NOT_FLOAT)
    need(order in _NORMS, "its order is neither 1 nor 2")
    return _reduced(_NORMS[order], x, None if as_vector else axis, keepdim)


@derives("p_norm", keeps="x out")
def p_norm_grad(
    context: Context,
    g: Value,
    out: Value,
    x: Value,
    order: float,
    axis: int,
    epsilon: Number,
    keepdim: bool,
    as_vector: bool,
) -> Gradients:
    g, out = (_aligned(reduced, x, None if as_vector else axis) for reduced in (g, out))
    small = context.single(epsilon)
    return {x: (abs(x) / (out + small) if order == 2 else 1 / (1 + small)) * g * sign(x)}


@lowers("frobenius_norm")
def frobenius_norm(_: Context, x: Value, axis: Axes, keepdim: bool, reduce_all: bool) -> Value:
    return eigen.sqrt(_reduced(ops.total, x * x, None if reduce_all else axis, keepdim))
