"""The order of each loop's axes.

Afterwards a loop has at least one axis, and its kept axes come before its reduced ones. A loop with a
"dot" ends with the axes of the product's rows and columns.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

from sot_kernels.ir.sizes import Size, dense_strides, may_exceed, volume
from sot_kernels.loops.steps import Access, Buffer, Check, Instr, Loop, Store
from sot_kernels.schedule.convolutions import as_products, is_stencil, stencil_block

WIDEST_PANEL = 64  # columns of a product that are computed together, on any target
WIDEST_SHUFFLE = 4  # up to this stride, whole vectors are moved, under a mask, and their lanes shuffled
DEEPEST_SLAB = 1024  # rows of a panel that stay in the second-level cache

_FEW_TAPS = 5
_FEW_FILTERS, _NEAR_SLAB = 64, 144  # so few read their patches too briefly to repay a trip to that cache
_ROWS_WORTH_PACKING = 24
_DEPTH_FOR_A_THIN_COLUMN = 32  # repays adding up the lanes of each sum
_NARROW = 4
_WORTH_SEARCHING = 64  # for zeros: the least rows, columns and depth
_SMALL_TRANSPOSITION = 4096  # elements
_FAR_STEPS, _WORTH_TURNING = 512, 256  # the left operand's stride along the depth; the least depth and columns


def schedule(steps: Sequence[Loop | Check]) -> list[Loop | Check]:
    scheduled: list[Loop | Check] = []
    for step in steps:
        if isinstance(step, Check):
            scheduled.append(step)
        elif step.patches:
            scheduled.append(_with_workspace(as_products(step)))
        elif step.dot:
            *copies, product = _with_left_turned(_with_gradient_marked(_with_product_axes(step)))
            scheduled += [*copies, _with_workspace(product)]
        else:
            scheduled += _with_transpositions_first(_ordered(step))
    return scheduled


def transposed_axis(loop: Loop) -> int | None:
    """If the loop is only a copy that transposes, the axis along which its source is contiguous."""
    if len(loop.accesses) != 2 or len(loop.body) != 1 or loop.reduced or loop.stores[0].access.strides[-1] != 1:
        return None
    return _crossing_axis(loop, loop.body[0])


def vector_axis(loop: Loop) -> int:
    """The last axis or the last kept one, whichever has fewer elements to fetch one at a time."""
    last = len(loop.shape) - 1
    kept = max(last - len(loop.reduced), 0)
    is_near = all(access.strides[kept] in range(WIDEST_SHUFFLE + 1) for access in loop.accesses)
    if loop.is_scan:
        return kept
    if is_near and not may_exceed(loop.shape[last], _FEW_TAPS) and may_exceed(loop.shape[kept], _FEW_TAPS):
        return kept  # as in pooling, where the last axis would leave most lanes idle
    return min({last, kept}, key=lambda axis: (scattered_accesses(loop, axis) + _gathers(loop, axis), -axis))


def thin_remainder(loop: Loop, lanes: int) -> int:
    """The columns of a product after its last full vector, if they are better summed along the depth."""
    assert loop.dot is not None
    (rows, columns), depth = loop.shape[-2:], loop.dot.attr
    if not isinstance(columns, int) or depth.left_stride != 1 or not may_exceed(rows, _ROWS_WORTH_PACKING):
        return 0
    rest = 0 if depth.gradient else columns % lanes
    return rest if 8 * rest <= 5 * lanes and may_exceed(depth.length, _DEPTH_FOR_A_THIN_COLUMN * rest) else 0


def slab_depth(loop: Loop) -> int:
    """How much of its depth a product sums at a time, in whole channels if it has patches. 0 stands for all."""
    assert loop.dot is not None
    depth = loop.dot.attr
    taps = depth.patches.taps if depth.patches else 1
    is_brief = depth.patches and not may_exceed(loop.shape[-2], _FEW_FILTERS) and not may_exceed(taps, _NEAR_SLAB)
    deepest = _NEAR_SLAB if is_brief else DEEPEST_SLAB
    if not may_exceed(depth.length, deepest) or may_exceed(taps, deepest):
        return 0
    if thin_remainder(loop, WIDEST_PANEL // 4):
        return 0
    if not isinstance(depth.length, int):
        return deepest - deepest % cast(int, taps)
    slabs = -(-depth.length // (deepest - deepest % taps))
    return -(-depth.length // (slabs * taps)) * taps


def packed_lines(loop: Loop) -> Size:
    """How many rows of a product's right operand are copied into a panel at a time. 0 if it is read where it lies."""
    assert loop.dot is not None
    right, depth = loop.dot.accesses[1], loop.dot.attr
    # Rows far apart compete for the same cache sets, which matters only if they are read many times.
    is_spread = may_exceed(depth.right_stride, WIDEST_PANEL) and may_exceed(loop.shape[-2], _ROWS_WORTH_PACKING)
    if right.strides[-1] != 1 or is_spread or thin_remainder(loop, WIDEST_PANEL // 4):
        return slab_depth(loop) or cast(Size, depth.length)
    return 0


def scattered_accesses(loop: Loop, axis: int) -> int:
    return sum(access.buffer is not None and access.strides[axis] not in (0, 1) for access in loop.accesses)


def _gathers(loop: Loop, axis: int) -> int:
    """The loads whose displacement changes along the axis."""
    varies: list[bool] = []
    for instr in loop.body:
        varies.append(any(a.strides[axis] != 0 for a in instr.accesses) or any(varies[arg] for arg in instr.args))
    return sum(instr.op == "load" and any(varies[arg] for arg in instr.args) for instr in loop.body)


def _ordered(loop: Loop) -> Loop:
    axes = sorted(range(len(loop.shape)), key=lambda axis: axis in loop.reduced)
    loop = collapsed(loop.with_axes(axes) if loop.reduced else loop)
    if loop.is_scan and (len(loop.shape) == 1 or loop.stores[0].access.strides[-2] != 1):
        return _with_unit_axis(loop, len(loop.shape) - 1)  # one lane is faster than gathering across the rows
    return loop if loop.shape else _with_unit_axis(loop, 0)


def _crossing_axis(loop: Loop, instr: Instr) -> int | None:
    """The axis along which a load is contiguous, if that is not the last one and both are long enough for tiles."""
    if not instr.is_plain_load or instr.accesses[0].strides[-1] in (0, 1) or not may_exceed(loop.shape[-1], _NARROW):
        return None
    axes = zip(instr.accesses[0].strides, loop.shape, strict=True)
    return next((axis for axis, (stride, size) in enumerate(axes) if stride == 1 and may_exceed(size, _NARROW)), None)


def _with_transpositions_first(loop: Loop) -> Iterator[Loop]:
    """Reading a large operand across its rows misses the cache every time, so turn it over beforehand."""
    body = list(loop.body)
    is_large = may_exceed(volume(loop.shape), _SMALL_TRANSPOSITION)
    if is_large and vector_axis(loop) == len(loop.shape) - 1 and transposed_axis(loop) is None:
        for position, instr in enumerate(loop.body):
            if _crossing_axis(loop, instr) is not None and 0 not in instr.accesses[0].strides:
                turned = Access(Buffer("temporary", instr.dtype, volume(loop.shape)), 0, dense_strides(loop.shape))
                yield Loop(loop.shape, (instr,), (Store(turned, 0),))
                body[position] = instr._replace(accesses=(turned,))
    yield replace(loop, body=tuple(body))


def _with_unit_axis(loop: Loop, at: int) -> Loop:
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


def _with_product_axes(loop: Loop) -> Loop:
    assert loop.dot is not None
    if folds := loop.dot.attr.folds:
        return loop if volume(folds[0].shape) != 1 else _with_unit_axis(loop, len(loop.shape) - 1)
    loop = collapsed(loop, spared=1)
    has_rows = len(loop.shape) > 1 and loop.dot is not None and loop.dot.accesses[1].strides[-2] == 0
    return loop if has_rows else _with_unit_axis(loop, len(loop.shape) - 1)


def _with_gradient_marked(loop: Loop) -> Loop:
    """Backward passes multiply by transposed matrices: `g @ w.T`, and `x.T @ g`."""
    assert loop.dot is not None
    dot, (left, right), depth = loop.dot, loop.dot.accesses, loop.dot.attr
    if len(loop.shape) != 2 or packed_lines(loop) == 0 or thin_remainder(loop, WIDEST_PANEL // 4):
        return loop
    if not all(may_exceed(size, _WORTH_SEARCHING - 1) for size in (*loop.shape, depth.length)):
        return loop
    sides = {"left": (depth.left_stride, depth.right_stride), "right": (left.strides[0], right.strides[1])}
    side = next((side for side, strides in sides.items() if strides == (1, 1)), None)
    return _with_dot(loop, dot._replace(attr=depth._replace(gradient=side)))


def _with_dot(loop: Loop, dot: Instr) -> Loop:
    return replace(loop, body=tuple(dot if instr.op == "dot" else instr for instr in loop.body))


def _with_left_turned(loop: Loop) -> Iterator[Loop]:
    """Steps of the depth that lie far apart would miss the cache for every panel, so a wide product copies them."""
    assert loop.dot is not None
    dot, (left, right), depth = loop.dot, loop.dot.accesses, loop.dot.attr
    is_far = isinstance(depth.left_stride, int) and depth.left_stride >= _FAR_STEPS and left.strides == (1, 0)
    if is_far and all(may_exceed(size, _WORTH_TURNING - 1) for size in (depth.length, loop.shape[1])):
        shape = loop.shape[0], depth.length
        turned = Access(Buffer("temporary", dot.dtype, volume(shape)), 0, dense_strides(shape))
        load = Instr("load", dot.dtype, (), (left._replace(strides=(1, depth.left_stride)),))
        yield Loop(shape, (load,), (Store(turned, 0),))
        operands = turned._replace(strides=(depth.length, 0)), right
        loop = _with_dot(loop, dot._replace(accesses=operands, attr=depth._replace(left_stride=1)))
    yield loop


def _with_workspace(loop: Loop) -> Loop:
    assert loop.dot is not None
    dot = loop.dot
    if loop.patches and is_stencil(loop.patches):
        planes, pitch = stencil_block(loop.patches)
        return replace(loop, workspace=Buffer("scratch", dot.dtype, planes * pitch))
    lines = packed_lines(loop) + (loop.shape[-2] if slab_depth(loop) else 0)
    return replace(loop, workspace=Buffer("scratch", dot.dtype, lines * WIDEST_PANEL)) if lines != 0 else loop
