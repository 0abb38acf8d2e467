"""A call of a layer that `paddle.jit.load` has made."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
import paddle
from paddle.jit import pir_translated_layer, translated_layer

from sot_executor.base import reasons
from sot_executor.capture.exported.decompiler import Decompiled, decompile
from sot_executor.capture.exported.operations import UnreadableError
from sot_executor.capture.polyfills.exported import run_program
from sot_executor.capture.recording.operands import is_tensor, tensor_ref
from sot_executor.capture.recording.recorder import record
from sot_executor.capture.trace import fields, mappings
from sot_executor.capture.trace.sequences import items, new_tuple
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_executor.capture.vm.calls import apply
from sot_executor.capture.vm.registry import Result, models

_decompiled: weakref.WeakKeyDictionary[Any, Decompiled | str] = weakref.WeakKeyDictionary()


@models(translated_layer._run_dygraph)
def run_old_program(t: Trace, /, *args: Value) -> Result:
    raise reasons.EXPORTED(obstacle="is in the old format, `.pdmodel`")


@models(pir_translated_layer._run_dygraph)
def run(t: Trace, layer: Value, inputs: Value, holder: Value, method: Value, /) -> Result:
    attributes = fields.instance_dict(t, layer)
    mode = attributes and mappings.get_named(t, attributes, "_is_test")
    if not (mode and t.is_(mode, True)):
        raise reasons.EXPORTED(obstacle="is in training mode")
    if t.pin(t.query(paddle.device.get_device)) != "cpu":
        raise reasons.EXPORTED(obstacle="does not run on the CPU")
    program, given = _read(t.pin(holder), layer.obj), items(t, inputs)
    if len(given) != len(program.inputs):
        raise reasons.EXPORTED(obstacle="takes another number of arguments")
    tensors = [_as_declared(t, x, *declared) for x, declared in zip(given, program.inputs, strict=True)]
    function, original = t.fixed(program.function), t.fixed(_run_original)
    return apply(t, run_program, function, original, layer, new_tuple(t, tensors), holder, method)


def _run_original(error: str, layer: Any, inputs: Any, holder: Any, method: str) -> Any:
    """If the program runs where its eager ops have failed, they are not tried again."""
    results = pir_translated_layer._run_dygraph(layer, inputs, holder, method)  # type: ignore[no-untyped-call]
    _decompiled[holder] = f"holds an op whose eager twin raises {error}"
    return results


def _read(holder: Any, layer: Any) -> Decompiled:
    if holder not in _decompiled:
        weights = {
            name: layer._persistable_var_name_dict.get(saved) for name, saved in holder._suffix_varname_dict.items()
        }
        try:
            _decompiled[holder] = decompile(holder, weights)
        except UnreadableError as error:
            _decompiled[holder] = str(error)
    if isinstance(found := _decompiled[holder], str):
        raise reasons.EXPORTED(obstacle=found)
    return found


def _as_declared(t: Trace, x: Value, dtype: str, shape: list[int]) -> Value:
    """Paddle has chosen the kernels, and folded sizes, for the inputs that the program declares."""
    if t.type_of(x) is np.ndarray:
        x = record(
            t, "Tensor", paddle.Tensor, (), {"value": x, "place": t.fixed(paddle.CPUPlace()), "zero_copy": const(False)}
        )
    var = tensor_ref(t, x).var if is_tensor(x.obj) else None
    if var is None or (var.dtype, var.device, len(var.shape)) != (dtype, "cpu", len(shape)):
        raise reasons.EXPORTED(obstacle=f"was saved for an argument of {dtype}{shape}")
    if not all(
        declared < 0 or t.symbols.equal(size, declared) for size, declared in zip(var.shape, shape, strict=True)
    ):
        raise reasons.EXPORTED(obstacle=f"was saved for an argument of {dtype}{shape}")
    return x
