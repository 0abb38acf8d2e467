"""The derivative of each primitive.

A rule takes the gradient `g` of the result `y`, and then the operands. It gives a gradient for each operand, or
None where that is zero. A primitive without a row cannot be differentiated.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from sot_kernels.autodiff.sliding import of_conv, of_windows
from sot_kernels.autodiff.sums import sum_to, swapped
from sot_kernels.ir.primitives import Span, require
from sot_kernels.ir.sizes import Size
from sot_kernels.ir.values import (
    Value,
    apply,
    broadcast,
    cast,
    const,
    cumsum,
    equal,
    narrow,
    reduce,
    reshape,
    scatter,
    take,
    transpose,
    update,
    where,
    whole,
    window,
)

Rule: TypeAlias = Callable[..., Sequence[Value | None]]


def _choice(first: Value, g: Value) -> list[Value]:
    return [where(first, g, 0), where(first, 0, g)]


def _power(g: Value, y: Value, base: Value, exponent: Value) -> list[Value]:
    by_base = where(equal(exponent, 0), 0, exponent * apply("pow", base, exponent - 1))
    return [g * by_base, g * where(equal(y, 0), 0, y * apply("log", base))]


def _transpose(g: Value, y: Value, x: Value) -> list[Value]:
    (order,) = y.attrs
    return [transpose(g, map(order.index, range(len(order))))]


def _concat(g: Value, y: Value, *operands: Value) -> list[Value]:
    (axis,) = y.attrs
    parts = []
    start: Size = 0
    for operand in operands:
        parts.append(narrow(g, axis, start, operand.shape[axis]))
        start += operand.shape[axis]
    return parts


def _reduce(g: Value, y: Value, x: Value) -> list[Value]:
    combine, axes = y.attrs
    if combine == "add":
        return [broadcast(g, x.shape)]
    require(combine != "mul", "the product along an axis has no derivative")
    wins = cast(equal(x, y), x.dtype)
    return [wins * (g / reduce("add", wins, axes))]  # ties share


def _cumsum(g: Value, y: Value, x: Value) -> list[Value]:
    (axis,) = y.attrs
    backwards = [Span(span.length - 1, span.length, -1) if i == axis else span for i, span in enumerate(whole(x.shape))]
    return [window(cumsum(window(g, backwards), axis), backwards)]


def _contract(g: Value, y: Value, left: Value, right: Value) -> list[Value]:
    matrices = reshape(left, (*y.shape[:2], right.shape[1]))
    return [reshape(g @ swapped(right), left.shape), swapped(matrices) @ g]


RULES: dict[str, Rule] = {
    **dict.fromkeys(("floor", "ceil", "trunc", "rint"), lambda g, y, x: [None]),
    "copy": lambda g, y, x: [g],
    "cast": lambda g, y, x: [cast(g, x.dtype)],
    "select": lambda g, y, condition, a, b: [None, *_choice(condition, g)],
    "add": lambda g, y, a, b: [g, g],
    "sub": lambda g, y, a, b: [g, -g],
    "mul": lambda g, y, a, b: [g * b, g * a],
    "div": lambda g, y, a, b: [g / b, -g * y / b],
    "fmod": lambda g, y, a, b: [g, -g * apply("trunc", a / b)],
    "pow": _power,
    "max": lambda g, y, a, b: _choice(a > b, g),
    "min": lambda g, y, a, b: _choice(a < b, g),
    "neg": lambda g, y, x: [-g],
    "abs": lambda g, y, x: [where(x < 0, -g, where(x > 0, g, 0))],
    "sqrt": lambda g, y, x: [0.5 * g / y],
    "newton_sqrt": lambda g, y, x: [0.5 * g / y],
    "exp": lambda g, y, x: [g * y],
    "expm1": lambda g, y, x: [g * (y + 1)],
    "log": lambda g, y, x: [g / x],
    "log1p": lambda g, y, x: [g / (x + 1)],
    "tanh": lambda g, y, x: [g * (1 - y * y)],
    "erf": lambda g, y, x: [g * (2 / math.sqrt(math.pi)) * apply("exp", -(x * x))],
    "atan": lambda g, y, x: [g / (1 + x * x)],
    "sin": lambda g, y, x: [g * apply("cos", x)],
    "cos": lambda g, y, x: [-g * apply("sin", x)],
    "broadcast": lambda g, y, x: [sum_to(g, x.shape)],
    "reshape": lambda g, y, x: [reshape(g, x.shape)],
    "transpose": _transpose,
    "slice": lambda g, y, x: [update(const(0, x.dtype, x.shape), y.attrs[0], g)],
    "update": lambda g, y, base, part: [update(g, y.attrs[0], 0), window(g, y.attrs[0])],
    "take": lambda g, y, x, indices: [scatter(const(0, x.dtype, x.shape), indices, g, *y.attrs), None],
    "scatter": lambda g, y, base, indices, part: [g, None, take(g, indices, *y.attrs)],
    "cumsum": _cumsum,
    "windows": of_windows,
    "conv": of_conv,
    "concat": _concat,
    "reduce": _reduce,
    "contract": _contract,
    "matmul": lambda g, y, left, right: [g @ swapped(right), swapped(left) @ g],
}
