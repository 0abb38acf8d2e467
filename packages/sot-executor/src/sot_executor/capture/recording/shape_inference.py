"""The symbolic shapes of an op's results."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sot_executor.base import reasons
from sot_executor.base.errors import asks_for_break
from sot_executor.capture.recording import contents, modes
from sot_executor.capture.trace.trace import Trace
from sot_executor.graph import Node, Poly, Symbol, Var
from sot_executor.graph.ir import leaves, map_leaves, tensors_in
from sot_executor.graph.sizes import hint
from sot_executor.ops import Op
from sot_executor.ops.modes import GRAD
from sot_executor.ops.registry import ask
from sot_executor.ops.shape_rules import COUNT, Shape, shapes_in
from sot_executor.ops.signatures import Signature
from sot_executor.paddle_abi import engine


def size_tensors(t: Trace, node: Node, op: Op, signature: Signature) -> set[Var]:
    """The tensors that stand for sizes. The graph breaks if one of them, or anything else, leaves a shape to data."""
    if (axis := ask(op.data_dependent_axis, node.arguments)) is not None and not _can_count(t, node, op):
        raise _length_unknown(node, axis)
    sizes = [item for arg in node.arguments.values() if type(arg) is tuple for item in arg if type(item) is slice]
    if signature.operands is not None:
        data = {*signature.operands, *op.data.split(), "out"}
        sizes += [arg for name, arg in node.arguments.items() if name not in data]
    found = set(tensors_in(sizes))
    if not found <= t.tape.contents.keys():
        raise reasons.DATA_DEPENDENT_SHAPE(op=node.op)
    return found


def _can_count(t: Trace, node: Node, op: Op) -> bool:
    if not (op.shape and t.symbols.data.is_allowed and t.dynamic is not False) or node.arguments.get("out"):
        return False
    # After a lost bet the ops run again: hooks would get their tensors twice, and `recompute` would mismatch them.
    saves = modes.read(t, GRAD) or any(earlier.op == GRAD.op for earlier in t.tape.nodes)
    return not (saves and t.pin(t.query(engine.may_pack)))


def predict_shapes(
    t: Trace, node: Node, op: Op, size_tensors: Collection[Var], observed: Sequence[Shape | None]
) -> Sequence[Shape | None]:
    """What the rule says of the first few results, if that fits. Otherwise the op's sizes are made static."""
    symbols = t.symbols
    axis = ask(op.data_dependent_axis, node.arguments)
    if not symbols.exist and axis is None:
        return observed

    def as_numbers(arg: Any, nested: bool = False) -> Any:
        if isinstance(arg, Var) and arg in size_tensors:
            return contents.as_sizes(t, arg, nested)
        if type(arg) in (list, tuple):
            return type(arg)(as_numbers(item, True) for item in arg)
        if type(arg) is slice:
            return map_leaves(lambda leaf: as_numbers(leaf, True), arg)
        return arg

    def settled(leaf: Any) -> Any:
        if not isinstance(leaf, Poly):
            return leaf
        return symbols.simplify(leaf) if op.symbolic else symbols.static(leaf)

    if op.clamped:
        node.arguments = {**node.arguments, **ask(op.clamped, node.arguments, symbols)}
    arguments = {name: map_leaves(settled, as_numbers(arg)) for name, arg in node.arguments.items() if name != "out"}
    flat = list(leaves([*arguments.values()]))
    extents = [size for shape in shapes_in(flat) for size in shape if isinstance(symbols.simplify(size), Poly)]
    numbers = [leaf for leaf in flat if isinstance(leaf, (Poly, Symbol))]
    if not extents and not numbers and axis is None:
        return observed
    with symbols.presuming_no_empty_data():
        for size in extents:
            symbols.equal(size, 0)  # Paddle's ops treat empty tensors apart
        predicted = _apply_rule(t, op, arguments)
    if axis is not None:
        return _with_count(t, node, predicted, observed, axis)
    if predicted is not None and _fit(predicted, observed):
        return predicted[: len(observed)]
    for varying in (*extents, *numbers):
        symbols.fix_float(varying) if isinstance(varying, Symbol) else symbols.static(varying)
    return observed


def _fit(predicted: Sequence[Shape | None], observed: Sequence[Shape | None]) -> bool:
    pairs = zip(predicted, observed, strict=False)
    return all(shape is None or real in (None, tuple(map(hint, shape))) for shape, real in pairs)


def _with_count(
    t: Trace, node: Node, predicted: Sequence[Shape | None] | None, observed: Sequence[Shape | None], axis: int
) -> list[Shape | None]:
    """The node defines the size that its rule calls `COUNT`."""
    first, real = predicted[0] if predicted else None, observed[0]
    if not (predicted and first and real and COUNT in first and len(first) == len(real)):
        raise _length_unknown(node, axis)
    symbol = t.symbols.from_data(hint(real[place := first.index(COUNT)]))
    shapes = [shape and tuple(Poly.of(symbol) if size == COUNT else size for size in shape) for shape in predicted]
    if not _fit(shapes, observed):
        raise _length_unknown(node, axis)
    node.defines = {symbol: (0, place)}
    return shapes[: len(observed)]


def _length_unknown(node: Node, axis: int) -> reasons.Stop:
    return reasons.LengthUnknown(reasons.DATA_DEPENDENT_SHAPE(op=node.op), axis)


def _apply_rule(t: Trace, op: Op, arguments: Mapping[str, Any]) -> list[Shape | None] | None:
    if op.shape is None:
        return None
    try:
        found = ask(op.shape, arguments, t.symbols)
    except Exception as error:  # a rule that cannot cope costs speed, never correctness
        if asks_for_break(error):
            raise
        return None
    shapes = found if isinstance(found, list) else [found]
    return shapes if all(type(size) in (int, Poly) for shape in shapes for size in shape or ()) else None
