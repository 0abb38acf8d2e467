"""Loops that run a whole model on each turn, as decoding does. One turn is translated, and later ones hit it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from sot_executor.base import reasons
from sot_executor.capture.bytecode.frame import NULL, Frame
from sot_executor.capture.bytecode.loop_exits import loops_around
from sot_executor.capture.bytecode.program import Op, Program
from sot_executor.capture.trace.key_value import caches_among
from sot_executor.capture.trace.trace import Trace
from sot_executor.capture.trace.value import Value
from sot_executor.graph import Node, Var
from sot_executor.graph.sizes import hint, product
from sot_executor.ops.frozen import stored_among
from sot_executor.weights.stored import Stored

LEAST_OPS = 100  # of one turn; fewer are quick to unroll
LEAST_ELEMENTS = 8 << 20  # of the inputs that it reads, beside which a further hit costs nothing


class _Loop(NamedTuple):
    depth: int  # of its frame
    program: Program
    end: int  # the index after its jump
    start: int  # of its present turn, on the tape

    def may_enclose(self, other: _Loop) -> bool:
        is_in_same_code = self.depth == other.depth and self.program is other.program
        return self.depth < other.depth or (is_in_same_code and self.end > other.end)


class Repetition:
    def __init__(self, t: Trace) -> None:
        self._t = t
        self._loops: list[_Loop] = []  # those under way that have turned, the outermost first
        for frame in t.frames if t.profile.is_decoding else ():
            for counter in _counters_of(frame):
                t.profile.mark_dynamic(counter.source)

    def before_jump_back(self, frame: Frame[Value]) -> None:
        """Ends the graph if this turn has read mostly what the one before did. A loop over layers reads new weights."""
        t, nodes = self._t, self._t.tape.nodes
        if (start := self._begin_turn(frame)) is None:
            start = 0 if len(nodes) >= LEAST_OPS and self._has_new_cache() else len(nodes)
        if len(turn := nodes[start:]) < LEAST_OPS or any(frame.running for frame in t.frames):
            return
        read = self._inputs_of(turn)
        if _elements_of(read) < LEAST_ELEMENTS:
            return
        # A translation that resumes at this jump has no earlier turn.
        again = read & self._inputs_of(nodes[max(start - 2 * len(turn), 0) : start]) if start else read
        is_repeated = _elements_of(again) >= max(LEAST_ELEMENTS, _elements_of(read - again))
        # A backward pass is best left in one piece.
        if is_repeated and all(var.stop_gradient for node in turn for var in node.results()):
            raise reasons.REPEATED_TURN()

    def _begin_turn(self, frame: Frame[Value]) -> int | None:
        """Gives the start of the turn that ends here, unless it is the loop's first."""
        loops, now = self._loops, _Loop(len(self._t.frames), frame.program, frame.pc, len(self._t.tape.nodes))
        start = None
        while loops and not loops[-1].may_enclose(now):
            if (last := loops.pop())[:3] == now[:3]:
                start = last.start
        loops.append(now)
        return start

    def _has_new_cache(self) -> bool:
        """Then one turn is enough to tell. A loop over layers has no key-value cache, or one that it was given."""
        *outer, inner = self._t.frames
        if not (own := _caches_in([inner])):
            return False
        made = {id(tensor()) for tensor in self._t.tensors_in_statements.values()}
        return any(id(own[key][-1][0]) in made for key in own.keys() - _caches_in(outer))

    def _inputs_of(self, nodes: Sequence[Node]) -> set[Var | Stored]:
        inputs = self._t.tape.inputs
        tensors = {name for node in nodes for name in node.operands() if isinstance(name, Var) and name in inputs}
        return {*tensors, *stored_among([node.args for node in nodes])}


def _caches_in(frames: Sequence[Frame[Value]]) -> dict[int, Any]:
    return {id(cache): cache for cache in caches_among(value.obj for frame in frames for value in frame.values())}


def _counters_of(frame: Frame[Value]) -> list[Value]:
    """The ints that a loop under way assigns to."""
    loop = frozenset().union(*loops_around(frame.program, frame.program.instrs[frame.pc].offset).values())
    slots = {instr.arg for instr in frame.program.instrs if instr.op is Op.STORE_SLOT and instr.offset in loop}
    return [value for slot in slots if (value := frame.slots[slot]) is not NULL and type(value.obj) is int]


def _elements_of(weights: set[Var | Stored]) -> int:
    return sum(hint(product(weight.shape)) for weight in weights)
