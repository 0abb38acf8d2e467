"""Matrix products, norms and embeddings."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Literal

from sot_executor.backends.native.rules.context import Context, Number, axis_of, need
from sot_executor.backends.native.rules.registry import lowers
from sot_kernels import Size, Value, ops, volume

DROPOUT_BY_MASK = "dropout_by_mask"  # no op of Paddle's, but what is left of one after its draw

_LARGEST_CACHED_MATRIX = 1 << 18  # elements


@lowers("matmul", "bmm", "Tensor.__matmul__")
def matmul(context: Context, x: Value, y: Value, transpose_x: bool = False, transpose_y: bool = False) -> Value:
    need(bool(x.shape and y.shape))
    left = ops.reshape(x, (1, *x.shape)) if len(x.shape) == 1 else _swapped(x) if transpose_x else x
    right = ops.reshape(y, (*y.shape, 1)) if len(y.shape) == 1 else _swapped(y) if transpose_y else y
    need(not _streams_a_large_matrix(context, left, right))
    product = left @ right
    return product if min(len(x.shape), len(y.shape)) > 1 else ops.reshape(product, context.shape)


def _streams_a_large_matrix(context: Context, left: Value, right: Value) -> bool:
    """One vector times rows that the cache cannot hold. BLAS reads them in order, and beats our column panels."""
    if right.shape[-1] == 1 and left.op == "transpose":
        matrix = left
    elif left.size == left.shape[-1] and right.op != "transpose":
        matrix = right
    else:
        return False
    return len(matrix.shape) == 2 and context.hint(matrix.size) > _LARGEST_CACHED_MATRIX


def _swapped(x: Value) -> Value:
    *batch, rows, columns = range(len(x.shape))
    return ops.transpose(x, [*batch, columns, rows])


@lowers("linear")
def linear(context: Context, x: Value, weight: Value, bias: Value | None, /) -> Value:
    product = matmul(context, x, weight)
    return product if bias is None else product + bias


@lowers("einsum")
def einsum(context: Context, operands: Sequence[Value], equation: str, /) -> Value:
    """Two operands, each of whose labels is in the other or in the result: a batch of matrix products."""
    need(len(operands) == 2 and re.fullmatch(r"[a-z]+,[a-z]+->[a-z]*", equation) is not None)
    left, right, result = words = re.split(",|->", equation)
    need(all(len(set(word)) == len(word) for word in words) and set(left) ^ set(right) <= set(result))
    sizes = dict(zip(left + right, operands[0].shape + operands[1].shape, strict=True))
    need(operands[0].shape == tuple(sizes[label] for label in left))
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


@lowers("layer_norm")
def layer_norm(
    context: Context, x: Value, scale: Value | None, bias: Value | None, epsilon: Number, first_axis: int, /
) -> Value:
    need(x.is_float)
    first = axis_of(x, first_axis)
    result = ops.normalize(x, range(first, len(x.shape)), context.single(epsilon))
    result = result if scale is None else result * ops.reshape(scale, x.shape[first:])
    return result if bias is None else result + ops.reshape(bias, x.shape[first:])


@lowers("group_norm")
def group_norm(
    context: Context, x: Value, scale: Value, bias: Value, epsilon: Number, groups: int, layout: Literal["NCHW"], /
) -> Value:
    batch, channels, *space = x.shape
    per_group = context.hint(channels) // groups
    grouped = ops.reshape(x, (batch, groups, per_group, *space))
    normalised = ops.normalize(grouped, range(2, len(grouped.shape)), context.setting(epsilon))
    by_channel = (groups, per_group, *[1] * len(space))
    return ops.reshape(normalised * ops.reshape(scale, by_channel) + ops.reshape(bias, by_channel), x.shape)


@lowers("instance_norm")
def instance_norm(context: Context, x: Value, scale: Value | None, bias: Value | None, epsilon: Number, /) -> Value:
    need(len(x.shape) > 2)
    by_channel = (x.shape[1], *[1] * (len(x.shape) - 2))
    result = ops.normalize(x, range(2, len(x.shape)), context.single(epsilon))
    result = result if scale is None else result * ops.reshape(scale, by_channel)
    return result if bias is None else result + ops.reshape(bias, by_channel)


@lowers("batch_norm")
def batch_norm_for_inference(
    context: Context,
    x: Value,
    mean: Value,
    variance: Value,
    scale: Value | None,
    bias: Value | None,
    is_test: Literal[True],
    momentum: object,
    epsilon: Number,
    layout: Literal["NCHW", "NHWC"],
    use_global_stats: bool,
    trainable_statistics: Literal[False],
    /,
) -> Value:
    channels = axis_of(x, 1 if layout == "NCHW" else -1)
    factor = 1 / ops.apply("sqrt", variance + context.single(epsilon))
    factor = factor if scale is None else factor * scale
    offset = -(mean * factor) if bias is None else bias - mean * factor
    shape = [size if axis == channels else 1 for axis, size in enumerate(x.shape)]
    return x * ops.reshape(factor, shape) + ops.reshape(offset, shape)


@lowers("dropout")
def dropout_for_inference(
    context: Context,
    x: Value,
    seed_tensor: None,
    p: Number,
    is_test: Literal[True],
    mode: Literal["upscale_in_train", "downgrade_in_infer"],
    seed: object,
    fix_seed: object,
    /,
) -> Value:
    return x if mode == "upscale_in_train" else x * ops.cast(1 - context.scalar(p, "float32"), x.dtype)


@lowers(DROPOUT_BY_MASK)
def dropout_by_mask(_: Context, x: Value, mask: Value, p: float, mode: str, /) -> Value:
    return ops.where(mask, upscaled(x, p, mode), 0)


def upscaled(x: Value, p: float, mode: str) -> Value:
    return x / ops.cast(1 - ops.const(p, "float32"), x.dtype) if mode == "upscale_in_train" else x


@lowers("embedding")
def embedding(context: Context, x: Value, weight: Value, padding_idx: int, sparse: bool, /) -> Value:
    need(x.dtype in ("int32", "int64"))
    ids = ops.cast(x, "int64")
    context.checks.append(ops.in_range(ids, 0, weight.shape[0]))
    rows = ops.take(weight, ids)
    return rows if padding_idx == -1 else ops.where(ops.reshape(ops.equal(ids, padding_idx), (*x.shape, 1)), 0, rows)


@lowers("one_hot")
def one_hot(context: Context, x: Value, classes: Size, /) -> Value:
    ids = ops.cast(x, "int64")
    context.checks.append(ops.in_range(ids, 0, classes))
    return ops.cast(ops.equal(ops.reshape(ids, (*x.shape, 1)), ops.iota(classes)), context.dtype)
