"""Tensors that are computed from sizes and constants alone, such as `paddle.shape(x)`.

Guards determine their data, so reading it needs no graph break.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from sot_executor.capture.recording.computed_sizes import computed_size
from sot_executor.capture.trace.tape import Contents
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import TensorRef
from sot_executor.graph import Node, Opaque, Poly, Size, Symbol, Var
from sot_executor.graph.ir import inputs_of, leaves
from sot_executor.graph.sizes import product
from sot_executor.ops import Op
from sot_executor.ops.registry import ask
from sot_executor.ops.shape_rules import NoRuleError, require

# How large a size may be, and still be exact in each dtype.
_EXACT_BELOW = {"int64": 1 << 53, "int32": 1 << 31, "float64": 1 << 53, "float32": 1 << 24}
_MOST_ELEMENTS = 16


def learn(t: Trace, node: Node, op: Op) -> None:
    """Note what is known about the results of a node that has just been recorded."""
    known = t.tape.contents
    if node.writes:
        for var in [var for var in known if t.tape.may_overlap(var, node.writes)]:
            del known[var]
        return
    for old, new in node.renames.items():
        if old in known:
            known[new] = known[old]
    if op.random or op.undefined:
        return
    symbols: set[Symbol] = set()
    for position, name in enumerate(node.operands()):
        if isinstance(name, Symbol):
            symbols.add(name)
        elif isinstance(name, Var) and position == 0 and not op.reads_data:
            symbols.update(s for size in name.shape for s in inputs_of(size) if isinstance(s, Symbol))
        elif name not in known:
            return
        else:
            symbols |= known[name].symbols
    results = [var for var in node.results() if var not in known]
    for var, sizes in zip(results, _distributed(t, node, op, results), strict=True):
        known[var] = Contents(frozenset(symbols), sizes)


def _distributed(t: Trace, node: Node, op: Op, results: list[Var]) -> list[list[Size] | None]:
    """The elements of each result, if they are few, and are sizes that can stay symbolic."""
    counts = [t.symbols.simplify(product(var.shape)) for var in results]
    small = [count for count in counts if isinstance(count, int) and count <= _MOST_ELEMENTS]
    fit = len(small) == len(results) and all(len(var.shape) < 2 and var.dtype in _EXACT_BELOW for var in results)
    elements = _elements(t, node, op.elements) if fit and results and op.elements else None
    if elements is None or len(elements) != sum(small):
        return [None] * len(results)
    remaining = iter(elements)
    return [[next(remaining) for _ in range(count)] for count in small]


def _elements(t: Trace, node: Node, rule: Callable[..., list[Size]]) -> list[Size] | None:
    def known(some: Any) -> list[Size]:
        parts = [exact_sizes(t, leaf) for leaf in leaves(some)]
        require(None not in parts)
        return [size for part in parts for size in part or ()]

    try:
        return ask(rule, node.arguments, t.symbols, known)
    except NoRuleError:
        return None


def exact_sizes(t: Trace, arg: Any) -> list[Size] | None:
    """The elements of a number or a known tensor, under a guard that its dtype holds them exactly."""
    if type(arg) is int or isinstance(arg, Poly):
        return [arg]
    known = t.tape.contents.get(arg) if isinstance(arg, (Var, Opaque)) else None
    if known is None or known.sizes is None or arg.dtype not in _EXACT_BELOW:
        return None
    limit = _EXACT_BELOW[arg.dtype]
    return (
        known.sizes
        if all(t.symbols.less(size, limit) and t.symbols.less(-limit, size) for size in known.sizes)
        else None
    )


def sizes_in(t: Trace, var: Var) -> list[Size] | None:
    """As `exact_sizes`, for a known tensor whose elements are needed now."""
    if (sizes := exact_sizes(t, var)) is not None:
        return sizes
    return None if (size := computed_size(t, var)) is None else [size]


def make_static(t: Trace, name: Var | Opaque) -> None:
    """Guard all that the data of a known tensor depends on."""
    if t.tape.has_lent and isinstance(name, Var):  # it may depend on the values of a frozen weight
        t.singled_out.append(TensorRef(name, borrowed=False))
    for symbol in sorted(t.tape.contents[name].symbols, key=operator.attrgetter("serial")):
        if isinstance(symbol.hint, float):
            t.symbols.fix_float(symbol)
        else:
            t.symbols.static(Poly.of(symbol))


def as_sizes(t: Trace, var: Var, in_a_list: bool) -> Any:
    """For a shape rule: the sizes that a tensor holds; or if they are not known, the tensor, made static."""
    sizes = sizes_in(t, var)
    if sizes is None:
        make_static(t, var)
        return var
    return sizes[0] if len(sizes) == 1 and (in_a_list or not var.shape) else sizes
