"""Giving a tensor a backward function of our own, with nodes that Paddle made.

`PyLayer` cannot do it: its node crashes in a second backward pass, and checks no versions. So the gradient goes
through Paddle's ordinary nodes, whose tensors have been swapped for an empty one, and hooks carry the real data:

    result <- unbind <- divide(., token) <- concat <- a view of each input
                     ^ takes the gradient ^ runs    ^ hands over one input's gradient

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

Tensor: TypeAlias = Any  # with its private methods
# From the result's gradient, and whether `create_graph` is on, to the gradient of each input.
Backward: TypeAlias = Callable[[Tensor, bool], Sequence[Tensor]]

_CPU = paddle.CPUPlace()
_OPS = ("assign", "view_shape", "concat", "divide", "unbind")
_assign, _view, _concat, _divide, _unbind = (getattr(paddle._C_ops, op) for op in _OPS)
# The engine casts a gradient to the dtype that its node was made with, so the nodes have that of the result.
_DTYPES = {paddle.float32: np.float32, paddle.float64: np.float64}
_EMPTY = {dtype: paddle._C_ops.empty([1, 0], dtype, _CPU) for dtype in _DTYPES}


def frozen(x: Tensor) -> Tensor:
    """`x` with the history that it has now. Holding `x` itself would close a cycle if it were updated in place."""
    if x.stop_gradient:
        return x.detach()
    return x if x.is_leaf else _view(x, x.shape)


def attach(result: Tensor, inputs: Sequence[Tensor], watched: Sequence[Tensor], backward: Backward) -> Tensor:
    """`result`, as a function of `inputs`. The backward pass fails if one of `watched` is overwritten before it."""
    empty, saved = _EMPTY[result.dtype], _Saved(1, _DTYPES[result.dtype])
    saved.backward, saved.result_shape = backward, result.shape
    saved.watched, saved.versions = watched, [x._inplace_version() for x in watched]
    token = empty._tensor_use_gpudnn(False)  # by far the cheapest way to a new tensor
    token.get_tensor().set(saved, _CPU, True)  # it shares the array's memory, and so keeps it alive

    gradients: dict[int, Tensor] = {}
    stubs = [_view(x, x.shape) for x in inputs]
    for position, stub in enumerate(stubs):
        stub._set_impl(empty)
        stub._register_grad_hook(functools.partial(gradients.pop, position))
    joined = _concat(stubs, 1)
    relay = _Relay(saved, joined.detach(), gradients)
    joined._register_grad_hook(relay.run)
    quotient = _divide(joined, token)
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


class _Saved(np.ndarray[Any, Any]):
    __slots__ = ("backward", "result_shape", "versions", "watched")
    backward: Backward
    result_shape: list[int]
    versions: Sequence[int]
    watched: Sequence[Tensor]


class _Relay:
    """The hooks. They live as long as the result does, so between passes they own nothing large."""

    __slots__ = ("_dividend", "_gradients", "_pending", "_saved")

    def __init__(self, saved: _Saved, dividend: Tensor, gradients: dict[int, Tensor]) -> None:
        self._saved, self._dividend, self._gradients = weakref.ref(saved), dividend, gradients
        self._pending: list[tuple[Backward, Tensor]] = []

    def take(self, stacked: Tensor) -> Tensor:
        saved = self._saved()
        assert saved is not None
        if [x._inplace_version() for x in saved.watched] != saved.versions:
            self._dividend._bump_inplace_version()  # so that Paddle raises its own error
        else:
            # A `PyLayer` may give no gradient, which Paddle's nodes take for zeros if they can take it at all.
            shape = saved.result_shape
            gradient = _view(stacked, shape) if stacked._numel() else paddle._C_ops.full(shape, 0, stacked.dtype, _CPU)
            self._pending[:] = [(saved.backward, gradient)]
        return _EMPTY[self._dividend.dtype]

    def run(self, echo: Tensor) -> None:
        backward, gradient = self._pending.pop()
        # The dividend's gradient has a history only if the engine is recording.
        self._gradients.update(enumerate(backward(gradient, echo.grad_fn is not None)))
