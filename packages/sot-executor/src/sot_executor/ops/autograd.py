"""`paddle.grad`, `backward`, `clear_gradient` and the `backward` of a `PyLayer`, as ops.

Exported scripts copy the functions of the first three, so those need only `paddle`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle.autograd import PyLayer, PyLayerContext

from sot_executor.graph import Node, Var
from sot_executor.graph.ir import tensors_in
from sot_executor.ops.registry import ask, define, traits_of
from sot_executor.ops.shape_rules import like_x, nothing, shapes_in

GRAD, BACKWARD, CLEAR, PY_LAYER = "grad", "backward", "clear_gradient", "py_layer"

define("Tensor.detach_", "x", like_x)
define("Tensor.stop_gradient", "x flag", nothing)
define(GRAD, "inputs outputs seeds create_graph allow_unused", lambda s, inputs: shapes_in(inputs), gaps=True)
define(
    BACKWARD,
    "unfilled filled sums roots seeds retain_graph",
    lambda s, unfilled: shapes_in(unfilled),
    gaps=True,
    writes="sums",
    unversioned=True,
    changes_gradients=lambda filled, sums: list(zip(filled, sums, strict=True)),
)
define(
    CLEAR,
    "leaf gradient set_to_zero was_absent",
    nothing,
    writes="gradient",
    unversioned=True,
    changes_gradients=lambda leaf, gradient: [(leaf, gradient)],
)
define(
    PY_LAYER,
    "outputs inputs context settings",
    lambda s, outputs: shapes_in(outputs),
    view=True,
    # An input that is returned is given a new place in the history of gradients.
    writes=lambda outputs, inputs: [var for var in tensors_in(outputs) if var in tensors_in(inputs)],
    fallible=True,
    custom_gradient=True,
)


def given_gradients(node: Node) -> list[tuple[Var, Var]]:
    """The leaves whose gradients a node changes, each with that gradient."""
    changes = traits_of(node).changes_gradients
    return ask(changes, node.arguments) if changes else []


def partial_gradients(
    inputs: Sequence[Any], outputs: Sequence[Any], seeds: Sequence[Any], create_graph: bool, allow_unused: bool
) -> list[Any]:
    """Whether the graph is retained makes no difference: Paddle runs, and frees, a copy of it."""
    return list(paddle.grad(outputs, inputs, list(seeds) or None, create_graph=create_graph, allow_unused=allow_unused))


def run_backward(
    unfilled: Sequence[Any],
    filled: Sequence[Any],
    sums: Sequence[Any],
    roots: Sequence[Any],
    seeds: Sequence[Any],
    retain_graph: bool,
) -> list[Any]:
    """Gives the new gradients of the `unfilled` leaves. Those of the `filled` ones are `sums`, and are added to."""
    paddle.autograd.backward(list(roots), list(seeds) or None, retain_graph)
    return [leaf._grad_ivar() for leaf in unfilled]


def clear_gradient(leaf: Any, gradient: Any, set_to_zero: bool, was_absent: bool) -> None:
    """`gradient` is the leaf's. `was_absent` says that before the backward pass that gave it, there was none."""
    leaf.clear_gradient(set_to_zero)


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
