"""The symbolic shapes of an op's results."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from sot_executor.errors import asks_for_break
from sot_executor.graph import Node, Opaque, Poly, Size, Symbol, Var
from sot_executor.graph.ir import leaves, map_leaves
from sot_executor.graph.sizes import hint
from sot_executor.ops import contents, shapes
from sot_executor.ops.shapes import Shape
from sot_executor.ops.table import Rule
from sot_executor.trace.trace import Trace

_KEYWORD_ALIASES = {"dim": "axis", "input": "x", "other": "y"}
_IGNORED_KEYWORDS = ("name", "out")


def predict_shapes(
    t: Trace, node: Node, rule: Rule, size_tensors: Collection[Var], observed: list[Shape]
) -> list[Shape]:
    """What the rule says, if that fits what was observed. Otherwise the op's sizes are made static."""
    symbols = t.symbols
    if not symbols.sources:
        return observed

    def as_numbers(leaf: Any) -> Any:
        if isinstance(leaf, Var) and leaf in size_tensors:
            return contents.as_sizes(t, leaf)
        return symbols.simplify(leaf) if isinstance(leaf, Poly) else leaf

    args = map_leaves(as_numbers, node.args)
    named = {
        _KEYWORD_ALIASES.get(name, name): map_leaves(as_numbers, arg)
        for name, arg in node.kwargs.items()
        if name not in _IGNORED_KEYWORDS
    }
    arguments = list(leaves((args, tuple(named.values()))))
    if not rule.sizes:
        for leaf in arguments:
            if isinstance(leaf, Poly):
                symbols.static(leaf)
    sizes = _sizes_in(arguments)
    if (
        rule.shape
        and not any(isinstance(symbols.simplify(size), Poly) for size in sizes)
        and rule.shape is not shapes.arange
    ):
        return observed
    predicted = _ask(t, rule, args, named)
    if predicted is not None:
        rest = observed[len(predicted) :] if rule.shape is shapes.channel_norm else []
        predicted = [*predicted[: len(observed)], *rest]
        if [tuple(map(hint, shape)) for shape in predicted] == observed:
            return predicted
    for size in sizes:
        symbols.static(size)
    for leaf in arguments:
        if isinstance(leaf, Symbol):
            symbols.fix_float(leaf)
    return observed


def _ask(t: Trace, rule: Rule, args: tuple[Any, ...], named: dict[str, Any]) -> list[Shape] | None:
    if rule.shape is None:
        return None
    try:
        found = rule.shape(t.symbols, *args, **named)
    except Exception as error:  # a rule that cannot cope costs speed, never correctness
        if asks_for_break(error):
            raise
        return None
    return found if isinstance(found, list) else [found]


def _sizes_in(arguments: Iterable[Any]) -> list[Size]:
    shaped = [leaf.shape if isinstance(leaf, (Var, Opaque)) else (leaf,) for leaf in arguments]
    return [size for shape in shaped for size in shape if isinstance(size, Poly)]
