"""The order of each loop's axes.

Afterwards a loop has at least one axis, and its kept axes come before its reduced ones. A loop with a
"dot" ends with the axes of the product's rows and columns.
"""

from __future__ import annotations

from dataclasses import replace

from sot_kernels.ir.sizes import Size, may_exceed
from sot_kernels.passes.loops import Buffer, Loop

WIDEST_PANEL = 64  # columns of a product that are computed together, on any target
_ROWS_WORTH_PACKING = 24


def schedule(loop: Loop) -> Loop:
    if loop.dot:
        return _schedule_product(loop)
    axes = sorted(range(len(loop.shape)), key=lambda axis: axis in loop.reduced)
    loop = _collapsed(loop.with_axes(axes) if loop.reduced else loop, len(axes))
    return loop if loop.shape else with_unit_axis(loop, 0)


def vector_axis(loop: Loop) -> int:
    """The last axis or the last kept one, whichever has fewer elements to fetch one at a time."""
    last = len(loop.shape) - 1
    candidates = {last, max(last - len(loop.reduced), 0)}
    return min(candidates, key=lambda axis: (scattered_accesses(loop, axis), -axis))


def scattered_accesses(loop: Loop, axis: int) -> int:
    return sum(access.buffer is not None and access.strides[axis] not in (0, 1) for access in loop.accesses)


def with_unit_axis(loop: Loop, at: int) -> Loop:
    wider = loop.map_accesses(lambda a: a._replace(strides=(*a.strides[:at], 0, *a.strides[at:])))
    return replace(wider, shape=(*loop.shape[:at], 1, *loop.shape[at:]))


def _collapsed(loop: Loop, count: int) -> Loop:
    """Make one axis of neighbours, among the first `count`, that every access walks as one."""
    axes: list[int] = []
    shape: list[Size] = []
    for axis, size in enumerate(loop.shape):
        if (
            0 < axis < count
            and (axis in loop.reduced) == (axis - 1 in loop.reduced)
            and all(access.strides[axis - 1] == size * access.strides[axis] for access in loop.accesses)
        ):
            axes[-1] = axis
            shape[-1] *= size
        else:
            axes.append(axis)
            shape.append(size)
    return loop if len(axes) == len(loop.shape) else loop.with_axes(axes, shape)


def _schedule_product(loop: Loop) -> Loop:
    loop = _collapsed(loop, len(loop.shape) - 1)
    assert loop.dot is not None
    dot, right = loop.dot, loop.dot.accesses[1]
    if len(loop.shape) == 1 or right.strides[-2] != 0:
        loop = with_unit_axis(loop, len(loop.shape) - 1)
    # Rows far apart compete for the same cache sets, which matters only if they are read many times.
    is_spread = may_exceed(dot.attr.right_stride, WIDEST_PANEL) and may_exceed(loop.shape[-2], _ROWS_WORTH_PACKING)
    if right.strides[-1] != 1 or is_spread:
        return replace(loop, workspace=Buffer("temporary", dot.dtype, dot.attr.length * WIDEST_PANEL))
    return loop
