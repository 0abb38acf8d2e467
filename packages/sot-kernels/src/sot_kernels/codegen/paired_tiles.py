"""Winograd's inner product, for a core whose vector adders are idle in an ordinary product.

    a0 * b0 + a1 * b1 = (a0 + b1) * (a1 + b0) - a0 * a1 - b0 * b1

The last two terms belong to a row and to a column, and are summed once for each. So two steps of the depth take one
multiplication and two additions. With a plain step after each pair, adders and multipliers are equally busy. Every
other pair subtracts in place of adding, so that the extra terms cancel even if the operands are all positive.

This rounds like the direct way only if `a` and `b` are of one size. So each row and each column is first divided by its
own scale. A tile declines, and leaves its sums to the direct way, if one of its rows or columns is not finite, sparse
or whole numbers, or if its results are so small that the extra terms' rounding would show.
"""

from __future__ import annotations

import enum
import functools
import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from sot_kernels.codegen.emitter import Function, Int, Reg, Variable, joined, type_name
from sot_kernels.codegen.lanes import lane_mask
from sot_kernels.schedule import costs
from sot_kernels.schedule.costs import LINE_BYTES, PAIRED_GROUP
from sot_kernels.target import Target

_KIND = "float"
_SIGNS = 1, -1  # of the pairs in a group. They are its steps 0 to 3, and the steps 4 and 5 are plain.
_ORDER = 0, 1, 4, 2, 3, 5  # in which a tile takes the steps of a group, and so in which a panel holds them
_SAMPLE = 24  # steps from which a column's scale is estimated, so that it is read only once

_SCALES = 2.0**-40, 2.0**40  # within these, neither a square nor the product of two scales leaves the normal range
_MISMATCH = 4  # the factor by which a column's scale may be misjudged
_LEAST_DENSITY = (
    1 / 16
)  # the squared mean magnitude over the mean square, which is the share of nonzeros if all are alike
_LOW_BITS = 0xFF  # zero in whole numbers below 65,536, whose sums of products may be exact
# In units of a typical result. Rounding leaves noise of about 2**-20 where the direct way could give exactly 0.
_LEAST_RESULT, _LEAST_PEAK_OF_A_ROW = 2.0**-16, 1 / 2

# What precedes the scaled elements: the first floats of a row, or the first rows of a panel.
# The offset starts each sum, and is NaN if the row or column is unsuitable. The norm is a column's typical result.
_Header = enum.IntEnum("_Header", "OFFSET SCALE NORM", start=0)
# The words of the cursor with which tiles prefetch some runs of memory, in bytes.
Ahead = enum.IntEnum("Ahead", "RUN OFFSET LENGTH STRIDE LAST", start=0)


@dataclass(frozen=True)
class ScaledRow:
    """Prepares one dense row of the left operand. Its source may be the place of its scaled elements."""

    name = "scaled_row"

    def emit(self, target: Target) -> Function:
        fn, lanes = Function("void", ["ptr", "i64", "ptr"]), costs.lanes(target, "float32")
        source, depth, row = fn.parameters
        squares, sizes, offsets = ([_zeros(fn, lanes) for _ in range(3)] for _ in range(3))
        bits = Variable(fn.reg(0, "i32").splat(lanes))
        for part, _, x in _vectors(source, depth, lanes):
            _add_product(squares[part], x, x)
            sizes[part].set(sizes[part].get() + x.intrinsic("fabs"))
            bits.set(bits.get() | x.convert("bitcast", "i32"))
        count, square, size = depth.convert("sitofp", _KIND), _total(squares), _total(sizes)
        scale = (square / count).intrinsic("sqrt")
        inverse = fn.reg(1, _KIND) / scale
        for part, start, x in _vectors(source, depth, lanes):
            row.at(start + lanes, _KIND).store(scaled := x * inverse)
            steps = [(part * lanes + lane) % PAIRED_GROUP for lane in range(lanes)]
            signs = fn.vector([{0: -_SIGNS[0], 2: -_SIGNS[1]}.get(step, 0) for step in steps], "i32")
            partners = scaled.shuffled([lane ^ 1 for lane in range(lanes)])
            _add_product(offsets[part], scaled * signs.convert("sitofp", _KIND), partners)
        suits = _is_ordinary(scale, square, size, count) & _any([(bits.get() & _LOW_BITS).ne(0)])
        row.at(_Header.OFFSET, _KIND).store(suits.select(_total(offsets), math.nan))
        row.at(_Header.SCALE, _KIND).store(scale)
        return fn


@dataclass(frozen=True)
class ScaledPanel:
    """Prepares a K block of a panel, from dense rows."""

    vectors: int
    ragged: bool

    @property
    def name(self) -> str:
        return f"scaled_panel_{self.vectors}_{self.ragged:d}"

    def emit(self, target: Target) -> Function:
        fn, lanes = Function("void", ["ptr", "i64", "i64", "i64", "ptr"]), costs.lanes(target, "float32")
        source, stride, depth, columns, panel = fn.parameters
        starts = range(0, self.vectors * lanes, lanes)
        masks = [lane_mask(fn, lanes, columns - start) if self.ragged else None for start in starts]
        squares, sizes, offsets, samples = ([_zeros(fn, lanes) for _ in starts] for _ in range(4))

        def load(step: Int, is_checked: bool) -> Reg:
            line, inside = source.at(step * stride, _KIND), (depth > step).splat(lanes)
            guards = [(inside & mask if mask else inside) if is_checked else mask for mask in masks]
            return joined([line.at(i, _KIND).load(_KIND, lanes, mask) for i, mask in zip(starts, guards, strict=True)])

        with fn.loop(sampled := fn.reg(fn.minimum(depth, _SAMPLE))) as step:
            _set(samples, _get(samples) + load(step, is_checked=False).intrinsic("fabs"))
        scale = _get(samples) * (fn.reg(math.sqrt(math.pi / 2), _KIND) / sampled.convert("sitofp", _KIND))
        inverse, whole = fn.reg(1, _KIND) / scale, depth - depth % PAIRED_GROUP
        for first, stop, is_checked in ((0, whole, False), (whole, depth, True)):
            with fn.loop(stop, first, PAIRED_GROUP) as group:
                lines = []
                for step in range(PAIRED_GROUP):
                    lines.append(x := load(group + step, is_checked) * inverse)
                    _panel_row(panel, group + _ORDER.index(step) + len(_Header), self.vectors, lanes).store(x)
                    _set(squares, x.intrinsic("fmuladd", x, _get(squares)))
                    _set(sizes, _get(sizes) + x.intrinsic("fabs"))
                    if step in (1, 3):
                        _set(
                            offsets, (-x if _SIGNS[step // 2] > 0 else x).intrinsic("fmuladd", lines[-2], _get(offsets))
                        )
        count, square = depth.convert("sitofp", _KIND), _get(squares)
        is_matched = (square >= count / _MISMATCH**2) & (square <= count * _MISMATCH**2)
        suits = _is_ordinary(scale, square, _get(sizes), count) & is_matched
        offset = suits.select(_get(offsets), math.nan)
        if self.ragged:  # columns past the end have the norm NaN, and so fail no comparison
            offset = joined([mask for mask in masks if mask]).select(offset, 0)
        for field, values in zip(_Header, (offset, scale, square.intrinsic("sqrt")), strict=True):
            _panel_row(panel, field, self.vectors, lanes).store(values)
        return fn


@dataclass(frozen=True)
class PairedTile:
    """Sums of scaled rows and columns, which replace those in a block or are added to them. 0 if it declines."""

    rows: int
    vectors: int
    lines_ahead: int  # that each group of steps prefetches

    @property
    def name(self) -> str:
        return f"paired_tile_{self.rows}_{self.vectors}_{self.lines_ahead}"

    def emit(self, target: Target) -> Function:
        fn, lanes = (
            Function("i32", ["ptr", "i64", "ptr", "i64", "ptr", "i64", "i64", "ptr"]),
            costs.lanes(target, "float32"),
        )
        left, pitch, panel, depth, block, whole, adds, cursor = fn.parameters
        rows = [left.at(row * pitch, _KIND) for row in range(self.rows)]
        places = [_panel_row(block.at(row * whole, _KIND), 0, self.vectors, lanes) for row in range(self.rows)]

        def of_panel(row: Int) -> Reg:
            return _in_order(_panel_row(panel, row, self.vectors, lanes), lanes)

        offsets = of_panel(_Header.OFFSET)
        starts = [offsets + row.at(_Header.OFFSET, _KIND).load(_KIND) for row in rows]
        with fn.when(_any(start.ne(start) for start in starts)):
            fn.ret(0)
        joined(places).prefetch()
        sums = [[Variable(part) for part in start.parts()] for start in starts]
        run, offset, length, stride, last = (cursor.at(field, "i64").load("i64") for field in Ahead)
        ahead = Variable(run), Variable(offset)
        with fn.loop(depth, step=PAIRED_GROUP) as group:
            for pair, sign in enumerate(_SIGNS):
                steps = [group + step for step in _ORDER[3 * pair : 3 * pair + 3]]
                line = group + 3 * pair + len(_Header)
                b0, b1 = of_panel(line).parts(), of_panel(line + 1).parts()
                combine = operator.add if sign > 0 else operator.sub
                for row, totals in zip(rows, sums, strict=True):
                    a0, a1 = (_in_order(row.at(step + lanes, _KIND)).splat(lanes) for step in steps[:2])
                    for first, second, total in zip(b0, b1, totals, strict=True):
                        _add_product(total, combine(a0, second), combine(first, a1))
                b2 = of_panel(line + 2)
                for row, totals in zip(rows, sums, strict=True):
                    _set(totals, b2.intrinsic("fmuladd", _in_order(row.at(steps[2] + lanes, _KIND)), _get(totals)))
            self._prefetch(*ahead, length, stride, last)
        for field, variable in zip(Ahead, ahead, strict=False):
            cursor.at(field, "i64").store(variable.get())

        norms, sizes = of_panel(_Header.NORM), [_get(totals).intrinsic("fabs") for totals in sums]
        least = functools.reduce(lambda a, b: (a < b).select(a, b), sizes)
        faint = (~_any([size > norms * _LEAST_PEAK_OF_A_ROW]) for size in sizes)
        with fn.when(functools.reduce(operator.or_, faint, _any([least < norms * _LEAST_RESULT]))):
            fn.ret(0)
        scales = of_panel(_Header.SCALE)
        factors = joined([scales * row.at(_Header.SCALE, _KIND).load(_KIND) for row in rows])
        results = joined([_get(totals) for totals in sums])
        with fn.when(adds.ne(0)):
            joined(places).store(results.intrinsic("fmuladd", factors, joined(places).load(_KIND, lanes)))
            fn.ret(1)
        joined(places).store(results * factors)
        fn.ret(1)
        return fn

    def _prefetch(self, run: Variable, offset: Variable, length: Reg, stride: Reg, last: Reg) -> None:
        start = (run.get() + offset.get()).convert("inttoptr", "ptr")
        for line in range(self.lines_ahead):
            start.at(line * LINE_BYTES).prefetch(2)
        following = offset.get() + self.lines_ahead * LINE_BYTES
        goes_on = following < length
        offset.set(goes_on.select(following, 0))
        run.set(goes_on.select(run.get(), (run.get() + stride).intrinsic("smin", last)))


def _is_ordinary(scale: Reg, square: Reg, size: Reg, count: Reg) -> Reg:
    """Of a row or column, from the sums of its squares and of its magnitudes. False if one of those is NaN."""
    return (scale >= _SCALES[0]) & (scale <= _SCALES[1]) & (size * size >= square * (count * _LEAST_DENSITY))


def _vectors(source: Reg, depth: Reg, lanes: int) -> Iterator[tuple[int, Int, Reg]]:
    """Loop over a row, three vectors at a time, which are whole groups. The last ones are padded with zeros."""
    fn, whole = source.fn, depth - depth % (3 * lanes)
    for first, stop, is_masked in ((0, whole, False), (whole, depth, True)):
        with fn.loop(stop, first, 3 * lanes) as start:
            for part in range(3):
                at = start + part * lanes
                mask = lane_mask(fn, lanes, depth - at) if is_masked else None
                yield part, at, source.at(at, _KIND).load(_KIND, lanes, mask)


def _panel_row(panel: Reg, row: Int, vectors: int, lanes: int) -> Reg:
    start = panel.at(row * (vectors * lanes), _KIND)
    return joined([start.at(vector * lanes, _KIND) for vector in range(vectors)])


def _in_order(place: Reg, lanes: int = 1) -> Reg:
    """A load that LLVM may not move. It would spill sums, and shuffle the addresses that the prefetcher follows."""
    return place.fn.op(_KIND, lanes, f"load volatile {type_name(_KIND, lanes)}, ptr {{}}, align 4", place)


def _zeros(fn: Function, lanes: int) -> Variable:
    return Variable(fn.reg(0, _KIND).splat(lanes))


def _get(variables: Iterable[Variable]) -> Reg:
    return joined([variable.get() for variable in variables])


def _set(variables: Iterable[Variable], values: Reg) -> None:
    for variable, value in zip(variables, values.parts(), strict=True):
        variable.set(value)


def _add_product(total: Variable, a: Reg, b: Reg) -> None:
    total.set(a.intrinsic("fmuladd", b, total.get()))


def _total(variables: Iterable[Variable]) -> Reg:
    total: Reg = functools.reduce(operator.add, _get(variables).parts())
    while (half := total.lanes // 2) > 1:
        total = total.shuffled(range(half)) + total.shuffled(range(half, 2 * half))
    return total.lane(0) + total.lane(1)


def _any(masks: Iterable[Reg]) -> Reg:
    mask: Reg = functools.reduce(operator.or_, joined(list(masks)).parts())
    return mask.fn.call(f"llvm.vector.reduce.or.{mask.suffix}", "i1", mask)
