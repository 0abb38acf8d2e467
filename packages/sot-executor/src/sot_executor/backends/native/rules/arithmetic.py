"""Operators, comparisons and casts, with the corner cases of Paddle's CPU kernels."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import TypeAlias

from sot_executor.backends.native.rules.context import PADDLE_3_2, Context, Float, Number, need
from sot_executor.backends.native.rules.registry import lowers
from sot_kernels import Value, ops

Operand: TypeAlias = Value | Number
_Binary: TypeAlias = Callable[[Context, Operand, Operand], Value]


def promoted(context: Context, *operands: Operand) -> list[Value]:
    """Operands in the dtype of the result, which was observed, so that Paddle's promotion needs no model."""
    dtype = context.dtype
    return [ops.cast(x, dtype) if isinstance(x, Value) else context.scalar(x, dtype) for x in operands]


def _plain(function: Callable[[Value, Value], Value]) -> _Binary:
    return lambda context, x, y: function(*promoted(context, x, y))


def _multiply(context: Context, x: Operand, y: Operand) -> Value:
    a, b = promoted(context, x, y)
    # A product with a number is `scale`, whose bias of 0 turns -0.0 into 0.0.
    return a * b if isinstance(x, Value) and isinstance(y, Value) else a * b + 0


def _divide(context: Context, x: Operand, y: Operand) -> Value:
    a, b = promoted(context, x, y)
    need(a.is_float)
    return a * (1 / b) + 0 if PADDLE_3_2 and not isinstance(y, Value) else a / b  # `scale` again


def _floored(function: Callable[[Value, Value], Value], context: Context, x: Operand, y: Operand) -> Value:
    need(all(operand.dtype == context.dtype for operand in (x, y) if isinstance(operand, Value)))
    a, b = promoted(context, x, y)
    if not b.is_float and (isinstance(y, Value) or not isinstance(y, int) or y == 0):
        context.checks.append(ops.everywhere(~ops.equal(b, 0)))
    return function(a, b)


def _root(x: Value) -> Value:
    """`pow(x, 0.5)`, which differs from `sqrt` at -0.0 and at minus infinity."""
    return ops.apply("sqrt", ops.where(ops.equal(x, -math.inf), math.inf, x + 0))


_POWERS: dict[float, Callable[[Value], Value]] = {
    0: lambda x: ops.const(1, x.dtype, x.shape),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    -1: lambda x: 1 / x,
    0.5: _root,
    1.5: lambda x: abs(x) * _root(x),
    -0.5: lambda x: 1 / _root(x),
}


def _power(context: Context, x: Operand, y: Operand) -> Value:
    base, exponent = promoted(context, x, y)
    need(base.is_float)
    if isinstance(y, (int, float)) and y in _POWERS:
        return _POWERS[y](base)
    return ops.apply("pow", base, exponent if isinstance(y, Value) else context.single(y))


def _compare(function: Callable[[Value, Value], Value], context: Context, x: Operand, y: Operand) -> Value:
    assert isinstance(x, Value)
    if isinstance(y, Value):
        return function(x, y)
    if isinstance(y, (float, Float)) and not x.is_float:
        x = ops.cast(x, "float32")
    return function(x, context.scalar(y, x.dtype))


def _ignoring_nan(name: str, a: Value, b: Value) -> Value:
    return ops.where(ops.equal(b, b), ops.where(ops.equal(a, a), ops.apply(name, a, b), b), a)


# The op, the stem of the Tensor method, and the meaning of both.
_BINARY: list[tuple[str, str, _Binary]] = [
    ("add", "add", _plain(operator.add)),
    ("subtract", "sub", _plain(operator.sub)),
    ("multiply", "mul", _multiply),
    ("divide", "truediv", _divide),
    ("floor_divide", "floordiv", partial(_floored, ops.floor_divide)),
    ("remainder", "mod", partial(_floored, ops.remainder)),
    ("elementwise_pow", "pow", _power),
    ("equal", "eq", partial(_compare, ops.equal)),
    ("not_equal", "ne", partial(_compare, partial(ops.apply, "ne"))),
    ("less_than", "lt", partial(_compare, operator.lt)),
    ("less_equal", "le", partial(_compare, operator.le)),
    ("greater_than", "gt", partial(_compare, operator.gt)),
    ("greater_equal", "ge", partial(_compare, operator.ge)),
    ("maximum", "", _plain(partial(ops.apply, "max"))),
    ("minimum", "", _plain(partial(ops.apply, "min"))),
    ("fmax", "", _plain(partial(_ignoring_nan, "max"))),
    ("fmin", "", _plain(partial(_ignoring_nan, "min"))),
    *((f"bitwise_{name}", "", _plain(partial(ops.apply, name))) for name in ("and", "or", "xor")),
    # Their result is bool, so promotion tests each operand for zero.
    *((f"logical_{name}", "", _plain(partial(ops.apply, name))) for name in ("and", "or", "xor")),
]
_IN_PLACE = frozenset({"add", "subtract", "multiply", "divide"})
_REFLECTED = frozenset({"add", "sub", "mul", "truediv", "floordiv", "mod", "pow"})


def _register(name: str, stem: str, meaning: _Binary) -> None:
    @lowers(name, in_place=[f"{name}_"] if name in _IN_PLACE else [])
    def op(context: Context, x: Value, y: Value) -> Value:
        return meaning(context, x, y)

    def method(context: Context, x: Value, y: Operand, /) -> Value:
        return meaning(context, x, y)

    def reflected(context: Context, y: Value, x: Operand, /) -> Value:
        return meaning(context, x, y)

    if stem:
        lowers(f"Tensor.__{stem}__")(method)
    if stem in _REFLECTED:
        lowers(f"Tensor.__r{stem}__")(reflected)


for _row in _BINARY:
    _register(*_row)


@lowers("add_n")
def add_all(_: Context, terms: Sequence[Value], /) -> Value:
    return reduce(operator.add, terms, ops.const(0, terms[0].dtype))


@lowers("pow")
def power(context: Context, x: Value, y: Operand) -> Value:
    return _power(context, x, y)


@lowers("scale", in_place=["scale_"])
def scale(context: Context, x: Value, factor: Number, bias: Number, bias_after_scale: bool, /) -> Value:
    x, times, plus = promoted(context, x, factor, bias)
    return x * times + plus if bias_after_scale else (x + plus) * times


@lowers("clip", in_place=["clip_"])
def clip(context: Context, x: Value, low: Number, high: Number, /) -> Value:
    x, least, most = promoted(context, x, low, high)
    if isinstance(low, (int, float)) and isinstance(high, (int, float)):
        need(low <= high)
    else:
        context.checks.append(least <= most)
    return ops.clamp(x, least, most)


@lowers("cast")
def cast(context: Context, x: Value, dtype: object, /) -> Value:
    return ops.cast(x, context.dtype)


@lowers("assign", "Tensor.clone")
def clone(_: Context, x: Value, /) -> Value:
    return x  # every result that is not a view gets storage of its own


@lowers("where")
def where(_: Context, condition: Value, x: Value, y: Value) -> Value:
    return ops.where(condition, x, y)


@lowers("masked_fill")
def masked_fill(_: Context, x: Value, mask: Value, value: Value, /) -> Value:
    return ops.where(mask, value, x)


@lowers("logical_not")
def logical_not(_: Context, x: Value) -> Value:
    return ~ops.cast(x, "bool")
