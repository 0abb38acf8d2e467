"""Mathematical functions of one tensor."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from sot_executor.backends.native.rules.context import Context, need
from sot_executor.backends.native.rules.registry import Gradients, as_spelt, derives, lowers
from sot_kernels import Value, ops


class Unary(NamedTuple):
    """An op with one tensor and no other argument."""

    forward: Callable[[Value], Value]
    keeps: str = ""
    gradient: Callable[[Value, Value, Value], Value] | None = None  # from (g, out, x)
    in_place: bool = False  # it has a variant `name_`
    any_dtype: bool = False

    def register(self, name: str) -> None:
        @lowers(name, in_place=[f"{name}_"] if self.in_place else [])
        def op(_: Context, x: Value) -> Value:
            need(x.is_float or self.any_dtype, "its input is not floating-point")
            return self.forward(x)

        if (gradient := self.gradient) is not None:

            @derives(name, self.keeps)
            def op_grad(_: Context, g: Value, out: Value, /, x: Value) -> Gradients:
                return {x: gradient(g, out, x)}


def sign(x: Value) -> Value:
    return ops.where(ops.equal(x, x), ops.cast(x > 0, x.dtype) - ops.cast(x < 0, x.dtype), x)


def _zero(g: Value, out: Value, x: Value) -> Value:
    return ops.const(0, *x.type)


_FUNCTIONS = {
    **{
        name: Unary(partial(ops.apply, name), in_place=name == "log")
        for name in "log log1p erf sin cos atan trunc".split()
    },
    "exp": Unary(partial(ops.apply, "exp"), "out", lambda g, out, x: g * out, in_place=True),
    "expm1": Unary(partial(ops.apply, "expm1"), "out", lambda g, out, x: g * out + g),
    "sqrt": Unary(partial(ops.apply, "sqrt"), "out", lambda g, out, x: 0.5 * g / out, in_place=True),
    "rsqrt": Unary(
        lambda x: 1 / ops.apply("sqrt", x), "out", lambda g, out, x: -0.5 * g * out * out * out, in_place=True
    ),
    "reciprocal": Unary(lambda x: 1 / x, "out", lambda g, out, x: -g * out * out, in_place=True),
    "square": Unary(lambda x: x * x, "x", lambda g, out, x: g * 2 * x, any_dtype=True),
    "tanh": Unary(partial(ops.apply, "tanh"), "out", lambda g, out, x: g * (1 - out * out), in_place=True),
    "abs": Unary(abs, "x", lambda g, out, x: ops.where(ops.equal(x, 0), 0, g * (x / abs(x))), True, any_dtype=True),
    "floor": Unary(partial(ops.apply, "floor"), "", _zero, in_place=True),
    "ceil": Unary(partial(ops.apply, "ceil"), "", _zero, in_place=True),
    "sign": Unary(sign, "", _zero, any_dtype=True),
    "isnan": Unary(lambda x: ~ops.equal(x, x)),
    "isinf": Unary(lambda x: ops.equal(abs(x), math.inf)),
    "isfinite": Unary(lambda x: abs(x) < math.inf),
    "bitwise_not": Unary(operator.invert, any_dtype=True),
}
for _name, _row in _FUNCTIONS.items():
    _row.register(_name)
as_spelt("log log1p erf sin cos atan", keeps="x")


@lowers("round")
def round_half_even(_: Context, x: Value, decimals: int = 0) -> Value:
    need(decimals == 0)
    return ops.apply("rint", x)
