"""What a call of an op may write, whether it can fail, and whether data decides the shape of its result."""

from __future__ import annotations

from typing import Any

from sot_executor.base import reasons
from sot_executor.capture.trace.tape import Tape
from sot_executor.graph import Node, Opaque, Poly, Symbol, Var
from sot_executor.graph.ir import leaves
from sot_executor.graph.sizes import hint
from sot_executor.ops.table import ANY, DIVISIONS, GET_ITEM, SET_ITEM, Rule

_TENSOR_KEYWORDS = frozenset(
    {"x", "y", "input", "other", "index", "indices", "condition", "mat2", "grid", "label", "out"}
)


def tensors_in(tree: Any) -> list[Var]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Var)]


def size_tensors(tape: Tape, node: Node, rule: Rule) -> set[Var]:
    """The tensors that stand for sizes. The graph breaks if one of them, or anything else, leaves a shape to data."""
    if rule.data_dependent:
        raise reasons.LengthUnknown(reasons.DATA_DEPENDENT_SHAPE(op=node.op), axis=0)
    if node.op in (GET_ITEM, SET_ITEM):
        index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        sizes = [item for item in index if isinstance(item, slice)]
        if node.op == GET_ITEM and (masks := [at for at, item in enumerate(index) if _is_mask(tape, item)]):
            axis = sum(item is None or isinstance(item, slice) for item in index[: masks[0]])
            raise reasons.LengthUnknown(reasons.DATA_DEPENDENT_SHAPE(op=node.op), axis)
    elif rule.tensors == ANY:
        sizes = []
    else:
        sizes = [arg for at, arg in enumerate(node.args) if at >= rule.tensors and at not in rule.values]
        sizes += [arg for name, arg in node.kwargs.items() if name not in _TENSOR_KEYWORDS]
    by_data = node.op == "sequence_mask" and not isinstance(node.args[1], Var) and hint(node.args[1]) < 0
    found = set(tensors_in(sizes))
    if by_data or not found <= tape.contents.keys():
        raise reasons.DATA_DEPENDENT_SHAPE(op=node.op)
    return found


def written(node: Node, rule: Rule) -> tuple[Var, ...]:
    if node.op == "batch_norm" and node.args[5] is True and node.args[10] is False:
        return ()  # in test mode, with no trainable statistics
    if node.op == "py_layer":
        # An input that is returned is given a new place in the history of gradients.
        return tuple(var for var in tensors_in(node.args[0]) if var in tensors_in(node.args[1]))
    places = [node.args[at] if at < len(node.args) else tuple(node.kwargs.values()) for at in rule.writes]
    return tuple(tensors_in([places, node.kwargs.get("out")]))


def fails_on_data(tape: Tape, node: Node, rule: Rule) -> bool:
    if node.op in (GET_ITEM, SET_ITEM):
        arrays = [leaf for leaf in leaves(node.args[1]) if isinstance(leaf, (Var, Opaque))]
        fills = not isinstance(node.args[-1], (Var, Opaque))
        return not all(fills and _is_mask(tape, array) for array in arrays)
    if node.op == "rnn":
        return node.args[3] is not None  # the lengths of the sequences
    if node.op in DIVISIONS or node.op.removesuffix("_") in DIVISIONS:
        divisor = node.args[1] if len(node.args) > 1 and "__r" not in node.op else None
        safe = isinstance(divisor, float) or (type(divisor) is int and not -1 <= divisor < 1)
        dtypes = [name.dtype for name in node.operands() if isinstance(name, Var)]
        return not safe and all("int" in dtype or dtype == "bool" for dtype in dtypes)
    return rule.fallible


def fails_on_numbers(node: Node, rule: Rule) -> bool:
    """Whether the op is given a number that varies, and that it might refuse."""
    if rule.checks_numbers:
        return any(
            isinstance(leaf, (Var, Poly, Symbol, Opaque)) for leaf in leaves((node.args[1:], *node.kwargs.values()))
        )
    return not rule.sizes and any(isinstance(leaf, Symbol) for leaf in leaves((node.args, *node.kwargs.values())))


def _is_mask(tape: Tape, item: Any) -> bool:
    if isinstance(item, Opaque):
        return bool(tape.inputs[item].obj.dtype == bool)
    return isinstance(item, Var) and item.dtype == "bool"


def draws(op: str, args: tuple[Any, ...], rule: Rule) -> bool:
    """Whether this call advances the random generator. Dropout in test mode does not."""
    return rule.random and not (op.startswith("dropout") and args[3:4] == (True,))
