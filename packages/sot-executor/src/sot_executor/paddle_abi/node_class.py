"""The C++ class of the bridge's nodes: that of a `PyLayer`, with three of its virtual methods overridden.

A `PyLayer`'s node checks no versions, drops what hooks return, ignores `retain_graph`, and crashes in a second pass.
Paddle ships no headers to subclass it with, so the methods are written here, for the x86-64 ABI: a result that is an
object is built where the first argument points.
"""

from __future__ import annotations

import ctypes
import enum
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import paddle

from sot_executor.paddle_abi import engine
from sot_kernels import Target
from sot_kernels.host import Code, Function, Reg, link, python_functions

# From a node's context, its gradient, and `create_graph`, to a list of tensors.
# It gives None if a saved tensor has been overwritten.
Pull: TypeAlias = Callable[[Any, Any, bool], list[Any] | None]

# A virtual table. Objects point at its third word.
_Slot = enum.IntEnum("_Slot", "OFFSET TYPE DESTROY DELETE RUN CLEAR COPY NAME", start=0)
_Table = ctypes.c_uint64 * len(_Slot)
_POINTED_AT = _Slot.DESTROY * ctypes.sizeof(ctypes.c_uint64)

_CALL = "clERN6paddle12small_vectorISt6vectorINS0_6TensorESaIS3_EELj15EEEbb"  # operator()
_PADDLES = {
    "input_meta": "_ZNK3egr12GradNodeBase9InputMetaEv",
    "zeros_if_missing": "_ZN3egr10EagerUtils25FillZeroForEmptyGradInputEPN6paddle6TensorERKNS_12GradSlotMetaE",
    "apply_hooks": (
        "_ZN3egr12GradNodeBase18ApplyGradientHooksERKN6paddle12small_vectorISt6vectorINS1_6TensorESaIS4_EELj15EEE"
    ),
    "meta_of": "_ZN3egr10EagerUtils13autograd_metaEPN6paddle6TensorE",
    "to_python": "_ZN6paddle6pybind10ToPyObjectERKNS_6TensorEb",
    "list_from_python": "_ZN6paddle6pybind25GetTensorListFromPyObjectEP7_objectb",
    "destroy_list": "_ZNSt6vectorIN6paddle6TensorESaIS1_EED1Ev",
    "inherited_copy": "_ZNK3egr15GradNodePyLayer4CopyEv",
    "run_trap": f"_ZN14SquareGradNode{_CALL}",
    # The node of `assign` saves nothing, so clearing it only marks it.
    "plain_table": "_ZTV14AssignGradNode",
    "plain_run": f"_ZN14AssignGradNode{_CALL}",
    "plain_copy": "_ZNK14AssignGradNode4CopyEv",
    "mark_spent": "_ZN14AssignGradNode19ClearTensorWrappersEv",
}

_failure = threading.local()  # its `error` is on the way from `pull` to the trap


@functools.cache
def can_derive() -> bool:
    found = _addresses()
    if not all(found.values()):
        return False
    plain = _Table.from_address(found["plain_table"])
    expected = {_Slot.RUN: "plain_run", _Slot.CLEAR: "mark_spent", _Slot.COPY: "plain_copy"}
    return all(plain[slot] == found[name] for slot, name in expected.items()) and _can_be_unwound()


def derive(example: Any, pull: Pull) -> int:
    """The virtual table that makes a node like that of `example` call `pull`. `saved_tensors_hooks` must be off.

    The node has one slot for its gradient, and one for all that it gives.
    """
    inherited = ctypes.c_uint64.from_address(engine.node_address(example)).value
    table, trap = _Table(*_Table.from_address(inherited - _POINTED_AT)), _trap()
    addresses = {**_addresses(), "table": ctypes.addressof(table) + _POINTED_AT, "trap": engine.node_address(trap)}
    objects = {"pull": pull, "failure": _failure, "error": "error", "none": None, "yes": True, "no": False}
    imports = {name: Code(address, (table, trap)) for name, address in addresses.items()}
    imports |= {name: Code(id(value), (value,)) for name, value in objects.items()}
    for slot, fn in {_Slot.RUN: _run(), _Slot.CLEAR: _clear(), _Slot.COPY: _copy()}.items():
        table[slot] = link(fn, Target.host(), imports | python_functions(fn)).forever().address
    return addresses["table"]


def _addresses() -> dict[str, int]:
    return {name: engine.exported_address(symbol) for name, symbol in _PADDLES.items()}


def _run() -> Function:
    """`slots operator()(slots& given, bool create_graph, bool is_copy)`. A slot is a vector of tensors."""
    fn = Function("ptr", ["ptr", "ptr", "ptr", "i8", "i8"])
    fn.may_throw = True
    result, node, given, create_graph, _ = fn.parameters
    fn.call("zeros_if_missing", "void", _first(_first(given)), _first(_first(fn.call("input_meta", "ptr", node))))
    fn.call("apply_hooks", "ptr", result, node, given)
    slot = _first(result)
    with _holding_the_gil(fn):
        gradient = fn.call("to_python", "ptr", _first(slot), 0)  # owned
        fn.call("destroy_list", "void", slot)
        flag = (create_graph & 1).ne(0).select(fn.symbol("yes"), fn.symbol("no"))
        found = _call(fn.symbol("pull"), node.at(engine.CONTEXT).load("ptr"), gradient, flag)  # owned
        with fn.when(found.eq(0)):
            _keep_error(fn)
        succeeded = found.ne(0) & found.ne(fn.symbol("none"))
        with fn.when(succeeded):
            _let_gradients_pass(found)
            fn.call("list_from_python", "ptr", slot, found, 0)
        fn.call("Py_DecRef", "void", found)
        fn.call("Py_DecRef", "void", gradient)
    with fn.when(~succeeded):  # only a node of Paddle's can throw its errors
        fn.call("run_trap", "ptr", result, fn.symbol("trap"), given, 0, 0)
    fn.ret(result)
    return fn


def _clear() -> Function:
    """`void ClearTensorWrappers()`, which follows a pass without `retain_graph`. The engine refuses any later one."""
    fn = Function("void", ["ptr"])
    (node,) = fn.parameters
    fn.call("mark_spent", "void", node)
    with _holding_the_gil(fn):
        context = node.at(engine.CONTEXT).load("ptr")  # the node's reference
        fn.call("Py_IncRef", "void", fn.symbol("none"))  # `Copy` would crash on null
        node.at(engine.CONTEXT).store(fn.symbol("none"))
        fn.call("Py_DecRef", "void", context)
    return fn


def _copy() -> Function:
    """`shared_ptr<GradNodeBase> Copy()`. `paddle.grad` works on copies."""
    fn = Function("ptr", ["ptr", "ptr"])
    fn.may_throw = True
    result, node = fn.parameters
    fn.call("inherited_copy", "ptr", result, node)
    result.load("ptr").store(fn.symbol("table"))
    fn.ret(result)
    return fn


def _let_gradients_pass(tensors: Reg) -> None:
    """Clear `stop_gradient` for a list, as Paddle's nodes do. The property would also give each tensor a node."""
    fn = tensors.fn
    with fn.loop(fn.call("PyList_Size", "i64", tensors)) as position:
        tensor = fn.call("PyList_GetItem", "ptr", tensors, position).at(engine.TENSOR)  # borrowed
        fn.call("meta_of", "ptr", tensor).at(engine.STOPS_GRADIENT).store(fn.reg(0, "i32"))


def _first(vector: Reg) -> Reg:
    return vector.load("ptr")


@contextmanager
def _holding_the_gil(fn: Function) -> Iterator[None]:
    state = fn.call("PyGILState_Ensure", "i32")
    yield
    fn.call("PyGILState_Release", "void", state)


def _call(function: Reg, *arguments: Reg) -> Reg:
    array = function.fn.stack("ptr", len(arguments))
    for position, argument in enumerate(arguments):
        array.at(position, "ptr").store(argument)
    return function.fn.call("PyObject_Vectorcall", "ptr", function, array, len(arguments), 0)


def _keep_error(fn: Function) -> None:
    """Move Python's exception into `_failure`. No bytecode runs for that, so Ctrl-C cannot stop it."""
    parts = _, error, _ = [fn.stack("ptr") for _ in range(3)]  # each is owned
    fn.call("PyErr_Fetch", "void", *parts)
    fn.call("PyErr_NormalizeException", "void", *parts)
    fn.call("PyObject_SetAttr", "i32", fn.symbol("failure"), fn.symbol("error"), error.load("ptr"))
    for part in parts:
        fn.call("Py_DecRef", "void", part.load("ptr"))


def _trap() -> Any:
    """A tensor whose node throws the exception in `_failure`, or else the error for an overwritten tensor."""
    saved = engine.new_leaf()
    with paddle.enable_grad():
        trap: Any = paddle._C_ops.square(saved)
    saved._bump_inplace_version()
    trap._register_grad_hook(_raise_failure)
    return trap


def _raise_failure(_gradient: object) -> None:
    if vars(_failure):
        raise vars(_failure).pop("error")


def _can_be_unwound() -> bool:
    """Paddle's errors are C++ exceptions, which would end the process at a frame that the unwinder does not know."""
    fn = Function("void", [])
    fn.may_throw = True
    code = link(fn, Target.host())
    find = ctypes.CFUNCTYPE(*[ctypes.c_void_p] * 3)(("_Unwind_Find_FDE", ctypes.CDLL("libgcc_s.so.1")))
    return find(code.address, (ctypes.c_void_p * 3)()) is not None
