"""What Paddle's autograd engine has no call for: its hooks, its stale gradients, and the state of its nodes.

These are reached in the memory of its objects, on versions whose layout is known and passes a trial.
"""

from __future__ import annotations

import ctypes
import functools
import platform
import struct
import sys
from collections.abc import Callable
from typing import Any, cast

import paddle
from paddle.base import libpaddle

_VERSION = paddle.version.full_version
_CONTROLLER = "_ZN3egr10Controller11controller_E"
_PACK_HOOK = "_ZZN3egr17SavedTensorsHooks11GetInstanceEvE8instance"  # the first word is null while there is none
_FIRST_ADDRESS = 8  # a buffer cannot start at null


def _reader(fields: dict[int, str]) -> Callable[[memoryview, int], tuple[Any, ...]]:
    """For the fields, by offset, of an object at an address in `_memory()`."""
    layout = "="
    for offset, code in fields.items():
        layout += f"{offset - _FIRST_ADDRESS - struct.calcsize(layout)}x{code}"
    return struct.Struct(layout).unpack_from


# A vector is its start and then its end.
_meta_of = _reader({32: "Q"})  # of a tensor
_node_of = _reader({24: "Q"})  # of its meta
_fields_of = _reader({800: "Q", 913: "?", 936: "2Q"})  # of a leaf's node: how many hooks, staleness, the reduce hooks
_final_hooks_of = _reader({112: "2Q"})  # of the controller
_set_word = struct.Struct("Q").pack_into

TENSOR = 16  # in a Python tensor
STOPS_GRADIENT = 56  # in its meta
CONTEXT = 920  # in the node of a `PyLayer`

# The bits of a leaf's state.
HOOKED = 1
FILLED = 2  # it has a gradient
STALE = 4  # `clear_gradient` has zeroed that, and the next one replaces it

_gradient_of = vars(paddle.Tensor)["_grad_ivar"]


def states_of(*leaves: Any) -> tuple[int, ...] | None:
    """None if two of them are one tensor to autograd. Guards call this, so it is written for speed."""
    memory, states, nodes = _memory(), [], set()
    for leaf in leaves:
        state = 0 if _gradient_of(leaf) is None else FILLED  # and it is a tensor, or this has raised
        (meta,) = _meta_of(memory, id(leaf))
        if node := meta and _node_of(memory, meta)[0]:
            hooks, is_stale, start, end = _fields_of(memory, node)
            if hooks or start != end:
                state |= HOOKED
            if is_stale:
                state |= STALE
        states.append(state)
        nodes.add(node or len(states))
    return tuple(states) if len(nodes) == len(states) else None


def state_of(leaf: Any) -> int:
    return cast(tuple[int], states_of(leaf))[0]


def count_gradient_hooks(tensors: Any) -> int:
    return sum(bool(_reader({800: "Q"})(_memory(), node)[0]) for node in map(node_address, tensors) if node)


def has_global_hooks() -> bool:
    """Whether a backward pass would call a hook that belongs to no tensor."""
    controller: Any = _exported(_CONTROLLER)
    start, end = _final_hooks_of(_memory(), controller.value)
    return start != end or bool(_exported(_PACK_HOOK))


def new_leaf(dtype: str = "float32") -> Any:
    """A scalar with a gradient, for graphs of our own."""
    leaf: Any = paddle._C_ops.full([], 0, getattr(paddle, dtype), paddle.CPUPlace())
    leaf.stop_gradient = False
    return leaf


def node_address(tensor: Any) -> int:
    memory = _memory()
    meta: int = _meta_of(memory, id(tensor))[0]
    return meta and _node_of(memory, meta)[0]


def grad_fn(tensor: Any) -> Any:
    """Paddle's own property leaks a reference, which would keep the tensor's history for ever."""
    node = tensor.grad_fn
    if node is not None and _grad_fn_leaks():
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(node))
    return node


def set_class(tensor: Any, table: int) -> None:
    """Give the node of `tensor` another virtual table, if it has a node."""
    if node := node_address(tensor):
        _set_word(_memory(), node - _FIRST_ADDRESS, table)


def exported_address(name: str) -> int:
    """0 if Paddle has no such symbol."""
    symbol = _exported(name)
    return 0 if symbol is None else ctypes.addressof(symbol)


def pack_hook() -> ctypes.c_void_p | None:
    """True while `saved_tensors_hooks` is on. None on a Paddle whose nodes have not been built on."""
    return _exported(_PACK_HOOK) if _can_be_built_on() else None


@functools.cache
def is_readable() -> bool:
    """Whether `states_of` and `has_global_hooks` may be called."""
    if not _VERSION.startswith(("3.2.", "3.3.")) or sys.platform != "linux":
        return False
    leaf: Any = paddle._C_ops.full([1], 0, paddle.float32, paddle.CPUPlace())
    gradient, leaf.stop_gradient = leaf.clone(), False
    leaf.grad_ = gradient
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
    return bool(_exported(_CONTROLLER)) and _exported(_PACK_HOOK) is not None


@functools.cache
def _can_be_built_on() -> bool:
    if not _VERSION.startswith("3.3.") or platform.machine() != "x86_64" or not is_readable():
        return False
    contexts = []

    class Trial(paddle.autograd.PyLayer):
        @staticmethod
        def forward(context: object, x: Any) -> Any:
            contexts.append(context)
            return x.clone()

    leaf = new_leaf()
    with paddle.enable_grad():
        result = Trial.apply(leaf)
    flags = []
    for stops in (True, False):
        leaf.stop_gradient = stops
        flags.append(ctypes.c_int.from_address(_meta_of(_memory(), id(leaf))[0] + STOPS_GRADIENT).value)
    return flags == [1, 0] and ctypes.c_void_p.from_address(node_address(result) + CONTEXT).value == id(contexts[0])


@functools.cache
def _grad_fn_leaks() -> bool:
    leaf = new_leaf()
    node = leaf.grad_fn
    before = sys.getrefcount(node)
    return leaf.grad_fn is node and sys.getrefcount(node) == before + 1


@functools.cache
def _exported(name: str) -> ctypes.c_void_p | None:
    try:
        return ctypes.c_void_p.in_dll(ctypes.CDLL(libpaddle.__file__), name)
    except (OSError, ValueError):
        return None


@functools.cache
def _memory() -> memoryview:
    return memoryview((ctypes.c_char * (1 << 56)).from_address(_FIRST_ADDRESS))
