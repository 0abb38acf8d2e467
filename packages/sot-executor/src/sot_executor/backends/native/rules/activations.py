"""Activation functions.

The formulas keep the order of Paddle's operations, because that decides where a result overflows or rounds to 0.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Literal

from sot_executor.backends.native.rules import eigen
from sot_executor.backends.native.rules.context import Context, Number, masked, need
from sot_executor.backends.native.rules.registry import Gradients, derives, lowers
from sot_executor.backends.native.rules.unary import Unary
from sot_kernels import Value, ops
from sot_kernels.autodiff import sum_to

_exp, _log, _tanh, _erf = (partial(ops.apply, name) for name in ("exp", "log", "tanh", "erf"))

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _silu(x: Value) -> Value:
    return x / (1 + _exp(-x))


def _silu_grad(g: Value, out: Value, x: Value) -> Value:
    decay = eigen.exp(-x)
    gate = 1 / (1 + decay)
    return g * (gate * (1 + x * decay * gate))


def _swish_grad(g: Value, out: Value, x: Value) -> Value:
    gate = ops.sigmoid(x)
    return g * (x * gate + gate * (1 - x * gate))


def _log_sigmoid(x: Value) -> Value:
    shift = ops.where(x > 0, 0, -x)
    return eigen.negative(shift) - _log(_exp(-shift) + _exp(-x - shift))


def _log_sigmoid_grad(g: Value, out: Value, x: Value) -> Value:
    shift = ops.where(x > 0, 0, -x)
    decay = eigen.exp(-x - shift)
    return g * (decay / (_exp(-shift) + decay))


def _hardswish_grad(g: Value, out: Value, x: Value) -> Value:
    return g * (masked(2 * x + 3, (x + 3 > 0) & (x + 3 < 6)) / 6 + ops.cast(x + 3 >= 6, x.dtype))


_ACTIVATIONS = {
    "sigmoid": Unary(ops.sigmoid, "out", lambda g, out, x: g * out * (1 - out), in_place=True, any_order=True),
    "logsigmoid": Unary(_log_sigmoid, "x", _log_sigmoid_grad),
    "silu": Unary(_silu, "x out", _silu_grad),
    "swish": Unary(_silu, "x", _swish_grad),
    "relu": Unary(  # NaN gives 0
        lambda x: ops.where(x > 0, x, 0), "out", lambda g, out, x: masked(g, out > 0), in_place=True, any_order=True
    ),
    "relu6": Unary(lambda x: ops.clamp(x, 0, 6), "out", lambda g, out, x: masked(g, (out > 0) & (out < 6))),
    "hardswish": Unary(lambda x: ops.clamp(x + 3, 0, 6) * x / 6, "x", _hardswish_grad),
    "softsign": Unary(lambda x: x / (1 + abs(x)), "x", lambda g, out, x: g * (1 / ((1 + abs(x)) * (1 + abs(x))))),
}
for _name, _row in _ACTIVATIONS.items():
    _row.register(_name)


def _gelu_gate(x: Value, approximate: bool) -> Value:
    return _tanh(_GELU_SCALE * (x + _GELU_CUBIC * x * x * x)) if approximate else _erf(x * math.sqrt(0.5))


@lowers("gelu")
def gelu(_: Context, x: Value, approximate: bool) -> Value:
    gate = 1 + _gelu_gate(x, approximate)
    return 0.5 * x * gate if approximate else x * gate * 0.5


@derives("gelu", keeps="x")
def gelu_grad(_: Context, g: Value, out: Value, x: Value, approximate: bool) -> Gradients:
    gate = _gelu_gate(x, approximate)
    if approximate:
        return {x: g * 0.5 * (1 + gate + x * (1 - gate * gate) * (_GELU_SCALE + 3 * _GELU_CUBIC * _GELU_SCALE * x * x))}
    return {x: g * 0.5 * (1 + gate + _GELU_SCALE * x * _exp(-0.5 * x * x))}


@lowers("leaky_relu")
def leaky_relu(context: Context, x: Value, slope: Number) -> Value:
    """The larger of `x` and its multiple, or the smaller if the slope is steep. So a slope of 0 keeps -inf."""
    factor = context.setting(slope)
    scaled = x * factor
    return ops.where(ops.where(factor < 1, scaled > x, scaled < x), scaled, x)


@derives("leaky_relu", keeps="x")
def leaky_relu_grad(context: Context, g: Value, out: Value, x: Value, slope: Number) -> Gradients:
    return {x: g * (masked(context.setting(slope), x < 0) + ops.cast(x >= 0, x.dtype))}


@lowers("prelu")
def prelu(
    _: Context, x: Value, slopes: Value, layout: Literal["NCHW", "NHWC"], mode: Literal["all", "channel"]
) -> Value:
    return ops.where(x > 0, x, _by_channel(slopes, x, layout, mode) * x)


@derives("prelu", keeps="x slopes")
def prelu_grad(_: Context, g: Value, out: Value, x: Value, slopes: Value, layout: str, mode: str) -> Gradients:
    aligned = _by_channel(slopes, x, layout, mode)
    by_slopes = ops.reshape(sum_to(ops.where(x > 0, 0, x * g), aligned.shape), slopes.shape)
    return {x: ops.where(x > 0, g, aligned * g), slopes: by_slopes + 0}


def _by_channel(slopes: Value, x: Value, layout: str, mode: str) -> Value:
    trailing = len(x.shape) - 2 if layout == "NCHW" else 0
    return ops.reshape(slopes, () if mode == "all" else (slopes.size, *[1] * trailing))


@lowers("elu")
def elu(context: Context, x: Value, alpha: Number) -> Value:
    return ops.where(x < 0, context.single(alpha) * (_exp(x) - 1), x)


@derives("elu", keeps="x out")
def elu_grad(context: Context, g: Value, out: Value, x: Value, alpha: float) -> Gradients:
    need(alpha > 0, "its alpha is not positive")
    return {x: ops.where(out > 0, g, g * (out + context.single(alpha)))}


@lowers("hardtanh")
def hardtanh(context: Context, x: Value, low: Number, high: Number) -> Value:
    return ops.clamp(x, context.single(low), context.single(high))


@derives("hardtanh", keeps="x")
def hardtanh_grad(context: Context, g: Value, out: Value, x: Value, low: Number, high: Number) -> Gradients:
    return {x: masked(g, (x > context.single(low)) & (x < context.single(high)))}


@lowers("hardsigmoid")
def hardsigmoid(context: Context, x: Value, slope: Number, offset: Number) -> Value:
    return ops.clamp(x * context.single(slope) + context.single(offset), 0, 1)


@derives("hardsigmoid", keeps="out")
def hardsigmoid_grad(context: Context, g: Value, out: Value, x: Value, slope: Number, offset: Number) -> Gradients:
    return {x: masked(g, (out > 0) & (out < 1)) * context.single(slope)}


@lowers("softplus")
def softplus(context: Context, x: Value, beta: Number, threshold: Number) -> Value:
    """Without `log1p`, as in Paddle, so it is exactly 0 well before `exp` is."""
    scaled = x * context.setting(beta)
    return ops.where(scaled > context.setting(threshold), x, _log(1 + _exp(scaled)) / context.setting(beta))


@derives("softplus", keeps="x")
def softplus_grad(context: Context, g: Value, out: Value, x: Value, beta: Number, threshold: Number) -> Gradients:
    scaled = x * context.setting(beta)
    return {x: ops.where(scaled > context.setting(threshold), g, g / (1 + _exp(-scaled)))}


@lowers("mish")
def mish(context: Context, x: Value, threshold: Number) -> Value:
    return x * _tanh(softplus(context, x, 1, threshold))


@derives("mish", keeps="x")
def mish_grad(context: Context, g: Value, out: Value, x: Value, threshold: Number) -> Gradients:
    soft = softplus(context, x, 1, threshold)
    gate = _tanh(soft)
    return {x: g * (gate + x * (1 - gate * gate) * (1 - _exp(-soft)))}


@lowers("swiglu")
def swiglu(_: Context, x: Value, y: Value) -> Value:
    need(x.shape == y.shape, "its operands differ in shape")
    return y * x / (1 + _exp(-x))


@derives("swiglu", keeps="x y")
def swiglu_grad(_: Context, g: Value, out: Value, x: Value, y: Value) -> Gradients:
    gate = ops.sigmoid(x)
    return {x: g * y * gate * (1 + x - x * gate), y: g * (x * gate)}
