"""Where leaves keep their gradients: reading `.grad`, and clearing it.

Once the graph is to change a slot, its state before the call is guarded, and from then on it is followed here.
"""

from __future__ import annotations

from typing import Any

import paddle

from sot_executor.base import reasons
from sot_executor.capture.recording.operands import tensor_ref
from sot_executor.capture.recording.recorder import record
from sot_executor.capture.trace import fields
from sot_executor.capture.trace.tape import Slot
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_executor.capture.vm.calls import opaque
from sot_executor.capture.vm.registry import models, readers
from sot_executor.ops.autograd import CLEAR, clear_gradient
from sot_executor.paddle_abi import engine
from sot_guards import Call, Equals, Guard

_MEMBERS = vars(paddle.Tensor)
_gradient_of = _MEMBERS["_grad_ivar"]


def is_hooked(t: Trace, leaf: Value) -> bool:
    _require_engine()
    return not leaf.is_new and bool(t.pin(t.query(_is_hooked, leaf)))


def _is_hooked(leaf: paddle.Tensor) -> bool:
    return bool(engine.state_of(leaf) & engine.HOOKED)


def has_global_hooks(t: Trace) -> bool:
    _require_engine()
    return bool(t.pin(t.query(engine.has_global_hooks)))


def _require_engine() -> None:
    if not engine.is_readable():
        raise reasons.OPAQUE_OBJECT(what="the hooks of this build of Paddle")


def slot_of(t: Trace, leaf: Value) -> Slot:
    _require_engine()
    tape, key = t.tape, leaf.parts if leaf.is_new else leaf
    if key not in tape.slots and leaf.is_new:
        tape.slots[key] = Slot()
    elif key not in tape.slots:
        if t.is_edited(leaf):
            raise reasons.OPAQUE_OBJECT(what="the gradient of an input that this graph has changed")
        node = leaf.obj.grad_fn
        if node is not None and tape.leaves_by_node.setdefault(node, leaf) is not leaf:
            raise reasons.OPAQUE_OBJECT(what="two tensors that have one gradient")
        state = tape.given_states[leaf] = engine.state_of(leaf.obj)
        tape.slots[key] = Slot(_given_gradient(t, leaf) if state & engine.FILLED else None, state)
        t.assume_last(_states_are_as_given)
    return tape.slots[key]


def _states_are_as_given(t: Trace) -> Guard:
    given = t.tape.given_states
    return Equals(Call(engine.states_of, tuple(leaf.source for leaf in given)), tuple(given.values()))


def _is_leaf(t: Trace, tensor: Value) -> bool:
    if tensor.is_new:
        return tensor.parts.var in t.tape.new_leaves
    return bool(t.pin(fields.get(t, tensor, "is_leaf")))


def _given_gradient(t: Trace, tensor: Value) -> Value | None:
    found = t.query(_gradient_of, tensor)
    return None if t.is_(found, None) else found


@readers(_MEMBERS["grad"], _MEMBERS["grad_"])
def read_gradient(t: Trace, tensor: Value, /) -> Value:
    """Each read gives a new Python object for the same tensor, so to the graph they are all one `Var`."""
    found = gradient(t, tensor)
    if found in t.tape.exposed_gradients:
        return t.make(_new_object_for, found, parts=tensor_ref(t, found))
    if found.obj is not None:
        t.tape.exposed_gradients.add(found)
    return found


def _new_object_for(tensor: Any) -> Any:
    holder = tensor.detach()
    holder.grad_ = tensor
    return holder.grad_


@models(_gradient_of)
def gradient(t: Trace, tensor: Value, /) -> Value:
    t.tape.read_gradient = True
    if t.tape.slots and _is_leaf(t, tensor):
        return slot_of(t, tensor).gradient or const(None)
    if not (tensor.is_new or t.is_edited(tensor)):
        return _given_gradient(t, tensor) or const(None)
    if tensor.is_new and tensor_ref(t, tensor) and _gradient_of(tensor.obj) is None:
        return const(None)
    raise reasons.OPAQUE_OBJECT(what="Tensor.grad here")


@models(_MEMBERS["clear_gradient"])
def clear(t: Trace, leaf: Value, set_to_zero: Value | None = None, /) -> Value:
    set_to_zero = set_to_zero or const(True)
    if not _is_leaf(t, leaf) or t.type_of(set_to_zero) is not bool:
        raise opaque(_MEMBERS["clear_gradient"])
    slot, tape = slot_of(t, leaf), t.tape
    if slot.gradient is None:
        return const(None)
    # If the graph fails, the interpreter starts again. It cannot tell that a clearing which came first is done.
    is_first = not tape.read_gradient and all(node.stateful or node.op == CLEAR for node in tape.nodes)
    record(t, CLEAR, clear_gradient, (leaf, slot.gradient, set_to_zero, const(slot.was_absent)))
    tape.wrote_input, slot.was_absent = not is_first, False
    slot.gradient, slot.state = slot.gradient if t.pin(set_to_zero) else None, engine.state_of(leaf.obj)
    return const(None)
