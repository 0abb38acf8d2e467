"""Calling a program on Paddle tensors from machine code, through the DLPack C exchange API.

One function serves every program. It is a Python builtin whose `self` holds a table that describes the call.
It takes the sizes, the floats and the tensors, and returns a tuple of new tensors; or None, having changed
nothing, if the arguments are not what the program expects or one of its checks fails.

An output that only other programs will read is a capsule instead, which costs a fraction of a tensor.
"""

from __future__ import annotations

import array
import ctypes
import enum
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np

from sot_executor.backends.native.counter import RUNS
from sot_executor.paddle_abi import dlpack
from sot_executor.paddle_abi.dlpack import Field
from sot_kernels import Executable, Target
from sot_kernels.host import (
    ALIGNMENT,
    Code,
    Function,
    Int,
    Reg,
    Variable,
    lane_mask,
    link,
    pool_functions,
    python_functions,
)

_LARGEST_SIZE = 2**31  # keeps products of sizes within an int64
_WORK_WORTH_THE_GIL = 1 << 20  # some tens of microseconds
_LANES = 8  # an optimizer updates hundreds of tensors, and each is compared with all

_METH_FASTCALL = 0x80
_MANAGED_HEAD, _MANAGED_BYTES = 32, 80  # a DLManagedTensorVersioned is four words and then a DLTensor

# The table: these words, then a record for each parameter and output, then what `measure` gives if that is constant.
_Header = enum.IntEnum("_Header", "RUN MEASURE SIZES NUMBERS PARAMS OUTPUTS TENSORS MEASURED", start=0)
_Record = enum.IntEnum("_Record", "DTYPE ITEMSIZE RANK FIRST_SIZE UPDATED", start=0)


def bind(executable: Executable, numbers: int, private: int = 0) -> Callable[..., tuple[Any, ...] | None]:
    program, measured = executable.program, executable.measured
    measure = executable.measure.address if program.size_names else 0
    outputs = len(program.outputs)
    counts = (len(program.size_names), numbers, len(program.params), outputs, outputs - private, len(measured))
    table = array.array("q", [executable.run.address, measure, *counts])
    first_size = 0
    for position, value in enumerate((*program.params, *program.outputs)):
        is_updated = position < len(program.params) and value in program.updates
        table.extend(
            [dlpack.type_code(value.dtype), np.dtype(value.dtype).itemsize, len(value.shape), first_size, is_updated]
        )
        first_size += len(value.shape)
    if not measure:
        table.extend(cast(list[int], measured))
    new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    builtin = new_builtin(("PyCFunction_NewEx", ctypes.pythonapi))(
        _method().address, (table.tobytes(), executable), None
    )
    return cast(Callable[..., tuple[Any, ...] | None], builtin)


@functools.cache
def _method() -> Code:
    """The PyMethodDef."""
    fn = _Glue().fn
    imports = dlpack.functions() | {"none": Code(id(None)), "runs": Code(ctypes.addressof(RUNS), (RUNS,))}
    drop = _emit_drop()
    imports["drop"] = link(drop, Target.host(), python_functions(drop) | pool_functions())
    code = link(fn, Target.host(), imports | python_functions(fn) | pool_functions())
    name = ctypes.create_string_buffer(b"region")
    definition = (ctypes.c_uint64 * 4)(ctypes.addressof(name), code.address, _METH_FASTCALL, 0)
    return Code(ctypes.addressof(definition), (definition, name, code)).forever()


def _emit_drop() -> Function:
    """The destructor of a capsule, which owns a block."""
    fn = Function("void", ["ptr"])
    fn.call("release", "void", fn.call("PyCapsule_GetPointer", "ptr", fn.parameters[0], 0))
    return fn


def _word(pointer: Reg, position: Int, kind: str = "i64") -> Reg:
    return pointer.at(position, "i64").load(kind)


class _Glue:
    """`PyObject *region(PyObject *self, PyObject *const *args, Py_ssize_t nargs)`."""

    def __init__(self) -> None:
        self.fn = fn = Function("ptr", ["ptr", "ptr", "i64"])
        owner, self.args, count = fn.parameters
        self.table = fn.call("PyBytes_AsString", "ptr", fn.call("PyTuple_GetItem", "ptr", owner, 0))
        self.header = header = {field: _word(self.table, field) for field in _Header}
        self.params, self.numbers = header[_Header.PARAMS], header[_Header.NUMBERS]
        self.total = self.params + header[_Header.OUTPUTS]
        self.results = Variable(fn.reg(0, "ptr"))  # owned
        self.sizes, self.floats = fn.stack("i64", header[_Header.SIZES]), fn.stack("double", self.numbers)
        self.starts, self.ends = fn.stack("ptr", self.total), fn.stack("ptr", self.total)

        self._decline_if(count.ne(header[_Header.SIZES] + self.params))
        self._read_scalars()
        self.measured = self._measure()
        self._read_tensors()
        self._decline_overlaps()
        self._make_outputs()
        self._run()
        fn.symbol("runs").store(fn.symbol("runs").load("i64") + 1)
        fn.ret(self.results.get())

    def _decline_if(self, condition: Reg) -> None:
        with self.fn.when(condition):
            self.fn.call("PyErr_Clear", "void")
            self.fn.call("Py_DecRef", "void", self.results.get())
            self.fn.call("Py_IncRef", "void", self.fn.symbol("none"))
            self.fn.ret(self.fn.symbol("none"))

    def _field(self, position: Int, field: _Record) -> Reg:
        return _word(self.table, len(_Header) + position * len(_Record) + field)

    def _read_scalars(self) -> None:
        fn, count = self.fn, self.header[_Header.SIZES]
        with fn.loop(count) as i:
            size = fn.call("PyLong_AsLongLong", "i64", _word(self.args, i, "ptr"))
            self._decline_if((size > _LARGEST_SIZE) | (size < -_LARGEST_SIZE) | fn.call("PyErr_Occurred", "ptr").ne(0))
            self.sizes.at(i, "i64").store(size)
        with fn.loop(self.numbers) as i:
            slot = self.floats.at(i, "double")
            slot.store(fn.call("PyFloat_AsDouble", "double", _word(self.args, count + i, "ptr")))
            self._decline_if(fn.call("PyErr_Occurred", "ptr").ne(0))
            self.starts.at(i, "ptr").store(slot)

    def _measure(self) -> Reg:
        fn, measure = self.fn, _word(self.table, _Header.MEASURE, "ptr")
        computed = fn.stack("i64", self.header[_Header.MEASURED])
        with fn.when(measure.ne(0)):
            self._decline_if(fn.call(measure, "i32", self.sizes, computed).ne(0))
        return measure.ne(0).select(computed, self.table.at(len(_Header) + self.total * len(_Record), "i64"))

    @contextmanager
    def _axes(self, position: Int, elements: Variable) -> Iterator[tuple[Reg, Reg]]:
        """Each axis of a parameter or output with its size, last first, while `elements` is its dense stride."""
        rank = self._field(position, _Record.RANK)
        with self.fn.loop(rank) as count:
            axis = rank - 1 - count
            size = _word(self.measured, self._field(position, _Record.FIRST_SIZE) + axis)
            yield axis, size
            elements.set(elements.get() * size)

    def _read_tensors(self) -> None:
        fn = self.fn
        with fn.loop(self.params, self.numbers) as i:
            tensor = self._description(_word(self.args, self.header[_Header.SIZES] + i, "ptr"))
            device, rank, dtype = (
                tensor.at(field).load("i32").convert("zext", "i64") for field in (Field.DEVICE, Field.RANK, Field.DTYPE)
            )
            data, shape, strides = (tensor.at(f).load("ptr") for f in (Field.DATA, Field.SHAPE, Field.STRIDES))
            is_other_type = rank.ne(self._field(i, _Record.RANK)) | dtype.ne(self._field(i, _Record.DTYPE))
            self._decline_if(is_other_type | device.ne(dlpack.CPU) | data.eq(0))
            elements = Variable(fn.reg(1))
            with self._axes(i, elements) as (axis, size):
                self._decline_if(_word(shape, axis).ne(size) | (size.ne(1) & _word(strides, axis).ne(elements.get())))
            start = data.at(tensor.at(Field.OFFSET).load("i64"))
            self.starts.at(i, "ptr").store(start)
            self.ends.at(i, "ptr").store(start.at(elements.get() * self._field(i, _Record.ITEMSIZE)))

    def _description(self, argument: Reg) -> Reg:
        fn, tensor = self.fn, Variable(self.fn.stack("i64", 6))
        is_capsule = _word(argument, 1, "ptr").eq(fn.symbol("PyCapsule_Type"))
        with fn.when(is_capsule):
            tensor.set(fn.call("PyCapsule_GetPointer", "ptr", argument, 0).at(_MANAGED_HEAD))
        with fn.when(~is_capsule):
            self._decline_if(fn.call("from_python", "i32", argument, tensor.get()).ne(0))
        return tensor.get()

    def _decline_overlaps(self) -> None:
        fn = self.fn
        with fn.loop(self.params, self.numbers) as i, fn.when(self._field(i, _Record.UPDATED).ne(0)):
            start, end = _word(self.starts, i), _word(self.ends, i)
            overlaps = Variable(fn.reg(0).splat(_LANES))
            with fn.loop(self.params, self.numbers, _LANES) as j:
                mask = lane_mask(fn, _LANES, self.params - j)  # the other lanes end at 0
                starts, ends = (x.at(j, "i64").load("i64", _LANES, mask) for x in (self.starts, self.ends))
                overlaps.set(overlaps.get() + ((starts < end) & (start < ends)).convert("zext", "i64"))
            count = fn.call(f"llvm.vector.reduce.add.{overlaps.get().suffix}", "i64", overlaps.get())
            self._decline_if(count > 1)  # it always meets itself

    def _make_outputs(self) -> None:
        """Each is one block of the pool: the managed tensor, its shape and strides, and then its data."""
        fn = self.fn
        self.results.set(fn.call("PyTuple_New", "ptr", self.header[_Header.OUTPUTS]))
        self._decline_if(self.results.get().eq(0))
        made = fn.stack("ptr")
        with fn.loop(self.total, self.params) as i:
            rank, elements = self._field(i, _Record.RANK), Variable(fn.reg(1))
            with self._axes(i, elements):
                pass
            prefix = (16 * rank + (_MANAGED_BYTES + ALIGNMENT - 1)) & -ALIGNMENT
            block = fn.call("acquire", "ptr", prefix + elements.get() * self._field(i, _Record.ITEMSIZE))
            self._decline_if(block.eq(0))
            self._describe(i, block, block.at(prefix))
            self.starts.at(i, "ptr").store(block.at(prefix))
            is_tensor = i - self.params < self.header[_Header.TENSORS]
            with fn.when(is_tensor):
                self._decline_if(fn.call("to_python", "i32", block, made).ne(0))
            with fn.when(~is_tensor):
                made.store(fn.call("PyCapsule_New", "ptr", block, 0, fn.symbol("drop")))
                self._decline_if(made.load("ptr").eq(0))
            fn.call("PyTuple_SetItem", "i32", self.results.get(), i - self.params, made.load("ptr"))

    def _describe(self, position: Int, block: Reg, data: Reg) -> None:
        fn, rank = self.fn, self._field(position, _Record.RANK)
        shape = block.at(_MANAGED_BYTES)
        strides, elements = shape.at(rank, "i64"), Variable(fn.reg(1))
        with self._axes(position, elements) as (axis, size):
            shape.at(axis, "i64").store(size)
            strides.at(axis, "i64").store(elements.get())
        # The version, a context without which Paddle would not call the deleter, the deleter, and the flags.
        managed: tuple[Int, ...] = (dlpack.VERSION, block, fn.symbol("release"), 0)
        tensor = (data, dlpack.CPU, rank | self._field(position, _Record.DTYPE) << 32, shape, strides, 0)
        for word, value in enumerate((*managed, *tensor)):
            block.at(word, "i64").store(value)

    def _run(self) -> None:
        fn = self.fn
        is_long = _word(self.measured, self.header[_Header.MEASURED] - 1) > _WORK_WORTH_THE_GIL
        thread = Variable(fn.reg(0, "ptr"))
        with fn.when(is_long):
            thread.set(fn.call("PyEval_SaveThread", "ptr"))
        status = fn.call(_word(self.table, _Header.RUN, "ptr"), "i32", self.starts, self.sizes)
        with fn.when(is_long):
            fn.call("PyEval_RestoreThread", "void", thread.get())
        self._decline_if(status.ne(0))
