"""Python that a tensor's data steers, once `tolist`, `numpy` or `item` has read it.

Guards on such numbers seldom hold twice, so each way through the code would be a translation. After a few, a function
with hardly any tensor ops is left to the interpreter, as one that counts n-grams is; and a loop with more, as over
experts that their counts of tokens skip, is translated a turn at a time.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from sot_executor.base import reasons
from sot_executor.capture.bytecode.frame import Frame
from sot_executor.capture.bytecode.program import Program
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value

_MOST_WAYS = 3
_FEW_OPS = 4

_Loop: TypeAlias = tuple[int, int, Program]  # the depth of its frame, its first offset, and its code


@dataclass(slots=True)
class _Way:
    """What one translation did, from where the data was read."""

    turns: dict[_Loop, list[bool]] = field(default_factory=dict)  # for each turn, whether it had a tensor op
    ops: float | None = None  # until that function returned, or read data there again. Infinite after another break.


class Steering:
    def __init__(self, t: Trace) -> None:
        self._t, self._way = t, _Way()
        self._start = [(frame.program, frame.pc) for frame in t.frames]
        self._ops_at_turn: dict[_Loop, int] = {}

    def begin(self) -> reasons.Stop | None:
        t, earlier = self._t, self._t.profile.ways_after_data()
        if earlier is None:
            return None
        if loop := _outermost_loop_that_varies(earlier):
            _, head, program = loop
            program.data_loops.add(program.index_at[head])
        elif _are_plain(earlier) and type(t.frames[-1].stack[-1].obj) in (list, np.ndarray):
            return reasons.LeftToRun(reasons.PLAIN_DATA(), len(t.frames) - 1, None)
        earlier.append(self._way)
        return None

    def before_jump_back(self, frame: Frame[Value]) -> None:
        head, ops = frame.current.target, len(self._t.tape.nodes)
        assert head is not None
        loop = (len(self._t.frames), head, frame.program)
        self._way.turns.setdefault(loop, []).append(ops > self._ops_at_turn.get(loop, 0))
        self._ops_at_turn[loop] = ops

    def after_return(self) -> None:
        if self._way.ops is None and len(self._t.frames) < len(self._start):
            self._way.ops = len(self._t.tape.nodes)

    def after_stop(self) -> None:
        if self._way.ops is None:
            is_back = self._start == [(frame.program, frame.pc) for frame in self._t.frames]
            self._way.ops = len(self._t.tape.nodes) if is_back else math.inf


def _outermost_loop_that_varies(ways: list[_Way]) -> _Loop | None:
    """The loops within it run as often as it lets them."""
    for loop in sorted({loop for way in ways for loop in way.turns}, key=lambda loop: loop[:2]):
        if len({tuple(way.turns[loop]) for way in ways if any(way.turns.get(loop, ())[1:])}) >= _MOST_WAYS:
            return loop
    return None


def _are_plain(ways: list[_Way]) -> bool:
    return len(ways) >= _MOST_WAYS and all(way.ops is not None and way.ops <= _FEW_OPS for way in ways)
