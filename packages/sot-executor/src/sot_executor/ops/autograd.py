"""Giving results that are already computed the `backward` of a `PyLayer`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from paddle.autograd import PyLayer, PyLayerContext

# What Paddle's own context keeps in C, and reads as soon as `forward` returns.
SETTINGS = ("container", "non_differentiable", "not_inplace_tensors", "materialize_grads", "grad_in_dtype_consistent")


class Context(PyLayerContext):
    """What `forward` is given. The real context, which exists only later, takes over its `__dict__`."""


def new_context() -> Context:
    return Context()


class _Precomputed(PyLayer):
    @staticmethod
    def forward(context: Any, prepare: Callable[[Any], Any], *_inputs: Any) -> Any:
        return prepare(context)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        return context._forward_layer.backward(context, *gradients)


def attach_backward(outputs: Any, inputs: Sequence[Any], stand_in: Context, settings: Sequence[tuple[str, Any]]) -> Any:
    def prepare(context: Any) -> Any:
        context.__dict__ = vars(stand_in)
        for name, value in settings:
            setattr(context, name, value)
        return outputs

    return _Precomputed.apply(prepare, *inputs)
