"""Sizes that only the graph can tell, such as the length of what a mask selects.

No guard can ask about one. What an op needs of it becomes a *bet*, which a node checks, and so does the test for an
empty tensor with which many of Paddle's functions begin. Any other question breaks the graph. A bet that is lost hands
its call to the interpreter, and retires the translation.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

from sot_executor.base import reasons
from sot_executor.graph import Node, Size, Symbol
from sot_guards import Call, Guard, Is

COMPUTE, CHECK = "compute_size", "check_sizes"  # nodes whose arguments are not simplified by what they establish
LOSSES = "lost bets"  # in a table's history
MOST_LOSSES = 3  # after these, its ops whose shapes depend on data break the graph


class DataSizes:
    def __init__(
        self, nodes: list[Node], assume: Callable[[Guard], None], history: dict[Any, Any], may_ask: Callable[[], bool]
    ) -> None:
        """`may_ask` says whether the Python that is running may bet that a tensor is not empty."""
        self._nodes, self._assume, self._bets, self._may_ask = nodes, assume, _Bets(history), may_ask
        self.is_allowed = history.get(LOSSES, 0) < MOST_LOSSES
        self.count = 0
        self.op: Node | None = None  # the one that is being recorded, if it has such a size

    def new(self, now: int) -> Symbol:
        self.count += 1
        return Symbol(f"n{self.count - 1}", now, from_data=True)

    def compute(self, function: Callable[..., int], operands: tuple[Size, ...], now: int) -> Symbol:
        self._add(Node(COMPUTE, function, operands, result=(symbol := self.new(now))))
        return symbol

    def bet(self, relation: Callable[[int, int], bool], left: Size, right: Size, answer: bool) -> None:
        if self.op is None and not ((relation, left, answer) == (operator.lt, 0, True) and self._may_ask()):
            raise self.unknown()
        self._assume(Is(Call(self._bets.stand), True))
        self._add(Node(CHECK, self._bets.check, (left, relation.__name__, right, answer)))

    def unknown(self) -> reasons.Stop:
        return reasons.DATA_DEPENDENT_SHAPE(op=next((x.op for x in reversed(self._nodes) if x.defines), "an op"))

    def _add(self, node: Node) -> None:
        self._nodes.append(dataclasses.replace(node, fallible=True, location=self.op.location if self.op else None))


class _Bets:
    """Those of one translation."""

    def __init__(self, history: dict[Any, Any]) -> None:
        self._history, self._is_lost = history, False

    def stand(self) -> bool:
        return not self._is_lost

    def check(self, left: int, relation: str, right: int, answer: bool) -> None:
        if (left == right if relation == "eq" else left < right) is not answer:
            self._history[LOSSES] = self._history.get(LOSSES, 0) + (not self._is_lost)
            self._is_lost = True
            raise ValueError("a condition on a size that depends on data has changed")
