"""Reading the weights of a frozen layer."""

from __future__ import annotations

from sot_executor.base.errors import FrozenError
from sot_executor.capture.recording import contents, modes
from sot_executor.capture.trace.sequences import new_list, new_tuple
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import TensorRef, Value, const
from sot_executor.capture.vm.calls import apply, opaque
from sot_executor.capture.vm.locations import user_location
from sot_executor.capture.vm.registry import Result, models
from sot_executor.graph import Node
from sot_executor.ops import traits_of
from sot_executor.ops.frozen import LEND
from sot_executor.weights.loans import Ledger, Weight
from sot_executor.weights.table import Entry, WeightTable
from sot_guards import Is


@models(WeightTable.__contains__)
def contains(t: Trace, table: Value, name: Value, /) -> Value:
    return const(t.pin(name) in _guarded(t, table))


@models(WeightTable.__getitem__)
def get_item(t: Trace, table: Value, name: Value, /) -> Value:
    if not contains(t, table, name).obj:
        t.fail(WeightTable.entry, table, name)
    return _read(t, table.obj.entry(name.obj))


@models(WeightTable.__iter__)
def iterate(t: Trace, table: Value, /) -> Result:
    return apply(t, iter, const(tuple(_guarded(t, table))))


models.add([WeightTable.__len__], lambda t, table, /: const(len(_guarded(t, table))))


def _guarded(t: Trace, table: Value) -> WeightTable:
    """It is not pinned, so that a summary sees each read, and by which path."""
    t.assume(Is(table.source, table.obj))
    return table.obj  # type: ignore[no-any-return]


def _read(t: Trace, entry: Entry) -> Value:
    if isinstance(entry, (list, tuple)):
        return (new_list if isinstance(entry, list) else new_tuple)(t, [_read(t, item) for item in entry])
    return const(None) if entry is None else t.tape.lent.get(entry) or _lend(t, entry)


def _lend(t: Trace, weight: Weight) -> Value:
    """The tensor is the result of a node, so it is freed as soon as the program drops it."""
    is_intact = t.pin(t.query(Ledger.is_intact, t.fixed(weight.ledger)))
    if not is_intact or weight.ledger.overwritten:
        raise opaque(Weight.lend)
    try:
        tensor = weight.lend()
    except FrozenError:
        weight.ledger.overwritten.append(weight.stored.name)  # for the interpreter to report
        raise opaque(Weight.lend) from None
    modes.guard_for_op(t)
    var = t.tape.var(weight.stored.dtype, weight.stored.shape, True, "cpu")
    location = user_location(t.frames)
    node = Node(LEND, Weight.lend, (weight,), result=var, location=location, arguments={"weight": weight})
    t.tape.nodes.append(node)
    t.tape.has_lent = True
    contents.learn(t, node, traits_of(node))
    ref = TensorRef(var, borrowed=False)
    value = t.tape.lent[weight] = Value(tensor, ref, ref)
    return value
