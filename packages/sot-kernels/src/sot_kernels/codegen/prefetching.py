"""What a product prefetches for itself."""

from __future__ import annotations

from sot_kernels.codegen.emitter import Int, Reg
from sot_kernels.codegen.nest import Frame
from sot_kernels.codegen.panels import Panels, Slab
from sot_kernels.codegen.tiles import LINE_BYTES, PARTS_AHEAD, TILE_ROWS
from sot_kernels.ir.primitives import DTYPES
from sot_kernels.ir.sizes import may_exceed, volume
from sot_kernels.loops.steps import Loop

_CACHED = 1 << 13  # elements of an operand that need no prefetching
_FEW_ROWS, _CACHED_FOR_FEW_ROWS = 12, 1 << 16  # so few have no time to spare, and little else to fill the cache with


def next_slab(frame: Frame, loop: Loop, panels: Panels, slab: Slab, done: Int) -> tuple[Reg, Int]:
    """The start and stride of the part of it that falls to a tile, after `done` rows. The first few share it."""
    depth, across = panels.depth, panels.right.strides[-1]
    is_dense = (across, depth.right_stride) == (depth.length, 1) and not panels.slab  # a transposed matrix
    cached = _CACHED if may_exceed(loop.shape[-2], _FEW_ROWS) else _CACHED_FOR_FEW_ROWS
    if not (across == 1 or is_dense) or not may_exceed(depth.length * loop.shape[-1], cached):
        return slab.right, 0
    stride = panels.panel if is_dense else frame.size(depth.right_stride)
    distance = panels.panel * frame.size(across)
    if panels.slab:
        is_last = frame.fn.reg(slab.above + slab.length).eq(frame.size(depth.length))
        distance = is_last.select(distance - slab.above * stride, panels.slab * stride)
    part = frame.fn.reg(done // TILE_ROWS)
    start = slab.source.at(distance + part * (slab.length // PARTS_AHEAD) * stride, panels.kind)
    return (part < PARTS_AHEAD).select(start, slab.right), (part < PARTS_AHEAD).select(stride, 0)


def prefetch_epilogue(frame: Frame, loop: Loop, rows: int, columns: int) -> None:
    if not may_exceed(volume(loop.shape), _CACHED):
        return
    with frame.fn.loop(rows) as row:
        for access in dict.fromkeys(loop.accesses):
            if access.buffer and access.strides[-1] == 1 and access.strides[-2] != 0:
                start = frame.advance(access, frame.origins[access], -2, row)
                for byte in range(0, columns * DTYPES[access.buffer.dtype].itemsize, LINE_BYTES):
                    start.at(byte).prefetch()
