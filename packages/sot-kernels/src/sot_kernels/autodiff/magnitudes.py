"""Showing that values are finite without computing them.

A magnitude is a scalar that is at least as large as any element of a value, and is not finite if one of those might not
be. It is measured where a value is computed in any case, and follows from the operands' elsewhere. It has the value's
dtype, so it overflows first: rounding keeps the order of numbers.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import numpy as np

from sot_kernels.ir.sizes import volume
from sot_kernels.ir.values import Value, apply, cast, const, make, reduce, reshape

_MARGIN = 1 << 16  # for a host that spells the same formulas in another order
_LOWEST_FLOOR = -80  # of a softmax's exponents: the reciprocal of their sum must be finite


class _Bound(NamedTuple):
    inputs: Sequence[Value]
    combine: Callable[..., Value]  # of their magnitudes


def are_finite(values: Sequence[Value], at_hand: Container[Value]) -> Value:
    """A bool scalar that is true only if they are. It may also be false for values that are large."""
    bounds: dict[Value, _Bound | None] = {}
    pending = list(values)
    while pending:
        if (value := pending.pop()) not in bounds:
            is_measured = value in at_hand and value.op not in ("const", "broadcast", "reshape", "transpose")
            bound = bounds[value] = None if is_measured else _bound(value)
            pending += bound.inputs if bound else ()
    found: dict[Value, Value] = {}
    for value, bound in sorted(bounds.items(), key=lambda item: item[0].serial):
        found[value] = bound.combine(*(found[x] for x in bound.inputs)) if bound else _measure(value)
    total = sum((cast(found[value], "float32") for value in dict.fromkeys(values)), const(0, "float32"))
    return total * _MARGIN < np.inf


def _measure(x: Value) -> Value:
    return reshape(reduce("max", abs(x), range(len(x.shape))), ()) if x.shape else abs(x)


def _bound(value: Value) -> _Bound | None:
    return next(filter(None, (rule(value) for rule in _RULES.get(value.op, ()))), None)


def _of_operands(combine: Callable[..., Value]) -> list[Callable[[Value], _Bound]]:
    return [lambda value: _Bound([x for x in value.operands if x.is_float], combine)]


def _one(magnitude: Value) -> Value:
    """1, provided that the magnitude is finite."""
    return 1 + 0 * magnitude


def _constant(value: Value) -> _Bound:
    return _Bound((), lambda: const(abs(_number(value)), value.dtype))


def _cast(value: Value) -> _Bound | None:
    (x,) = value.operands
    if x.dtype == "bool":
        return _Bound((), lambda: const(1, value.dtype))
    return _Bound([x], lambda magnitude: cast(magnitude, value.dtype)) if x.is_float else None


def _reduction(value: Value) -> _Bound | None:
    """However it is rounded, a term adds at most twice itself to a sum."""
    (x,), (combine, axes) = value.operands, value.attrs
    factor = 2 * volume(x.shape[axis] for axis in axes) if combine == "add" else 1
    return None if combine == "mul" else _Bound([x], lambda magnitude: magnitude * factor)


def _product(value: Value) -> _Bound:
    return _Bound(value.operands, lambda left, right: left * right * (2 * value.operands[0].shape[-1]))


def _by_scalar(value: Value) -> _Bound | None:
    x, divisor = value.operands[0], _scalar(value.operands[1])
    return None if divisor is None else _Bound([x], lambda magnitude: magnitude / abs(divisor))


def _bell(value: Value) -> _Bound | None:
    """`exp(-c * x * x)`."""
    match value.operands:
        case [Value("mul", [Value("mul", [x, scale]), again]) as exponent] if x is again and _number(scale) < 0:
            return _Bound([exponent], _one)
    return None


def _norm_factor(value: Value) -> _Bound | None:
    if (norm := _as_norm(value)) is None:
        return None
    return _Bound(
        [norm.denominator],
        lambda magnitude: _one(magnitude * apply("sqrt", norm.divisor)) / apply("sqrt", norm.epsilon),
    )


def _normalized(value: Value) -> _Bound | None:
    """No square is more than the sum of all."""
    x, factor = value.operands[0], _unspread(value.operands[1])
    if (norm := _as_norm(factor)) is None or norm.x is not x:
        return None
    return _Bound([factor], lambda magnitude: _one(magnitude) * apply("sqrt", norm.divisor))


def _softmax(value: Value) -> _Bound | None:
    """No exponent is above 0, and one is 0 or a floor near it."""
    match tuple(map(_unspread, value.operands)):
        case [Value("exp", [exponents]) as powers, Value("div", [one, total])] if _number(one) == 1:
            match _uncast(total), _unfloored(exponents):
                case Value("reduce", [terms], ["add", axes]), Value("sub", [x, largest]) if _uncast(terms) is powers:
                    return _Bound([x], _one) if _is_largest(_unspread(largest), x, axes) else None
    return None


_RULES: dict[str, Sequence[Callable[[Value], _Bound | None]]] = {
    **dict.fromkeys(("broadcast", "reshape", "transpose", "copy", "neg", "abs"), _of_operands(lambda x: x)),
    **dict.fromkeys(("add", "sub"), _of_operands(operator.add)),
    **dict.fromkeys(("select", "max", "min"), _of_operands(functools.partial(apply, "max"))),
    **dict.fromkeys(("erf", "tanh", "sin", "cos"), _of_operands(_one)),
    "mul": [_softmax, _normalized, *_of_operands(operator.mul)],
    "div": [_norm_factor, _by_scalar],
    "exp": [_bell],
    "const": [_constant],
    "cast": [_cast],
    "reduce": [_reduction],
    "matmul": [_product],
}


class _Norm(NamedTuple):
    """`1 / sqrt(sum(x * x) / divisor + epsilon)`."""

    x: Value
    divisor: Value
    epsilon: Value
    denominator: Value  # under the root


def _as_norm(factor: Value) -> _Norm | None:
    match factor:
        case Value("div", [one, Value("sqrt", [Value("add", [Value("div", [total, n]), small]) as denominator])]):
            match _uncast(total), _scalar(n), _scalar(small):
                case Value("reduce", [terms], ["add", _]), Value() as divisor, Value() as epsilon if _number(one) == 1:
                    x, *others = _uncast(terms).operands or [terms]
                    if _uncast(terms).op == "mul" and others == [x]:
                        return _Norm(x, divisor, epsilon, denominator)
    return None


def _is_largest(value: Value, x: Value, axes: tuple[int, ...]) -> bool:
    """It may leave NaN out, since `x` is to have none."""
    match value:
        case Value("reduce", [Value("select", [Value("or", [Value("eq", [a, b]), _]), c, _])]) if a is b is c is x:
            return value.attrs == ("max", axes)
    return (value.op, value.operands, value.attrs) == ("reduce", (x,), ("max", axes))


def _unfloored(x: Value) -> Value:
    kept = [choice for choice in x.operands[1:] if not _LOWEST_FLOOR <= _number(choice) <= 0]
    return kept[0] if x.op == "select" and len(kept) == 1 else x


def _unspread(x: Value) -> Value:
    return x.operands[0] if x.op == "broadcast" else x


def _uncast(x: Value) -> Value:
    """A sum may be taken in `float64`."""
    is_widening = x.op == "cast" and x.operands[0].is_float and (x.dtype == "float64" or x.operands[0].op == "reduce")
    return x.operands[0] if is_widening else x


def _scalar(x: Value) -> Value | None:
    """What all its elements are, if the program says that they are the same."""
    if x.op == "const":
        return make("const", (), x.dtype, (), x.attrs[-1])
    return reshape(_unspread(x), ()) if _unspread(x).size == 1 else None


def _number(x: Value) -> float:
    """NaN unless it is a constant."""
    return float(np.frombuffer(x.attrs[-1], x.dtype)[0]) if x.op == "const" else np.nan
