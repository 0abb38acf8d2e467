"""`paddle.grad`, which a graph can hold if the engine would pass only through nodes of that graph.

Any other node may have a hook or a `PyLayer`, whose Python code must run in its turn.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator

import paddle

from sot_executor import reasons
from sot_executor.graph import Var
from sot_executor.ops.gradients import GRAD, partial_gradients, was_never_hooked
from sot_executor.ops.operands import is_tensor, tensor_ref
from sot_executor.ops.recording import record
from sot_executor.trace import fields
from sot_executor.trace.sequences import items, new_list
from sot_executor.trace.tape import Tape
from sot_executor.trace.trace import Trace
from sot_executor.trace.value import Value, const
from sot_executor.vm.calls import opaque
from sot_executor.vm.registry import models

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

    if any(node.writes or node.op == "py_layer" for node in t.tape.nodes):
        raise reasons.OPAQUE_OBJECT(what="`paddle.grad` after a write in place or a `PyLayer`")
    leaves = [t.tape.inputs[var] for var in _inputs_reached(t.tape, [tensor_ref(t, x).var for x in outputs])]
    if not all(t.pin(fields.get(t, x, "is_leaf")) for x in leaves):
        raise reasons.OPAQUE_OBJECT(what="`paddle.grad` through a history that began before this graph")
    if not all(t.pin(t.query(was_never_hooked, x)) for x in leaves if any(x is other for other in inputs)):
        raise reasons.OPAQUE_OBJECT(what="`paddle.grad` for a tensor that has a hook")
    flags = [given.get(name, const(False)) for name in ("create_graph", "allow_unused")]
    return record(t, GRAD, partial_gradients, (*(new_list(t, some) for some in (inputs, outputs, seeds)), *flags))


def _tensors(t: Trace, value: Value) -> list[Value]:
    listed = list(items(t, value)) if t.type_of(value) in (list, tuple) else [value]
    if not listed or not all(t.type_of(x) and is_tensor(x.obj) for x in listed):
        raise opaque(paddle.grad)
    return listed


def _inputs_reached(tape: Tape, outputs: Iterable[Var]) -> Iterator[Var]:
    reached = set(outputs)
    for node in reversed(tape.nodes):
        reached.update(old for old, new in node.renames.items() if new in reached)
        if any(var in reached and not var.stop_gradient for var in node.results()):
            reached.update(x for x in node.operands() if isinstance(x, Var) and not x.stop_gradient)
    return (var for var in tape.inputs if isinstance(var, Var) and var in reached)
