"""Giving a tensor a backward function of our own.

A `PyLayer` alone cannot do it: its node checks no versions, and is not told whether the graph is retained. So two of
Paddle's ordinary nodes go before it, over tensors of one element, and a hook carries the real gradient past them:

    result <- unbind <- divide(., token) <- PyLayer <- the inputs
                     ^ takes the gradient      ^ runs the backward function

The engine then does all that it does for any op: it orders, prunes, accumulates, calls users' hooks, refuses a
pass that comes too late, and frees the token, which owns whatever the backward function has saved.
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
Backward: TypeAlias = Callable[[Tensor, bool], Sequence[Tensor]]

_CPU = paddle.CPUPlace()
_assign, _view, _divide, _unbind = (getattr(paddle._C_ops, op) for op in ("assign", "view_shape", "divide", "unbind"))
# The engine casts a gradient to the dtype that its node was made with, so the nodes have that of the result.
_DTYPES = {paddle.float32: np.dtype("float32"), paddle.float64: np.dtype("float64")}
_ONES = {dtype: paddle._C_ops.full([1], 1, dtype, _CPU) for dtype in _DTYPES}
# The node refuses a gradient for its first input if that is among `no_grad_vars`. This one never is.
_ANCHOR: Tensor = paddle._C_ops.full([], 0, paddle.float32, _CPU)
_ANCHOR.stop_gradient = False
_version = vars(paddle.Tensor)["_inplace_version"]


def frozen(x: Tensor) -> Tensor:
    """`x` with the history that it has now. Holding `x` itself would close a cycle if it were updated in place."""
    if x.stop_gradient:
        return x.detach()
    return x if x.is_leaf else _view(x, x.shape)


def attach(result: Tensor, inputs: Sequence[Tensor], watched: Sequence[Tensor], backward: Backward) -> Tensor:
    """`result`, as a function of `inputs`. The backward pass fails if one of `watched` is overwritten before it."""
    dtype = result.dtype
    one, saved = _ONES[dtype], _Saved(1, _DTYPES[dtype])
    saved[0] = 1
    saved.backward, saved.result_shape = backward, result.shape
    saved.watched, saved.versions = watched, [*map(_version, watched)]
    relay = _Relay(saved, one)
    saved.dividend = _Link.apply(relay, [_ANCHOR, *inputs])  # in one list, which `paddle.grad` does not prune
    quotient = _divide(saved.dividend, _owning(saved, _copy(one)))
    quotient._register_grad_hook(relay.take)
    (attached,) = _unbind(quotient, 0)  # its node stacks a gradient of any shape, and survives a missing one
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
    leaf = paddle._C_ops.full([], 0, getattr(paddle, dtype), _CPU)
    leaf.stop_gradient = False
    with paddle.enable_grad():
        spent = _assign(leaf)
    spent.backward()

    def spend(result: Tensor) -> Tensor:
        attached = _assign(spent)
        attached._set_impl(result)
        return attached

    return spend


def _copy(x: Tensor) -> Tensor:
    """A tensor with its own version, by far the cheapest way. It shares the history of `x`."""
    return x._tensor_use_gpudnn(False)


def _owning(array: np.ndarray[Any, Any], x: Tensor) -> Tensor:
    """`x`, changed to share the memory of the array, and so to keep it alive."""
    x.get_tensor().set(array, _CPU, True)
    return x


class _Saved(np.ndarray[Any, Any]):
    __slots__ = ("backward", "dividend", "result_shape", "versions", "watched")
    backward: Backward
    dividend: Tensor
    result_shape: list[int]
    versions: Sequence[int]
    watched: Sequence[Tensor]


class _Relay:
    """The hook. It lives as long as the result does, so between passes it owns nothing large."""

    __slots__ = ("_saved", "one", "pending")

    def __init__(self, saved: _Saved, one: Tensor) -> None:
        self._saved, self.one = weakref.ref(saved), one
        self.pending: list[tuple[_Saved, Tensor]] = []

    def take(self, stacked: Tensor) -> Tensor:
        saved = self._saved()
        assert saved is not None
        if [*map(_version, saved.watched)] != saved.versions:
            saved.dividend._bump_inplace_version()  # so that Paddle raises its own error
        else:
            shape = saved.result_shape
            is_given = len(stacked.shape) > len(shape)  # a `PyLayer` may give none, which counts as zeros
            gradient = _view(stacked, shape) if is_given else paddle._C_ops.full(shape, 0, stacked.dtype, _CPU)
            self.pending[:] = [(saved, gradient)]
        return self.one


class _Link(core.eager.PyLayer):
    """A `PyLayer` that is its own context."""

    def forward(self, relay: _Relay, _inputs: Sequence[Tensor]) -> Tensor:
        self.relay = relay
        return _copy(relay.one).detach()

    def backward(self, echo: Tensor) -> tuple[list[Tensor | None]]:
        saved, gradient = self.relay.pending.pop()
        gradients = saved.backward(gradient, paddle.is_grad_enabled())
        for x in gradients:
            x.stop_gradient = False  # as Paddle's nodes leave theirs
        # The node drops its context as this returns, and would crash in a later pass. The engine frees `echo` next.
        fuse = np.zeros(1)
        self.mending = weakref.ref(fuse, engine.context_setter(saved.dividend, self))
        _owning(fuse, echo)
        return ([None, *gradients],)


_Link._backward_function = _Link
