"""Activation functions."""

from __future__ import annotations

import math
from functools import partial
from typing import Literal

from sot_executor.backends.native.rules.arithmetic import masked
from sot_executor.backends.native.rules.context import Context, Number, need
from sot_executor.backends.native.rules.registry import Gradients, as_spelt, derives, lowers
from sot_executor.backends.native.rules.unary import Unary
from sot_kernels import Value, ops

_exp, _tanh = (partial(ops.apply, name) for name in ("exp", "tanh"))


def _silu(x: Value) -> Value:
    return x / (1 + _exp(-x))


def _swish_slope(x: Value) -> Value:
    gate = ops.sigmoid(x)
    return gate * (1 + x * (1 - gate))


def soft_hinge(x: Value) -> Value:
    """`log(1 + exp(x))`, without overflow. As in Paddle, it is NaN at plus infinity."""
    largest = ops.where(x < 0, 0, x)
    return largest + ops.apply("log", _exp(-largest) + _exp(x - largest))


def soft_step(x: Value) -> Value:
    """The slope of `soft_hinge`."""
    largest = ops.where(x < 0, 0, x)
    return _exp(x - largest) / (_exp(-largest) + _exp(x - largest))


_ACTIVATIONS = {
    "sigmoid": Unary(ops.sigmoid, "out", lambda g, out, x: g * out * (1 - out), in_place=True),
    "logsigmoid": Unary(lambda x: -soft_hinge(-x), "x", lambda g, out, x: g * soft_step(-x)),
    "silu": Unary(_silu, "x out", lambda g, out, x: g / (1 + _exp(-x)) * (1 + x * _exp(-x) / (1 + _exp(-x)))),
    "swish": Unary(_silu, "x", lambda g, out, x: g * _swish_slope(x)),
    "relu": Unary(lambda x: ops.where(x > 0, x, 0), "out", lambda g, out, x: masked(g, out > 0), in_place=True),
    "relu6": Unary(lambda x: ops.clamp(x, 0, 6), "out", lambda g, out, x: masked(g, (out > 0) & (out < 6))),
    "hardswish": Unary(
        lambda x: ops.clamp(x + 3, 0, 6) * x / 6,
        "x",
        lambda g, out, x: g * (masked(2 * x + 3, (x > -3) & (x < 3)) / 6 + ops.cast(x >= 3, x.dtype)),
    ),
    "softsign": Unary(lambda x: x / (1 + abs(x)), "x", lambda g, out, x: g / ((1 + abs(x)) * (1 + abs(x)))),
}
for _name, _row in _ACTIVATIONS.items():
    _row.register(_name)


@lowers("gelu")
def gelu(_: Context, x: Value, approximate: bool = False) -> Value:
    if approximate:
        return 0.5 * x * (1 + _tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + ops.apply("erf", x * math.sqrt(0.5)))


@derives("gelu", keeps="x")
def gelu_grad(_: Context, g: Value, out: Value, /, x: Value, approximate: bool = False) -> Gradients:
    root = math.sqrt(2 / math.pi)
    if approximate:
        gate = ops.apply("tanh", root * (x + 0.044715 * x * x * x))
        return {x: g * 0.5 * (1 + gate + x * (1 - gate * gate) * (root + 3 * 0.044715 * root * x * x))}
    return {x: g * 0.5 * (1 + ops.apply("erf", x * math.sqrt(0.5)) + root * x * _exp(-0.5 * x * x))}


@lowers("leaky_relu")
def leaky_relu(context: Context, x: Value, slope: Number, /) -> Value:
    return ops.where(x < 0, x * context.setting(slope), x)


@derives("leaky_relu", keeps="x")
def leaky_relu_grad(context: Context, g: Value, out: Value, x: Value, slope: Number, /) -> Gradients:
    return {x: g * (masked(context.setting(slope), x < 0) + ops.cast(x >= 0, x.dtype))}


@lowers("elu")
def elu(context: Context, x: Value, alpha: Number, /) -> Value:
    return ops.where(x < 0, context.single(alpha) * ops.apply("expm1", x), x)


@derives("elu", keeps="x out")
def elu_grad(context: Context, g: Value, out: Value, x: Value, alpha: float, /) -> Gradients:
    need(alpha > 0)
    return {x: ops.where(out > 0, g, g * (out + context.single(alpha)))}


@lowers("hardtanh")
def hardtanh(context: Context, x: Value, low: float, high: float, /) -> Value:
    need(low < high)
    return ops.clamp(x, context.single(low), context.single(high))


@derives("hardtanh", keeps="x")
def hardtanh_grad(context: Context, g: Value, out: Value, x: Value, low: float, high: float, /) -> Gradients:
    return {x: masked(g, (x > context.single(low)) & (x < context.single(high)))}


@lowers("hardsigmoid")
def hardsigmoid(context: Context, x: Value, slope: Number, offset: Number, /) -> Value:
    return ops.clamp(x * context.single(slope) + context.single(offset), 0, 1)


@derives("hardsigmoid", keeps="out")
def hardsigmoid_grad(context: Context, g: Value, out: Value, x: Value, slope: Number, offset: Number, /) -> Gradients:
    return {x: masked(g, (out > 0) & (out < 1)) * context.single(slope)}


@lowers("softplus")
def softplus(context: Context, x: Value, beta: float = 1, threshold: float = 20) -> Value:
    scaled = x * context.setting(beta)
    return ops.where(scaled > context.setting(threshold), x, ops.apply("log1p", _exp(scaled)) / context.setting(beta))


@derives("softplus", keeps="x")
def softplus_grad(
    context: Context, g: Value, out: Value, /, x: Value, beta: float = 1, threshold: float = 20
) -> Gradients:
    scaled = x * context.setting(beta)
    return {x: ops.where(scaled > context.setting(threshold), g, g / (1 + _exp(-scaled)))}


@lowers("mish")
def mish(context: Context, x: Value, threshold: float, /) -> Value:
    return x * _tanh(softplus(context, x, 1, threshold))


@derives("mish", keeps="x")
def mish_grad(context: Context, g: Value, out: Value, x: Value, threshold: float, /) -> Gradients:
    soft = softplus(context, x, 1, threshold)
    gate = ops.apply("tanh", soft)
    return {x: g * (gate + x * (1 - gate * gate) * (1 - _exp(-soft)))}


@lowers("swiglu")
def swiglu(_: Context, x: Value, y: Value, /) -> Value:
    need(x.shape == y.shape)
    return _silu(x) * y


@derives("swiglu", keeps="x y")
def swiglu_grad(_: Context, g: Value, out: Value, x: Value, y: Value, /) -> Gradients:
    return {x: g * y * _swish_slope(x), y: g * x * ops.sigmoid(x)}


@lowers("prelu")
def prelu(
    _: Context, x: Value, slopes: Value, layout: Literal["NCHW", "NHWC"], mode: Literal["all", "channel"], /
) -> Value:
    trailing = len(x.shape) - 2 if layout == "NCHW" else 0
    return ops.where(x > 0, x, ops.reshape(slopes, () if mode == "all" else (slopes.size, *[1] * trailing)) * x)


as_spelt("prelu", keeps="x slopes")
