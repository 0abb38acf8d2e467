"""Leaving the rows of zeros out of a product.

A gradient is often zero in whole rows: those of padding, or of the tokens that a loss does not read. Leaving out a term
changes no bit of a sum if one of its factors is zero and the other is finite.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from sot_kernels.codegen.emitter import Int, Reg, Variable
from sot_kernels.codegen.lanes import lane_mask

_WORTH_SKIPPING = 8  # skipping pays if one row in this many starts with zeros


class Lines(NamedTuple):
    """Part of a matrix: `height` dense runs of `length` elements."""

    start: Reg
    height: Int
    stride: Int
    length: Int


class Skipper:
    """Finds the rows of zeros in one product's gradient. It skips none until `allow` has seen the other operand."""

    def __init__(self, gradient: Lines, kind: str, lanes: int) -> None:
        self._fn = fn = gradient.start.fn
        self._kind, self._lanes = kind, lanes
        suspects = Variable(fn.reg(0))
        with fn.loop(gradient.height) as number:
            head = self._load(gradient.start.at(number * gradient.stride, kind), 0, gradient.length)
            suspects.set(suspects.get() + (~_in_any_lane(head.ne(0))).convert("zext", "i64"))
        self._is_worthwhile = suspects.get() * _WORTH_SKIPPING >= gradient.height
        self._skips = Variable(fn.reg(0, "i1"))

    def allow(self, other: Lines) -> None:
        """Skip from now on if `other`, by which the gradient is multiplied next, is finite."""
        with self._fn.when(self._is_worthwhile):
            self._skips.set(~self._any(other, lambda x: (x - x).ne(0)))

    def needed_depth(self, rows: Lines) -> Reg:
        """The length of some rows of the left operand, or 0 if they add nothing."""
        depth = Variable(self._fn.reg(rows.length))
        with self._fn.when(self._skips.get()):
            depth.set(self._any(rows, lambda x: x.ne(0)).select(depth.get(), 0))
        return depth.get()

    def pack_needed(self, lines: Lines, panel: Reg, pitch: int, table: Reg, step: Int) -> Reg:
        """Copy the lines of the right operand that add something, and count them.

        For each, the table gets its number times `step`.
        """
        fn, kind, kept = self._fn, self._kind, Variable(self._fn.reg(0))
        with fn.loop(lines.height) as number:
            source, target = lines.start.at(number * lines.stride, kind), panel.at(kept.get() * pitch, kind)
            found = fn.reg(0, "i1")
            for first in range(0, pitch, self._lanes):
                vector = self._load(source, first, lines.length)
                target.at(first, kind).store(vector)
                found |= vector.ne(0)
            table.at(kept.get(), "i64").store(number * step)
            kept.set(kept.get() + (_in_any_lane(found) | ~self._skips.get()).convert("zext", "i64"))
        return kept.get()

    def _any(self, lines: Lines, test: Callable[[Reg], Reg]) -> Reg:
        """Whether the test holds for any element. It must be false for 0, which masked lanes hold."""
        fn, kind, lanes = self._fn, self._kind, self._lanes
        found, whole = Variable(fn.reg(0, "i1").splat(lanes)), lines.length & -lanes
        with fn.loop(lines.height) as number:
            line = lines.start.at(number * lines.stride, kind)
            with fn.loop(whole, step=lanes) as first:
                found.set(found.get() | test(line.at(first, kind).load(kind, lanes)))
            with fn.loop(lines.length, whole, lanes):
                found.set(found.get() | test(self._load(line, whole, lines.length)))
        return _in_any_lane(found.get())

    def _load(self, line: Reg, first: Int, length: Int) -> Reg:
        """A vector of a line, with zeros past its end."""
        left = length - first
        mask = None if isinstance(left, int) and left >= self._lanes else lane_mask(self._fn, self._lanes, left)
        return line.at(first, self._kind).load(self._kind, self._lanes, mask)


def _in_any_lane(mask: Reg) -> Reg:
    return mask.fn.call(f"llvm.vector.reduce.or.{mask.suffix}", "i1", mask)
