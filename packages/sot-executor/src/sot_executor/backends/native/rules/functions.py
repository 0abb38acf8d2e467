"""Functions of one tensor, and activations."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Literal

from sot_executor.backends.native.rules.context import Context, Number, need
from sot_executor.backends.native.rules.registry import lowers
from sot_kernels import Value, ops

_exp, _tanh, _sqrt = (partial(ops.apply, name) for name in ("exp", "tanh", "sqrt"))


def _silu(x: Value) -> Value:
    return x / (1 + _exp(-x))


def soft_hinge(x: Value) -> Value:
    """`log(1 + exp(x))`, without overflow. As in Paddle, it is NaN at plus infinity."""
    largest = ops.where(x < 0, 0, x)
    return largest + ops.apply("log", _exp(-largest) + _exp(x - largest))


def sign(x: Value) -> Value:
    return ops.where(ops.equal(x, x), ops.cast(x > 0, x.dtype) - ops.cast(x < 0, x.dtype), x)


_OF_FLOATS: dict[str, Callable[[Value], Value]] = {
    **{
        name: partial(ops.apply, name)
        for name in "exp expm1 log log1p sqrt tanh erf sin cos atan floor ceil trunc".split()
    },
    "rsqrt": lambda x: 1 / _sqrt(x),
    "reciprocal": lambda x: 1 / x,
    "sigmoid": ops.sigmoid,
    "logsigmoid": lambda x: -soft_hinge(-x),
    "silu": _silu,
    "swish": _silu,
    "relu": lambda x: ops.where(x > 0, x, 0),  # so NaN gives 0
    "relu6": lambda x: ops.clamp(x, 0, 6),
    "hardswish": lambda x: ops.clamp(x + 3, 0, 6) * x / 6,
    "softsign": lambda x: x / (1 + abs(x)),
    "isnan": lambda x: ~ops.equal(x, x),
    "isinf": lambda x: ops.equal(abs(x), math.inf),
    "isfinite": lambda x: abs(x) < math.inf,
}
_OF_ANY_DTYPE: dict[str, Callable[[Value], Value]] = {
    "abs": abs,
    "square": lambda x: x * x,
    "sign": sign,
    "bitwise_not": operator.invert,
}
_IN_PLACE = frozenset({"exp", "log", "sqrt", "rsqrt", "reciprocal", "tanh", "sigmoid", "relu", "floor", "ceil", "abs"})


def _register(name: str, meaning: Callable[[Value], Value]) -> None:
    @lowers(name, in_place=[f"{name}_"] if name in _IN_PLACE else [])
    def op(_: Context, x: Value) -> Value:
        need(x.is_float or name in _OF_ANY_DTYPE)
        return meaning(x)


for _row in (_OF_FLOATS | _OF_ANY_DTYPE).items():
    _register(*_row)


@lowers("round")
def round_half_even(_: Context, x: Value, decimals: int = 0) -> Value:
    need(decimals == 0)
    return ops.apply("rint", x)


@lowers("gelu")
def gelu(_: Context, x: Value, approximate: bool = False) -> Value:
    if approximate:
        return 0.5 * x * (1 + _tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + ops.apply("erf", x * math.sqrt(0.5)))


@lowers("leaky_relu")
def leaky_relu(context: Context, x: Value, slope: Number, /) -> Value:
    return ops.where(x < 0, x * context.setting(slope), x)


@lowers("elu")
def elu(context: Context, x: Value, alpha: Number, /) -> Value:
    return ops.where(x < 0, context.single(alpha) * ops.apply("expm1", x), x)


@lowers("hardtanh")
def hardtanh(context: Context, x: Value, low: float, high: float, /) -> Value:
    need(low < high)
    return ops.clamp(x, context.single(low), context.single(high))


@lowers("hardsigmoid")
def hardsigmoid(context: Context, x: Value, slope: Number, offset: Number, /) -> Value:
    return ops.clamp(x * context.single(slope) + context.single(offset), 0, 1)


@lowers("softplus")
def softplus(context: Context, x: Value, beta: float = 1, threshold: float = 20) -> Value:
    scaled = x * context.setting(beta)
    return ops.where(scaled > context.setting(threshold), x, ops.apply("log1p", _exp(scaled)) / context.setting(beta))


@lowers("mish")
def mish(context: Context, x: Value, threshold: float, /) -> Value:
    return x * _tanh(softplus(context, x, 1, threshold))


@lowers("prelu")
def prelu(
    _: Context, x: Value, slopes: Value, layout: Literal["NCHW", "NHWC"], mode: Literal["all", "channel"], /
) -> Value:
    trailing = len(x.shape) - 2 if layout == "NCHW" else 0
    return ops.where(x > 0, x, ops.reshape(slopes, () if mode == "all" else (slopes.size, *[1] * trailing)) * x)


@lowers("swiglu")
def swiglu(_: Context, x: Value, y: Value, /) -> Value:
    need(x.shape == y.shape)
    return _silu(x) * y


@lowers("lerp")
def lerp(_: Context, x: Value, y: Value, weight: Value, /) -> Value:
    need(x.is_float)
    return x + weight * (y - x)
