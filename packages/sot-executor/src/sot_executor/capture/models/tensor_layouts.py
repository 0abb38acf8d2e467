"""Strides and contiguity. No op's guards cover them, so they are guarded only where code asks."""

from __future__ import annotations

from typing import Any

import paddle

from sot_executor.base import reasons
from sot_executor.capture.recording.operands import tensor_ref
from sot_executor.capture.trace.folding import freeze
from sot_executor.capture.trace.sequences import items, new_list
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_executor.capture.vm.calls import opaque
from sot_executor.capture.vm.registry import methods, models, readers
from sot_executor.graph import Var
from sot_executor.graph.sizes import Poly, Symbol, product
from sot_executor.ops import traits_of

_MEMBERS = vars(paddle.Tensor)
_strides_of = _MEMBERS["strides"].__get__
_offset_of = _MEMBERS["offset"].__get__
_is_contiguous = _MEMBERS["is_contiguous"]


def _is_as_given(t: Trace, tensor: Value) -> bool:
    """Whether guards can read the layout. `contiguous()` changes it in place, as ops that write may."""
    tensor_ref(t, tensor)
    t.singled_out.append(tensor.origin)
    return not (tensor.is_new or _may_have_changed_layouts(t))


def _may_have_changed_layouts(t: Trace) -> bool:
    return t.tape.wrote_input or any(traits_of(node).compacts for node in t.tape.nodes)


def _is_dense(t: Trace, tensor: Value) -> bool:
    """Whether it is contiguous on every call, as on the CPU the results of ops that are not views are."""
    var = tensor_ref(t, tensor).var
    last = next((node for node in reversed(t.tape.nodes) if var in node.results()), None)
    if last is None or var.device != "cpu" or not _is_contiguous(tensor.obj):
        return False
    return traits_of(last).compacts or (tensor.is_new and not t.tape.is_view(var) and not last.writes)


def _fix_layouts(t: Trace) -> None:
    """The layout of a view follows from those of the inputs, and from the sizes."""
    if _may_have_changed_layouts(t):
        raise reasons.OPAQUE_OBJECT(what="the strides of a tensor, after an op that may have changed them")
    if any(node.fallible and t.tape.is_view(var) for node in t.tape.nodes for var in node.results()):
        raise reasons.OPAQUE_OBJECT(what="the strides of a view that a tensor may have selected")
    for name, value in list(t.tape.inputs.items()):
        if isinstance(name, Var):
            t.specialise_literal(t.query(_layout_of, value))
    for node in t.tape.nodes:
        for operand in node.operands():
            if isinstance(operand, Var):
                for size in operand.shape:
                    t.symbols.static(size)
            elif isinstance(operand, Symbol) and type(operand.hint) is int:
                t.symbols.static(Poly.of(operand))


def _layout_of(tensor: paddle.Tensor) -> tuple[Any, ...]:
    return (*_strides_of(tensor), _offset_of(tensor))


@models(_is_contiguous)
def is_contiguous(t: Trace, tensor: Value, /) -> Value:
    if _is_as_given(t, tensor):
        return t.query(_is_contiguous, tensor)
    if not _is_dense(t, tensor):
        _fix_layouts(t)
    return const(_is_contiguous(tensor.obj))


@readers(_MEMBERS["strides"])
@models(_MEMBERS["get_strides"])
def strides(t: Trace, tensor: Value, /) -> Value:
    if _is_as_given(t, tensor):
        return new_list(t, items(t, t.query(_strides_of, tensor)))
    shape = tensor_ref(t, tensor).var.shape
    # An axis of one element may have any stride.
    if tensor.is_new and _is_dense(t, tensor) and not t.tape.is_view(tensor.parts.var):
        found = [t.symbols.value_of(product(shape[at + 1 :])) for at in range(len(shape))]
        if [stride.obj for stride in found] == _strides_of(tensor.obj):
            return new_list(t, found)
    _fix_layouts(t)
    return new_list(t, map(const, _strides_of(tensor.obj)))


@models(*methods("stride", paddle.Tensor))
def stride(t: Trace, tensor: Value, /, dim: Value | None = None) -> Value:
    found = strides(t, tensor)
    at = dim and freeze(t, dim)
    if at is None:
        return found
    if type(at) is not int or not -len(found.obj) <= at < len(found.obj):
        raise opaque(_MEMBERS["stride"])
    return items(t, found)[at]  # type: ignore[no-any-return]


@readers(_MEMBERS["offset"])
def offset(t: Trace, tensor: Value) -> Value:
    if _is_as_given(t, tensor):
        return t.query(_offset_of, tensor)
    _fix_layouts(t)
    return const(_offset_of(tensor.obj))
