"""Giving a tensor a backward function of our own.

The tensor's node is made as a `PyLayer`'s, and then given the methods in `node_class`. Paddle's engine does for it all
that it does for any op: it orders, prunes, accumulates, calls users' hooks, and refuses a pass that comes too late.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import paddle
from paddle.base import core

from sot_executor.backends.choices import native_backend
from sot_executor.paddle_abi import engine

Tensor: TypeAlias = Any  # with its private methods
# From the result's gradient, and whether `create_graph` is on, to the gradient of each input.
Backward: TypeAlias = Callable[[Tensor, bool], Sequence[Tensor] | None]

_assign, _view = (getattr(paddle._C_ops, op) for op in ("assign", "view_shape"))
version_of: Callable[[Tensor], int] = vars(paddle.Tensor)["_inplace_version"]


def is_available() -> bool:
    """Whether `attach` may be called."""
    if engine.pack_hook() is None or native_backend() is None:
        return False
    from sot_executor.paddle_abi import node_class  # it needs `sot-kernels`

    return node_class.can_derive()


def frozen(x: Tensor) -> Tensor:
    """`x` with the history that it has now. Holding `x` itself would close a cycle if it were updated in place."""
    if x.stop_gradient:
        return x.detach()
    return x if x.is_leaf else _view(x, x.shape)


def versions_of(tensors: Iterable[Tensor]) -> tuple[int, ...]:
    return tuple(map(version_of, tensors))


def attach(result: Tensor, inputs: Sequence[Tensor], *rest: Any) -> Tensor:
    """`result`, as a function of `inputs`. The backward pass fails if one of `watched` is overwritten before it."""
    watched, backward = rest if len(rest) == 2 else ((), *rest)
    link = _Link(result, watched, backward)
    attached = _Context.apply(inputs, link)  # the inputs are in one slot, which `paddle.grad` does not prune
    engine.set_class(attached, _node_class())
    return attached


def deposit(leaf: Tensor, gradient: Tensor, stop_gradient: bool) -> None:
    """What the engine does with the gradient of a leaf that has none to add it to."""
    gradient.stop_gradient = stop_gradient
    leaf.grad_ = gradient
    leaf._unset_fake_empty()


@functools.cache
def spender(dtype: str) -> Callable[[Tensor], Tensor]:
    """Gives a result the history of one that `backward` has been through, so that a second pass raises."""
    with paddle.enable_grad():
        spent = _assign(engine.new_leaf(dtype))
    spent.backward()

    def spend(result: Tensor) -> Tensor:
        attached = _assign(spent)
        attached._set_impl(result)
        return attached

    return spend


def with_spent_history(result: Tensor) -> Tensor:
    return spender(str(result.dtype).removeprefix("paddle."))(result)


with_current_history = frozen


class _Link:
    """What a node knows. It owns no tensor that has the node in its history."""

    __slots__ = ("backward", "result", "shape", "versions", "watched")

    def __init__(self, result: Tensor, watched: Sequence[Tensor], backward: Backward) -> None:
        self.result, self.shape, self.backward = result, result.shape, backward
        self.watched, self.versions = watched, [*map(version_of, watched)]


class _Context(core.eager.PyLayer):  # type: ignore[misc]
    """A `PyLayer` that is its own context."""

    def forward(self, _inputs: Sequence[Tensor], link: _Link) -> Tensor:
        self.link, result, link.result = link, link.result, None
        return result.detach()

    def pull(self, gradient: Tensor, create_graph: bool) -> list[Tensor] | None:
        link = self.link
        if [*map(version_of, link.watched)] != link.versions:
            return None
        if gradient.shape != link.shape:  # a user may give `[1]` for a scalar
            gradient = gradient.reshape(link.shape)
        gradients = link.backward(gradient, create_graph and paddle.is_grad_enabled())
        return None if gradients is None else [*gradients]


_Context._backward_function = _Context


@functools.cache
def _node_class() -> int:
    from sot_executor.paddle_abi import node_class

    leaf = engine.new_leaf()
    with paddle.enable_grad():
        example = _Context.apply([leaf], _Link(_assign(leaf), (), lambda *_: ()))
    return node_class.derive(example, _Context.pull)
