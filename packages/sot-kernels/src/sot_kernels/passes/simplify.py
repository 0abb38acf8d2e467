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
_FEW_COLUMNS = 8
_SMALL_IMAGE = 32  # windows
_FEW_FILTERS = 24  # in a group: they would not repay the copies


def simplify(program: Program) -> Program:
    return sink_into_concats(share_equal_values(widen_products(program)))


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


def widen_products(program: Program) -> Program:
    """Respell the products whose columns would leave most lanes idle."""
    if not any(value.op in _WIDENINGS for value in program.body):
        return program

    def widen(value: Value, operands: Sequence[Value]) -> Value:
        wider = _WIDENINGS[value.op](value, *operands) if value.op in _WIDENINGS else None
        return _with_operands(value, operands) if wider is None else wider

    return _rebuild(program, widen)


def _joined_images(conv: Value, image: Value, filters: Value) -> Value | None:
    """A batch of small images becomes one more axis of a single image."""
    (slides, groups), (batch, count, *space) = conv.attrs, conv.shape
    if batch == 1 or not may_exceed(count, _FEW_FILTERS * groups) or may_exceed(volume(space), _SMALL_IMAGE):
        return None
    swap = (1, 0, *range(2, len(image.shape)))
    stack = make("copy", [transpose(image, swap)])
    filters = reshape(filters, (*filters.shape[:2], 1, *filters.shape[2:]))
    result = make("conv", [reshape(stack, (1, *stack.shape)), filters], (Slide(1, batch), *slides), groups)
    return transpose(reshape(result, result.shape[1:]), swap)


def _turned_product(product: Value, left: Value, right: Value) -> Value | None:
    """Few columns become few rows, if the left operand lies that way already. An outer product is elementwise."""
    *batch, rows, columns = range(len(product.shape))
    swap = (*batch, columns, rows)
    if left.shape[-1] == 1:
        return left * right + 0  # a sum starts from 0.0, so it is never -0.0
    is_turned = (left.op, left.attrs) == ("transpose", (swap,)) and may_exceed(product.shape[rows], _FEW_COLUMNS)
    if is_turned and product.shape[columns] != 1 and not may_exceed(product.shape[columns], _FEW_COLUMNS):
        return transpose(transpose(right, swap) @ left.operands[0], swap)
    return None


_WIDENINGS = {"conv": _joined_images, "matmul": _turned_product}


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
