"""What Paddle's autograd engine has no call for: its hooks, its stale gradients, and the state of its nodes.

These are reached in the memory of its objects, on builds whose layout is known and passes a trial.
"""

from __future__ import annotations

import ctypes
import functools
import platform
import sys
from collections.abc import Iterable
from typing import Any

import paddle

from sot_executor.paddle_abi import _native
from sot_executor.paddle_abi.symbols import exported
from sot_executor.paddle_abi.tensors import IS_AVAILABLE
from sot_executor.paddle_abi.version import PADDLE_3_2

_CONTROLLER = "_ZN3egr10Controller11controller_E"
_FINAL_HOOKS = 112  # the offset of a vector in the controller, which begins with its start and its end
_PACK_HOOK = "_ZZN3egr17SavedTensorsHooks11GetInstanceEvE8instance"  # the first word is null while there is none

# The bits of a leaf's state.
HOOKED = 1
FILLED = 2  # it has a gradient
STALE = 4  # `clear_gradient` has zeroed that, and the next one replaces it

node_address = _native.node_address  # 0 if the tensor has no node
_gradient_of = vars(paddle.Tensor)["_grad_ivar"]


def state_of(leaf: Any) -> int:
    return (0 if _gradient_of(leaf) is None else FILLED) | _native.leaf_state(leaf)


def states_of(*leaves: Any) -> tuple[int, ...] | None:
    """None if two of the leaves are one tensor to autograd."""
    nodes = [*filter(None, map(node_address, leaves))]
    return tuple(map(state_of, leaves)) if len(set(nodes)) == len(nodes) else None


def count_gradient_hooks(tensors: Iterable[Any]) -> int:
    """How many of the tensors have a node with a hook from `register_hook`."""
    return sum(map(_native.has_gradient_hook, tensors))


def has_global_hooks() -> bool:
    """Whether a backward pass would call a hook that belongs to no tensor."""
    controller: Any = exported(_CONTROLLER)
    start, end = (ctypes.c_uint64 * 2).from_address(controller.value + _FINAL_HOOKS)
    return start != end or bool(exported(_PACK_HOOK))


def new_leaf() -> Any:
    """A scalar with a gradient, for graphs of our own."""
    leaf: Any = paddle._C_ops.full([], 0, paddle.float32, paddle.CPUPlace())
    leaf.stop_gradient = False
    return leaf


def grad_fn(tensor: Any) -> Any:
    """Paddle's own property leaks a reference, which would keep the tensor's history for ever."""
    node = tensor.grad_fn
    if node is not None and _grad_fn_leaks():
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(node))
    return node


def may_pack() -> bool:
    """Whether `saved_tensors_hooks` is on, or this build of Paddle does not tell."""
    return (hook := exported(_PACK_HOOK)) is None or bool(hook)


def pack_hook() -> ctypes.c_void_p | None:
    """True while `saved_tensors_hooks` is on. None on a Paddle that cannot have nodes of our own class."""
    return exported(_PACK_HOOK) if _can_derive_nodes() else None


@functools.cache
def is_readable() -> bool:
    """Whether the states of leaves and `has_global_hooks` may be asked for."""
    if not IS_AVAILABLE:
        return False
    leaf = new_leaf()
    leaf.grad_ = new_leaf()
    trials = [
        (lambda: leaf.clear_gradient(True), FILLED | STALE),
        (leaf._unset_fake_empty, FILLED),
        (lambda: leaf._register_grad_hook(print), FILLED | HOOKED),
        (lambda: leaf._remove_grad_hook(0), FILLED),
        (lambda: leaf._register_backward_hook(print), FILLED | HOOKED),
    ]
    for change, expected in trials:
        change()
        if state_of(leaf) != expected:
            return False
    return bool(exported(_CONTROLLER)) and exported(_PACK_HOOK) is not None


@functools.cache
def _can_derive_nodes() -> bool:
    if PADDLE_3_2 or platform.machine() != "x86_64" or not is_readable():
        return False
    contexts = []

    class Trial(paddle.autograd.PyLayer):
        @staticmethod
        def forward(context: object, x: Any) -> Any:
            contexts.append(context)
            return x.clone()

    with paddle.enable_grad():  # each thread has a mode of its own
        return _native.load_nodes(Trial.apply(new_leaf()), contexts[0])


@functools.cache
def _grad_fn_leaks() -> bool:
    leaf = new_leaf()
    node = leaf.grad_fn
    before = sys.getrefcount(node)
    return leaf.grad_fn is node and sys.getrefcount(node) == before + 1
