"""Paddle's Python that would break the graph, or that runs so often that it would be much of a translation's time.

Each model covers the usual case, with the guards that interpreting would add, and leaves the others to the machine.
"""

from __future__ import annotations

import inspect
from collections import OrderedDict
from types import NoneType

import paddle
from paddle import nn
from paddle.base import framework

from sot_executor.base import cpython
from sot_executor.capture.models.attributes import get_attribute
from sot_executor.capture.recording.recorder import record
from sot_executor.capture.trace import classes, fields, mappings
from sot_executor.capture.trace.sequences import items, new_tuple
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_executor.capture.vm.calls import enter
from sot_executor.capture.vm.registry import Result, finders, models
from sot_executor.ops.quantisation import FAKE_QUANTISE, QUANTER_FORWARD, QUANTER_STATE, fake_quantise

_TABLES = ("_parameters", "_sub_layers", "_buffers")
_PLAIN_INDICES = cpython.Types(int, slice, NoneType, type(...), paddle.Tensor)
_prepare_index = inspect.getclosurevars(paddle.Tensor.__getitem__).nonlocals.get("pre_deal_index")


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


def _keeps_tensors_eager(t: Trace) -> bool:
    state = fields.instance_dict(t, t.fixed(framework.global_var))
    is_converting = state and mappings.get_named(t, state, "_in_to_static_mode_")
    return is_converting is not None and t.is_(is_converting, False)


def prepare_index(t: Trace, tensor: Value, index: Value, /) -> Result:
    """Only sequences within an index need converting."""
    members = items(t, index) if t.type_of(index) is tuple else [index]
    if all(t.type_of(member) in _PLAIN_INDICES for member in members):
        return new_tuple(t, members)
    return enter(t, t.fixed(_prepare_index), (tensor, index), {})


models.add([_prepare_index] if _prepare_index else [], prepare_index)


@models(QUANTER_FORWARD)
def quantise(t: Trace, quanter: Value, x: Value, /) -> Result:
    found = [get_attribute(t, quanter, const(name)) for name in QUANTER_STATE]
    state = [value for value in found if isinstance(value, Value)]
    if state != found:
        return enter(t, t.fixed(QUANTER_FORWARD), (quanter, x), {})
    return record(t, FAKE_QUANTISE, fake_quantise, (x, *state))
