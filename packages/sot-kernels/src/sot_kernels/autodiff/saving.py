"""Splitting a forward pass from its backward passes: what is saved in between, and what is computed again.

The saved values are a minimum cut, in bytes, between what is dear to repeat and what the backward passes read.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from sot_kernels.autodiff.reverse import ancestors, substitute
from sot_kernels.ir.primitives import DTYPES, PRIMITIVES, VIEWS
from sot_kernels.ir.program import Program
from sot_kernels.ir.sizes import Size, may_exceed
from sot_kernels.ir.values import Value, param
from sot_kernels.transforms.simplify import share_equal_values

_DEAREST_REPEATED = 40  # a primitive's cost
_LONGEST_SAVED_SCORES, _DEEPEST_REPEATED_SCORES = 256, 128  # of attention: queries and keys; and the width of a head
_BYTES_FOR_A_TENSOR = 512  # the price of handing one more over


@dataclass(frozen=True)
class Split:
    forward: Program  # with the saved values after its own outputs
    backwards: list[list[Value]]
    saved: list[Value]  # the parameters by which those read them


def split(forward: Program, backwards: Sequence[Sequence[Value]], hint: Callable[[Size], int]) -> Split:
    """Afterwards the backward passes read no parameter of `forward`, since those may change in the meantime."""
    own = len(forward.outputs)
    later = [value for values in backwards for value in values]
    free = [value for value in ancestors(later) if value.op == "param" and value not in forward.params]
    outputs = [*forward.outputs, *later]
    joint = share_equal_values(replace(forward, params=[*forward.params, *free], outputs=outputs))
    forward, later = replace(joint, params=forward.params, outputs=joint.outputs[:own]), list(joint.outputs[own:])

    available = {*forward.params, *forward.body}
    kept = _cheapest_cut(available, later, hint)
    saved = [param(*value.type) for value in kept]
    results = iter(substitute(later, dict(zip(kept, saved, strict=True)), _on_demand(later, available, set(kept))))
    rewritten = [[next(results) for _ in values] for values in backwards]
    return Split(replace(forward, outputs=[*forward.outputs, *kept]), rewritten, saved)


def _on_demand(results: Sequence[Value], available: set[Value], kept: set[Value]) -> list[Value]:
    """An order in which nothing is repeated before it is read, or all of it would be in memory at once."""
    order = dict.fromkeys(kept)
    for value in (*(value for value in ancestors(results) if value not in available), *results):
        pending = [value]
        while pending:
            if missing := [x for x in pending[-1].operands if x not in order and pending[-1] not in order]:
                pending += reversed(missing)
            else:
                order[pending.pop()] = None
    return list(order)


def _can_repeat(value: Value) -> bool:
    primitive = PRIMITIVES[value.op]
    is_free = value.op in VIEWS or value.op in ("const", "iota")
    return is_free or (primitive.elementwise and primitive.cost <= _DEAREST_REPEATED)


def _long_scores(values: set[Value]) -> set[Value]:
    """The products from which a softmax makes the left operand of another. They grow with the square of the length.

    The softmax's reductions are repeated with them, since a saved maximum need not fit scores that round anew.
    """
    compared = _products_behind(x.operands[0] for x in values if x.op == "reduce" and x.attrs[0] == "max")
    weighing = _products_behind(x.operands[0] for x in values if x.op == "matmul") if compared else set()
    scores = {
        x
        for x in compared & weighing
        if all(may_exceed(length, _LONGEST_SAVED_SCORES) for length in x.shape[-2:])
        and not may_exceed(x.operands[0].shape[-1], _DEEPEST_REPEATED_SCORES)
    }
    return scores | {x for x in values if scores and x.op == "reduce" and _products_behind(x.operands) & scores}


def _products_behind(values: Iterable[Value]) -> set[Value]:
    """Through elementwise primitives and reshapes."""
    seen = set(pending := list(values))
    while pending:
        value = pending.pop()
        fresh = set(value.operands) - seen if PRIMITIVES[value.op].elementwise or value.op == "reshape" else set()
        seen |= fresh
        pending += fresh
    return {value for value in seen if value.op == "matmul"}


def _viewed(value: Value) -> Value:
    while value.op in VIEWS - {"slice"}:
        value = value.operands[0]
    return value


def _cheapest_cut(available: set[Value], results: Sequence[Value], hint: Callable[[Size], int]) -> list[Value]:
    values = ancestors(results)
    network = _Network()
    read = [*results, *(operand for value in values if value not in available for operand in value.operands)]
    for value in available.intersection(read):
        network.connect(("out", value), "sink")
    candidates = [value for value in values if value in available]
    # Among equals, better what the forward pass puts in memory in any case.
    products = [value for value in available if value.op in ("matmul", "conv")]
    written = {_viewed(x) for value in products for x in (value, *value.operands)}
    scores = _long_scores(available)
    for value in candidates:
        nbytes = hint(value.size) * DTYPES[value.dtype].itemsize
        size = nbytes + (0 if value in written else nbytes // 4) + _BYTES_FOR_A_TENSOR
        # What a view shows is in memory already, but a slice may be much less than that.
        network.connect(("in", value), ("out", value), math.inf if value.op in VIEWS - {"slice"} else size)
        is_repeatable = _can_repeat(value) or value in scores
        for origin in [("out", operand) for operand in value.operands] if is_repeatable else ["source"]:
            network.connect(origin, ("in", value))
    late = network.sink_side()
    return [value for value in candidates if ("out", value) in late and ("in", value) not in late]


class _Network:
    """Maximum flow by shortest augmenting paths, searched from the sink."""

    def __init__(self) -> None:
        self._room: defaultdict[Hashable, dict[Hashable, float]] = defaultdict(dict)  # by head, then by tail

    def connect(self, tail: Hashable, head: Hashable, capacity: float = math.inf) -> None:
        self._room[head][tail] = capacity
        self._room[tail].setdefault(head, 0)

    def sink_side(self) -> set[Hashable]:
        """Of the minimum cuts, the one nearest the sink, which leaves the least to repeat."""
        while "source" in (onward := self._search()):
            stops: list[Hashable] = ["source"]
            while stops[-1] != "sink":
                stops.append(onward[stops[-1]])
            path = list(itertools.pairwise(stops))
            flow = min(self._room[head][tail] for tail, head in path)
            for tail, head in path:
                self._room[head][tail] -= flow
                self._room[tail][head] += flow
        return set(onward)

    def _search(self) -> dict[Hashable, Hashable]:
        onward: dict[Hashable, Hashable] = {"sink": None}
        queue: deque[Hashable] = deque(onward)
        while queue and "source" not in onward:
            head = queue.popleft()
            for tail, room in self._room[head].items():
                if room and tail not in onward:
                    onward[tail] = head
                    queue.append(tail)
        return onward
