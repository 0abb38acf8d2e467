"""How to call, in static mode, the ops whose C function is missing there or takes other arguments."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import paddle
from paddle.base import core

from sot_executor.backends.pir.static_mode import Value, is_value, ops
from sot_executor.ops.activations import LEGACY
from sot_executor.ops.autograd import PY_LAYER
from sot_executor.ops.indexing import GET_ITEM, SET_ITEM

Form = Callable[..., Any]


def _operator(name: str) -> Form:
    function, reflected = getattr(operator, f"__{name.removeprefix('r')}__"), name.startswith("r")
    return lambda x, y: function(y, x) if reflected else function(x, y)


def _copy(x: Value, *_: object) -> Value:
    return ops.assign(x)


def _linear(x: Value, weight: Value, bias: Value | None, transposed: bool = False) -> Value:
    product = ops.matmul(x, weight, False, transposed)
    return product if bias is None else ops.add(product, bias)


def _full(shape: Any, value: Any, dtype: Any, _place: object) -> Value:
    return paddle.full(shape, value, dtype)


def _interpolation(op: str) -> Form:
    """The sizes of the result are attributes, unless they are given as tensors."""

    def form(x: Value, size: Any, sizes: Any, scale: Any, layout: str, *rest: Any) -> Value:
        extents, options = rest[:3], rest[3:]
        if any(map(is_value, extents)):
            sizes = [paddle.full([1], extent, "int32") for extent in extents[5 - x.ndim :]]
            extents = (-1, -1, -1)
        return getattr(ops, op)(x, size, sizes, scale, layout, *extents, *options)

    return form


def _activation(name: str) -> Form:
    return lambda x, *_: getattr(paddle.nn.functional, name.replace("hard_", "hard"))(x)


def _rnn(x: Value, state: Any, weights: Any, lengths: Any, _generator: object, *options: Any) -> Any:
    """Only a GPU's dropout keeps anything in the generator's tensor."""
    return ops.rnn(x, list(state), weights, lengths, ops.empty([0], paddle.uint8, core.CPUPlace()), *options)


def _pad(x: Value, paddings: list[Any], value: Any) -> Value:
    """The op takes only constant paddings."""
    if not any(map(is_value, paddings)):
        return ops.pad(x, paddings, value)
    for axis, amounts in enumerate(zip(paddings[::2], paddings[1::2], strict=True)):
        sizes = [paddle.shape(x)[at] for at in range(x.ndim)]
        before, after = (paddle.full([*sizes[:axis], n, *sizes[axis + 1 :]], value, x.dtype) for n in amounts)
        x = paddle.concat([before, x, after], axis) if any(is_value(n) or n for n in amounts) else x
    return x


def _triangle(op: str, keeps: Form) -> Form:
    """The op takes only a constant diagonal."""

    def form(x: Value, diagonal: Any = 0, **_: object) -> Value:
        if not is_value(diagonal):
            return getattr(ops, op)(x, diagonal)
        rows, columns = (paddle.arange(paddle.shape(x)[axis], dtype="int64") for axis in (-2, -1))
        return paddle.where(keeps(columns - rows.unsqueeze(1), diagonal), x, paddle.zeros_like(x))

    return form


def _scale(x: Value, scale: Any, bias: Any, bias_after_scale: bool) -> Value:
    if not is_value(bias):
        return ops.scale(x, scale, bias, bias_after_scale)
    bias = bias.astype(x.dtype)
    return ops.scale(x, scale, 0, True) + bias if bias_after_scale else ops.scale(x + bias, scale, 0, True)


_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul".split()
_OPERATORS = {
    f"Tensor.__{name}__": _operator(name)
    for name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *"eq ne lt le gt ge".split())
}
FORMS: dict[str, Form] = {
    **_OPERATORS,
    **{f"Tensor.{name}": _copy for name in "clone data detach detach_ contiguous _copy_to _tensor_use_gpudnn".split()},
    "Tensor": lambda value, **_: paddle.assign(value),
    "Tensor.stop_gradient": lambda x, flag: None,
    PY_LAYER: lambda outputs, inputs, context, settings: outputs,
    GET_ITEM: operator.getitem,
    SET_ITEM: vars(paddle.static)["setitem"],
    "linear": _linear,
    "linear_v2": _linear,
    **{
        f"{kind}_interp": _interpolation(f"{kind}_interp")
        for kind in "linear bilinear trilinear nearest bicubic".split()
    },
    **{f"legacy.{name}": _activation(name) for name in LEGACY},
    "paddle.Tensor._to": lambda x, device=None, dtype=None, *_, **__: x.astype(dtype or x.dtype),
    "pow": lambda x, y, **_: ops.elementwise_pow(x, y.astype(x.dtype)) if is_value(y) else ops.pow(x, y),
    "pad": _pad,
    "tril": _triangle("tril", operator.le),
    "triu": _triangle("triu", operator.ge),
    "rnn": _rnn,
    "scale": _scale,
    "full": _full,
    "zeros": lambda shape, dtype, place: _full(shape, 0, dtype, place),
    "ones": lambda shape, dtype, place: _full(shape, 1, dtype, place),
}
