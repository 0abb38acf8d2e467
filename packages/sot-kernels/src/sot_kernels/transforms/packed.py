"""Products and lookups read a packed matrix as it lies, so that it is never unpacked."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from sot_kernels.ir.packed import decode, packed_columns, packed_matmul
from sot_kernels.ir.precisions import STRIP, Packing
from sot_kernels.ir.primitives import Span
from sot_kernels.ir.program import Program, rebuild, with_operands
from sot_kernels.ir.values import Value, make, narrow, reshape


class _Matrix(NamedTuple):
    """A packed matrix, as the last two axes of a value. Any others repeat it."""

    words: Value
    packing: Packing
    is_transposed: bool = False


def read_packed(program: Program) -> Program:
    """No "unpack" is left: any other reader computes each weight from the words."""
    if not any(value.op == "unpack" for value in program.body):
        return program
    matrices: dict[Value, _Matrix] = {}

    def rewrite(value: Value, operands: Sequence[Value]) -> Value:
        if value.op == "unpack":
            packing: Packing = value.attrs[0]
            matrices[value] = _Matrix(operands[0], packing)
            padded = decode(operands[0], packing.traits, packing.depth)
            return narrow(reshape(padded, (packing.depth, packing.words[0] * STRIP)), 1, 0, packing.columns)
        if value.op == "matmul" and (right := matrices.get(value.operands[1])) and not right.is_transposed:
            return packed_matmul(operands[0], right.words, right.packing)
        if value.op == "recurrence" and (right := matrices.get(value.operands[1])) and not right.is_transposed:
            return make(value.op, [operands[0], right.words, *operands[2:]], *value.attrs[:2], right.packing)
        if matrix := matrices.get(value.operands[0]) if operands else None:
            is_table = matrix.is_transposed and len(operands[0].shape) == 2
            if value.op == "take" and value.attrs == (0,) and is_table:
                return packed_columns(matrix.words, matrix.packing, operands[1])
            if value.op in _VIEWS and (viewed := _VIEWS[value.op](value, matrix)):
                matrices[value] = viewed
        return with_operands(value, operands)

    return rebuild(program, rewrite)


def _repeated(view: Value, matrix: _Matrix) -> _Matrix | None:
    return matrix if view.shape[-2:] == view.operands[0].shape[-2:] else None


def _transposed(view: Value, matrix: _Matrix) -> _Matrix | None:
    (order,), rows = view.attrs, len(view.shape) - 2
    if min(order[-2:]) < rows:
        return None
    return matrix._replace(is_transposed=matrix.is_transposed != (order[-1] == rows))


def _sliced(view: Value, matrix: _Matrix) -> _Matrix | None:
    """Whole strips are a packed matrix too."""
    depth, (start, length, step) = view.attrs[0][-2:][:: -1 if matrix.is_transposed else 1]
    if not (isinstance(start, int) and isinstance(length, int)) or start % STRIP or step != 1:
        return None
    packing = matrix.packing._replace(columns=length)
    words = narrow(matrix.words, 0, start // STRIP, packing.words[0])
    return matrix._replace(words=words, packing=packing) if depth == Span(0, packing.depth) else None


_VIEWS: dict[str, Callable[[Value, _Matrix], _Matrix | None]] = {
    "reshape": _repeated,
    "broadcast": _repeated,
    "transpose": _transposed,
    "slice": _sliced,
}
