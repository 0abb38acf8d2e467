"""Where leaves keep their gradients: reading `.grad`, and clearing it.

Once the graph is to change a slot, its state before the call is guarded, and from then on it is followed here.
"""

from __future__ import annotations

import paddle

from sot_executor import reasons
from sot_executor.ops import engine
from sot_executor.ops.gradients import CLEAR, clear_gradient
from sot_executor.ops.operands import tensor_ref
from sot_executor.ops.recording import record
from sot_executor.trace import fields
from sot_executor.trace.tape import Slot
from sot_executor.trace.trace import Trace
from sot_executor.trace.value import Value, const
from sot_executor.vm.calls import opaque
from sot_executor.vm.registry import models, readers

_MEMBERS = vars(paddle.Tensor)
_gradient_of = _MEMBERS["_grad_ivar"]


def state_of(t: Trace, leaf: Value) -> str:
    _require_engine()
    return engine.PLAIN if leaf.is_fresh else str(t.pin(t.query(engine.state_of, t.query(engine.node_of, leaf))))


def has_global_hooks(t: Trace) -> bool:
    _require_engine()
    return bool(t.pin(t.query(engine.has_global_hooks)))


def _require_engine() -> None:
    if not engine.is_readable():
        raise reasons.OPAQUE_OBJECT(what="the hooks of this build of Paddle")


def slot_of(t: Trace, leaf: Value) -> Slot:
    key = _key(t, leaf)
    if key not in t.tape.slots:
        if leaf.is_fresh:
            t.tape.slots[key] = Slot()
        elif t.is_edited(leaf) or t.query(engine.node_of, leaf).obj is None:
            raise reasons.OPAQUE_OBJECT(what="the gradient of an input that has only just come to need one")
        else:
            t.tape.slots[key] = Slot(_given_gradient(t, leaf), state_of(t, leaf))
    return t.tape.slots[key]


def _key(t: Trace, tensor: Value) -> object:
    """Two objects may be one tensor to autograd, and then they have one node."""
    if tensor.is_fresh:
        return tensor.parts
    node = t.query(engine.node_of, tensor)
    if not t.is_(node, None):
        t.rely_on_identity(node)
    return node


def _given_gradient(t: Trace, tensor: Value) -> Value | None:
    found = t.query(_gradient_of, tensor)
    return None if t.is_(found, None) else found


@readers(_MEMBERS["grad"], _MEMBERS["grad_"])
@models(_gradient_of)
def gradient(t: Trace, tensor: Value, /) -> Value:
    t.tape.read_gradient = True
    if t.tape.slots and (slot := t.tape.slots.get(_key(t, tensor))):
        return slot.gradient or const(None)
    if not (tensor.is_fresh or t.is_edited(tensor)):
        return _given_gradient(t, tensor) or const(None)
    if tensor.is_fresh and tensor_ref(t, tensor) and _gradient_of(tensor.obj) is None:
        return const(None)
    raise reasons.OPAQUE_OBJECT(what="Tensor.grad here")


@models(_MEMBERS["clear_gradient"])
def clear(t: Trace, leaf: Value, set_to_zero: Value | None = None, /) -> Value:
    set_to_zero = set_to_zero or const(True)
    is_leaf = leaf.parts.var in t.tape.new_leaves if leaf.is_fresh else t.pin(fields.get(t, leaf, "is_leaf"))
    if not is_leaf or t.type_of(set_to_zero) is not bool:
        raise opaque(_MEMBERS["clear_gradient"])
    slot, tape = slot_of(t, leaf), t.tape
    if slot.gradient is None:
        return const(None)
    # If the graph fails, the interpreter starts again. It cannot tell that a clearing which came first is done.
    is_first = not tape.read_gradient and all(node.stateful or node.op == CLEAR for node in tape.nodes)
    record(t, CLEAR, clear_gradient, (leaf, slot.gradient, set_to_zero, const(slot.was_absent)))
    tape.wrote_input, slot.was_absent = not is_first, False
    if not t.pin(set_to_zero):
        slot.gradient = None
    elif slot.state == engine.PLAIN:
        slot.state = engine.STALE
    return const(None)
