"""Paddle's Python that would break the graph, or that runs so often that it would be much of a translation's time.

Each model covers the usual case, with the guards that interpreting would add, and leaves the others to the machine.
"""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Callable
from types import NoneType

import paddle
from paddle import nn
from paddle.base import framework
from paddle.base.dygraph.base import in_to_static_mode

from sot_executor.base import cpython
from sot_executor.capture.models.attributes import get_attribute
from sot_executor.capture.polyfills import tensors
from sot_executor.capture.recording.recorder import record
from sot_executor.capture.summaries.calls import call_layer
from sot_executor.capture.trace import classes, fields, mappings
from sot_executor.capture.trace.sequences import items, new_tuple
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const, of_bool
from sot_executor.capture.vm.calls import enter
from sot_executor.capture.vm.registry import Model, Result, finders, models
from sot_executor.ops.quantisation import QUANTISERS, Quantiser

_TABLES = ("_parameters", "_sub_layers", "_buffers")
_PLAIN_INDICES = cpython.Types(int, slice, NoneType, type(...), paddle.Tensor)
_RANGE = ("start", "end", "step", "dtype")
_arange = inspect.unwrap(paddle.arange)
_is_variable = vars(framework.VariableMetaClass)["__instancecheck__"]
_prepare_index = inspect.getclosurevars(paddle.Tensor.__getitem__).nonlocals.get("pre_deal_index")


models.add([nn.Layer.__call__], call_layer)


@finders(nn.Layer.__getattr__)
def find_member(t: Trace, hook: Value, layer: Value, name: str) -> Value | None:
    """A layer's parameter, sublayer or buffer."""
    t.pin(hook)
    attributes = fields.instance_dict(t, layer)
    for table_name in _TABLES:
        table = attributes and mappings.get_named(t, attributes, table_name)
        if table is None or classes.lookup(t, type(layer.obj), table_name):
            return None
        if (cls := t.type_of(table)) is not dict and cls is not OrderedDict:
            return None
        if member := mappings.get_named(t, table, name):
            return member if table_name == "_sub_layers" or _keeps_tensors_eager(t) else None
    return None


def _thread_state(t: Trace, name: str) -> Value | None:
    state = fields.instance_dict(t, t.fixed(framework.global_var))
    return state and mappings.get_named(t, state, name)


def _keeps_tensors_eager(t: Trace) -> bool:
    is_converting = _thread_state(t, "_in_to_static_mode_")
    return is_converting is not None and t.is_(is_converting, False)


def _is_dynamic(t: Trace) -> bool:
    tracer = _thread_state(t, "_dygraph_tracer_")
    return tracer is not None and not t.is_(tracer, None)


def _usually(function: Callable[[], bool], answer: bool, is_usual: Callable[[Trace], bool]) -> None:
    models.add([function], lambda t, /: of_bool(answer) if is_usual(t) else enter(t, t.fixed(function), (), {}))


_usually(framework.in_dygraph_mode, True, _is_dynamic)
_usually(framework.in_dynamic_or_pir_mode, True, _is_dynamic)
_usually(in_to_static_mode, False, _keeps_tensors_eager)


@models(_is_variable)
def is_variable(t: Trace, cls: Value, subject: Value, /) -> Result:
    """In dynamic mode, `Variable` claims every tensor."""
    if _is_dynamic(t):
        return of_bool(classes.is_subclass(t, t.type_of(subject), paddle.Tensor))
    return enter(t, t.fixed(_is_variable.__func__), (t.class_of(cls), subject), {})


@models(_arange)
def arange(t: Trace, /, *args: Value, **kwargs: Value) -> Result:
    """Paddle's way from ints to the op leads through three context managers."""
    given = dict(zip(_RANGE, args, strict=False)) | kwargs
    fits = len(given) == len(args) + len(kwargs) and given.keys() <= {*_RANGE}
    if fits and all(t.type_of(value) is int for name, value in given.items() if name != "dtype") and _is_dynamic(t):
        return enter(t, t.fixed(tensors.range_of_ints), args, kwargs)
    return enter(t, t.fixed(_arange), args, kwargs)


def prepare_index(t: Trace, tensor: Value, index: Value, /) -> Result:
    """Only sequences within an index need converting."""
    members = items(t, index) if t.type_of(index) is tuple else [index]
    if all(t.type_of(member) in _PLAIN_INDICES for member in members):
        return new_tuple(t, members)
    return enter(t, t.fixed(_prepare_index), (tensor, index), {})


models.add([_prepare_index] if _prepare_index else [], prepare_index)


def _as_one_op(quantiser: Quantiser) -> Model:
    def model(t: Trace, layer: Value, /, *args: Value, **kwargs: Value) -> Result:
        found = {name: get_attribute(t, layer, const(name)) for name in quantiser.state}
        state = {name: value for name, value in found.items() if isinstance(value, Value)}
        is_plain = state == found and len(args) == 1 and not kwargs
        if is_plain and t.is_(state.get("_reduce_type", const(None)), None):  # or other processes take part
            return record(t, quantiser.op, quantiser, (*args, *state.values()))
        return enter(t, t.fixed(quantiser.forward), (layer, *args), kwargs)

    return model


for _quantiser in QUANTISERS:
    models.add([_quantiser.forward], _as_one_op(_quantiser))
