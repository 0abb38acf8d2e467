"""Operations that are a few primitives. The compiler fuses them like any other code."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from sot_kernels.ir.primitives import DTYPES
from sot_kernels.ir.sizes import Size, may_exceed, volume
from sot_kernels.ir.values import Operand, Value, apply, as_value, cast, equal, iota, reduce, reshape, size_value, where

_LONGEST_FLOAT32_SUM = 4096


def total(x: Value, axes: Iterable[int]) -> Value:
    """A sum that stays accurate however many terms it has."""
    axes = tuple(axes)
    if (count := volume(x.shape[axis] for axis in axes)) == 1:
        return x + 0  # like any other sum, it starts from 0.0 and so is never -0.0
    is_long = may_exceed(count, _LONGEST_FLOAT32_SUM)
    return cast(reduce("add", cast(x, "float64") if is_long and x.is_float else x, axes), x.dtype)


def mean(x: Value, axes: Iterable[int]) -> Value:
    axes = tuple(axes)
    return total(x, axes) / volume(x.shape[axis] for axis in axes)


def softmax(x: Value, axis: int, floor: float = -math.inf) -> Value:
    """`floor` limits how far below the largest a logit counts as being."""
    powers = apply("exp", _shifted(x, axis, floor))
    return powers * (1 / total(powers, [axis]))


def log_softmax(x: Value, axis: int, floor: float = -math.inf) -> Value:
    shifted = _shifted(x, axis, floor)
    return shifted - apply("log", total(apply("exp", shifted), [axis]))


def normalize(x: Value, axes: Iterable[int], epsilon: Operand) -> Value:
    """Layer norm without its scale and bias."""
    axes = tuple(axes)
    centred = x - mean(x, axes)
    return centred * (1 / apply("sqrt", mean(centred * centred, axes) + epsilon))


def sigmoid(x: Value) -> Value:
    return 1 / (1 + apply("exp", -x))


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    """NaN stays NaN, and a zero keeps its sign."""
    raised = where(x < low, low, x)
    return where(raised > high, high, raised)


def remainder(a: Value, b: Value) -> Value:
    """Python's `%`."""
    rest = apply("fmod", a, b)
    return where(_rounded_up(rest, b), rest + b, rest)


def floor_divide(a: Value, b: Value) -> Value:
    """Python's `//`, except that a float divided by zero is infinite or NaN."""
    if not a.is_float:
        truncated = a / b
        return truncated - cast(_rounded_up(a - truncated * b, b), a.dtype)
    rest = apply("fmod", a, b)
    quotient = (a - rest) / b - cast(_rounded_up(rest, b), a.dtype)
    return where(equal(b, 0), a / b, where(equal(quotient, 0), a / b * 0, apply("rint", quotient)))


def arg_extreme(combine: str, x: Value, axis: int) -> Value:
    """The first position of the "max" or "min". NaN never wins, and if nothing does the answer is 0."""
    limits = np.finfo(DTYPES[x.dtype]) if x.is_float else np.iinfo(DTYPES[x.dtype])
    worst = as_value(limits.min if combine == "max" else limits.max, x.dtype)
    ranked = where(x > worst if combine == "max" else x < worst, x, worst)
    wins = equal(ranked, reduce(combine, ranked, [axis]))
    return reduce("min", where(wins, positions(x, axis), size_value(x.shape[axis])), [axis])


def positions(x: Value, axis: int) -> Value:
    """Each element's index along `axis`, in a shape that broadcasts against `x`."""
    return reshape(iota(x.shape[axis]), (size if i == axis else 1 for i, size in enumerate(x.shape)))


def everywhere(condition: Value) -> Value:
    """A bool scalar, as `Program.checks` wants."""
    return reshape(reduce("and", condition, range(len(condition.shape))), ())


def in_range(indices: Value, low: Size, high: Size) -> Value:
    return everywhere((indices >= size_value(low)) & (indices < size_value(high)))


def _shifted(x: Value, axis: int, floor: float) -> Value:
    shifted = x - reduce("max", x, [axis])
    return shifted if floor == -math.inf else where(shifted < floor, floor, shifted)


def _rounded_up(rest: Value, divisor: Value) -> Value:
    return ~equal(rest, 0) & ((rest < 0) ^ (divisor < 0))
