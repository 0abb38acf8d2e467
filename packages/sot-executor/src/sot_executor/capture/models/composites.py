"""Functions of Paddle that are written in Python, and that a graph holds as one op: see `ops.registry.composite`."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle.base import core
from paddle.tensor import creation

from sot_executor.base import reasons
from sot_executor.capture.models.sequences import known_items
from sot_executor.capture.polyfills import tensors
from sot_executor.capture.recording.operands import is_tensor, tensor_ref
from sot_executor.capture.recording.recorder import record
from sot_executor.capture.trace.sequences import new_list
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_executor.capture.vm.calls import Keywords, apply, enter
from sot_executor.capture.vm.registry import Model, Result, models
from sot_executor.ops import OPS

_FULL = vars(paddle._C_ops)["full"]
_EXACT_INT = 1 << 31
_LIMITS = {"int32": 0.0, "int64": 0.0, "float32": float(np.finfo("float32").max), "float64": math.inf}  # of floats
_NAMES = {key: name for name in _LIMITS for key in (name, getattr(paddle, name))}


def _is_tensor(t: Trace, value: Value) -> bool:
    t.type_of(value)
    return is_tensor(value.obj)


def _holds_tensors(t: Trace, args: Sequence[Value], kwargs: Keywords) -> bool:
    is_sequence = bool(args) and t.type_of(args[0]) in (list, tuple)
    return is_sequence and any(_is_tensor(t, item) for item in known_items(t, args[0]) or ())


def _assigns_array(t: Trace, args: Sequence[Value], kwargs: Keywords) -> bool:
    return len(args) == 1 and not kwargs and not _is_tensor(t, args[0])


def _plans_contraction(t: Trace, args: Sequence[Value], kwargs: Keywords) -> bool:
    return len(args) > 3 or any(t.type_of(equation) is str and "..." in t.pin(equation) for equation in args[:1])


# Where there is a row, other calls are better followed, since they come down to ops that a backend knows.
_ONLY_IF: dict[str, Callable[[Trace, Sequence[Value], Keywords], bool]] = {
    "paddle.einsum": _plans_contraction,
    "paddle.assign": _assigns_array,
    "paddle.to_tensor": _holds_tensors,
    "paddle.metric.accuracy": lambda t, args, kwargs: len(args) < 4 and not kwargs.keys() & {"correct", "total"},
}


def _composite(name: str, function: Any) -> Model:
    def model(t: Trace, /, *args: Value, **kwargs: Value) -> Result:
        if name not in _ONLY_IF or _ONLY_IF[name](t, args, kwargs):
            t.pin(t.query(paddle.get_default_dtype))
            t.pin(t.query(paddle.device.get_device))
            try:
                return record(t, name, function, args, kwargs)
            except reasons.Stop as stop:
                if stop.reason is not reasons.OP_ARGUMENT:
                    raise
        return enter(t, t.fixed(function), args, kwargs)

    return model


def _conversion(general: Model) -> Model:
    def model(t: Trace, tensor: Value, /, *args: Value, **kwargs: Value) -> Result:
        given = dict(zip(("device", "dtype", "blocking", "copy_tensor"), args, strict=False)) | kwargs
        dtype = given.pop("dtype", None)
        if dtype and t.type_of(dtype) in (str, core.DataType) and tensor_ref(t, tensor).var.device == "cpu":
            defaults = {"device": (None,), "blocking": (None, True, False), "copy_tensor": (None, False)}
            if all(any(t.is_(value, usual) for usual in defaults.get(name, ())) for name, value in given.items()):
                return apply(t, tensors.converted, tensor, dtype)
        return general(t, tensor, *args, **kwargs)

    return model


@models(creation._to_tensor_non_static)
def tensor_of_data(t: Trace, /, *args: Value, **kwargs: Value) -> Result:
    """A number becomes `full`, which needs no NumPy array on each call, and which a backend can compile."""
    if len(args) == 4 and (dtype := _exact_dtype(t, *args[:2])) and t.is_(args[3], True):
        place = t.pin(args[2]) if t.type_of(args[2]) in (core.Place, core.CPUPlace) else None
        if type(place) is core.CPUPlace or (place is not None and core.Place.is_cpu_place(place)):
            return apply(t, _FULL, new_list(t, []), args[0], const(getattr(paddle, dtype)), args[2])
    return enter(t, t.fixed(creation._to_tensor_non_static), args, kwargs)


def _exact_dtype(t: Trace, data: Value, dtype: Value) -> str | None:
    """The dtype of the tensor, if the data is a number that `full` converts to it as NumPy does."""
    cls = t.type_of(data)
    if cls not in (int, float) or (cls is float and t.symbols.varies(data)):
        return None
    if t.is_(dtype, None):
        name = "int64" if cls is int else t.pin(t.query(paddle.get_default_dtype))
    else:
        name = _NAMES.get(t.pin(dtype), "") if t.type_of(dtype) in (str, type(paddle.int64)) else ""
    if name not in _LIMITS:
        return None
    if cls is int:
        size = t.symbols.size_of(data)
        return name if t.symbols.less(-_EXACT_INT, size) and t.symbols.less(size, _EXACT_INT) else None
    number = t.pin(data)
    is_plain = math.copysign(1, number) > 0 if number == 0 else abs(number) <= _LIMITS[name]
    return name if is_plain and name.startswith("float") else None


for _name in [name for name in OPS if name.startswith("paddle.")]:
    with contextlib.suppress(AttributeError):  # Paddle 3.2 lacks some
        _function = operator.attrgetter(_name.removeprefix("paddle."))(paddle)
        _model = _composite(_name, _function)
        models.add([_function], _conversion(_model) if _name == "paddle.Tensor._to" else _model)
