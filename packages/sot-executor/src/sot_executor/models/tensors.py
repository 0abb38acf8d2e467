"""Paddle's C core: `_C_ops`, and the methods and attributes of `Tensor`."""

from __future__ import annotations

from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
import paddle
from paddle.base import core
from paddle.base.dygraph import math_op_patch

from sot_executor import reasons
from sot_executor.models.sequences import new_size
from sot_executor.ops.operands import stops_gradient, tensor_ref
from sot_executor.ops.recording import record
from sot_executor.ops.table import RULES
from sot_executor.polyfills import tensors
from sot_executor.trace import fields
from sot_executor.trace.trace import Trace
from sot_executor.trace.value import Value, const
from sot_executor.vm.calls import opaque
from sot_executor.vm.registry import Model, methods, models, readers, substitutes, writers

Tensor = paddle.Tensor
_MEMBERS = vars(Tensor)


def _op(name: str, target: Callable[..., Any]) -> Model:
    def model(t: Trace, /, *args: Value, **kwargs: Value) -> Value:
        return record(t, name, target, args, kwargs)

    return model


for _module in (paddle._C_ops, core.eager.ops):
    _functions = [member for member in vars(_module).values() if type(member) is BuiltinFunctionType]
    models.add_missing(_functions, lambda function: _op(function.__name__, function))
for _name in RULES:
    _method = _MEMBERS.get(_name.removeprefix("Tensor.")) if _name.startswith("Tensor.") else None
    if callable(_method) and type(_method) is not FunctionType:
        models.add([_method], _op(_name, _method))


@models(Tensor)
def from_array(t: Trace, /, **kwargs: Value) -> Value:
    copies = "zero_copy" in kwargs and t.is_(kwargs["zero_copy"], False)
    if not (copies and "value" in kwargs and t.type_of(kwargs["value"]) is np.ndarray):
        raise opaque(Tensor)
    return record(t, "Tensor", Tensor, (), kwargs)


def _reads_data(name: str) -> Model:
    def model(t: Trace, /, *args: Value, **kwargs: Value) -> Value:
        raise reasons.TENSOR_VALUE(name=f"Tensor.{name}")

    return model


for _name in "item tolist numpy __bool__ __nonzero__ __int__ __float__ __complex__ __index__ __array__ __str__ __repr__ __format__".split():
    models.add_missing(methods(_name, Tensor), lambda _, name=_name: _reads_data(name))


def _follows_from_guard(query: Callable[[Any], Any]) -> Model:
    """For what is the same in all dense tensors of one dtype and device."""

    def model(t: Trace, tensor: Value, /) -> Value:
        tensor_ref(t, tensor)
        return const(query(tensor.obj))

    return model


models.add_missing(
    methods("is_dist is_dense is_sparse is_sparse_coo is_sparse_csr is_selected_rows element_size", Tensor),
    _follows_from_guard,
)
for _name in ("dtype", "place", "type", "_place_str", "stop_gradient"):
    readers.add([_MEMBERS[_name]], _follows_from_guard(_MEMBERS[_name].__get__))


@models(Tensor._is_initialized)
def is_initialized(t: Trace, tensor: Value, /) -> Value:
    if any(t.symbols.equal(size, 0) for size in tensor_ref(t, tensor).var.shape):
        raise opaque(Tensor._is_initialized)
    return const(tensor.obj._is_initialized())


@readers(_MEMBERS["shape"])
def shape(t: Trace, tensor: Value) -> Value:
    var = tensor_ref(t, tensor).var
    if var.dtype == "void":
        raise reasons.OP_ARGUMENT(kind="tensor that is not initialised")
    return new_size(t, [t.symbols.value_of(size) for size in var.shape])


def _of_an_input(name: str) -> Model:
    """For what no op tells the graph, but which guards can read from an input that nothing has changed."""

    def reader(t: Trace, tensor: Value) -> Value:
        if tensor.is_fresh or t.tape.wrote_input or (name == "grad" and "grad" in fields.fields_of(tensor)):
            raise reasons.OPAQUE_OBJECT(what=f"Tensor.{name} here")
        return fields.get(t, tensor, name)

    return reader


for _name in ("name", "persistable", "is_leaf", "grad"):
    readers.add([_MEMBERS[_name]], _of_an_input(_name))


@writers(_MEMBERS["stop_gradient"])
def set_stop_gradient(t: Trace, tensor: Value, flag: Value) -> Value:
    tensor_ref(t, tensor)
    if t.type_of(flag) is bool and t.pin(flag) == stops_gradient(tensor.obj):
        return const(None)
    return record(t, "Tensor.stop_gradient", _MEMBERS["stop_gradient"].__set__, (tensor, flag), {})


if hasattr(math_op_patch, "TensorSize"):
    substitutes.add([math_op_patch.TensorSize.__new__], tensors.element_count)
