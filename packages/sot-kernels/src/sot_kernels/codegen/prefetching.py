"""What a product prefetches for itself."""

from __future__ import annotations

from sot_kernels.codegen.arithmetic import IN_MEMORY
from sot_kernels.codegen.emitter import Int, Reg
from sot_kernels.codegen.nest import Frame
from sot_kernels.codegen.panels import KBlock
from sot_kernels.codegen.tiles import PARTS_AHEAD
from sot_kernels.ir.primitives import DTYPES
from sot_kernels.ir.sizes import may_exceed, volume
from sot_kernels.loops.steps import Loop
from sot_kernels.schedule.costs import LINE_BYTES, TILE_ROWS
from sot_kernels.schedule.plan import Gemm, Product

_CACHED = 1 << 13  # elements of an operand that need no prefetching
_FEW_ROWS, _CACHED_FOR_FEW_ROWS = 12, 1 << 16  # with this few rows, a larger operand stays cached


def next_k_block(frame: Frame, loop: Product, schedule: Gemm, k_block: KBlock, done: Int) -> tuple[Reg, Int]:
    """The start and stride of the part that a tile prefetches, after `done` rows. The first few tiles share it."""
    depth, across = loop.product.attr, loop.product.accesses[1].strides[-1]
    is_dense = (across, depth.right_stride) == (depth.length, 1) and not schedule.k_block  # a transposed matrix
    cached = _CACHED if may_exceed(loop.shape[-2], _FEW_ROWS) else _CACHED_FOR_FEW_ROWS
    if not (across == 1 or is_dense) or not may_exceed(depth.length * loop.shape[-1], cached):
        return k_block.right, 0
    stride = schedule.panel if is_dense else frame.size(depth.right_stride)
    distance = schedule.panel * frame.size(across)
    if schedule.k_block:
        is_last = frame.fn.reg(k_block.start + k_block.length).eq(frame.size(depth.length))
        distance = is_last.select(distance - k_block.start * stride, schedule.k_block * stride)
    part = frame.fn.reg(done // TILE_ROWS)
    start = k_block.source.at(distance + part * (k_block.length // PARTS_AHEAD) * stride, IN_MEMORY[loop.product.dtype])
    return (part < PARTS_AHEAD).select(start, k_block.right), (part < PARTS_AHEAD).select(stride, 0)


def prefetch_epilogue(frame: Frame, loop: Loop, rows: int, columns: int) -> None:
    if not may_exceed(volume(loop.shape), _CACHED):
        return
    with frame.fn.loop(rows) as row:
        for access in dict.fromkeys(loop.accesses):
            if access.buffer and access.strides[-1] == 1 and access.strides[-2] != 0:
                start = frame.advance(access, frame.origins[access], -2, row)
                for byte in range(0, columns * DTYPES[access.buffer.dtype].itemsize, LINE_BYTES):
                    start.at(byte).prefetch()
