"""Operators, comparisons, casts and selection by a mask.

Paddle computes `+`, `-` and `*` with a number as `scale`, in both passes. Its bias of 0 turns -0.0 into 0.0, which is
why some formulas here end in `+ 0`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import TypeAlias

from sot_executor.backends.native.rules import eigen
from sot_executor.backends.native.rules.context import NOT_FLOAT, Context, Float, Number, masked, need
from sot_executor.backends.native.rules.registry import Arguments, Gradients, as_spelt, derives, lowers
from sot_executor.paddle_abi.version import PADDLE_3_2
from sot_kernels import Value, ops

Operand: TypeAlias = Value | Number
_Binary: TypeAlias = Callable[[Context, Operand, Operand], Value]

_TOLERANCE = 1e-15  # floats that are closer than this are equal to Paddle


def _promoted(context: Context, *operands: Operand) -> list[Value]:
    """Operands in the dtype of the result, which was observed, so that Paddle's promotion needs no model."""
    dtype = context.dtype
    return [ops.cast(x, dtype) if isinstance(x, Value) else context.scalar(x, dtype) for x in operands]


def _are_tensors(*operands: object) -> bool:
    return all(isinstance(x, Value) for x in operands)


def _unpromoted(arguments: Arguments) -> str:
    """Of an operand that is promoted, Paddle's autograd node keeps only the promoted copy."""
    dtypes = {name: x.dtype for name, x in arguments.items() if isinstance(x, Value)}
    return " ".join(name for name in "xy" if dtypes.get(name) == dtypes["out"])


def _plain(function: Callable[[Value, Value], Value]) -> _Binary:
    return lambda context, x, y: function(*_promoted(context, x, y))


@derives("add Tensor.__add__ Tensor.__radd__", any_order=True)
def add_grad(_: Context, g: Value, out: Value, x: Operand, y: Operand) -> Gradients:
    return dict.fromkeys((x, y), g if _are_tensors(x, y) else g + 0)


@derives("subtract Tensor.__sub__ Tensor.__rsub__", any_order=True)
def subtract_grad(_: Context, g: Value, out: Value, x: Operand, y: Operand) -> Gradients:
    return {x: g, y: -g} if _are_tensors(x, y) else {x: g + 0, y: 0 - g}


def multiply(context: Context, x: Operand, y: Operand) -> Value:
    a, b = _promoted(context, x, y)
    return a * b if _are_tensors(x, y) else a * b + 0


@derives(
    "multiply Tensor.__mul__ Tensor.__rmul__",
    keeps=lambda arguments: _unpromoted(arguments) if _are_tensors(arguments["x"], arguments["y"]) else "",
    any_order=True,
    fills_zeros=True,
)
def multiply_grad(context: Context, g: Value, out: Value, x: Operand, y: Operand) -> Gradients:
    return {x: multiply(context, g, y), y: multiply(context, g, x)}


def divide(context: Context, x: Operand, y: Operand) -> Value:
    a, b = _promoted(context, x, y)
    need(a.is_float, "it divides integers")
    if PADDLE_3_2 and not isinstance(y, Value):  # `scale` there too
        return a * ops.cast(1 / context.scalar(y, "float64"), a.dtype) + 0
    return a / b


@derives(
    "divide Tensor.__truediv__ Tensor.__rtruediv__",
    keeps=lambda arguments: f"{_unpromoted(arguments)} out" if isinstance(arguments["y"], Value) else "",
    any_order=True,
    fills_zeros=True,
)
def divide_grad(context: Context, g: Value, out: Value, x: Operand, y: Operand) -> Gradients:
    return {x: divide(context, g, y), y: divide(context, -g * out, y)}


def _floored(function: Callable[[Value, Value], Value], context: Context, x: Operand, y: Operand) -> Value:
    need(all(z.dtype == context.dtype for z in (x, y) if isinstance(z, Value)), "its operands differ in dtype")
    a, b = _promoted(context, x, y)
    if not b.is_float and (not isinstance(y, int) or y == 0):
        context.checks.append(ops.everywhere(~ops.equal(b, 0)))
    return function(a, b)


def _root(x: Value) -> Value:
    """`pow(x, 0.5)`, which differs from `sqrt` at -0.0 and at minus infinity."""
    return ops.apply("sqrt", ops.where(ops.equal(x, -math.inf), math.inf, x + 0))


_POWERS: dict[float, Callable[[Value], Value]] = {
    0: lambda x: ops.const(1, *x.type),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    -1: lambda x: 1 / x,
    0.5: _root,
    -0.5: lambda x: 1 / _root(x),
}


def _raised(x: Value, exponent: Value, known: float | None) -> Value:
    """A power with a number for its exponent, which is also given as `known` unless it is symbolic."""
    result = _POWERS[known](x) if known in _POWERS else ops.apply("pow", x, exponent)
    if known is None:
        return ops.where(ops.equal(exponent, 1), x, eigen.odd_power(x, result))
    return eigen.odd_power(x, result) if known % 2 == 1 and known != 1 else result


@lowers("pow")
def power(context: Context, x: Operand, y: Operand) -> Value:
    base, exponent = _promoted(context, x, y)
    need(base.is_float, NOT_FLOAT)
    if isinstance(y, Value):
        return ops.apply("pow", base, exponent)
    return _raised(base, context.single(y), y if isinstance(y, (int, float)) else None)


@derives("pow Tensor.__pow__", keeps="x y", any_order=True, fills_zeros=True)
@derives("elementwise_pow", keeps="x y", fills_zeros=True)
def power_grad(context: Context, g: Value, out: Value, x: Value, y: Operand) -> Gradients:
    if isinstance(y, Value):
        need(x.dtype == y.dtype, "its operands differ in dtype")
        by_x, by_y = y * ops.apply("pow", x, y - 1), ops.apply("log", x) * ops.apply("pow", x, y)
        return {x: ops.where(ops.equal(y, 0), 0, g * by_x), y: ops.where(ops.equal(x, 0) & (y >= 0), 0, g * by_y)}
    exponent = context.single(y)
    gradient = g * exponent * _raised(x, exponent - 1, y - 1 if isinstance(y, (int, float)) else None)
    return {x: ops.where(ops.equal(exponent, 0), 0, gradient)}


def _equal(a: Value, b: Value) -> Value:
    return ops.equal(a, b) | (abs(a - b) < _TOLERANCE) if a.is_float else ops.equal(a, b)


def _compare(function: Callable[[Value, Value], Value], context: Context, x: Operand, y: Operand) -> Value:
    assert isinstance(x, Value)
    if isinstance(y, Value):
        need(x.dtype == y.dtype, "its operands differ in dtype")
        return function(x, y)
    if isinstance(y, (float, Float)) and not x.is_float:
        x = ops.cast(x, "float32")
    return function(x, context.scalar(y, x.dtype))


def _derive_extreme(name: str, beats: Callable[[Value, Value], Value]) -> None:
    @derives(name, keeps=_unpromoted)
    def extreme_grad(context: Context, g: Value, out: Value, x: Value, y: Value) -> Gradients:
        a, b = _promoted(context, x, y)
        tie = masked(g / 2, ops.equal(a, b))
        return {x: masked(g, beats(a, b)) + tie, y: masked(g, beats(b, a)) + tie}


_derive_extreme("maximum", operator.gt)
_derive_extreme("minimum", operator.lt)


def _ignoring_nan(name: str, a: Value, b: Value) -> Value:
    need(a.is_float, NOT_FLOAT)  # Paddle rounds integers to floats and back
    return ops.where(ops.equal(b, b), ops.where(ops.equal(a, a), ops.apply(name, a, b), b), a)


# The op, the stem of the Tensor method, and the meaning of both.
_BINARY: list[tuple[str, str, _Binary]] = [
    ("add", "add", _plain(operator.add)),
    ("subtract", "sub", _plain(operator.sub)),
    ("multiply", "mul", multiply),
    ("divide", "truediv", divide),
    ("floor_divide", "floordiv", partial(_floored, ops.floor_divide)),
    ("remainder", "mod", partial(_floored, ops.remainder)),
    ("elementwise_pow", "pow", power),
    ("equal", "eq", partial(_compare, _equal)),
    ("not_equal", "ne", partial(_compare, lambda a, b: ~_equal(a, b))),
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

    @lowers(*(f"Tensor.__{side}{stem}__" for side in ("", "r") if stem and (not side or stem in _REFLECTED)))
    def method(context: Context, x: Operand, y: Operand) -> Value:
        return meaning(context, x, y)


for _row in _BINARY:
    _register(*_row)


@lowers("add_n")
def add_all(_: Context, terms: Sequence[Value]) -> Value:
    return reduce(operator.add, terms, ops.const(0, terms[0].dtype))


@derives("add_n")
def add_all_grad(_: Context, g: Value, out: Value, terms: Sequence[Value]) -> Gradients:
    return dict.fromkeys(terms, g + 0)


@lowers("scale", in_place=["scale_"])
def scale(context: Context, x: Value, factor: Number, bias: Number, bias_after_scale: bool) -> Value:
    x, times, plus = _promoted(context, x, factor, bias)
    return x * times + plus if bias_after_scale else (x + plus) * times


@derives("scale", any_order=True)
def scale_grad(context: Context, g: Value, out: Value, x: Value, factor: Number, **others: object) -> Gradients:
    return {x: multiply(context, g, factor)}


@lowers("clip", in_place=["clip_"])
def clip(context: Context, x: Value, low: Number, high: Number) -> Value:
    x, least, most = _promoted(context, x, low, high)
    context.require(least <= most, low, high)
    return ops.clamp(x, least, most)


@derives("clip", keeps="x")
def clip_grad(context: Context, g: Value, out: Value, x: Value, low: Number, high: Number) -> Gradients:
    least, most = _promoted(context, low, high)
    return {x: ops.where((x >= least) & (x <= most), g, 0)}


@lowers("lerp")
def lerp(_: Context, x: Value, y: Value, weight: Value) -> Value:
    need(x.is_float, NOT_FLOAT)
    return x + weight * (y - x)


@derives("lerp", keeps="x y weight out", faulty=lambda _, wanted: "weight" in wanted)
def lerp_grad(_: Context, g: Value, out: Value, x: Value, y: Value, weight: Value) -> Gradients:
    return {x: (1 - weight) * g + 0, y: weight * g + 0}


@lowers("cast")
def cast(context: Context, x: Value, dtype: object) -> Value:
    return ops.cast(x, context.dtype)


@lowers("assign", "Tensor.clone")
def clone(_: Context, x: Value) -> Value:
    return x  # every result that is not a view gets storage of its own


as_spelt("cast assign Tensor.clone")


@lowers("where")
def where(_: Context, condition: Value, x: Value, y: Value) -> Value:
    return ops.where(condition, x, y)


as_spelt("where", keeps="condition")


@lowers("masked_fill")
def masked_fill(_: Context, x: Value, mask: Value, value: Value) -> Value:
    return ops.where(mask, value, x)


as_spelt("masked_fill", keeps="mask", faulty=lambda _, wanted: "value" in wanted)


@lowers("logical_not")
def logical_not(_: Context, x: Value) -> Value:
    return ~ops.cast(x, "bool")
