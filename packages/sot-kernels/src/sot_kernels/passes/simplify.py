"""Rewrites of whole programs that change no result: sharing equal values, and putting work where it runs best."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from sot_kernels.ir.primitives import PRIMITIVES, Slide
from sot_kernels.ir.program import Program
from sot_kernels.ir.sizes import Size, may_exceed, volume
from sot_kernels.ir.values import Value, concat, make, narrow, reshape, transpose

_MOST_PIECES = 3  # each piece gets a copy of the code that is moved
_SMALL_IMAGE = 32  # windows
_FEW_FILTERS = 24  # in a group: they would not repay the copies


def simplify(program: Program) -> Program:
    return sink_into_concats(share_equal_values(join_small_images(program)))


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


def join_small_images(program: Program) -> Program:
    """Make the batch of a convolution one more axis of a single image, whose windows then fill whole panels."""

    def join(value: Value, operands: Sequence[Value]) -> Value:
        if not _has_small_images(value):
            return _with_operands(value, operands)
        (image, filters), (slides, groups) = operands, value.attrs
        swap = (1, 0, *range(2, len(image.shape)))
        stack = make("copy", [transpose(image, swap)])
        filters = reshape(filters, (*filters.shape[:2], 1, *filters.shape[2:]))
        result = make("conv", [reshape(stack, (1, *stack.shape)), filters], (Slide(1, image.shape[0]), *slides), groups)
        return transpose(reshape(result, result.shape[1:]), swap)

    return _rebuild(program, join) if any(map(_has_small_images, program.body)) else program


def _has_small_images(value: Value) -> bool:
    if value.op != "conv" or value.shape[0] == 1 or not may_exceed(value.shape[1], _FEW_FILTERS * value.attrs[1]):
        return False
    return not may_exceed(volume(value.shape[2:]), _SMALL_IMAGE)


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
