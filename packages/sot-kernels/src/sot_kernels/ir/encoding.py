"""Rounding weights, and laying them out as `precisions.py` describes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

from sot_kernels.ir.composites import clamp, mean
from sot_kernels.ir.precisions import CODE_ZERO, GROUP, LEAST_PEAK, STRIP, Precision
from sot_kernels.ir.sizes import Size
from sot_kernels.ir.values import Value, apply, bitcast, cast, concat, narrow, reduce, reshape, transpose, where

_LARGEST_BFLOAT16 = float.fromhex("0x1.fep127")
_PEAKS = LEAST_PEAK, float.fromhex("0x1.fffp127")  # of a column, so that its scale is normal and no weight overflows
_INT4_RANGE = 15.5  # steps that a group may span: its extremes are clipped a little


def encode(weights: Value, traits: Precision) -> Value:
    """The words of finite weights, which are given as `[blocks, block, strips, 16]`."""
    blocks, block, strips, _ = weights.shape
    matrix = reshape(weights, (blocks, block, strips * STRIP))
    lines = []
    if traits.has_scales:
        scales = clamp(reduce("max", abs(matrix), [0, 1]), *_PEAKS) / (CODE_ZERO - 1)
        lines.append(reshape(bitcast(scales, "int32"), (1, strips, STRIP)))
        matrix = matrix * (1 / scales) + CODE_ZERO  # codes from 1 to 255, not yet rounded
    lines.append(reshape(_ENCODERS[traits.name](matrix), (blocks * traits.lines, strips, STRIP)))
    return concat([transpose(part, (1, 0, 2)) for part in lines], 1)


def _bfloat16(weights: Value) -> Value:
    bits = bitcast(clamp(weights, -_LARGEST_BFLOAT16, _LARGEST_BFLOAT16), "int32")
    return _joined(((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16) & 0xFFFF, 2, 16)


def _int8(codes: Value) -> Value:
    return _joined(cast(apply("rint", codes), "int32"), 4, 8)


class _Levels(NamedTuple):
    """Sixteen codes for each group, and the sum of the squared errors that they leave."""

    step: Value
    lowest: Value
    error: Value


def _int4(codes: Value) -> Value:
    blocks, _, width = codes.shape
    groups = reshape(codes, (2 * blocks, GROUP // 2, width))
    low, high = reduce("min", groups, [1]), reduce("max", groups, [1])
    step = clamp(apply("floor", (high - low) * (1 / _INT4_RANGE)), 1, 15)
    fine, coarse = (_fitted(groups, (low + high) * 0.5, size) for size in (step, step + 1))
    step, lowest, _ = (where(fine.error <= coarse.error, a, b) for a, b in zip(fine, coarse, strict=True))
    nibbles = cast(_nearest((groups - lowest) * (1 / step)), "int32")
    heads = _joined(reshape(cast(step + 256 * lowest, "int32"), (blocks, 2, width)), 2, 16)
    return concat([heads, _joined(_joined(reshape(nibbles, codes.shape), 4, 8), 2, 4)], 1)


def _fitted(groups: Value, middle: Value, step: Value) -> _Levels:
    """The levels with this step that leave no error on average."""
    centred = middle - 7.5 * step
    places = (groups - centred) * (1 / step)
    lowest = clamp(apply("rint", centred + mean(places - _nearest(places), [1]) * step), 1, 255 - 15 * step)
    places = (groups - lowest) * (1 / step)
    errors = places - _nearest(places)
    return _Levels(step, lowest, reduce("add", errors * errors, [1]) * step * step)


def _nearest(places: Value) -> Value:
    return clamp(apply("rint", places), 0, 15)


def _joined(rows: Value, count: int, shift: int) -> Value:
    """Each `count` rows of a block as one, where each is shifted so much further left than the one before."""
    blocks, length, width = rows.shape
    assert isinstance(length, int)
    shape: tuple[Size, ...] = blocks, length // count, width
    runs = reshape(rows, (*shape[:2], count, width))
    return reshape(functools.reduce(operator.or_, (narrow(runs, 2, i, 1) << shift * i for i in range(count))), shape)


# From `[blocks, block, columns]` weights or codes to `[blocks, lines, columns]` words.
_ENCODERS: dict[str, Callable[[Value], Value]] = {
    "float32": lambda weights: bitcast(weights, "int32"),
    "bfloat16": _bfloat16,
    "int8": _int8,
    "int4": _int4,
}
