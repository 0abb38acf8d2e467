"""Paddle's C core: `_C_ops`, and the methods and attributes of `Tensor`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
import paddle
from paddle.base import core
from paddle.base.dygraph import math_op_patch

from sot_executor.base import reasons
from sot_executor.capture.models import arrays
from sot_executor.capture.models.scalars import pure
from sot_executor.capture.models.sequences import known_items, new_size
from sot_executor.capture.polyfills import tensors
from sot_executor.capture.recording import contents
from sot_executor.capture.recording.operands import stops_gradient, tensor_ref
from sot_executor.capture.recording.recorder import record
from sot_executor.capture.trace import fields
from sot_executor.capture.trace.folding import fold, freeze
from sot_executor.capture.trace.literals import is_literal
from sot_executor.capture.trace.sequences import new_list
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_executor.capture.vm.calls import opaque
from sot_executor.capture.vm.registry import Model, methods, models, readers, substitutes, writers
from sot_executor.graph import Var
from sot_executor.ops import OPS, activations
from sot_executor.ops.arithmetic import EXPECT, expect
from sot_executor.ops.shape_rules import NoRuleError, broadcast_shapes

Tensor: Any = paddle.Tensor
_MEMBERS = vars(Tensor)


def _op(name: str, target: Callable[..., Any]) -> Model:
    def model(t: Trace, /, *args: Value, **kwargs: Value) -> Value:
        return record(t, name, target, args, kwargs)

    return model


for _module in (paddle._C_ops, core.eager.ops):
    _functions = [member for member in vars(_module).values() if type(member) is BuiltinFunctionType]
    models.add_missing(_functions, lambda function: _op(function.__name__, function))
for _name in OPS.keys() - {"Tensor._tensor_use_gpudnn"}:
    _method = _MEMBERS.get(_name.removeprefix("Tensor.")) if _name.startswith("Tensor.") else None
    if callable(_method) and type(_method) is not FunctionType:
        models.add([_method], _op(_name, _method))


def _legacy_activation(function: Callable[..., Any]) -> Model:
    def model(t: Trace, tensor: Value, /, *attributes: Value) -> Value:
        name = function.__name__
        if name in ("relu", "sigmoid", "tanh") and not attributes:  # backends know these by their newer form
            return record(t, name, getattr(paddle._C_ops, name), (tensor,))
        return record(t, f"legacy.{name}", function, (tensor, *attributes))

    return model


_LEGACY = vars(paddle._legacy_C_ops)
models.add_missing([_LEGACY[name] for name in activations.LEGACY if name in _LEGACY], _legacy_activation)


@models(Tensor)
def from_array(t: Trace, /, **kwargs: Value) -> Value:
    copies = "zero_copy" in kwargs and t.is_(kwargs["zero_copy"], False)
    if not (copies and "value" in kwargs and t.type_of(kwargs["value"]) is np.ndarray):
        raise opaque(Tensor)
    return record(t, "Tensor", Tensor, (), kwargs)


@models(_MEMBERS["_tensor_use_gpudnn"])
def choose_library(t: Trace, tensor: Value, flag: Value, /) -> Value:
    """Pooling asks for an alias that avoids cuDNN. On the CPU only `backward` can tell, by its separate version."""
    var = tensor_ref(t, tensor).var
    if var.device == "cpu" and var.stop_gradient:
        return tensor
    return record(t, "Tensor._tensor_use_gpudnn", _MEMBERS["_tensor_use_gpudnn"], (tensor, flag))


def _read_data(t: Trace, name: str, tensor: Value, args: tuple[Value, ...]) -> Value:
    var = tensor.parts.var if tensor.is_new else None
    if var is None or var not in t.tape.contents or name not in (*_READ_AS_NUMBERS, "numpy"):
        raise reasons.TENSOR_BRANCH() if name == "__bool__" else reasons.TENSOR_VALUE(name=f"Tensor.{name}")
    sizes = contents.sizes_in(t, var) if var.dtype.startswith("int") and name != "__bool__" else None
    if sizes is not None and (found := _read_sizes(t, name, var, list(map(t.symbols.value_of, sizes)), args)):
        return found
    if name == "numpy":
        raise reasons.TENSOR_VALUE(name="Tensor.numpy")
    for arg in args:
        freeze(t, arg)
    try:
        data = _MEMBERS[name](tensor.obj, *(arg.obj for arg in args))
    except Exception:
        raise opaque(_MEMBERS[name]) from None
    if name == "__bool__" and var.dtype == "bool" and t.tape.contents[var].symbols and not t.tape.wrote_input:
        # Such tests are sanity checks, which seldom change with the sizes: bet on it, and check in the graph.
        record(t, EXPECT, expect, (tensor, const(data)))
    else:
        contents.make_static(t, var)
    return _as_value(t, data)


def _read_sizes(t: Trace, name: str, var: Var, sizes: list[Value], args: tuple[Value, ...]) -> Value | None:
    """Reading a tensor of sizes leaves them symbolic."""
    if name == "numpy":
        return arrays.compute(t, np.array, new_list(t, sizes) if var.shape else sizes[0], const(var.dtype))
    if name == "tolist":
        return new_list(t, sizes) if var.shape else sizes[0]
    if name in ("item", "__int__", "__index__") and len(sizes) == 1 and all(freeze(t, arg) == 0 for arg in args[:1]):
        return sizes[0] if len(args) < 2 else None
    return None


def _reads_data(name: str) -> Model:
    return lambda t, tensor, /, *args, **kwargs: _read_data(t, name, tensor, (*args, *kwargs.values()))


def _as_value(t: Trace, data: Any) -> Value:
    return new_list(t, [_as_value(t, item) for item in data]) if type(data) is list else const(data)


_READ_AS_NUMBERS = ("item", "tolist", "__bool__", "__int__", "__float__", "__complex__", "__index__")
for _name in (*_READ_AS_NUMBERS, "numpy", "__array__", "__str__", "__format__"):
    models.add(methods(_name, Tensor), _reads_data(_name))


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
for _name in ("dtype", "place", "type", "_place_str", "stop_gradient", "process_mesh", "placements"):
    readers.add([_MEMBERS[_name]], _follows_from_guard(_MEMBERS[_name].__get__))


@models(Tensor._is_initialized)
def is_initialized(t: Trace, tensor: Value, /) -> Value:
    if any(t.symbols.equal(size, 0) for size in tensor_ref(t, tensor).var.shape):
        raise opaque(Tensor._is_initialized)
    return const(tensor.obj._is_initialized())


@readers(_MEMBERS["shape"])
def shape(t: Trace, tensor: Value) -> Value:
    var = tensor_ref(t, tensor).var
    return new_size(t, [t.symbols.value_of(size) for size in var.shape])


def _attribute(name: str) -> Model:
    """For what no op tells the graph. Guards read it from an input, and in a new tensor it follows from them."""

    def reader(t: Trace, tensor: Value) -> Value:
        if tensor.is_new:
            tensor_ref(t, tensor)
            found = _MEMBERS[name].__get__(tensor.obj)
            if is_literal(found):
                return const(found)
        elif not (t.tape.wrote_input if name == "is_leaf" else t.is_edited(tensor)):
            return fields.get(t, tensor, name)
        raise reasons.OPAQUE_OBJECT(what=f"Tensor.{name} here")

    return reader


readers.add([_MEMBERS["data"]], lambda t, tensor: record(t, "Tensor.data", _MEMBERS["data"].__get__, (tensor,)))


@readers(_MEMBERS["name"])
def name_of(t: Trace, tensor: Value) -> Value:
    """Paddle makes a name up when it is first asked. Layers only test that there is one."""
    name = t.make(_MEMBERS["name"].__get__, tensor) if tensor.is_new else fields.get(t, tensor, "name")
    return fields.known_to_be_true(name)


@writers(_MEMBERS["name"])
def set_name(t: Trace, tensor: Value, name: Value) -> Value:
    if t.type_of(name) is not str or t.pin(name) == "":
        raise opaque(_MEMBERS["name"].__set__)
    fields.write(t, tensor, "name", name)
    return const(None)


for _name in ("persistable", "is_leaf"):
    readers.add([_MEMBERS[_name]], _attribute(_name))


@writers(_MEMBERS["stop_gradient"])
def set_stop_gradient(t: Trace, tensor: Value, flag: Value) -> Value:
    tensor_ref(t, tensor)
    if t.type_of(flag) is bool and t.pin(flag) == stops_gradient(tensor.obj):
        return const(None)
    return record(t, "Tensor.stop_gradient", _MEMBERS["stop_gradient"].__set__, (tensor, flag), {})


@models(core.broadcast_shape)
def broadcast_shape(t: Trace, left: Value, right: Value, /) -> Value:
    both = [known_items(t, left), known_items(t, right)]
    if all(sizes is not None and all(t.type_of(size) is int for size in sizes) for sizes in both):
        first, second = (tuple(map(t.symbols.size_of, sizes or ())) for sizes in both)
        with contextlib.suppress(NoRuleError):
            if not any(t.symbols.less(size, 0) for size in first + second):
                return new_list(t, map(t.symbols.value_of, broadcast_shapes(t.symbols, first, second)))
    return fold(t, core.broadcast_shape, (left, right))


models.add([core.size_of_dtype], pure(core.size_of_dtype))
if hasattr(math_op_patch, "TensorSize"):
    substitutes.add([math_op_patch.TensorSize.__new__], tensors.element_count)
