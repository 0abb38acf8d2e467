"""`paddle.grad` and `backward`, which a graph can hold if the engine would pass only through its own nodes.

Any other node may have a hook or a `PyLayer`, whose Python code must run in its turn.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable

import paddle
from paddle.base import core

from sot_executor.base import reasons
from sot_executor.capture.models import slots
from sot_executor.capture.recording.operands import is_tensor, tensor_ref
from sot_executor.capture.recording.recorder import record
from sot_executor.capture.trace import fields
from sot_executor.capture.trace.sequences import items, new_list
from sot_executor.capture.trace.tape import Tape
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value, const
from sot_executor.capture.vm.calls import opaque
from sot_executor.capture.vm.registry import models
from sot_executor.graph import Node, Var
from sot_executor.ops import traits_of
from sot_executor.ops.autograd import BACKWARD, GRAD, partial_gradients, run_backward
from sot_executor.ops.registry import ask
from sot_executor.paddle_abi import engine

_SIGNATURE = inspect.signature(paddle.grad)
# The values that the other arguments may have.
_CHOICES: dict[str, tuple[object, ...]] = {
    "create_graph": (False, True),
    "allow_unused": (False, True),
    "retain_graph": (None, False, True),
    "only_inputs": (True,),
    "no_grad_vars": (None,),
}


@models(paddle.grad)
def grad(t: Trace, /, *args: Value, **kwargs: Value) -> Value:
    try:
        given: dict[str, Value] = _SIGNATURE.bind(*args, **kwargs).arguments
    except TypeError:
        raise opaque(paddle.grad) from None
    outputs, inputs = _tensors(t, given.pop("outputs")), _tensors(t, given.pop("inputs"))
    seed = given.pop("grad_outputs", const(None))
    seeds = [] if t.is_(seed, None) else _tensors(t, seed)
    if not all(any(t.is_(flag, choice) for choice in _CHOICES.get(name, ())) for name, flag in given.items()):
        raise opaque(paddle.grad)

    t.pin(t.query(core._is_eager_prim_enabled))  # it decides which ops have higher derivatives
    leaves = _leaves(t, "`paddle.grad`", outputs)
    if any(slots.is_hooked(t, x) for x in leaves if any(x is other for other in inputs)):
        raise reasons.AUTOGRAD(call="`paddle.grad`", obstacle="for a tensor that has a hook")
    flags = [given.get(name, const(False)) for name in ("create_graph", "allow_unused")]
    return record(t, GRAD, partial_gradients, (*(new_list(t, some) for some in (inputs, outputs, seeds)), *flags))


@models(core.eager.run_backward)
def backward(t: Trace, tensors: Value, given: Value, retain_graph: Value, picture: Value | None = None, /) -> Value:
    roots = _tensors(t, tensors)
    seeds = _tensors(t, given) if items(t, given) else []
    if t.type_of(retain_graph) is not bool or (picture and not t.is_(picture, None)):
        raise opaque(core.eager.run_backward)
    leaves = [(x, slots.slot_of(t, x)) for x in _leaves(t, "`backward`", roots)]
    obstacles = {
        "of a leaf": any(root.obj.is_leaf for root in roots),
        "with a hook": any(slot.state & engine.HOOKED for _, slot in leaves) or slots.has_global_hooks(t),
        "with a sparse gradient": any(ask(traits_of(node).sparse_gradient, node.arguments) for node in t.tape.nodes),
    }
    if obstacle := next((text for text, applies in obstacles.items() if applies), None):
        raise reasons.AUTOGRAD(call="`backward`", obstacle=obstacle)

    filled = [(x, slot.gradient) for x, slot in leaves if slot.gradient and not slot.state & engine.STALE]
    unfilled = [(x, slot) for x, slot in leaves if not slot.gradient or slot.state & engine.STALE]
    lists = ([x for x, _ in unfilled], [x for x, _ in filled], [total for _, total in filled], roots, seeds)
    found = record(t, BACKWARD, run_backward, (*(new_list(t, some) for some in lists), retain_graph))
    t.tape.wrote_input = True
    for (leaf, slot), gradient in zip(unfilled, items(t, found), strict=True):
        slot.was_absent = not slot.state
        slot.gradient = None if gradient.obj is None else gradient
        slot.state = engine.state_of(leaf.obj)
    return const(None)


def _tensors(t: Trace, value: Value) -> list[Value]:
    listed = list(items(t, value)) if t.type_of(value) in (list, tuple) else [value]
    if not listed or not all(t.type_of(x) and is_tensor(x.obj) for x in listed):
        raise opaque(paddle.grad)
    return listed


def _leaves(t: Trace, call: str, outputs: Iterable[Value]) -> list[Value]:
    """Those in which the history of `outputs` ends, unless it is one that a graph cannot hold."""
    tape = t.tape
    reached = _history(tape, [tensor_ref(t, x).var for x in outputs])
    inputs = [x for var, x in tape.inputs.items() if var in reached]
    # Whether such a write spoils a saved tensor depends on which inputs overlap, and no guard covers that.
    noticed = [var for node in tape.nodes for var in _noticed_writes(node)]
    if tape.inputs_behind(noticed) or any(traits_of(node).custom_gradient for node in tape.nodes):
        raise reasons.AUTOGRAD(call=call, obstacle="after a `PyLayer` or a write to an input")
    if not all(t.pin(fields.get(t, x, "is_leaf")) for x in inputs):
        raise reasons.AUTOGRAD(call=call, obstacle="through a history that began before this graph")
    return [*inputs, *(x for var, x in tape.new_leaves.items() if var in reached and x.is_new and x.obj.is_leaf)]


def _history(tape: Tape, outputs: Iterable[Var]) -> set[Var]:
    reached = set(outputs)
    for node in reversed(tape.nodes):
        reached.update(old for old, new in node.renames.items() if new in reached)
        made = [var for var in node.results() if var not in node.writes and node.op != BACKWARD]
        if any(var in reached and not var.stop_gradient for var in (*made, *_noticed_writes(node))):
            reached.update(x for x in node.operands() if isinstance(x, Var) and not x.stop_gradient)
    return reached


def _noticed_writes(node: Node) -> tuple[Var, ...]:
    return () if traits_of(node).unversioned else node.writes
