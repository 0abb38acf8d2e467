"""Finding out that memory will run short before a graph writes to its inputs, while it can still be given up."""

from __future__ import annotations

import mmap
import re
from collections import Counter

from sot_executor.graph import FunctionGraph, Var
from sot_executor.graph.sizes import Monomial, product, terms_of
from sot_executor.ops import traits_of

Bytes = Counter[Monomial]  # a polynomial in the graph's sizes, as its coefficients

SMALLEST_CHECKED = 16 << 20  # asking the system takes microseconds, which only larger graphs can spare
_CHUNK = 1 << 30


def memory_needed(graph: FunctionGraph) -> tuple[Bytes, Bytes]:
    """Upper bounds on the graph's results in the CPU's memory: on those that live together, and on the largest."""
    last_use = {name: node for node in graph.nodes for name in (*node.results(), *node.operands())}
    kept = {*graph.outputs}
    known = {*graph.inputs}
    live: dict[Var, Bytes] = {}
    now, peak, largest = Bytes(), Bytes(), Bytes()
    for node in graph.nodes:
        for var in node.results():
            if var not in known and var.device == "cpu" and not (traits_of(node).view or node.renames):
                live[var] = _bytes_of(var)
                now += live[var]
                largest |= live[var]
            known.add(var)
        peak |= now
        for name in (*node.results(), *node.operands()):
            # Autograd may keep any tensor that has a gradient.
            if isinstance(name, Var) and name.stop_gradient and last_use[name] is node and name not in kept:
                now -= live.pop(name, Bytes())
    return peak, largest


def _bytes_of(var: Var) -> Bytes:
    bits = re.search(r"\d+", var.dtype)
    return +Bytes(dict(terms_of(product([int(bits[0]) // 8 if bits else 1, *var.shape]))))


def has_room(total: int, largest: int) -> bool:
    """Mapping pages that are never touched costs no memory, and fails where allocating them would.

    Linux refuses any one request for more than the machine has. A limit on the process applies to their sum.
    """
    chunk = min(max(largest, _CHUNK), total)
    try:
        [mmap.mmap(-1, min(chunk, total - start), access=mmap.ACCESS_COPY) for start in range(0, total, chunk)]
    except (OSError, OverflowError, MemoryError):
        return False
    return True
