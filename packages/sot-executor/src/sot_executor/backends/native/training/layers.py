"""Derivatives of reductions."""

from __future__ import annotations

from sot_executor.backends.native.rules import functions
from sot_executor.backends.native.rules.context import Context, axis_of
from sot_executor.backends.native.rules.reductions import Axes
from sot_executor.backends.native.rules.registry import Gradients, as_spelt, derives
from sot_kernels import Value, ops

as_spelt("sum mean mean_all")
as_spelt("cumsum", keeps="x")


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
