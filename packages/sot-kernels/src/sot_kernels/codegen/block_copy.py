"""Copies of a block of float32, out of line, so that all the kernels which need one share its code."""

from __future__ import annotations

from dataclasses import dataclass

from sot_kernels.codegen.emitter import Function
from sot_kernels.codegen.epilogue import block_access, emit_block
from sot_kernels.codegen.nest import Frame
from sot_kernels.codegen.threads import Share
from sot_kernels.ir.sizes import dim
from sot_kernels.loops.steps import copy_loop
from sot_kernels.schedule import costs
from sot_kernels.target import Target


@dataclass(frozen=True)
class BlockCopy:
    """Makes dense rows of a block whose rows, or else whose columns, are dense and `stride` apart."""

    transposes: bool

    def emit(self, target: Target) -> Function:
        fn = Function("void", ["ptr", "i64", "i64", "i64", "ptr", "i64"])
        start, stride, rows, columns, copy, pitch = fn.parameters
        source, result = block_access("float32", dim("stride")), block_access("float32", dim("pitch"))
        origins = {source._replace(strides=source.strides[:: -1 if self.transposes else 1]): start, result: copy}
        sizes = {dim("stride"): stride, dim("pitch"): pitch}
        frame = Frame(fn, target, lambda n: n if isinstance(n, int) else sizes[n], origins, Share(), {}, {})
        loop, side = copy_loop((), *origins), costs.lanes(target, "float32")
        if not self.transposes:
            emit_block(frame, loop, rows, columns)
            return fn
        with fn.loop(columns, step=side) as column, fn.loop(rows, step=side) as row:
            square, height, width = frame.moved(0, row).moved(1, column), rows - row, columns - column
            with fn.when(is_whole := (height >= side) & (width >= side)):  # masks would double its time
                emit_block(square, loop, side, side)
            with fn.when(~is_whole):
                emit_block(square, loop, fn.minimum(height, side), fn.minimum(width, side))
        return fn
