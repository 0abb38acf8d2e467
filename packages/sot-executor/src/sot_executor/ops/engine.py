"""What Paddle's autograd engine knows and has no call to tell: which hooks it holds, and which gradients are stale.

These are read from the memory of its objects, on versions whose layout is known and passes a trial.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any

import paddle
from paddle.base import libpaddle

_VERSION = paddle.version.full_version
_CONTROLLER = "_ZN3egr10Controller11controller_E"
_PACK_HOOK = "_ZZN3egr17SavedTensorsHooks11GetInstanceEvE8instance"  # the first word is null while there is none

# Positions in words. A vector is its start and then its end.
_HOOK_COUNT, _FLAGS, _REDUCE_HOOKS = 100, 114, 117  # in a leaf's node
_FINAL_HOOKS = 14  # in the controller
_STALE = 0xFF00

PLAIN, STALE, HOOKED = "plain", "stale", "hooked"

node_of = vars(paddle.Tensor)["grad_fn"].__get__


def state_of(node: Any) -> str:
    """Of a leaf. A stale gradient has been zeroed by `clear_gradient`, and the next one replaces it."""
    if node is None:
        return PLAIN
    words, at = _memory(), node.node_ptr() // 8 - 1
    if words[at + _HOOK_COUNT] or words[at + _REDUCE_HOOKS] != words[at + _REDUCE_HOOKS + 1]:
        return HOOKED
    return STALE if words[at + _FLAGS] & _STALE else PLAIN


def has_global_hooks() -> bool:
    """Whether a backward pass would call a hook that belongs to no tensor."""
    controller: Any = _exported(_CONTROLLER)
    words, at = _memory(), controller.value // 8 - 1 + _FINAL_HOOKS
    return words[at] != words[at + 1] or bool(_exported(_PACK_HOOK))


def pack_hook() -> ctypes.c_void_p | None:
    """True while `saved_tensors_hooks` is on. None on a Paddle whose nodes have not been built on."""
    return _exported(_PACK_HOOK) if _VERSION.startswith("3.3.") else None


@functools.cache
def is_readable() -> bool:
    """Whether `state_of` and `has_global_hooks` may be called."""
    if not _VERSION.startswith(("3.2.", "3.3.")) or sys.platform != "linux":
        return False
    leaf: Any = paddle._C_ops.full([1], 0, paddle.float32, paddle.CPUPlace())
    gradient, leaf.stop_gradient = leaf.clone(), False
    leaf.grad_ = gradient
    trials = [
        (lambda: leaf.clear_gradient(True), STALE),
        (leaf._unset_fake_empty, PLAIN),
        (lambda: leaf._register_grad_hook(print), HOOKED),
        (lambda: leaf._remove_grad_hook(0), PLAIN),
        (lambda: leaf._register_backward_hook(print), HOOKED),
    ]
    for change, expected in trials:
        change()
        if state_of(node_of(leaf)) != expected:
            return False
    return bool(_exported(_CONTROLLER)) and _exported(_PACK_HOOK) is not None


@functools.cache
def _exported(name: str) -> ctypes.c_void_p | None:
    try:
        return ctypes.c_void_p.in_dll(ctypes.CDLL(libpaddle.__file__), name)
    except (OSError, ValueError):
        return None


@functools.cache
def _memory() -> memoryview:
    """Every word but the first, since a buffer cannot start at null. Nothing else reads one as fast."""
    return memoryview((ctypes.c_char * (1 << 56)).from_address(8)).cast("B").cast("Q").toreadonly()
