"""Tables of offsets, for an operand's rows or depth that span several axes and so have no single stride."""

from __future__ import annotations

from sot_kernels.codegen.emitter import Int, Reg
from sot_kernels.codegen.nest import Frame
from sot_kernels.loops.steps import Folded

_PATTERN_ROWS = range(7, 13)


def pattern_of(fold: Folded) -> tuple[int, ...]:
    """The offsets within each run of a few positions, such as a filter's taps, if all runs have the same."""
    offsets = [0]
    for size, stride in zip(reversed(fold.shape), reversed(fold.strides), strict=True):
        if not (isinstance(size, int) and isinstance(stride, int)) or size > _PATTERN_ROWS[-1]:
            break
        offsets = [i * stride + offset for i in range(size) for offset in offsets]
        if len(offsets) in _PATTERN_ROWS:
            return tuple(offsets)
    return ()


def tabulate(frame: Frame, fold: Folded, first: Int, count: Int, table: Reg) -> None:
    """The offsets of `count` positions from `first` on. Only each run along the last axis needs divisions."""
    fn, end = frame.fn, first + count
    *outer, (length, step) = zip(map(frame.size, fold.shape), map(frame.size, fold.strides), strict=True)
    with fn.loop((end + length - 1) // length, first // length) as run:
        rest = run
        offset: Int = 0
        for size, stride in reversed(outer):
            offset, rest = offset + rest % size * stride, rest // size
        start = run * length
        with fn.loop(fn.minimum(end - start, length), fn.maximum(first - start, 0)) as i:
            table.at(start + i - first, "i64").store(offset + i * step)
