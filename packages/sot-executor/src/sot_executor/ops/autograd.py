"""Giving results that are already computed the `backward` of a `PyLayer`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from paddle.autograd import PyLayer


class _Precomputed(PyLayer):
    @staticmethod
    def forward(context: Any, prepare: Callable[[Any], Any], *_inputs: Any) -> Any:
        return prepare(context)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        return context._sot_layer.backward(context, *gradients)


def attach_backward(
    layer: type, names: Sequence[str], values: Sequence[Any], outputs: Any, inputs: Sequence[Any]
) -> Any:
    """`names` and `values` are what the layer's `forward` put in its context."""

    def prepare(context: Any) -> Any:
        context._sot_layer = layer
        for name, value in zip(names, values, strict=True):
            setattr(context, name, value)
        return outputs

    return _Precomputed.apply(prepare, *inputs)
