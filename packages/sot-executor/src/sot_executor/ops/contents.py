"""Tensors that are computed from sizes and constants alone, such as `paddle.shape(x)`.

Guards determine their data, so reading it needs no graph break.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sot_executor.graph import Node, Opaque, Poly, Size, Symbol, Var
from sot_executor.graph.ir import inputs_of
from sot_executor.graph.sizes import product
from sot_executor.ops.table import GET_ITEM, Rule
from sot_executor.trace.tape import Contents
from sot_executor.trace.trace import Trace

_OF_THE_SHAPE: dict[str, Callable[[Var], Size | list[Size]]] = {
    "shape": lambda x: list(x.shape),
    "shape64": lambda x: list(x.shape),
    "numel": lambda x: product(x.shape),
}
_IGNORE_THEIR_DATA = frozenset({*_OF_THE_SHAPE, "zeros_like", "ones_like", "full_like"})
_ARITHMETIC: dict[str, Callable[..., Size]] = {
    **dict.fromkeys(("Tensor.__add__", "Tensor.__radd__"), lambda a, b: a + b),
    **dict.fromkeys(("Tensor.__mul__", "Tensor.__rmul__"), lambda a, b: a * b),
    "Tensor.__sub__": lambda a, b: a - b,
}


def learn(t: Trace, node: Node, rule: Rule) -> None:
    """Note what is known about the results of a node that has just been recorded."""
    known = t.tape.contents
    if node.writes:
        known.clear()  # any of them may share the storage
        return
    for old, new in node.renames.items():
        if old in known:
            known[new] = known[old]
    if rule.random or rule.fallible or node.op.startswith("empty"):
        return
    symbols: set[Symbol] = set()
    for position, name in enumerate(node.operands()):
        if isinstance(name, Symbol):
            symbols.add(name)
        elif isinstance(name, Var) and position == 0 and node.op in _IGNORE_THEIR_DATA:
            symbols.update(s for size in name.shape for s in inputs_of(size) if isinstance(s, Symbol))
        elif isinstance(name, Opaque) or name not in known:
            return
        else:
            symbols |= known[name].symbols
    for var in node.results():
        known.setdefault(var, Contents(frozenset(symbols), _sizes_of(node, known)))


def _sizes_of(node: Node, known: dict[Var, Contents]) -> Size | list[Size] | None:
    """The elements, if they are sizes that can stay symbolic."""
    args: list[Any] = [known[arg].sizes if isinstance(arg, Var) and arg in known else arg for arg in node.args]
    result = node.result
    if node.op in _OF_THE_SHAPE and args:
        return _OF_THE_SHAPE[node.op](node.args[0])
    if node.op == "full" and len(args) > 1 and result.shape in ((), (1,)):
        return args[1] if _is_size(args[1]) else None
    if not isinstance(result, Var) or result.dtype != "int64":
        return None
    if node.op == GET_ITEM and isinstance(args[0], list) and len(args[1]) == 1 and type(args[1][0]) is int:
        return args[0][args[1][0]]  # type: ignore[no-any-return]
    if node.op in _ARITHMETIC and all(map(_is_size, args)):
        return _ARITHMETIC[node.op](*args)
    return None


def _is_size(leaf: object) -> bool:
    return type(leaf) is int or isinstance(leaf, Poly)


def make_static(t: Trace, var: Var) -> None:
    """Guard all that the data of `var` depends on."""
    for symbol in t.tape.contents[var].symbols:
        if isinstance(symbol.hint, float):
            t.symbols.fix_float(symbol)
        else:
            t.symbols.static(Poly.of(symbol))


def as_sizes(t: Trace, var: Var) -> Any:
    """For a shape rule: the sizes that a tensor holds; or if they are not known, the tensor, made static."""
    sizes = t.tape.contents[var].sizes
    if sizes is None:
        make_static(t, var)
    return var if sizes is None else sizes


def expect(flag: Any, expected: bool) -> None:
    """An op that fails, and so hands the call to the interpreter, if a condition comes out differently."""
    if bool(flag.item()) is not expected:
        raise ValueError("a condition on the sizes has changed")
