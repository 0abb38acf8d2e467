"""Giving a tensor a backward function of our own.

A `PyLayer` alone cannot do it: its node checks no versions, and does not know whether the graph is retained. So an
ordinary node of Paddle's stands before it as a gate, which multiplies by one:

    result <- unbind <- multiply <- PyLayer <- the inputs

The gate works on single numbers. The result's gradient is taken from it by a hook, and `unbind` keeps that apart from
users' hooks. The engine then does all that it does for any op: it orders, prunes, accumulates, calls users' hooks, and
refuses a pass that comes too late.

Even a scalar's gradient must not pass through the gate: under `create_graph` its history would lead back to the
`PyLayer`, which would then run without the gate, or after it has been freed.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import paddle
from paddle.base import core

from sot_executor.ops import engine

Tensor: TypeAlias = Any  # with its private methods
# From the result's gradient, and whether `create_graph` is on, to the gradient of each input.
# It may keep the first only under `create_graph`.
Backward: TypeAlias = Callable[[Tensor, bool], Sequence[Tensor]]

_CPU = paddle.CPUPlace()
_OPS = ("assign", "full", "multiply", "unbind", "view_shape")
_assign, _full, _multiply, _unbind, _view = (getattr(paddle._C_ops, op) for op in _OPS)
version_of: Callable[[Tensor], int] = vars(paddle.Tensor)["_inplace_version"]
# The engine casts a gradient to the dtype that its node was made with, so the nodes have that of the result.
_ONES = {dtype: _full([1], 1, dtype, _CPU) for dtype in (paddle.float32, paddle.float64)}
# The node refuses a gradient for its first input if that is among `no_grad_vars`. This one never is.
_ANCHOR = _full([], 0, paddle.float32, _CPU)
_ANCHOR.stop_gradient = False


def frozen(x: Tensor) -> Tensor:
    """`x` with the history that it has now. Holding `x` itself would close a cycle if it were updated in place."""
    if x.stop_gradient:
        return x.detach()
    return x if x.is_leaf else _view(x, x.shape)


def attach(result: Tensor, inputs: Sequence[Tensor], watched: Sequence[Tensor], backward: Backward) -> Tensor:
    """`result`, as a function of `inputs`. The backward pass fails if one of `watched` is overwritten before it."""
    link = _Link(result, watched, backward)
    factor = _Context.apply(link, (_ANCHOR, *inputs))  # in one slot, which `paddle.grad` does not prune
    attached = _multiply(factor, link.one)
    attached._register_grad_hook(functools.partial(link.admit, factor))
    link.factor, link.gate = weakref.ref(factor), engine.node_address(attached)
    (attached,) = _unbind(attached, 0)  # its node stacks a gradient of any shape, and survives a missing one
    attached._set_impl(result)
    return attached


def deposit(leaf: Tensor, gradient: Tensor, stop_gradient: bool) -> None:
    """What the engine does with the gradient of a leaf that has none to add it to."""
    gradient.stop_gradient = stop_gradient
    leaf.grad_ = gradient
    leaf._unset_fake_empty()


@functools.cache
def spender(dtype: str) -> Callable[[Tensor], Tensor]:
    """Gives a result the history of one that `backward` has been through, so that a second pass raises."""
    leaf = _full([], 0, getattr(paddle, dtype), _CPU)
    leaf.stop_gradient = False
    with paddle.enable_grad():
        spent = _assign(leaf)
    spent.backward()

    def spend(result: Tensor) -> Tensor:
        attached = _assign(spent)
        attached._set_impl(result)
        return attached

    return spend


class _Link:
    """What the gate and the `PyLayer` share. Both own it, so it owns no tensor that has either in its history."""

    __slots__ = ("backward", "factor", "gate", "one", "shape", "taken", "versions", "watched")
    factor: weakref.ref[Tensor]  # the result of the `PyLayer`, which the gate's hook keeps alive
    gate: int
    taken: Tensor

    def __init__(self, result: Tensor, watched: Sequence[Tensor], backward: Backward) -> None:
        self.shape = result.shape
        self.one = _ONES[result.dtype]
        self.backward, self.watched, self.versions = backward, watched, [*map(version_of, watched)]

    def admit(self, factor: Tensor, gradient: Tensor) -> Tensor:
        if [*map(version_of, self.watched)] != self.versions:
            factor._bump_inplace_version()  # so that the gate raises Paddle's own error
        else:
            is_given = len(gradient.shape) > len(self.shape)  # a `PyLayer` may give none, which counts as zeros
            self.taken = _view(gradient, self.shape) if is_given else _full(self.shape, 0, gradient.dtype, _CPU)
        return self.one

    def run(self, create_graph: bool) -> Sequence[Tensor]:
        gradient, self.taken = self.taken, None
        gradients = self.backward(gradient, create_graph)
        if engine.is_spent(self.gate):
            del self.backward, self.watched
        for x in gradients:
            x.stop_gradient = False  # as Paddle's nodes leave theirs
        return gradients


class _Context(core.eager.PyLayer):  # type: ignore[misc]
    """A `PyLayer` that is its own context."""

    def forward(self, link: _Link, _inputs: Sequence[Tensor]) -> Tensor:
        self._link = link
        return link.one._tensor_use_gpudnn(False).detach()  # by far the cheapest way to a version of its own

    def backward(self, echo: Tensor) -> tuple[list[Tensor | None]]:
        gradients = self._link.run(paddle.is_grad_enabled())
        # The node drops its context when this returns, and would crash in a later pass. The engine frees `echo` next.
        fuse = np.zeros(1)
        self._mending = weakref.ref(fuse, engine.context_setter(self._link.factor(), self))
        echo.get_tensor().set(fuse, _CPU, True)  # it shares the array's memory, and so keeps it alive
        return ([None, *gradients],)


_Context._backward_function = _Context
