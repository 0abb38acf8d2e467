"""Derivatives of convolution, pooling and the norms over channels, and batch norm in training mode."""

from __future__ import annotations

from typing import Literal, TypeAlias

from sot_executor.backends.native.rules import layers, windows
from sot_executor.backends.native.rules.context import Context, Number, axis_of, need
from sot_executor.backends.native.rules.registry import OWN_RULES, Gradients, Rule, as_spelt, derives, pulled_back
from sot_executor.backends.native.training.layers import through_normalize
from sot_kernels import Value, ops, volume
from sot_kernels.autodiff import ancestors

Layout: TypeAlias = Literal["NCHW", "NHWC"]

as_spelt(
    "conv2d conv3d depthwise_conv2d conv2d_transpose conv3d_transpose depthwise_conv2d_transpose", keeps="x filters"
)
as_spelt("instance_norm", keeps="x scale")
as_spelt("group_norm", keeps="x scale bias out")


# An adaptive pool is given a copy of its operand, which has a version of its own.
@derives("pool2d pool3d", keeps=lambda arguments: "out" if arguments["is_adaptive"] else "x out")
def pool(context: Context, g: Value, out: Value, x: Value, *settings: object) -> Gradients:
    spelt = Rule(windows.pool, in_place=False)(context, (x, *settings), {})
    assert isinstance(spelt, Value)
    for largest in ancestors([spelt]):
        if largest.op == "reduce" and largest.attrs[0] == "max":
            # Paddle gives all of the gradient to the first tap that holds the maximum.
            (patches,), (_, axes) = largest.operands, largest.attrs
            taps = patches.shape[axes[0] :]
            order = ops.reshape(ops.cast(ops.iota(volume(taps)), "int32"), taps)
            first = ops.reduce("min", ops.where(ops.equal(patches, largest), order, volume(taps)), axes)
            spelt, g = patches, ops.where(ops.equal(order, first), pulled_back(spelt, g, largest), 0)
    return {x: pulled_back(spelt, g, x)}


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
        return [layers.batch_norm_for_inference(context, x, mean, variance, scale, bias, True, *settings)]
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
