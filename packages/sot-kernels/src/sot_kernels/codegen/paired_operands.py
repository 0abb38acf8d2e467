"""The operands of Winograd's inner product: each row and column is divided by its own scale, and judged.

A header precedes the scaled elements. Its offset starts each sum, and is NaN if the direct way must be taken.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from sot_kernels.codegen.emitter import Function, Int, Reg, Variable, joined
from sot_kernels.codegen.lanes import lane_mask
from sot_kernels.schedule.pairing import LANES, PAIRED_GROUP, PAIRED_PANEL, Header
from sot_kernels.target import Target

KIND = "float"
# A group of steps is two pairs and then two plain steps. Tiles take them in this order, in which panels hold them too.
ORDER = 0, 1, 4, 2, 3, 5
SIGNS = 1, -1  # of the pairs
_SAMPLE = 24  # steps from which a column's scale is estimated, so that the rest is read only once

_SCALES = 2.0**-40, 2.0**40  # within these, neither a square nor the product of two scales leaves the normal range
_MISMATCH = 4  # the factor by which a column's scale may be misjudged
_LEAST_DENSITY = 1 / 16  # the squared mean magnitude over the mean square: the share of nonzeros, if those are alike
_LOW_BITS = 0xFF  # zero in whole numbers below 65,536, whose sums of products may be exact
_VECTORS = PAIRED_PANEL // LANES


@dataclass(frozen=True)
class ScaledPanel:
    """Scales a K block of a panel. In the source its steps are `stride` apart, and the vectors of each step `gap`."""

    def emit(self, _: Target) -> Function:
        fn = Function("void", ["ptr", "i64", "i64", "i64", "i64", "ptr"])
        source, stride, gap, depth, columns, panel = fn.parameters
        starts = joined([source.at(i * gap, KIND) for i in range(_VECTORS)])
        masks = joined([lane_mask(fn, LANES, columns - i * LANES) for i in range(_VECTORS)])
        squares, sizes, offsets, samples = ([_zeros(fn) for _ in range(_VECTORS)] for _ in range(4))
        with fn.loop(sampled := depth.intrinsic("smin", _SAMPLE)) as step:
            assign(
                samples, values_of(samples) + starts.at(step * stride, KIND).load(KIND, LANES, masks).intrinsic("fabs")
            )
        scale = values_of(samples) * (fn.reg(math.sqrt(math.pi / 2), KIND) / sampled.convert("sitofp", KIND))
        inverse, whole = fn.reg(1, KIND) / scale, depth - depth % PAIRED_GROUP
        for first, stop, is_padded in ((0, whole, False), (whole, depth, True)):
            with fn.loop(stop, first, PAIRED_GROUP) as group:
                lines: list[Reg] = []
                places = starts.at(group * stride, KIND)
                for step in range(PAIRED_GROUP):
                    x = places.load(KIND, LANES, masks & (depth > group + step) if is_padded else masks) * inverse
                    panel_row(panel, group + len(Header) + ORDER.index(step)).store(x)
                    assign(squares, x.intrinsic("fmuladd", x, values_of(squares)))
                    assign(sizes, values_of(sizes) + x.intrinsic("fabs"))
                    if step in (1, 3):
                        factor = -x if SIGNS[step // 2] > 0 else x
                        assign(offsets, factor.intrinsic("fmuladd", lines[-1], values_of(offsets)))
                    lines, places = [*lines, x], places.at(stride, KIND)
        count, square = depth.convert("sitofp", KIND), values_of(squares)
        is_matched = (square >= count / _MISMATCH**2) & (square <= count * _MISMATCH**2)
        offset = (_is_ordinary(scale, square, values_of(sizes), count) & is_matched).select(
            values_of(offsets), math.nan
        )
        # Past the last column the norm is NaN, which passes every test of the results.
        for field, values in zip(Header, (masks.select(offset, 0), scale, square.intrinsic("sqrt")), strict=True):
            panel_row(panel, field).store(values)
        return fn


@dataclass(frozen=True)
class ScaledRows:
    """Scales dense rows of the left operand. The last is repeated up to `padded` rows. Zeros have the scale 0."""

    def emit(self, _: Target) -> Function:
        fn = Function("void", ["ptr", "i64", "i64", "i64", "i64", "ptr", "i64"])
        left, down, rows, padded, depth, scaled, pitch = fn.parameters
        with fn.loop(padded) as number:
            source = left.at(fn.minimum(number, rows - 1) * down, KIND)
            self._emit_row(source, depth, scaled.at(number * pitch, KIND), down)
        return fn

    def _emit_row(self, source: Reg, depth: Reg, row: Reg, down: Reg) -> None:
        fn = source.fn
        squares, sizes, offsets = ([_zeros(fn) for _ in range(3)] for _ in range(3))
        bits = Variable(fn.reg(0, "i32").splat(LANES))
        for _, x in _vectors(source, depth):
            assign(squares, x.intrinsic("fmuladd", x, values_of(squares)))
            assign(sizes, values_of(sizes) + x.intrinsic("fabs"))
            bits.set(functools.reduce(operator.or_, x.convert("bitcast", "i32").parts(), bits.get()))
        count, square, size = depth.convert("sitofp", KIND), _total(squares), _total(sizes)
        scale = (square / count).intrinsic("sqrt")
        inverse = size.eq(0).select(0, fn.reg(1, KIND) / scale)
        signs = [{0: -SIGNS[0], 2: -SIGNS[1]}.get(step % PAIRED_GROUP, 0) for step in range(3 * LANES)]
        weights = joined([fn.vector(signs[i * LANES :][:LANES], "i32") for i in range(3)]).convert("sitofp", KIND)
        for starts, x in _vectors(source, depth):
            joined([source.at(start + 2 * down, KIND) for start in starts]).prefetch()
            joined([row.at(start + LANES, KIND) for start in starts]).store(scaled := x * inverse)
            partners = scaled.shuffled([lane ^ 1 for lane in range(LANES)])
            assign(offsets, (scaled * weights).intrinsic("fmuladd", partners, values_of(offsets)))
        suits = _is_ordinary(scale, square, size, count) & in_any_lane([(bits.get() & _LOW_BITS).ne(0)])
        row.at(Header.OFFSET, KIND).store((suits | size.eq(0)).select(_total(offsets), math.nan))
        row.at(Header.SCALE, KIND).store(scale)


def panel_row(panel: Reg, row: Int, vectors: int = _VECTORS) -> Reg:
    start = panel.at(row * PAIRED_PANEL, KIND)
    return joined([start.at(vector * LANES, KIND) for vector in range(vectors)])


def values_of(variables: Iterable[Variable]) -> Reg:
    return joined([variable.get() for variable in variables])


def assign(variables: Iterable[Variable], values: Reg) -> None:
    for variable, value in zip(variables, values.parts(), strict=True):
        variable.set(value)


def in_any_lane(masks: Iterable[Reg]) -> Reg:
    mask: Reg = functools.reduce(operator.or_, joined(list(masks)).parts())
    return mask.fn.call(f"llvm.vector.reduce.or.{mask.suffix}", "i1", mask)


def _is_ordinary(scale: Reg, square: Reg, size: Reg, count: Reg) -> Reg:
    """Of a row or column, from the sums of its squares and of its magnitudes. False if one of those is NaN."""
    return (scale >= _SCALES[0]) & (scale <= _SCALES[1]) & (size * size >= square * (count * _LEAST_DENSITY))


def _vectors(source: Reg, depth: Reg) -> Iterator[tuple[list[Int], Reg]]:
    """Loop over a row, three vectors at a time, which are whole groups. The last ones are padded with zeros."""
    fn, whole = source.fn, depth - depth % (3 * LANES)
    for first, stop, is_masked in ((0, whole, False), (whole, depth, True)):
        with fn.loop(stop, first, 3 * LANES) as step:
            starts = [step + i * LANES for i in range(3)]
            masks = joined([lane_mask(fn, LANES, depth - start) for start in starts]) if is_masked else None
            yield starts, joined([source.at(start, KIND) for start in starts]).load(KIND, LANES, masks)


def _zeros(fn: Function) -> Variable:
    return Variable(fn.reg(0, KIND).splat(LANES))


def _total(variables: Iterable[Variable]) -> Reg:
    total: Reg = functools.reduce(operator.add, values_of(variables).parts())
    while (half := total.lanes // 2) > 1:
        total = total.shuffled(range(half)) + total.shuffled(range(half, 2 * half))
    return total.lane(0) + total.lane(1)
