"""Derivatives of operators and activations, with the kinks of Paddle's CPU kernels.

Those mostly multiply by a mask, so an infinite gradient becomes NaN where it is blocked.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from sot_executor.backends.native.rules import arithmetic, functions
from sot_executor.backends.native.rules.context import Context, Number, need
from sot_executor.backends.native.rules.registry import Arguments, Gradients, as_spelt, derives
from sot_kernels import Value, ops

_exp = partial(ops.apply, "exp")


def _masked(g: Value, mask: Value) -> Value:
    return g * ops.cast(mask, g.dtype)


def _operands(arguments: Arguments) -> str:
    """Of an operand that is promoted, Paddle keeps only the promoted copy."""
    dtypes = {name: x.dtype for name, x in arguments.items() if isinstance(x, Value)}
    return " ".join(name for name in "xy" if dtypes.get(name) == dtypes["out"])


def _factors(arguments: Arguments) -> str:
    """A product with a number is `scale`, which keeps nothing."""
    return _operands(arguments) if all(isinstance(arguments[name], Value) for name in "xy") else ""


def _quotient(arguments: Arguments) -> str:
    return f"{_operands(arguments)} out" if isinstance(arguments["y"], Value) else ""


as_spelt("add subtract add_n scale cast assign Tensor.clone")
as_spelt("Tensor.__add__ Tensor.__radd__ Tensor.__sub__ Tensor.__rsub__")
as_spelt("multiply Tensor.__mul__ Tensor.__rmul__", keeps=_factors)
as_spelt("divide Tensor.__truediv__ Tensor.__rtruediv__", keeps=_quotient)
as_spelt("where", keeps="condition")
as_spelt("masked_fill", keeps="mask")
as_spelt("lerp", keeps="x y weight out")
as_spelt("prelu", keeps="x slopes")
as_spelt("log log1p erf sin cos atan", keeps="x")

# What the node keeps, and the gradient from (g, out, x).
_OF_ONE: dict[str, tuple[str, Callable[[Value, Value, Value], Value]]] = {
    "exp": ("out", lambda g, out, x: g * out),
    "expm1": ("out", lambda g, out, x: g * out + g),
    "sqrt": ("out", lambda g, out, x: 0.5 * g / out),
    "rsqrt": ("out", lambda g, out, x: -0.5 * g * out * out * out),
    "reciprocal": ("out", lambda g, out, x: -g * out * out),
    "square": ("x", lambda g, out, x: g * 2 * x),
    "tanh": ("out", lambda g, out, x: g * (1 - out * out)),
    "sigmoid": ("out", lambda g, out, x: g * out * (1 - out)),
    "abs": ("x", lambda g, out, x: ops.where(ops.equal(x, 0), 0, g * (x / abs(x)))),
    "relu": ("out", lambda g, out, x: _masked(g, out > 0)),
    "relu6": ("out", lambda g, out, x: _masked(g, (out > 0) & (out < 6))),
    "softsign": ("x", lambda g, out, x: g / ((1 + abs(x)) * (1 + abs(x)))),
    "hardswish": ("x", lambda g, out, x: g * (_masked(2 * x + 3, (x > -3) & (x < 3)) / 6 + ops.cast(x >= 3, x.dtype))),
    "silu": ("x out", lambda g, out, x: g / (1 + _exp(-x)) * (1 + x * _exp(-x) / (1 + _exp(-x)))),
    "logsigmoid": ("x", lambda g, out, x: g * soft_step(-x)),
    **dict.fromkeys(("floor", "ceil", "sign"), ("", lambda g, out, x: ops.const(0, *x.type))),
    "swish": ("x", lambda g, out, x: g * _swish_slope(x)),
}


def _swish_slope(x: Value) -> Value:
    gate = ops.sigmoid(x)
    return gate * (1 + x * (1 - gate))


def soft_step(x: Value) -> Value:
    """The slope of `soft_hinge`."""
    largest = ops.where(x < 0, 0, x)
    return _exp(x - largest) / (_exp(-largest) + _exp(x - largest))


def _register(name: str, keeps: str, gradient: Callable[[Value, Value, Value], Value]) -> None:
    @derives(name, keeps)
    def formula(_: Context, g: Value, out: Value, /, x: Value) -> Gradients:
        return {x: gradient(g, out, x)}


for _name, _row in _OF_ONE.items():
    _register(_name, *_row)


def _register_extreme(name: str, beats: Callable[[Value, Value], Value]) -> None:
    @derives(name, keeps=_operands)
    def formula(context: Context, g: Value, out: Value, /, x: Value, y: Value) -> Gradients:
        a, b = arithmetic.promoted(context, x, y)
        tie = _masked(g / 2, ops.equal(a, b))
        return {x: _masked(g, beats(a, b)) + tie, y: _masked(g, beats(b, a)) + tie}


_register_extreme("maximum", lambda a, b: a > b)
_register_extreme("minimum", lambda a, b: a < b)


@derives("pow elementwise_pow Tensor.__pow__", keeps="x y")
def power(context: Context, g: Value, out: Value, /, x: Value, y: float | Value) -> Gradients:
    if isinstance(y, Value):
        need(x.dtype == y.dtype)
        by_x = ops.where(ops.equal(y, 0), 0, g * y * ops.apply("pow", x, y - 1))
        return {x: by_x, y: ops.where(ops.equal(x, 0) & (y >= 0), 0, g * ops.apply("log", x) * ops.apply("pow", x, y))}
    need(y != 0)
    return {x: g * context.single(y) * arithmetic.power(context, x, y - 1)}


@derives("clip", keeps="x")
def clip(context: Context, g: Value, out: Value, x: Value, low: Number, high: Number, /) -> Gradients:
    least, most = arithmetic.promoted(context, low, high)
    return {x: ops.where((x >= least) & (x <= most), g, 0)}


@derives("gelu", keeps="x")
def gelu(_: Context, g: Value, out: Value, /, x: Value, approximate: bool = False) -> Gradients:
    root = math.sqrt(2 / math.pi)
    if approximate:
        gate = ops.apply("tanh", root * (x + 0.044715 * x * x * x))
        return {x: g * 0.5 * (1 + gate + x * (1 - gate * gate) * (root + 3 * 0.044715 * root * x * x))}
    return {x: g * 0.5 * (1 + ops.apply("erf", x * math.sqrt(0.5)) + root * x * _exp(-0.5 * x * x))}


@derives("leaky_relu", keeps="x")
def leaky_relu(context: Context, g: Value, out: Value, x: Value, slope: Number, /) -> Gradients:
    return {x: g * (_masked(context.setting(slope), x < 0) + ops.cast(x >= 0, x.dtype))}


@derives("elu", keeps="x out")
def elu(context: Context, g: Value, out: Value, x: Value, alpha: float, /) -> Gradients:
    need(alpha > 0)
    return {x: ops.where(out > 0, g, g * (out + context.single(alpha)))}


@derives("hardtanh", keeps="x")
def hardtanh(context: Context, g: Value, out: Value, x: Value, low: float, high: float, /) -> Gradients:
    return {x: _masked(g, (x > context.single(low)) & (x < context.single(high)))}


@derives("hardsigmoid", keeps="out")
def hardsigmoid(context: Context, g: Value, out: Value, x: Value, slope: Number, offset: Number, /) -> Gradients:
    return {x: _masked(g, (out > 0) & (out < 1)) * context.single(slope)}


@derives("softplus", keeps="x")
def softplus(context: Context, g: Value, out: Value, /, x: Value, beta: float = 1, threshold: float = 20) -> Gradients:
    scaled = x * context.setting(beta)
    return {x: ops.where(scaled > context.setting(threshold), g, g / (1 + _exp(-scaled)))}


@derives("mish", keeps="x")
def mish(context: Context, g: Value, out: Value, x: Value, threshold: float, /) -> Gradients:
    soft = functions.softplus(context, x, 1, threshold)
    gate = ops.apply("tanh", soft)
    return {x: g * (gate + x * (1 - gate * gate) * (1 - _exp(-soft)))}


@derives("swiglu", keeps="x y")
def swiglu(_: Context, g: Value, out: Value, x: Value, y: Value, /) -> Gradients:
    return {x: g * y * _swish_slope(x), y: g * x * ops.sigmoid(x)}
