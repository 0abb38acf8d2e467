"""Loops that a tensor's data steers from Python, as when experts are skipped by their counts of tokens.

Unrolled, such a loop needs a translation for each way through it. So once it has gone several ways, each of its turns
is a translation of its own.
"""

from __future__ import annotations

from typing import TypeAlias

from sot_executor.base import reasons
from sot_executor.capture.bytecode.frame import Frame
from sot_executor.capture.bytecode.program import Program
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value

_MOST_WAYS = 3

# By a frame's depth, a loop's first offset and its program: for each turn, whether it had a tensor op.
Ways: TypeAlias = dict[tuple[int, int, Program], list[bool]]


class DataLoops:
    def __init__(self, t: Trace) -> None:
        self._t = t
        self._ways: Ways = {}
        self._ops: dict[tuple[int, int, Program], int] = {}  # the length of the tape when each last turned
        if (earlier := t.profile.ways_through_loops()) is not None:
            _mark_outermost_that_varies(earlier)
            earlier.append(self._ways)

    def before_jump_back(self, frame: Frame[Value], has_just_resumed: bool) -> None:
        head, ops = frame.current.target, len(self._t.tape.nodes)
        assert head is not None
        if head in frame.program.data_loops and not has_just_resumed:
            raise reasons.DATA_LOOP()
        loop = (len(self._t.frames), head, frame.program)
        self._ways.setdefault(loop, []).append(ops > self._ops.get(loop, 0))
        self._ops[loop] = ops


def _mark_outermost_that_varies(translations: list[Ways]) -> None:
    """The loops within it run as often as it lets them."""
    for loop in sorted({loop for ways in translations for loop in ways}, key=lambda loop: loop[:2]):
        if len({tuple(ways[loop]) for ways in translations if any(ways.get(loop, ())[1:])}) >= _MOST_WAYS:
            _, head, program = loop
            program.data_loops.add(head)
            return
