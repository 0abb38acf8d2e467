"""The order of a plain loop's axes, and the one along which its vectors run."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from sot_kernels.ir.sizes import Size, dense_strides, may_exceed, volume
from sot_kernels.loops.steps import Access, Buffer, Instr, Loop, copy_loop
from sot_kernels.schedule import costs


def transposed_axis(loop: Loop) -> int | None:
    """If the loop is only a copy that transposes, the axis along which its source is contiguous."""
    if len(loop.accesses) != 2 or len(loop.body) != 1 or loop.reduced or loop.stores[0].access.strides[-1] != 1:
        return None
    return _crossing_axis(loop, loop.body[0])


def vector_axis(loop: Loop) -> int:
    """The last axis or the last kept one, whichever has fewer elements to fetch one at a time."""
    last = len(loop.shape) - 1
    kept = max(last - len(loop.reduced), 0)
    if kept == last or loop.is_scan:
        return kept
    is_near = all(access.strides[kept] in range(costs.WIDEST_SHUFFLE + 1) for access in loop.accesses)
    overlaps = any(access.strides[kept] == access.strides[last] == 1 for access in loop.accesses)
    is_short = not may_exceed(loop.shape[last], costs.OVERLAPPING_TAPS if overlaps else costs.FEW_TAPS)
    if is_near and is_short and may_exceed(loop.shape[kept], costs.FEW_TAPS):
        return kept  # as in pooling, where the last axis would leave most lanes idle
    return min({last, kept}, key=lambda axis: (scattered_accesses(loop, axis) + _gathers(loop, axis), -axis))


def rows_summed_together(loop: Loop) -> int:
    """For a sum of columns, the rows that every strip goes down before the next rows are touched. 0 stands for all.

    A strip that went down all the rows of a large matrix would read a little of each, and waste the prefetcher's work.
    """
    axis = vector_axis(loop)
    if loop.is_scan or axis + 1 not in loop.reduced or axis in loop.reduced:
        return 0
    is_large = may_exceed(volume(loop.shape[axis:]), costs.SMALL_LOOP) and may_exceed(loop.shape[axis], 16)
    is_tall = len(loop.reduced) == 1 and may_exceed(loop.shape[-1], 2 * costs.SUMMED_ROWS)
    return costs.SUMMED_ROWS if is_large and is_tall else 0


def scattered_accesses(loop: Loop, axis: int) -> int:
    return sum(access.buffer is not None and access.strides[axis] not in (0, 1) for access in loop.accesses)


def _gathers(loop: Loop, axis: int) -> int:
    """The loads whose displacement changes along the axis."""
    if not loop.gathered:
        return 0
    varies: list[bool] = []
    for instr in loop.body:
        varies.append(any(a.strides[axis] != 0 for a in instr.accesses) or any(varies[arg] for arg in instr.args))
    return sum(instr.op == "load" and any(varies[arg] for arg in instr.args) for instr in loop.body)


def ordered(loop: Loop) -> Loop:
    """The loop with at least one axis, and its kept axes before its reduced ones."""
    axes = sorted(range(len(loop.shape)), key=lambda axis: axis in loop.reduced)
    loop = collapsed(loop if axes == sorted(axes) else loop.with_axes(axes))
    if loop.is_scan and (len(loop.shape) == 1 or loop.stores[0].access.strides[-2] != 1):
        return with_unit_axis(loop, len(loop.shape) - 1)  # one lane is faster than gathering across the rows
    return loop if loop.shape else with_unit_axis(loop, 0)


def _crossing_axis(loop: Loop, instr: Instr) -> int | None:
    """The axis along which a load is contiguous, if that is not the last one and both are long enough for tiles."""
    narrow = costs.NARROW_TRANSPOSITION
    if not instr.is_plain_load or instr.accesses[0].strides[-1] in (0, 1) or not may_exceed(loop.shape[-1], narrow):
        return None
    axes = zip(instr.accesses[0].strides, loop.shape, strict=True)
    return next((axis for axis, (stride, size) in enumerate(axes) if stride == 1 and may_exceed(size, narrow)), None)


def with_transpositions_first(loop: Loop) -> Iterator[Loop]:
    """Reading a large operand across its rows misses the cache every time, so transpose it beforehand."""
    body = list(loop.body)
    is_large = may_exceed(volume(loop.shape), costs.SMALL_TRANSPOSITION)
    if is_large and vector_axis(loop) == len(loop.shape) - 1 and transposed_axis(loop) is None:
        for position, instr in enumerate(loop.body):
            if _crossing_axis(loop, instr) is not None and 0 not in instr.accesses[0].strides:
                dense = Access(Buffer("temporary", instr.dtype, volume(loop.shape)), 0, dense_strides(loop.shape))
                yield copy_loop(loop.shape, instr.accesses[0], dense)
                body[position] = instr._replace(accesses=(dense,))
    yield loop if tuple(body) == loop.body else replace(loop, body=tuple(body))


def with_unit_axis(loop: Loop, at: int) -> Loop:
    wider = loop.map_accesses(lambda a: a._replace(strides=(*a.strides[:at], 0, *a.strides[at:])))
    reduced = frozenset(axis + (axis >= at) for axis in loop.reduced)
    return replace(wider, shape=(*loop.shape[:at], 1, *loop.shape[at:]), reduced=reduced)


def collapsed(loop: Loop, spared: int = 0) -> Loop:
    """Make one axis of neighbours, but for the last `spared`, that every access walks as one."""
    axes: list[int] = []
    shape: list[Size] = []
    for axis, size in enumerate(loop.shape):
        if (
            0 < axis < len(loop.shape) - spared
            and (axis in loop.reduced) == (axis - 1 in loop.reduced)
            and all(access.strides[axis - 1] == size * access.strides[axis] for access in loop.accesses)
        ):
            axes[-1] = axis
            shape[-1] *= size
        else:
            axes.append(axis)
            shape.append(size)
    return loop if len(axes) == len(loop.shape) else loop.with_axes(axes, shape)
