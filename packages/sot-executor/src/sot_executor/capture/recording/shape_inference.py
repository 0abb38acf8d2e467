"""The symbolic shapes of an op's results."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from sot_executor.base.errors import asks_for_break, let_interrupt_pass
from sot_executor.capture.recording import contents
from sot_executor.capture.trace.trace import Trace
from sot_executor.graph import Node, Poly, Symbol, Var
from sot_executor.graph.ir import leaves, map_leaves
from sot_executor.graph.sizes import hint
from sot_executor.ops.shapes.common import Shape, shapes_in
from sot_executor.ops.table import Rule

_KEYWORD_ALIASES = {"dim": "axis", "input": "x", "other": "y", "mat2": "y", "dim1": "axis1", "dim2": "axis2"}
_IGNORED_KEYWORDS = ("name", "out")


def predict_shapes(
    t: Trace, node: Node, rule: Rule, size_tensors: Collection[Var], observed: Sequence[Shape | None]
) -> Sequence[Shape | None]:
    """What the rule says of the first few results, if that fits. Otherwise the op's sizes are made static."""
    symbols = t.symbols
    if not symbols.sources:
        return observed

    def as_numbers(arg: Any, nested: bool = False) -> Any:
        if isinstance(arg, Var) and arg in size_tensors:
            return contents.as_sizes(t, arg, nested)
        if type(arg) in (list, tuple):
            return type(arg)(as_numbers(item, True) for item in arg)
        return map_leaves(lambda leaf: as_numbers(leaf, True), arg) if type(arg) is slice else arg

    def settled(leaf: Any) -> Any:
        if not isinstance(leaf, Poly):
            return leaf
        return symbols.simplify(leaf) if rule.sizes else symbols.static(leaf)

    names = [name for name in node.kwargs if name not in _IGNORED_KEYWORDS]
    args, values = map_leaves(settled, [[*map(as_numbers, node.args)], [as_numbers(node.kwargs[n]) for n in names]])
    arguments = list(leaves((args, values)))
    extents = [size for shape in shapes_in(arguments) for size in shape if isinstance(symbols.simplify(size), Poly)]
    numbers = [leaf for leaf in arguments if isinstance(leaf, (Poly, Symbol))]
    if not extents and not numbers:
        return observed
    for size in extents:
        symbols.equal(size, 0)  # Paddle's ops treat empty tensors apart
    named = {_KEYWORD_ALIASES.get(name, name): value for name, value in zip(names, values, strict=True)}
    predicted = _ask(t, rule, args, named)
    if predicted is not None and all(
        shape is None or real in (None, tuple(map(hint, shape)))
        for shape, real in zip(predicted, observed, strict=False)
    ):
        return predicted[: len(observed)]
    for varying in (*extents, *numbers):
        symbols.fix_float(varying) if isinstance(varying, Symbol) else symbols.static(varying)
    return observed


def _ask(t: Trace, rule: Rule, args: list[Any], named: dict[str, Any]) -> list[Shape | None] | None:
    if rule.shape is None:
        return None
    try:
        found = rule.shape(t.symbols, *args, **named)
    except Exception as error:  # a rule that cannot cope costs speed, never correctness
        let_interrupt_pass(error)
        if asks_for_break(error):
            raise
        return None
    shapes = found if isinstance(found, list) else [found]
    return shapes if all(type(size) in (int, Poly) for shape in shapes for size in shape or ()) else None
