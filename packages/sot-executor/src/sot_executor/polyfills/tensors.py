"""Parts of Paddle that are written in C, or that go through NumPy and so would fix symbolic sizes."""

from __future__ import annotations

from math import prod
from typing import Any

from paddle.autograd import PyLayerContext
from paddle.base.core import _has_grad, _set_has_grad

from sot_executor.ops.autograd import attach_backward


def element_count(cls: type, shape: list[int]) -> Any:
    count: Any = int.__new__(cls, prod(shape))
    count.as_shape = shape
    return count


class Context(PyLayerContext):
    """Collects what `forward` leaves for `backward`, before the real context exists."""


def apply_py_layer(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    context, enabled = Context(), _has_grad()
    _set_has_grad(False)
    try:
        outputs = layer.forward(context, *args, **kwargs)
    finally:
        _set_has_grad(enabled)
    state = vars(context)
    return attach_backward(layer, tuple(state), tuple(state.values()), outputs, (*args, *kwargs.values()))
