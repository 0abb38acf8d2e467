"""Packing the constant matrices that did not come packed: folded ones, and those that are used the other way round."""

from __future__ import annotations

from collections.abc import Sequence

from sot_kernels.ir.constants import constants_in
from sot_kernels.ir.packed import packed_matmul
from sot_kernels.ir.precisions import STRIP, Packing
from sot_kernels.ir.program import Program, rebuild, with_operands
from sot_kernels.ir.sizes import estimate
from sot_kernels.ir.sliding import pad
from sot_kernels.ir.values import Value, bitcast, reshape, transpose

_LEAST_ELEMENTS = 1 << 13  # a smaller matrix stays in L1, where its order hardly matters


def pack_constant_matrices(program: Program) -> Program:
    """In float32, which rounds nothing."""
    if all(value.op != "data" for value in program.body):
        return program
    constants = constants_in(program)

    def rewrite(value: Value, operands: Sequence[Value]) -> Value:
        if value.op == "matmul" and value.dtype == "float32" and value.operands[0] not in constants:
            old, matrix = _unrepeated(value.operands[1]), _unrepeated(operands[1])
            is_large = estimate(matrix.size) >= _LEAST_ELEMENTS and estimate(matrix.shape[-1]) >= STRIP
            if old in constants and len(matrix.shape) == 2 and is_large:
                strips, packing = in_strips(matrix)
                return packed_matmul(operands[0], bitcast(strips, "int32"), packing)
        return with_operands(value, operands)

    return rebuild(program, rewrite)


def in_strips(matrix: Value) -> tuple[Value, Packing]:
    """A float32 matrix of a constant shape, in the order of a packed one."""
    depth, columns = map(estimate, matrix.shape)
    strips, lines, _ = (packing := Packing("float32", depth, columns)).words
    padded = pad(matrix, [(0, lines - depth), (0, -columns % STRIP)])
    return transpose(reshape(padded, (lines, strips, STRIP)), (1, 0, 2)), packing


def _unrepeated(x: Value) -> Value:
    """Without the leading axes along which it only repeats."""
    while x.op in ("broadcast", "reshape") and x.shape[-2:] == x.operands[0].shape[-2:]:
        x = x.operands[0]
    return x
