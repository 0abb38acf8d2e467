"""Giving a tensor a backward function of our own.

The tensor's node is made as a `PyLayer`'s, and then given the class in csrc/nodes.c. Paddle's engine does for it all
that it does for any op: it orders, prunes, accumulates, calls users' hooks, and refuses a pass that comes too late.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import paddle
from paddle.base import core

from sot_executor.paddle_abi import _native, engine

Tensor: TypeAlias = Any  # with its private methods
# From the result's gradient, and whether `create_graph` is on, to the gradient of each input; or to None if a tensor
# that it needs has been overwritten. If it raises, as on Ctrl-C, it may be called again.
Backward: TypeAlias = Callable[[Tensor, bool], Sequence[Tensor] | None]

_OVERWRITTEN = "a tensor that is needed for gradient computation has been modified by an inplace operation"
_assign, _view = (getattr(paddle._C_ops, op) for op in ("assign", "view_shape"))
_any_leaf = functools.cache(engine.new_leaf)
_version_of: Callable[[Tensor], int] = vars(paddle.Tensor)["_inplace_version"]


def is_available() -> bool:
    """Whether `attach` may be called."""
    return engine.pack_hook() is not None


def versions_of(tensors: Iterable[Tensor]) -> tuple[int, ...]:
    return tuple(map(_version_of, tensors))


def with_current_history(x: Tensor) -> Tensor:
    """`x` as Paddle's nodes save it: later writes show, but not a later history, nor `x.data = other`."""
    if x.stop_gradient:
        return x.detach()
    if x.is_leaf:
        return _native.copy_handle(x)
    saved = _view(x, x.shape)  # sharing the history of `x` would close a cycle if it were updated in place
    saved._set_impl(x)
    return saved


def with_spent_history(result: Tensor) -> Tensor:
    """`result`, as if `backward` had been through it, so that a second pass raises."""
    attached = _assign(_any_leaf())
    _native.clear_node(attached)
    attached._set_impl(result)
    return attached


def attach(result: Tensor, inputs: Sequence[Tensor], backward: Backward) -> Tensor:
    """`result`, as a function of `inputs`. `backward` must own no tensor that has the new node in its history."""
    attached = _Context.apply(inputs, lambda: result, backward)  # `paddle.grad` prunes no input of a list
    _native.adopt_node(attached)
    return attached


def deposit(leaf: Tensor, gradient: Tensor, stop_gradient: bool) -> None:
    """What the engine does with the gradient of a leaf that has none to add it to."""
    gradient.stop_gradient = stop_gradient
    leaf.grad_ = gradient
    leaf._unset_fake_empty()


class _Context(core.eager.PyLayer):  # type: ignore[misc]
    """A `PyLayer` that is its own context."""

    def forward(self, _inputs: Sequence[Tensor], give_result: Callable[[], Tensor], backward: Backward) -> Tensor:
        result = give_result()  # as an argument, it would count among the inputs
        self.shape, self.backward = result.shape, backward
        return result.detach()

    def pull(self, gradient: Tensor, create_graph: bool) -> list[Tensor]:
        if gradient.shape != self.shape:  # a user may give `[1]` for a scalar
            gradient = gradient.reshape(self.shape)
        gradients = self.backward(gradient, create_graph and paddle.is_grad_enabled())
        if gradients is None:
            raise RuntimeError(_OVERWRITTEN)
        return [*gradients]


_Context._backward_function = _Context
