"""Rewrites of whole programs that change no result: sharing equal values, and putting work where it runs best."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence

from sot_kernels.ir.primitives import PRIMITIVES
from sot_kernels.ir.program import Program, rebuild, with_operands
from sot_kernels.ir.sizes import Size
from sot_kernels.ir.values import Value, concat, make, narrow
from sot_kernels.transforms.liveness import share_within_budget
from sot_kernels.transforms.narrowing import narrow_values
from sot_kernels.transforms.packed import read_packed
from sot_kernels.transforms.respelling import respell

_MOST_PIECES = 3  # each piece gets a copy of the code that is moved


def simplify(program: Program) -> Program:
    return sink_into_concats(share_within_budget(respell(narrow_values(read_packed(program)))))


def count_uses(program: Program) -> Counter[Value]:
    return Counter([*(operand for value in program.body for operand in set(value.operands)), *program.results])


def share_equal_values(program: Program) -> Program:
    known: dict[Hashable, Value] = {}

    def share(value: Value, operands: Sequence[Value]) -> Value:
        key = (value.op, *operands, value.attrs)
        if key not in known:
            known[key] = with_operands(value, operands)
        return known[key]

    return rebuild(program, share)


def sink_into_concats(program: Program) -> Program:
    """Turn `f(concat(a, b), y)` into `concat(f(a, y0), f(b, y1))`, so that the inner one is never in memory."""
    uses = count_uses(program)

    def sink(value: Value, operands: Sequence[Value]) -> Value:
        joins = [
            new for old, new in zip(value.operands, operands, strict=True) if new.op == "concat" and uses[old] == 1
        ]
        if not PRIMITIVES[value.op].elementwise or len(joins) != 1 or len(joins[0].operands) > _MOST_PIECES:
            return with_operands(value, operands)
        joined, (axis,) = joins[0], joins[0].attrs
        if any(operand.shape != joined.shape for operand in operands):
            return with_operands(value, operands)
        pieces = []
        start: Size = 0
        for piece in joined.operands:
            parts = [piece if x is joined else narrow(x, axis, start, piece.shape[axis]) for x in operands]
            pieces.append(make(value.op, parts, *value.attrs))
            start += piece.shape[axis]
        return concat(pieces, axis)

    read = (x for value in program.body if PRIMITIVES[value.op].elementwise for x in value.operands)
    return rebuild(program, sink) if any(x.op == "concat" and uses[x] == 1 for x in read) else program
