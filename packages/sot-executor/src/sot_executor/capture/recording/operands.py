"""From values to the arguments of a node, guarding each tensor as it first enters the graph."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from sot_executor.base import cpython, reasons
from sot_executor.capture.trace import fields, paddle_size
from sot_executor.capture.trace.folding import SLICE_PARTS, fold
from sot_executor.capture.trace.literals import NUMPY_SCALARS, is_literal_type
from sot_executor.capture.trace.sequences import items
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import TensorRef, Value
from sot_executor.graph import Opaque, Poly, Size, Var
from sot_executor.graph.ir import Layout
from sot_executor.graph.sizes import hint
from sot_executor.ops import Op
from sot_executor.ops.autograd import Context
from sot_executor.paddle_abi.tensors import EXCHANGE_API
from sot_guards import Attr, Dimension, Is, TensorIs, TensorProbe

VOID = "void"  # the dtype of a result that the graph can pass on, but knows nothing about
_LEAST_SYMBOLIC_SIZE = {"no": 0, "0": 1, "01": 2}
_has_storage = vars(paddle.Tensor)["_is_initialized"]
_has_allocation = vars(paddle.Tensor)["_is_dense_tensor_hold_allocation"]
_shares_buffer = vars(paddle.Tensor)["_is_shared_buffer_with"]
_is_cpu = core.Place.is_cpu_place  # a bound method of pybind11 unbalances the stack of cProfile on Python 3.12 and 3.13
_GETTERS = {name: vars(paddle.Tensor)[name].__get__ for name in ("dtype", "shape", "strides", "place", "stop_gradient")}


def describe(tensor: paddle.Tensor) -> tuple[str, tuple[int, ...], str]:
    """The dtype, shape and device of a tensor that a graph can hold."""
    shape = tuple(_GETTERS["shape"](tensor))
    if not paddle.Tensor.is_dense(tensor) or not (_has_storage(tensor) or (0 in shape and _has_allocation(tensor))):
        raise reasons.OP_ARGUMENT(kind="tensor that is sparse, distributed or not initialised")
    place = _GETTERS["place"](tensor)
    return _dtype_name(_GETTERS["dtype"](tensor)), shape, "cpu" if _is_cpu(place) else str(place)


@functools.cache
def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("paddle.")


def stops_gradient(tensor: paddle.Tensor) -> bool:
    return _GETTERS["stop_gradient"](tensor)  # type: ignore[no-any-return]


PROBE = TensorProbe(describe, EXCHANGE_API)


def is_tensor(obj: object) -> bool:
    return cpython.is_subtype(type(obj), paddle.Tensor)


def tensor_ref(t: Trace, tensor: Value) -> TensorRef:
    if t.tape.reshaped:
        _require_own_metadata(t, tensor)
    if tensor.parts is None:
        var = _new_input(t, tensor)
        tensor.parts = TensorRef(var, borrowed=True)
        t.tape.inputs[var] = tensor
    ref = tensor.parts
    if not isinstance(ref, TensorRef) or ref.var.dtype == VOID:
        raise reasons.OP_ARGUMENT(kind="tensor that is not initialised, or is kept only for `backward`")
    # `detach` and `data` give tensors that share even their shape and dtype with the original.
    if t.tape.reshaped and describe(tensor.obj)[:2] != (ref.var.dtype, tuple(map(hint, ref.var.shape))):
        raise reasons.OP_ARGUMENT(kind="tensor whose shape was changed through an alias")
    return ref


def _require_own_metadata(t: Trace, tensor: Value) -> None:
    """On another call, it could be what `detach` gave for an input that has been reshaped since the guards ran."""
    t.type_of(tensor)
    reshaped = t.tape.inputs_behind(t.tape.reshaped)
    for own in t.tape.inputs_behind([tensor.parts.var]) if isinstance(tensor.parts, TensorRef) else [tensor]:
        if any(other is not own and t.pin(t.query(_share_storage, own, other)) for other in reshaped):
            raise reasons.RESHAPED_INPUT()


def _share_storage(*tensors: paddle.Tensor) -> bool:
    return all(map(paddle.Tensor.is_dense, tensors)) and bool(_shares_buffer(*tensors))


def _new_input(t: Trace, tensor: Value) -> Var:
    t.type_of(tensor)
    source, obj = tensor.source, tensor.obj
    dtype, shape, device = describe(obj)
    if 0 in shape and t.settings.enable_0_size_fallback and t.dynamic is not False:
        t.assume(TensorIs.like(source, PROBE, obj, tuple(None if size else 0 for size in shape)))
        raise reasons.ZERO_SIZE(name=source)
    least = _LEAST_SYMBOLIC_SIZE[t.settings.specialized_dim_numbers]
    varying = [free and size >= least for free, size in zip(t.profile.dynamic_axes(source, obj), shape, strict=True)]
    t.assume(
        TensorIs.like(
            source, PROBE, obj, tuple(None if free else size for free, size in zip(varying, shape, strict=True))
        )
    )
    t.assume(Is(Attr(source, "stop_gradient"), stops_gradient(obj)))

    def symbolic(axis: int) -> Size:
        size = Poly.of(t.symbols.symbol(Dimension(source, axis, PROBE), shape[axis], least=0))
        t.symbols.less(size, least)
        return size

    sizes = [symbolic(axis) if free else shape[axis] for axis, free in enumerate(varying)]
    return t.tape.var(dtype, sizes, stops_gradient(obj), device, layout_of(obj))


def layout_of(tensor: Any) -> Layout:
    if paddle.Tensor.is_contiguous(tensor):
        return ()
    shape, strides = _GETTERS["shape"](tensor), _GETTERS["strides"](tensor)
    order = sorted(range(len(shape)), key=lambda axis: (shape[axis] == 1, strides[axis] == 0, strides[axis]))
    steps = [1, *(strides[axis] * shape[axis] for axis in order)]
    layout = tuple((axis, shape[axis] > 1 and strides[axis] != step) for axis, step in zip(order, steps, strict=False))
    return layout if min(strides, default=-1) >= 0 else ()  # a tensor that runs backwards is copied


def operand(t: Trace, op: Op, value: Value, tensors: dict[Var, Value]) -> Any:
    """`value` as an argument of a node. The tensors in it are added to `tensors`."""
    cls = t.type_of(value)
    if cls is int:
        return t.symbols.size_of(value)
    if is_literal_type(cls):
        return _varying_number(t, op, value) if cls is not str and t.symbols.varies(value) else t.pin(value)
    if isinstance(value.obj, type) and not cpython.is_heap_type(value.obj):
        return t.pin(value)
    if is_tensor(value.obj):
        if op.takes_uninitialised and not value.is_new and not t.pin(t.query(_has_storage, value)):
            return t.tape.opaque(value)
        var = tensor_ref(t, value).var
        tensors.setdefault(var, value)
        return var
    if cls is list or cls is tuple or cls is paddle_size.Size:
        return (tuple if cls is tuple else list)(operand(t, op, item, tensors) for item in items(t, value))
    if cls is slice:
        return slice(*(operand(t, op, fields.get(t, value, name), tensors) for name in SLICE_PARTS))
    if cls is np.ndarray:
        return array_operand(t, value)
    if cls is Context:
        return t.tape.opaque(value)
    if (plain := fields.plain(t, value)) is not value:
        return operand(t, op, plain, tensors)
    raise reasons.OP_ARGUMENT(kind=cpython.name_of(cls))


def array_operand(t: Trace, array: Value) -> Opaque:
    if t.pin(fields.get(t, array, "dtype")).hasobject:
        raise reasons.OP_ARGUMENT(kind="NumPy array of objects")
    return t.tape.opaque(array, [t.symbols.size_of(size) for size in items(t, fields.get(t, array, "shape"))])


def _varying_number(t: Trace, op: Op, value: Value) -> Any:
    cls = type(value.obj)
    if cls in NUMPY_SCALARS:
        # Operators choose a dtype by the class of their operand. Other ops take only its value.
        if cls is not np.float64 and op.is_operator:
            return t.tape.opaque(t.query(cls, value))
        if not isinstance(value.obj, (np.integer, np.floating)):
            return t.pin(value)
        return operand(t, op, fold(t, int if isinstance(value.obj, np.integer) else float, (value,)), {})
    return t.symbols.symbol(value.source, value.obj)
