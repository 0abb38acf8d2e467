"""Layer, group, instance and batch norm."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeAlias

from sot_executor.backends.native.rules.context import (
    Context,
    Number,
    axis_of,
    need,
)
from sot_executor.backends.native.rules.registry import (
    OWN_RULES,
    Gradients,
    Rule,
    as_spelt,
    derives,
    lowers,
)
from sot_kernels import Value, ops, volume
from sot_kernels.autodiff import sum_to

Layout: TypeAlias = Literal["NCHW", "NHWC"]


def through_normalize(g: Value, x: Value, axes: Sequence[int], epsilon: Value) -> Value:
    """It spells the statistics as `ops.normalize` does, so that they are shared with the forward pass."""
    centred = x - ops.mean(x, axes)
    factor = 1 / ops.apply("sqrt", ops.mean(centred * centred, axes) + epsilon)
    normal = centred * factor
    return (g - ops.mean(g, axes) - normal * ops.mean(g * normal, axes)) * factor


@lowers("layer_norm")
def layer_norm(
    context: Context, x: Value, scale: Value | None, bias: Value | None, epsilon: Number, first_axis: int, /
) -> Value:
    need(x.is_float)
    first = axis_of(x, first_axis)
    result = ops.normalize(x, range(first, len(x.shape)), context.single(epsilon))
    result = result if scale is None else result * ops.reshape(scale, x.shape[first:])
    return result if bias is None else result + ops.reshape(bias, x.shape[first:])


@derives("layer_norm", keeps="x scale")
def layer_norm_grad(
    context: Context,
    g: Value,
    out: Value,
    x: Value,
    scale: Value | None,
    bias: Value | None,
    epsilon: Number,
    first_axis: int,
    /,
) -> Gradients:
    first = axis_of(x, first_axis)
    axes, row, small = range(first, len(x.shape)), x.shape[first:], context.single(epsilon)
    scaled = g if scale is None else g * ops.reshape(scale, row)
    terms = [(scale, g * ops.normalize(x, axes, small)), (bias, g)]
    affine = {part: ops.reshape(sum_to(term, row), part.shape) for part, term in terms if part is not None}
    return {x: through_normalize(scaled, x, axes, small), **affine}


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


as_spelt("group_norm", keeps="x scale bias out")


@lowers("instance_norm")
def instance_norm(context: Context, x: Value, scale: Value | None, bias: Value | None, epsilon: Number, /) -> Value:
    need(len(x.shape) > 2)
    by_channel = (x.shape[1], *[1] * (len(x.shape) - 2))
    result = ops.normalize(x, range(2, len(x.shape)), context.single(epsilon))
    result = result if scale is None else result * ops.reshape(scale, by_channel)
    return result if bias is None else result + ops.reshape(bias, by_channel)


as_spelt("instance_norm", keeps="x scale")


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


def _other_axes(x: Value, layout: Layout) -> list[int]:
    channels = axis_of(x, 1 if layout == "NCHW" else -1)
    return [axis for axis in range(len(x.shape)) if axis != channels]


def _by_channel(vector: Value, x: Value, layout: Layout) -> Value:
    return ops.reshape(vector, (1 if axis in _other_axes(x, layout) else size for axis, size in enumerate(x.shape)))


def batch_norm(
    context: Context,
    x: Value,
    mean: Value,
    variance: Value,
    scale: Value | None,
    bias: Value | None,
    is_test: bool,
    momentum: Number,
    epsilon: Number,
    layout: Layout,
    use_global_stats: bool,
    trainable_statistics: Literal[False],
    /,
) -> list[Value]:
    """The result, and in training mode the new running statistics."""
    if is_test:
        settings = (momentum, epsilon, layout, use_global_stats, trainable_statistics)
        return [batch_norm_for_inference(context, x, mean, variance, scale, bias, True, *settings)]
    axes = _other_axes(x, layout)
    need(not use_global_stats and context.at_most(2, volume(x.shape[axis] for axis in axes)))
    result = ops.normalize(x, axes, context.single(epsilon))
    result = result if scale is None else result * _by_channel(scale, x, layout)
    result = result if bias is None else result + _by_channel(bias, x, layout)
    centred, keep = x - ops.mean(x, axes), context.single(momentum)
    statistics = [(mean, ops.mean(x, axes)), (variance, ops.mean(centred * centred, axes))]
    return [result, *(old * keep + ops.reshape(new, old.shape) * (1 - keep) for old, new in statistics)]


OWN_RULES["batch_norm"] = Rule(batch_norm, in_place=False)


@derives("batch_norm", keeps="x mean variance scale bias")
def through_batch_norm(
    context: Context,
    g: Value,
    out: Value,
    x: Value,
    mean: Value,
    variance: Value,
    scale: Value | None,
    bias: Value | None,
    is_test: bool,
    momentum: Number,
    epsilon: Number,
    layout: Layout,
    *_: object,
) -> Gradients:
    axes, small = _other_axes(x, layout), context.single(epsilon)
    if is_test:
        factor = _by_channel(1 / ops.apply("sqrt", variance + small), x, layout)
        normal, by_x = (x - _by_channel(mean, x, layout)) * factor, g * factor
    else:
        normal, by_x = ops.normalize(x, axes, small), through_normalize(g, x, axes, small)
    terms = [(scale, g * normal), (bias, g)]
    affine = {part: ops.reshape(ops.total(term, axes), part.shape) for part, term in terms if part is not None}
    return {x: by_x if scale is None else by_x * _by_channel(scale, x, layout), **affine}
