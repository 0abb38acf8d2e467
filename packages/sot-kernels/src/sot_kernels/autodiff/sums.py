"""The two sums of a backward pass: over broadcast axes, and over the readers of a value."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from sot_kernels.ir.composites import total
from sot_kernels.ir.primitives import Window
from sot_kernels.ir.sizes import Shape, Size, volume
from sot_kernels.ir.values import Value, concat, reshape, scatter, transpose, update, whole, window


def sum_to(x: Value, shape: Shape) -> Value:
    """Undo broadcasting from `shape`."""
    padded = (1,) * (len(x.shape) - len(shape)) + shape
    axes = [axis for axis, size in enumerate(padded) if size == 1 and x.shape[axis] != 1]
    if not axes:
        return reshape(x, shape)
    if x.op == "matmul" and axes[-1] < len(padded) - 2 and volume(padded[:-2]) == 1:
        # A sum of products is one longer product, which needs no memory for the terms.
        left, right = x.operands
        return reshape(swapped(_stacked(swapped(left))) @ _stacked(right), shape)
    return reshape(total(x, axes), shape)


def swapped(x: Value) -> Value:
    """Each matrix transposed."""
    *batch, rows, columns = range(len(x.shape))
    order = (*batch, columns, rows)
    return x.operands[0] if (x.op, x.attrs) == ("transpose", (order,)) else transpose(x, order)


def add_up(terms: Sequence[Value]) -> Value:
    """The gradient of a slice or a `take` is zero outside it, so such a term costs only as much as what was read."""
    sparse = [term for term in terms if term.op in ("update", "scatter") and is_zero(term.operands[0])]
    rest = [term for term in terms if term not in sparse]
    slices = [term for term in sparse if term.op == "update"]
    if len(slices) > 1 and (joined := _joined(slices)) is not None:
        sparse, rest = [term for term in sparse if term not in slices], [*rest, joined]
    result = functools.reduce(operator.add, rest) if rest else sparse.pop(0)
    for term in sparse:
        (where,), (_, *indices, part) = term.attrs, term.operands
        if indices:
            result = scatter(result, indices[0], part, where)
        else:
            result = update(result, where, window(result, where) + part)
    return result


def _stacked(matrices: Value) -> Value:
    return reshape(matrices, (volume(matrices.shape[:-1]), matrices.shape[-1]))


def is_zero(x: Value) -> bool:
    return x.op == "const" and not any(x.attrs[-1])


def _joined(parts: Sequence[Value]) -> Value | None:
    """The concatenation of windows that tile one axis."""
    shape = parts[0].shape
    windows: list[Window] = [part.attrs[0] for part in parts]
    cut = {axis for spans in windows for axis, full in enumerate(whole(shape)) if spans[axis] != full}
    if len(cut) != 1:
        return None
    (axis,) = cut
    waiting = {spans[axis].start: part for spans, part in zip(windows, parts, strict=True) if spans[axis].step == 1}
    pieces: list[Value] = []
    end: Size = 0
    while end in waiting:
        pieces.append(waiting.pop(end).operands[1])
        end += pieces[-1].shape[axis]
    return concat(pieces, axis) if len(pieces) == len(parts) and end == shape[axis] else None
