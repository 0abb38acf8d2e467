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

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sot_kernels.codegen.emitter import Function, Int, Reg, Variable, joined, type_name
from sot_kernels.codegen.paired_operands import KIND, ORDER, SIGNS, in_any_lane, panel_row, values_of
from sot_kernels.schedule.costs import LINE_BYTES
from sot_kernels.schedule.pairing import LANES, PAIRED_GROUP, PAIRED_PANEL, Header
from sot_kernels.target import Target

CURSOR_WORDS = 5

# In units of a column's norm, which is its typical result. Rounding leaves noise of about 2**-20.
_LEAST_RESULT = 2.0**-16  # where the direct way may give exactly 0
_LEAST_PEAK_OF_A_ROW = 1 / 2  # a row of smaller results is large only where the columns are small


@dataclass(frozen=True)
class PairedTile:
    """Sums of scaled rows and columns, which replace those in a block or are added to them. 0 if it declines.

    It prefetches evenly spaced runs of memory. The words of its cursor, in bytes, are the current run, the place in
    that, the length and the spacing of the runs, and the last run.
    """

    rows: int
    vectors: int

    def emit(self, _: Target) -> Function:
        fn = Function("i32", ["ptr", "i64", "ptr", "i64", "ptr", "i64", "ptr"])
        left, pitch, panel, depth, block, adds, cursor = fn.parameters
        rows = [left.at(row * pitch, KIND) for row in range(self.rows)]
        places = [panel_row(block, row, self.vectors) for row in range(self.rows)]
        offsets = self._line(panel, Header.OFFSET)
        starts = [offsets + row.at(Header.OFFSET, KIND).load(KIND) for row in rows]
        with fn.when(in_any_lane(start.ne(start) for start in starts)):
            fn.ret(0)
        joined(places).prefetch()
        sums = [[Variable(part) for part in start.parts()] for start in starts]
        run, offset, length, spacing, last = (cursor.at(word, "i64").load("i64") for word in range(CURSOR_WORDS))
        ahead = Variable(run), Variable(offset)
        is_needed = functools.reduce(operator.add, map(_scale_of, rows)).ne(0)  # a gradient is often zero in whole rows
        with fn.loop(is_needed.select(depth, 0), step=PAIRED_GROUP) as group:
            self._add_group(rows, panel, group, sums)
            _prefetch(*ahead, length, spacing, last)
        for word, variable in enumerate(ahead):
            cursor.at(word, "i64").store(variable.get())
        _decline_if_faint(map(values_of, sums), rows, self._line(panel, Header.NORM))
        scales, earlier = self._line(panel, Header.SCALE), adds.ne(0).splat(LANES)
        for row, place, totals in zip(rows, places, sums, strict=True):
            factors = scales * _scale_of(row)
            place.store(values_of(totals).intrinsic("fmuladd", factors, place.load(KIND, LANES, earlier)))
        fn.ret(1)
        return fn

    def _add_group(self, rows: Sequence[Reg], panel: Reg, group: Int, sums: Sequence[Sequence[Variable]]) -> None:
        for pair, sign in enumerate(SIGNS):
            first, second, plain = (group + LANES + step for step in ORDER[3 * pair :][:3])
            line, combine = group + len(Header) + 3 * pair, operator.add if sign > 0 else operator.sub
            b0, b1 = self._line(panel, line).parts(), self._line(panel, line + 1).parts()
            for row, totals in zip(rows, sums, strict=True):
                a0, a1 = (_in_order(row.at(step, KIND)).splat(LANES) for step in (first, second))
                for i, total in enumerate(totals):
                    _add_product(total, combine(a0, b1[i]), combine(b0[i], a1))
            b2 = self._line(panel, line + 2)
            for row, totals in zip(rows, sums, strict=True):
                a2 = _in_order(row.at(plain, KIND)).splat(LANES)
                for b, total in zip(b2.parts(), totals, strict=True):
                    _add_product(total, a2, b)

    def _line(self, panel: Reg, row: Int) -> Reg:
        return _in_order(panel_row(panel, row, self.vectors), LANES)


def _scale_of(row: Reg) -> Reg:
    return row.at(Header.SCALE, KIND).load(KIND)


def _prefetch(run: Variable, offset: Variable, length: Reg, spacing: Reg, last: Reg) -> None:
    """As many lines as a step of a panel has. More at once would hold up the tile's own loads."""
    start, lines = (run.get() + offset.get()).convert("inttoptr", "ptr"), PAIRED_PANEL // LANES
    for line in range(lines):
        start.at(line * LINE_BYTES).prefetch(2)
    goes_on = (following := offset.get() + lines * LINE_BYTES) < length
    offset.set(goes_on.select(following, 0))
    run.set(goes_on.select(run.get(), (run.get() + spacing).intrinsic("smin", last)))


def _decline_if_faint(sums: Iterable[Reg], rows: Sequence[Reg], norms: Reg) -> None:
    least, peak = norms * _LEAST_RESULT, norms * _LEAST_PEAK_OF_A_ROW
    for sizes, row in zip((x.intrinsic("fabs") for x in sums), rows, strict=True):
        is_faint = in_any_lane([sizes < least]) | ~in_any_lane([sizes > peak])
        with norms.fn.when(is_faint & _scale_of(row).ne(0)):
            norms.fn.ret(0)


def _add_product(total: Variable, a: Reg, b: Reg) -> None:
    """In place. Left to itself, LLVM overwrites a factor, and then spills sums to bring them back into place."""
    call = f'call {a.type} asm sideeffect "vfmadd231ps $2, $1, $0", "=v,v,v,0"({", ".join([a.type + " {}"] * 3)})'
    total.set(a.fn.op(KIND, LANES, call, a, b, total.get()))


def _in_order(place: Reg, lanes: int = 1) -> Reg:
    """A load that LLVM may not move. It would spill sums, and shuffle the addresses that the prefetcher follows."""
    return place.fn.op(KIND, lanes, f"load volatile {type_name(KIND, lanes)}, ptr {{}}, align 4", place)
