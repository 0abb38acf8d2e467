"""Operators, comparisons and casts, with the corner cases of Paddle's CPU kernels."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import TypeAlias

from sot_executor.backends.native.rules.context import Context, Float, Number, need
from sot_executor.backends.native.rules.registry import (
    Arguments,
    Gradients,
    as_spelt,
    derives,
    lowers,
)
from sot_executor.paddle_abi.version import PADDLE_3_2
from sot_kernels import Value, ops

Operand: TypeAlias = Value | Number
_Binary: TypeAlias = Callable[[Context, Operand, Operand], Value]


def promoted(context: Context, *operands: Operand) -> list[Value]:
    """Operands in the dtype of the result, which was observed, so that Paddle's promotion needs no model."""
    dtype = context.dtype
    return [ops.cast(x, dtype) if isinstance(x, Value) else context.scalar(x, dtype) for x in operands]


def masked(g: Value, mask: Value) -> Value:
    return g * ops.cast(mask, g.dtype)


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


def _register_extreme(name: str, beats: Callable[[Value, Value], Value]) -> None:
    @derives(name, keeps=_operands)
    def formula(context: Context, g: Value, out: Value, /, x: Value, y: Value) -> Gradients:
        a, b = promoted(context, x, y)
        tie = masked(g / 2, ops.equal(a, b))
        return {x: masked(g, beats(a, b)) + tie, y: masked(g, beats(b, a)) + tie}


_register_extreme("maximum", lambda a, b: a > b)
_register_extreme("minimum", lambda a, b: a < b)


@lowers("add_n")
def add_all(_: Context, terms: Sequence[Value], /) -> Value:
    return reduce(operator.add, terms, ops.const(0, terms[0].dtype))


@lowers("pow")
def power(context: Context, x: Value, y: Operand) -> Value:
    return _power(context, x, y)


@derives("pow elementwise_pow Tensor.__pow__", keeps="x y")
def power_grad(context: Context, g: Value, out: Value, /, x: Value, y: float | Value) -> Gradients:
    if isinstance(y, Value):
        need(x.dtype == y.dtype)
        by_x = ops.where(ops.equal(y, 0), 0, g * y * ops.apply("pow", x, y - 1))
        return {x: by_x, y: ops.where(ops.equal(x, 0) & (y >= 0), 0, g * ops.apply("log", x) * ops.apply("pow", x, y))}
    need(y != 0)
    return {x: g * context.single(y) * power(context, x, y - 1)}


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


@derives("clip", keeps="x")
def clip_grad(context: Context, g: Value, out: Value, x: Value, low: Number, high: Number, /) -> Gradients:
    least, most = promoted(context, low, high)
    return {x: ops.where((x >= least) & (x <= most), g, 0)}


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


@lowers("lerp")
def lerp(_: Context, x: Value, y: Value, weight: Value, /) -> Value:
    need(x.is_float)
    return x + weight * (y - x)
