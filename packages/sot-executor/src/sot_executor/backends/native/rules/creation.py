"""Ops that make a tensor from numbers and sizes. None has a gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from sot_executor.backends.native.rules.context import Context, Float, Number, need
from sot_executor.backends.native.rules.layout import AnySizes
from sot_executor.backends.native.rules.registry import lowers
from sot_kernels import Size, Value, ops

_LARGEST_EXACT_FLOAT = 2**24


@lowers("full")
def full(context: Context, shape: AnySizes, value: Number, dtype: object, place: object) -> Value:
    return ops.broadcast(context.scalar(value, context.dtype), context.shape)


@lowers("full_like")
def full_like(context: Context, x: Value, value: Number, dtype: object, place: object) -> Value:
    if isinstance(value, Float):  # Paddle refuses a finite number that the dtype cannot hold
        is_held = abs(context.scalar(value, context.dtype)) < math.inf
        context.checks.append(is_held | ~(abs(value.value) < math.inf))
    return full(context, x.shape, value, dtype, place)


@lowers(in_place=["full_"])
def full_in_place(
    context: Context, x: Value, shape: Sequence[Size], value: Number, dtype: object, place: object
) -> Value:
    return full(context, shape, value, None, None)


@lowers(in_place=["fill_"])
def fill(context: Context, x: Value, value: Number) -> Value:
    if isinstance(value, Float):
        context.checks.append(ops.equal(value.value, value.value))  # Paddle refuses NaN
    return full(context, x.shape, value, None, None)


@lowers("numel")
def numel(_: Context, x: Value) -> Value:
    return ops.as_value(x.size, "int64")


@lowers("shape", "shape64")
def shape_of(context: Context, x: Value) -> Value:
    need(bool(x.shape), "its input is a scalar")
    return ops.concat([ops.reshape(ops.as_value(size, context.dtype), [1]) for size in x.shape], 0)


@lowers("arange")
def arange(context: Context, start: Value, end: Value, step: Value, dtype: object, place: object) -> Value:
    if start.is_float:  # Paddle adds the step again and again, which is the same only if no sum is rounded
        need(start.op == step.op == "const", "it counts in floats, from a start or by a step that varies")
        first, stride = (float(np.frombuffer(x.attrs[-1], x.dtype)[0]) for x in (start, step))
        need(first.is_integer() and stride.is_integer() and stride != 0, "it counts in fractions")
        reach = int(abs(first)) + int(abs(stride)) * context.shape[0]
        need(context.at_most(reach, _LARGEST_EXACT_FLOAT), "it counts past the floats that are exact")
    return start + ops.cast(ops.iota(context.shape[0]), context.dtype) * step
