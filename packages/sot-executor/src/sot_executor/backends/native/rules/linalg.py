"""Matrix products."""

from __future__ import annotations

import re
from collections.abc import Sequence

from sot_executor.backends.native.rules.context import Context, need
from sot_executor.backends.native.rules.registry import as_spelt, lowers
from sot_kernels import Value, ops, volume
from sot_kernels.autodiff.sums import swapped


@lowers("matmul", "bmm", "Tensor.__matmul__")
def matmul(context: Context, x: Value, y: Value, transpose_x: bool = False, transpose_y: bool = False) -> Value:
    need(bool(x.shape and y.shape), "an operand is a scalar")
    left = ops.reshape(x, (1, *x.shape)) if len(x.shape) == 1 else swapped(x) if transpose_x else x
    right = ops.reshape(y, (*y.shape, 1)) if len(y.shape) == 1 else swapped(y) if transpose_y else y
    product = left @ right
    return product if min(len(x.shape), len(y.shape)) > 1 else ops.reshape(product, context.shape)


as_spelt("matmul Tensor.__matmul__", keeps="x y", any_order=True)
as_spelt("bmm", keeps="x y")


@lowers("linear")
def linear(context: Context, x: Value, weight: Value, bias: Value | None) -> Value:
    product = matmul(context, x, weight)
    return product if bias is None else product + bias


as_spelt("linear", keeps="x weight", any_order=True)


@lowers("einsum")
def einsum(context: Context, operands: Sequence[Value], equation: str) -> Value:
    """Two operands, each of whose labels is in the other or in the result: a batch of matrix products."""
    need(re.fullmatch(r"[a-z]+,[a-z]+->[a-z]*", equation) is not None, "it is not a product of two operands")
    left, right, result = words = re.split(",|->", equation)
    need(all(len(set(word)) == len(word) for word in words), "it takes a diagonal")
    need(set(left) ^ set(right) <= set(result), "it sums along an axis of only one operand")
    sizes = dict(zip(left + right, operands[0].shape + operands[1].shape, strict=True))
    need(operands[0].shape == tuple(sizes[label] for label in left), "it broadcasts an axis")
    batch, depth = ([c for c in left if c in right and (c in result) == is_kept] for is_kept in (True, False))
    rows, columns = [c for c in left if c not in right], [c for c in right if c not in left]

    def matrices(x: Value, word: str, *sides: Sequence[str]) -> Value:
        ordered = ops.transpose(x, (word.index(label) for group in (batch, *sides) for label in group))
        return ops.reshape(
            ordered, (*map(sizes.__getitem__, batch), *(volume(map(sizes.__getitem__, s)) for s in sides))
        )

    product = matmul(context, matrices(operands[0], left, rows, depth), matrices(operands[1], right, depth, columns))
    labels = [*batch, *rows, *columns]
    return ops.transpose(ops.reshape(product, map(sizes.__getitem__, labels)), map(labels.index, result))
