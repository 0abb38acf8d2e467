"""Rewrites of whole programs that change no result: sharing equal values, and moving work into concatenations."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from sot_kernels.ir.primitives import PRIMITIVES
from sot_kernels.ir.program import Program
from sot_kernels.ir.sizes import Size
from sot_kernels.ir.values import Value, concat, make, narrow

_MOST_PIECES = 3  # each piece gets a copy of the code that is moved


def simplify(program: Program) -> Program:
    return sink_into_concats(share_equal_values(program))


def count_uses(program: Program) -> Counter[Value]:
    return Counter([*(operand for value in program.body for operand in set(value.operands)), *program.results])


def share_equal_values(program: Program) -> Program:
    known: dict[Hashable, Value] = {}

    def share(value: Value, operands: Sequence[Value]) -> Value:
        key = (value.op, *operands, value.attrs)
        if key not in known:
            known[key] = _with_operands(value, operands)
        return known[key]

    return _rebuild(program, share)


def sink_into_concats(program: Program) -> Program:
    """Turn `f(concat(a, b), y)` into `concat(f(a, y0), f(b, y1))`, so that the inner one is never in memory."""
    uses = count_uses(program)

    def sink(value: Value, operands: Sequence[Value]) -> Value:
        joins = [
            new for old, new in zip(value.operands, operands, strict=True) if new.op == "concat" and uses[old] == 1
        ]
        if not PRIMITIVES[value.op].elementwise or len(joins) != 1 or len(joins[0].operands) > _MOST_PIECES:
            return _with_operands(value, operands)
        joined, (axis,) = joins[0], joins[0].attrs
        if any(operand.shape != joined.shape for operand in operands):
            return _with_operands(value, operands)
        pieces = []
        start: Size = 0
        for piece in joined.operands:
            parts = [piece if x is joined else narrow(x, axis, start, piece.shape[axis]) for x in operands]
            pieces.append(make(value.op, parts, *value.attrs))
            start += piece.shape[axis]
        return concat(pieces, axis)

    return _rebuild(program, sink) if any(value.op == "concat" for value in program.body) else program


def _with_operands(value: Value, operands: Sequence[Value]) -> Value:
    return Value(value.op, tuple(operands), value.attrs, value.type)


def _rebuild(program: Program, rewrite: Callable[[Value, Sequence[Value]], Value]) -> Program:
    """Replace each value, in order, by `rewrite(value, its new operands)`."""
    new = {value: value for value in program.params}
    for value in program.body:
        new[value] = rewrite(value, [new[operand] for operand in value.operands])
    return replace(
        program,
        outputs=[new[output] for output in program.outputs],
        updates={target: new[value] for target, value in program.updates.items()},
        checks=[new[check] for check in program.checks],
    )
