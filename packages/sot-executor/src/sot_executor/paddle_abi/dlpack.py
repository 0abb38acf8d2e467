"""Paddle's DLPack C exchange API, and a quicker way to describe the usual tensor."""

from __future__ import annotations

import ctypes
import enum
import functools
import struct
from typing import Any

import numpy as np
import paddle
from paddle.base.framework import EagerParamBase

from sot_executor.capture.recording.operands import PROBE
from sot_executor.paddle_abi import engine
from sot_kernels import Target
from sot_kernels.host import Code, Function, Reg, Variable, link

CPU = 1
VERSION = 1  # major 1, minor 0

_NAME = b"dlpack_exchange_api"
_TYPE_CODES = {"i": 0, "u": 1, "f": 2, "b": 6}
_TO_PYTHON, _FROM_PYTHON = 4, 5  # positions in DLPackExchangeAPI, in words
_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64")

# The byte offsets of fields.
Field = enum.IntEnum(
    "Field", {"DATA": 0, "DEVICE": 8, "RANK": 16, "DTYPE": 20, "SHAPE": 24, "STRIDES": 32, "OFFSET": 40}
)
_TYPE, _IMPL = 8, engine.TENSOR  # of a Python tensor
_Dense = enum.IntEnum(
    "_Dense", {"CLASS": 0, "SHAPE": 24, "RANK": 96, "DTYPE": 104, "OFFSET": 136, "STRIDES": 144, "HOLDER": 224}
)
_Holder = enum.IntEnum("_Holder", {"DATA": 8, "BYTES": 16, "PLACE": 24})
_STRIDES_RANK = _Dense.STRIDES + _Dense.RANK - _Dense.SHAPE


def type_code(name: str) -> int:
    dtype = np.dtype(name)
    return _TYPE_CODES[dtype.kind] | 8 * dtype.itemsize << 8 | 1 << 16


def is_available() -> bool:
    return _api() is not None


@functools.cache
def functions() -> dict[str, Code]:
    """`i32 to_python(DLManagedTensorVersioned*, PyObject**)` and `i32 from_python(PyObject*, DLTensor*)`.

    From now on guards use the second too.
    """
    api = _api()
    assert api is not None
    found = {"to_python": Code(api[_TO_PYTHON]), "from_python": Code(api[_FROM_PYTHON])}
    if engine.is_readable() and (facts := _tried_layout()):
        found["from_python"] = link(_emit_describe(), Target.host(), found | facts).forever()
        PROBE.use(_capsule_with(api, found["from_python"]))
    return found


def _capsule_with(api: ctypes.Array[ctypes.c_uint64], from_python: Code) -> object:
    table = type(api)(*api[:_FROM_PYTHON], from_python.address)
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    return new(("PyCapsule_New", ctypes.pythonapi))(Code(ctypes.addressof(table), (table,)).forever().address, _NAME, 0)


@functools.cache
def _api() -> ctypes.Array[ctypes.c_uint64] | None:
    capsule = getattr(paddle.Tensor, "__dlpack_c_exchange_api__", None)
    if capsule is None:
        return None
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, _NAME)
    table = (ctypes.c_uint64 * (_FROM_PYTHON + 1)).from_address(address)
    return table if table[0] & 0xFFFFFFFF == VERSION and table[_FROM_PYTHON] else None


def _tried_layout() -> dict[str, Code] | None:
    """What `_emit_describe` imports, if a trial tensor has its fields where they are expected."""

    def read(address: int, layout: str = "q") -> Any:
        values = struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))
        return values if len(values) > 1 else values[0]

    ops: Any = paddle._C_ops
    whole = ops.full([7, 5], 0, paddle.float64, paddle.CPUPlace())
    part = ops.as_strided(whole, [2, 3], [11, 4], 40)
    dense = read(id(part) + _IMPL)
    expected = {
        (_Dense.SHAPE, "2q"): (2, 3),
        (_Dense.RANK, "i"): 2,
        (_Dense.DTYPE, "i"): _number_of("float64"),
        (_Dense.OFFSET, "q"): 40,
        (_Dense.STRIDES, "2q"): (11, 4),
        (_STRIDES_RANK, "i"): 2,
        (_Dense.HOLDER, "q"): read(read(id(whole) + _IMPL) + _Dense.HOLDER),
    }
    if any(read(dense + offset, layout) != value for (offset, layout), value in expected.items()):
        return None
    holder = read(dense + _Dense.HOLDER)
    if read(holder + _Holder.DATA) != whole.data_ptr() or read(holder + _Holder.BYTES) < 7 * 5 * 8:
        return None
    codes = (ctypes.c_uint32 * 256)()
    for name in _DTYPES:
        codes[_number_of(name)] = type_code(name)
    return {
        "tensor_type": Code(id(paddle.Tensor)),
        "parameter_type": Code(id(EagerParamBase)),
        "dense_class": Code(read(dense + _Dense.CLASS)),
        "cpu_place": Code(holder + _Holder.PLACE, (whole,)),
        "type_codes": Code(ctypes.addressof(codes), (codes,)),
    }


def _number_of(dtype: str) -> int:
    return int(getattr(paddle, dtype))


def _emit_describe() -> Function:
    """`from_python`, for a dense tensor on the CPU. Paddle's own copies the tensor first, and is left all others."""
    fn = Function("i32", ["ptr", "ptr"])
    tensor, description = fn.parameters

    def leave_unless(condition: Reg) -> None:
        with fn.when(~condition):
            fn.ret(fn.call("from_python", "i32", tensor, description))

    cls = tensor.at(_TYPE).load("ptr")
    leave_unless(cls.eq(fn.symbol("tensor_type")) | cls.eq(fn.symbol("parameter_type")))
    dense = tensor.at(_IMPL).load("ptr")
    leave_unless(dense.ne(0))
    leave_unless(dense.at(_Dense.CLASS).load("ptr").eq(fn.symbol("dense_class")))
    holder, rank = dense.at(_Dense.HOLDER).load("ptr"), dense.at(_Dense.RANK).load("i32")
    leave_unless(holder.ne(0) & (rank >= 0) & rank.eq(dense.at(_STRIDES_RANK).load("i32")))
    leave_unless(holder.at(_Holder.PLACE).load("i16").eq(fn.symbol("cpu_place").load("i16")))
    dtype = fn.symbol("type_codes").at(dense.at(_Dense.DTYPE).load("i8").convert("zext", "i64"), "i32").load("i32")
    nbytes, offset = Variable((dtype >> 11 & 31).convert("zext", "i64")), dense.at(_Dense.OFFSET).load("i64")
    with fn.loop(rank.convert("zext", "i64")) as axis:
        nbytes.set(nbytes.get() * dense.at(_Dense.SHAPE).at(axis, "i64").load("i64"))
    leave_unless((nbytes.get() > 0) & (offset + nbytes.get() <= holder.at(_Holder.BYTES).load("i64")))

    values = {
        Field.DATA: holder.at(_Holder.DATA).load("ptr"),
        Field.DEVICE: fn.reg(CPU),
        Field.RANK: rank,
        Field.DTYPE: dtype,
        Field.SHAPE: dense.at(_Dense.SHAPE),
        Field.STRIDES: dense.at(_Dense.STRIDES),
        Field.OFFSET: offset,
    }
    for field, value in values.items():
        description.at(field).store(value)
    fn.ret(0)
    return fn
