"""Compiled gradients under `recompute(use_reentrant=False)`.

Paddle drops each tensor that a function's ops save, calls the function again when one is needed, and pairs the tensors
of the two calls by their order. A compiled graph saves others, and either call may miss the cache. So a graph that is
a whole first call *takes over*: it gives Paddle one token, whose unpacking starts the second call, and switches the
hooks off. What our autograd nodes read is then paired by node.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

import paddle
from paddle.base import core

from sot_executor.ops.modes import AMP_LISTS
from sot_executor.paddle_abi import engine
from sot_executor.paddle_abi.bridge import Tensor

Fetch: TypeAlias = Callable[[], Sequence[Tensor] | None]  # None if the second call has not made the same node

_current: ContextVar[_Call | None] = ContextVar("sot_executor.recomputation", default=None)


class Recomputed:
    """A function, for one call of `recompute`. The token leads back here through C++, so this must not hold it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._amp_lists: Any = None  # those of the first call
        self._reads: dict[Hashable, Sequence[Tensor]] = {}
        self._is_taken_over = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not (engine.pack_hook() and paddle.is_grad_enabled()):
            return self._function(*args, **kwargs)
        call = _Call(self._reads, is_first=self._amp_lists is None)
        if call.is_first:
            self._amp_lists = AMP_LISTS.get()
        else:
            AMP_LISTS.set(self._amp_lists)  # Paddle's `auto_cast` spells them otherwise, which would fail a guard
        if self._is_taken_over:
            call.take_over()
        outer = _current.set(call if call.is_first or self._is_taken_over else None)
        try:
            return self._function(*args, **kwargs)
        finally:
            _current.reset(outer)
            self._is_taken_over = call.token is not None


class _Call:
    def __init__(self, reads: dict[Hashable, Sequence[Tensor]], is_first: bool) -> None:
        self.reads, self.is_first = reads, is_first
        self.token: Any = None
        self._served: set[Hashable] = set()

    def take_over(self) -> None:
        contexts: list[Any] = []
        _Token.apply(engine.new_leaf(), contexts.append)
        (self.token,) = contexts
        core.eager.reset_saved_tensors_hooks()

    def fetch(self, key: Hashable) -> Sequence[Tensor] | None:
        """A node that asks twice is in another backward pass, for which Paddle would call the function once more."""
        if not self._served or key in self._served:
            self._served.clear()
            self.token.saved_tensor()
        self._served.add(key)
        return self.reads.pop(key, None)


class _Token(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context: Any, x: Tensor, keep: Callable[[Any], None]) -> Tensor:
        context.save_for_backward(x)
        keep(context)
        return x.clone()


def take_over() -> bool:
    """For a graph that is a whole call, and finds hooks on saved tensors: whether it may go on with its own nodes."""
    if (call := _current.get()) is not None:
        call.take_over()
    return call is not None


def defer(key: Hashable, reads: Sequence[Tensor]) -> Fetch | None:
    """How a node of such a graph gets `reads` back, if it is to drop them."""
    if (call := _current.get()) is None or call.token is None:
        return None
    if call.is_first:
        return lambda: call.fetch(key)
    call.reads[key] = reads
    return None
