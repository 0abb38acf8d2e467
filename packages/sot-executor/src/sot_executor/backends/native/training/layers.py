"""Derivatives of views, reductions and layers."""

from __future__ import annotations

from collections.abc import Sequence

from sot_executor.backends.native.rules import functions, layers
from sot_executor.backends.native.rules.context import Context, Number, axis_of
from sot_executor.backends.native.rules.reductions import Axes
from sot_executor.backends.native.rules.registry import Gradients, as_spelt, derives
from sot_kernels import Value, ops
from sot_kernels.autodiff import sum_to

as_spelt("reshape flatten squeeze unsqueeze transpose slice unbind unstack split split_with_num concat stack")
as_spelt("expand tile flip pad triu tril sum mean mean_all")
as_spelt("Tensor._tensor_use_gpudnn")
as_spelt("matmul bmm Tensor.__matmul__", keeps="x y")
as_spelt("expand_as roll channel_shuffle pixel_shuffle pixel_unshuffle pad3d")
as_spelt("repeat_interleave cumsum", keeps="x")
as_spelt("linear", keeps="x weight")


def _reduced_axes(x: Value, axis: Axes) -> list[int]:
    return sorted({axis_of(x, entry) for entry in ([axis] if isinstance(axis, int) else axis or range(len(x.shape)))})


def _aligned(reduced: Value, x: Value, axis: Axes) -> Value:
    axes = _reduced_axes(x, axis)
    return ops.reshape(reduced, (1 if i in axes else size for i, size in enumerate(x.shape)))


@derives("max min", keeps="x out")
def extreme(_: Context, g: Value, out: Value, /, x: Value, axis: Axes = None, keepdim: bool = False) -> Gradients:
    return {x: _aligned(g, x, axis) * ops.cast(ops.equal(x, _aligned(out, x, axis)), x.dtype)}  # each tie gets all


@derives("logsumexp", keeps="x out")
def logsumexp(_: Context, g: Value, out: Value, /, x: Value, axis: Axes = None, keepdim: bool = False) -> Gradients:
    return {x: _aligned(g, x, axis) * ops.apply("exp", x - _aligned(out, x, axis))}


@derives("p_norm", keeps="x out")
def p_norm(
    _: Context, g: Value, out: Value, x: Value, order: float, axis: int, epsilon: float, keep: bool, as_vector: bool, /
) -> Gradients:
    g, out = (_aligned(reduced, x, None if as_vector else axis) for reduced in (g, out))
    return {x: g * (ops.where(ops.equal(out, 0), 0, x / out) if order == 2 else functions.sign(x))}


@derives("softmax", keeps="out")
def softmax(_: Context, g: Value, out: Value, /, x: Value, axis: int = -1) -> Gradients:
    return {x: (g - ops.total(g * out, [axis_of(x, axis)])) * out}


@derives("log_softmax", keeps="out")
def log_of_softmax(_: Context, g: Value, out: Value, /, x: Value, axis: int = -1) -> Gradients:
    return {x: g - ops.apply("exp", out) * ops.total(g, [axis_of(x, axis)])}


def through_normalize(g: Value, x: Value, axes: Sequence[int], epsilon: Value) -> Value:
    """It spells the statistics as `ops.normalize` does, so that they are shared with the forward pass."""
    centred = x - ops.mean(x, axes)
    factor = 1 / ops.apply("sqrt", ops.mean(centred * centred, axes) + epsilon)
    normal = centred * factor
    return (g - ops.mean(g, axes) - normal * ops.mean(g * normal, axes)) * factor


@derives("layer_norm", keeps="x scale")
def layer_norm(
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


@derives(layers.DROPOUT_BY_MASK, keeps="mask")
def dropout(_: Context, g: Value, out: Value, x: Value, mask: Value, p: float, mode: str, /) -> Gradients:
    return {x: layers.upscaled(g * ops.cast(mask, g.dtype), p, mode)}
