"""Operators, comparisons, casts, copies and selection by a mask."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from sot_executor.graph import Size, Sizes, Var
from sot_executor.graph.ir import tensors_in
from sot_executor.ops.registry import composite, define
from sot_executor.ops.shape_rules import (
    Known,
    Shape,
    all_alike,
    at_least,
    broadcast,
    broadcast_in_place,
    elements_of_x,
    like_x,
    nothing,
    require,
)

EXPECT = "expect"


def expect(flag: Any, expected: bool) -> None:
    """An op that fails, and so hands the call to the interpreter, if a condition comes out differently."""
    if bool(flag.item()) is not expected:
        raise ValueError("a condition on the sizes has changed")


def _may_divide_by_zero(x: Any, y: Any) -> bool:
    """Or by -1, which overflows. Only integers raise."""
    is_safe = isinstance(y, float) or (type(y) is int and not -1 <= y < 1)
    return not is_safe and all("int" in var.dtype or var.dtype == "bool" for var in tensors_in([x, y]))


def _are_ordered(low: float, high: float) -> bool:
    """And still are as `int32`."""
    return -(1 << 31) <= low <= high < 1 << 31


def _elementwise(function: Callable[[Sizes, Size, Size], Size]) -> Callable[..., list[Size]]:
    def elements(s: Sizes, known: Known, x: Any, y: Any) -> list[Size]:
        left, right = known(x), known(y)
        require(left and right)
        count = max(len(left), len(right))
        return [*map(functools.partial(function, s), left * (count // len(left)), right * (count // len(right)))]

    return elements


def _scaled(s: Sizes, known: Known, x: Var, factor: Any, bias: Any, bias_after_scale: bool) -> list[Size]:
    require(all(type(n) in (int, float) and abs(n) < 1 << 24 and n == int(n) for n in (factor, bias)))
    return [n * int(factor) + int(bias) * (1 if bias_after_scale else int(factor)) for n in known(x)]


def _naturals(s: Sizes, dividend: Size, divisor: Size) -> Shape:
    """Paddle's versions round negative quotients in different ways."""
    return at_least(s, 0, [dividend]) + at_least(s, 1, [divisor])


def _binary(names: str, stems: str, **traits: Any) -> None:
    """Ops, and the methods of `Tensor` that do the same but also take numbers."""
    define(names, "x y", broadcast, symbolic=True, **traits)
    for method, signature in (("Tensor.__{}__", "x y"), ("Tensor.__r{}__", "y x")):
        methods = " ".join(map(method.format, stems.split()))
        define(methods, signature, broadcast, symbolic=True, is_operator=True, **traits)


_binary("add", "add", elements=_elementwise(lambda s, a, b: a + b))
_binary("subtract", "sub", elements=_elementwise(lambda s, a, b: a - b))
_binary("multiply", "mul", elements=_elementwise(lambda s, a, b: a * b))
_division = functools.partial(_binary, fallible=_may_divide_by_zero)
_division("floor_divide", "floordiv", elements=_elementwise(lambda s, a, b: s.floordiv(*_naturals(s, a, b))))
_division("remainder", "mod", elements=_elementwise(lambda s, a, b: s.mod(*_naturals(s, a, b))))
_binary("", "div truediv pow")
define("divide trunc_divide elementwise_pow", "x y", broadcast, fallible=_may_divide_by_zero)
define("maximum minimum fmax fmin atan2 heaviside copysign nextafter complex", "x y", broadcast)
define("bitwise_and bitwise_or bitwise_xor", "x y", broadcast)
define("bitwise_left_shift bitwise_right_shift", "x y is_arithmetic", broadcast)
define("add_n", "terms", all_alike)
define("gammaincc", "x y", all_alike, fallible=True)
composite("gcd lcm gammainc gammaincc", "x y", broadcast)

define("equal not_equal less_than less_equal greater_than greater_equal", "x y", broadcast, retypes=True)
define("logical_and logical_or logical_xor", "x y", broadcast, retypes=True)
define("logical_not", "x", like_x, retypes=True)
_COMPARISONS = " ".join(f"Tensor.__{stem}__" for stem in "eq ne lt le gt ge".split())
define(_COMPARISONS, "x y", broadcast, symbolic=True, is_operator=True)
define("isclose", "x y rtol=1e-5 atol=1e-8 equal_nan=False", all_alike)
define(EXPECT, "flag expected", nothing, fallible=True)

define("pow", "x y", like_x, symbolic=True)
define("scale", "x factor bias bias_after_scale", like_x, symbolic=True, elements=_scaled)
define("increment", "x value", like_x)
define("clip", "x low high", like_x, symbolic=True, checks="low high", accepts=_are_ordered)
define("lerp", "x y weight", broadcast)
define("masked_fill", "x mask value", broadcast)
define("where", "condition x y", broadcast)
define("where_", "condition x y", broadcast_in_place, writes="x")

define("cast", "x dtype", like_x, retypes=True, elements=elements_of_x)
define("assign Tensor.clone", "x", like_x, elements=elements_of_x)
define("assign_out_", "x target", like_x, writes="target")
define("Tensor.copy_", "x source;", all_alike, view=True, writes="x")
composite("assign", "x;", like_x)
composite("Tensor._to", "x;", like_x, view=True)
