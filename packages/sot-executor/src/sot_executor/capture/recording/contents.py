"""Tensors that are computed from sizes and constants alone, such as `paddle.shape(x)`.

Guards determine their data, so reading it needs no graph break.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from sot_executor.capture.trace.symbols import Symbols
from sot_executor.capture.trace.tape import Contents
from sot_executor.capture.trace.trace import Trace
from sot_executor.graph import Node, Opaque, Poly, Size, Symbol, Var
from sot_executor.graph.ir import inputs_of, leaves
from sot_executor.graph.sizes import product
from sot_executor.ops.table import GET_ITEM, Rule

_IGNORE_THEIR_DATA = frozenset({"shape", "shape64", "numel", "zeros_like", "ones_like", "full_like"})
_MOVE_THEIR_DATA = frozenset(
    """
    assign cast reshape flatten squeeze unsqueeze concat stack split split_with_num unbind unstack
    Tensor.clone Tensor.detach Tensor._copy_to
    """.split()
)
# How large a size may be, and still be exact in each dtype.
_EXACT_BELOW = {"int64": 1 << 53, "int32": 1 << 31, "float64": 1 << 53, "float32": 1 << 24}
_MOST_ELEMENTS = 16
_ARITHMETIC: dict[str, Callable[[Symbols, Size, Size], Size]] = {
    **dict.fromkeys(("add", "Tensor.__add__", "Tensor.__radd__"), lambda _, a, b: a + b),
    **dict.fromkeys(("multiply", "Tensor.__mul__", "Tensor.__rmul__"), lambda _, a, b: a * b),
    **dict.fromkeys(("subtract", "Tensor.__sub__"), lambda _, a, b: a - b),
    "Tensor.__rsub__": lambda _, a, b: b - a,
}
_DIVISIONS: dict[str, Callable[[Symbols, Size, Size], Size]] = {
    **dict.fromkeys(("floor_divide", "Tensor.__floordiv__"), Symbols.floordiv),
    **dict.fromkeys(("remainder", "Tensor.__mod__"), Symbols.mod),
}


def learn(t: Trace, node: Node, rule: Rule) -> None:
    """Note what is known about the results of a node that has just been recorded."""
    known = t.tape.contents
    if node.writes:
        for var in [var for var in known if t.tape.may_overlap(var, node.writes)]:
            del known[var]
        return
    for old, new in node.renames.items():
        if old in known:
            known[new] = known[old]
    if rule.random or node.op.startswith("empty") or node.op == "as_strided":
        return
    symbols: set[Symbol] = set()
    for position, name in enumerate(node.operands()):
        if isinstance(name, Symbol):
            symbols.add(name)
        elif isinstance(name, Var) and position == 0 and node.op in _IGNORE_THEIR_DATA:
            symbols.update(s for size in name.shape for s in inputs_of(size) if isinstance(s, Symbol))
        elif name not in known:
            return
        else:
            symbols |= known[name].symbols
    results = [var for var in node.results() if var not in known]
    for var, sizes in zip(results, _distributed(t, node, results), strict=True):
        known[var] = Contents(frozenset(symbols), sizes)


def _distributed(t: Trace, node: Node, results: list[Var]) -> list[list[Size] | None]:
    """The elements of each result, if they are few, and are sizes that can stay symbolic."""
    counts = [t.symbols.simplify(product(var.shape)) for var in results]
    small = [count for count in counts if isinstance(count, int) and count <= _MOST_ELEMENTS]
    fit = len(small) == len(results) and all(len(var.shape) < 2 and var.dtype in _EXACT_BELOW for var in results)
    elements = _elements(t, node) if fit and results else None
    if elements is None or len(elements) != sum(small):
        return [None] * len(results)
    remaining = iter(elements)
    return [[next(remaining) for _ in range(count)] for count in small]


def _elements(t: Trace, node: Node) -> Sequence[Size] | None:
    op, args = node.op, node.args
    if op == "Tensor":
        return t.tape.contents[node.kwargs["value"]].sizes
    if not args:
        return None
    if op in ("shape", "shape64", "numel"):
        return [product(args[0].shape)] if op == "numel" else list(args[0].shape)
    if op in _MOVE_THEIR_DATA or op == "full":
        moved = args[op == "full"]
        parts = [exact_sizes(t, part) for part in (moved if isinstance(moved, (list, tuple)) else [moved])]
        return None if None in parts else [size for part in parts for size in part or ()]
    if op == GET_ITEM and len(args[1]) == 1 and (sizes := exact_sizes(t, args[0])) and args[0].shape:
        (index,) = args[1]
        if type(index) is slice and index.step is None and all(type(end or 0) is int for end in leaves(index)):
            return sizes[index]
        return [sizes[index]] if type(index) is int else None
    return _computed(t, node) if len(args) == 2 and op in _ARITHMETIC | _DIVISIONS else None


def _computed(t: Trace, node: Node) -> list[Size] | None:
    left, right = (exact_sizes(t, arg) for arg in node.args)
    if not left or not right:
        return None
    count = max(len(left), len(right))
    pairs = list(zip(left * (count // len(left)), right * (count // len(right)), strict=True))
    # Paddle's versions round negative quotients in different ways.
    if node.op in _DIVISIONS and any(t.symbols.less(a, 0) or t.symbols.less(b, 1) for a, b in pairs):
        return None
    return [(_ARITHMETIC | _DIVISIONS)[node.op](t.symbols, a, b) for a, b in pairs]


def exact_sizes(t: Trace, arg: Any) -> list[Size] | None:
    """The elements of a number or a known tensor, under a guard that its dtype holds them exactly."""
    if type(arg) is int or isinstance(arg, Poly):
        return [arg]
    known = t.tape.contents.get(arg) if isinstance(arg, Var) else None
    if known is None or known.sizes is None:
        return None
    limit = _EXACT_BELOW[arg.dtype]
    return (
        known.sizes
        if all(t.symbols.less(size, limit) and t.symbols.less(-limit, size) for size in known.sizes)
        else None
    )


def make_static(t: Trace, name: Var | Opaque) -> None:
    """Guard all that the data of a known tensor depends on."""
    for symbol in sorted(t.tape.contents[name].symbols, key=operator.attrgetter("serial")):
        if isinstance(symbol.hint, float):
            t.symbols.fix_float(symbol)
        else:
            t.symbols.static(Poly.of(symbol))


def as_sizes(t: Trace, var: Var, in_a_list: bool) -> Any:
    """For a shape rule: the sizes that a tensor holds; or if they are not known, the tensor, made static."""
    sizes = exact_sizes(t, var)
    if sizes is None:
        make_static(t, var)
        return var
    return sizes[0] if len(sizes) == 1 and (in_a_list or not var.shape) else sizes


def expect(flag: Any, expected: bool) -> None:
    """An op that fails, and so hands the call to the interpreter, if a condition comes out differently."""
    if bool(flag.item()) is not expected:
        raise ValueError("a condition on the sizes has changed")
