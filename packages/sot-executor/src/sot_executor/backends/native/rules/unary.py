"""Mathematical functions of one tensor."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from sot_executor.backends.native.rules import eigen
from sot_executor.backends.native.rules.context import NOT_FLOAT, Context, need
from sot_executor.backends.native.rules.registry import Gradients, derives, lowers
from sot_kernels import Value, ops


class Unary(NamedTuple):
    """An op with one tensor and no other argument."""

    forward: Callable[[Value], Value]
    keeps: str = ""
    gradient: Callable[[Value, Value, Value], Value] | None = None  # from (g, out, x)
    in_place: bool = False  # it has a variant `name_`
    any_dtype: bool = False
    any_order: bool = False

    def register(self, name: str) -> None:
        @lowers(name, in_place=[f"{name}_"] if self.in_place else [])
        def op(_: Context, x: Value) -> Value:
            need(x.is_float or self.any_dtype, NOT_FLOAT)
            return self.forward(x)

        if (gradient := self.gradient) is not None:

            @derives(name, self.keeps, any_order=self.any_order)
            def op_grad(_: Context, g: Value, out: Value, x: Value) -> Gradients:
                return {x: gradient(g, out, x)}


def sign(x: Value) -> Value:
    return ops.where(ops.equal(x, x), ops.cast(x > 0, x.dtype) - ops.cast(x < 0, x.dtype), x)


def _abs_grad(g: Value, out: Value, x: Value) -> Value:
    """Paddle multiplies by `x / abs(x)`. Made of constants, that factor has no derivative of its own, as in Paddle."""
    slope = ops.where(abs(x) < math.inf, ops.where(x < 0, -1, ops.const(1, x.dtype)), math.nan)
    return ops.where(ops.equal(x, 0), 0, g * slope)


def _primitive(name: str) -> Callable[[Value], Value]:
    return partial(ops.apply, name)


_FUNCTIONS = {
    "exp": Unary(eigen.exp, "out", lambda g, out, x: g * out, in_place=True, any_order=True),
    "expm1": Unary(_primitive("expm1"), "out", lambda g, out, x: g * out + g),
    "log": Unary(_primitive("log"), "x", lambda g, out, x: g * (1 / x), in_place=True, any_order=True),
    "log1p": Unary(_primitive("log1p"), "x", lambda g, out, x: g * (1 / (x + 1))),
    "sqrt": Unary(eigen.sqrt, "out", lambda g, out, x: 0.5 * g / out, in_place=True, any_order=True),
    "rsqrt": Unary(eigen.rsqrt, "out", lambda g, out, x: -0.5 * g * out * out * out, in_place=True),
    "reciprocal": Unary(lambda x: 1 / x, "out", lambda g, out, x: -g * out * out, in_place=True),
    "square": Unary(lambda x: x * x, "x", lambda g, out, x: g * 2 * x, any_dtype=True, any_order=True),
    "sin": Unary(_primitive("sin"), "x", lambda g, out, x: g * ops.apply("cos", x), any_order=True),
    "cos": Unary(_primitive("cos"), "x", lambda g, out, x: -g * ops.apply("sin", x), any_order=True),
    "atan": Unary(_primitive("atan"), "x", lambda g, out, x: g / (1 + x * x)),
    "tanh": Unary(_primitive("tanh"), "out", lambda g, out, x: g * (1 - out * out), in_place=True, any_order=True),
    "erf": Unary(_primitive("erf"), "x", lambda g, out, x: g * (2 / math.sqrt(math.pi)) * eigen.exp(-(x * x))),
    "abs": Unary(abs, "x", _abs_grad, in_place=True, any_dtype=True),
    "sign": Unary(sign, "", lambda g, out, x: g * 0 + 0, any_dtype=True),
    "floor": Unary(_primitive("floor"), "", lambda g, out, x: g * 0, in_place=True),
    "ceil": Unary(_primitive("ceil"), "", lambda g, out, x: g * 0, in_place=True),
    "trunc": Unary(_primitive("trunc")),
    "isnan": Unary(lambda x: ~ops.equal(x, x)),
    "isinf": Unary(lambda x: ops.equal(abs(x), math.inf)),
    "isfinite": Unary(lambda x: abs(x) < math.inf),
    "bitwise_not": Unary(operator.invert, any_dtype=True),
}
for _name, _row in _FUNCTIONS.items():
    _row.register(_name)


@lowers("round")
def round_half_even(_: Context, x: Value, decimals: int) -> Value:
    need(x.is_float, NOT_FLOAT)
    need(decimals == 0, "it keeps decimals")
    return ops.apply("rint", x)
