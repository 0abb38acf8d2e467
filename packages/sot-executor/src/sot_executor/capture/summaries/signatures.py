"""The arguments of a layer's call, as far as its Python can tell them apart."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

import paddle

from sot_executor.capture.recording.operands import VOID, layout_of, tensor_ref
from sot_executor.capture.trace.key_value import SEQUENCES, is_pair, shape_of
from sot_executor.capture.trace.literals import is_literal
from sot_executor.capture.trace.sequences import items
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Statement, TensorRef, Value
from sot_executor.graph import Poly, Var
from sot_executor.graph.sizes import hint
from sot_guards import Constant

_is_leaf = vars(paddle.Tensor)["is_leaf"].__get__


class UnsuitedError(Exception):
    """No summary can stand for this call."""


class Signature:
    """Calls with equal keys differ at most in their `parameters`: the layer, and then each tensor."""

    def __init__(self, t: Trace, layer: Value, args: Sequence[Value], kwargs: Mapping[str, Value]) -> None:
        self._t, self._args, self._kwargs = t, args, kwargs
        self.parameters = [layer]
        self.sequences: dict[Value, int] = {}  # each with the number of its edits
        self.others: list[Value] = []  # objects from outside, which are the same ones in each call
        described = tuple(map(self._describe, (*args, *kwargs.values())))
        self.key = id(t.type_of(layer)), described, tuple(kwargs), self._same(t.handled), t.tape.wrote_input

    @property
    def variables(self) -> list[Value]:
        """All that may be another object in the next call."""
        return [*self.parameters, *self.sequences]

    def settled_key(self) -> Hashable:
        """After the call, which may have found that a size is static, as the next call will know at its start."""
        later = Signature(self._t, self.parameters[0], self._args, self._kwargs)
        has_changed_a_list = self.sequences.items() - later.sequences.items()
        if has_changed_a_list or any(tensor.parts.edits for tensor in self.parameters[1:]):
            raise UnsuitedError
        return later.key if later.parameters == self.parameters else self.key

    def _describe(self, value: Value) -> Hashable:
        t, parts = self._t, value.parts
        if value.obj is None or (value.known and is_literal(value.obj)):
            return Constant(t.pin(value))
        if type(parts) is Poly:
            return t.symbols.simplify(parts)
        if value in self.parameters:
            return "alias", self.parameters.index(value)
        if type(parts) is TensorRef and not parts.edits:
            return self._describe_tensor(value)
        if type(value.obj) in SEQUENCES and type(parts) is list and not (value.known or value.fields):
            if value in self.sequences:
                return "the same", [*self.sequences].index(value)
            self.sequences[value] = len(value.origin.edits) if isinstance(value.origin, Statement) else 0
            return type(value.obj), *map(self._describe, parts)
        return self._same(value)

    def _same(self, value: Value) -> Value:
        if value.is_new:
            raise UnsuitedError
        self.others.append(value)
        return value

    def _describe_tensor(self, tensor: Value) -> Hashable:
        self.parameters.append(tensor)
        t, var = self._t, tensor_ref(self._t, tensor).var
        if var in t.tape.contents or var.dtype == VOID:  # Python may read the data of the former
            return var
        kind = id(type(tensor.obj)), tensor.is_new, _is_leaf(tensor.obj), layout_of(tensor.obj)
        return type_of(t, var), kind


def type_of(t: Trace, var: Var) -> Hashable:
    return var.dtype, tuple(map(t.symbols.simplify, var.shape)), var.stop_gradient, var.device


def align_cache(t: Trace, value: Value, earlier: Sequence[Var]) -> list[Var]:
    """If `value` is a layer's keys and values from outside, give them the sizes of the `earlier` layer's."""
    if value.is_new or value.known or not (is_pair(value.obj) and all(all(shape_of(x)) for x in value.obj)):
        return []
    found = [tensor_ref(t, tensor).var for tensor in items(t, value)]
    for ours, theirs in zip(found, earlier, strict=False):
        for size, other in zip(ours.shape, theirs.shape, strict=True):
            if hint(size) == hint(other):
                t.symbols.equal(size, other)
    return found
