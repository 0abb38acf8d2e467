"""Cross-entropies."""

from __future__ import annotations

from typing import Literal

from sot_executor.backends.native.rules.reductions import logarithm_of_softmax
from sot_executor.backends.native.rules.registry import Context, axis_of, lowers, need
from sot_kernels import Value, ops

_LOWEST_LOGARITHM = -100


@lowers("cross_entropy_with_softmax")
def cross_entropy(
    context: Context,
    x: Value,
    label: Value,
    is_soft: bool,
    use_softmax: Literal[True],
    is_stable: bool,
    ignored: int,
    axis: int,
    /,
) -> list[Value]:
    axis = axis_of(x, axis)
    logarithms = logarithm_of_softmax(x, axis)
    if is_soft:
        need(label.type == x.type)
        terms = label * logarithms
    else:
        need(label.dtype in ("int32", "int64") and len(label.shape) == len(x.shape) and label.shape[axis] == 1)
        ids = ops.cast(label, "int64")
        context.checks.append(ops.in_range(ops.where(ops.equal(ids, ignored), 0, ids), 0, x.shape[axis]))
        terms = ops.where(ops.equal(ids, ops.positions(x, axis)) & ~ops.equal(ids, ignored), logarithms, 0)
    return [ops.apply("exp", logarithms), 0 - ops.total(terms, [axis])]


@lowers("sigmoid_cross_entropy_with_logits")
def binary_cross_entropy(
    _: Context, x: Value, label: Value, weight: None, normalize: Literal[False], ignored: int, /
) -> Value:
    need(x.is_float and len(label.shape) == len(x.shape))
    loss = ops.where(x > 0, x, 0) - x * label + ops.apply("log", 1 + ops.apply("exp", -abs(x)))
    return ops.where(is_ignored(label, ignored), 0, loss)


@lowers("bce_loss")
def binary_cross_entropy_of_chances(context: Context, x: Value, label: Value, /) -> Value:
    need(x.is_float and label.type == x.type)
    context.checks.append(ops.everywhere((x >= 0) & (x <= 1)))
    of_no, of_yes = (ops.apply("max", ops.apply("log", chance), _LOWEST_LOGARITHM) for chance in (1 - x, x))
    return (label - 1) * of_no - label * of_yes


def is_ignored(label: Value, ignored: int) -> Value:
    return ops.equal(ops.apply("trunc", label), ignored)
